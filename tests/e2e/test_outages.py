"""Faults of the API server, its watches and its etcd."""

import shutil
import time

import pytest

from tests.lab import proxy as faults
from tests.lab import world
from tests.lab.cluster import Lab
from tests.lab.processes import eventually
from tests.lab.product import QUICK, Controller, altered
from tests.lab.world import World
from tests.support import LEAK, LIVE, leaky_world, settles

READ = (
    "pods",
    "nodes",
    *faults.IPAM,
    "ippools",
    "ipreservations",
    "ipamconfigs",
    "clusterinformations",
    "ipamgcconfigs",
)


@pytest.mark.parametrize("fault", faults.READ_FAULTS)
def test_every_kind_of_list_and_get_fails_at_first(lab, proxy, start, fault):
    lab.plant(leaky_world())
    action = faults.READ_FAULTS[fault]
    rules = [proxy.on("list", resource, action, times=2) for resource in READ]
    gets = ("pods", "nodes", "ipamblocks", "ipamhandles", "clusterinformations", "ipamgcconfigs")
    rules += [proxy.on("get", resource, action, times=1) for resource in gets]
    controller = start()
    settles(lab, [LIVE])
    eventually(lambda: all(rule.hits == rule.times for rule in rules), "every fault to be met")
    assert [line["ip"] for line in controller.logged("released address")] == [LEAK]
    assert controller.status_of("/healthz") == 200
    lab.configure(dryRun=True)
    controller.wait_for("ipamgc_dry_run", 1)


def test_nothing_is_judged_or_written_while_pods_cannot_be_listed(lab, proxy, start):
    lab.plant(leaky_world())
    rule = proxy.on("list", "pods", faults.answer(500))
    controller = start(wait=False)
    eventually(lambda: rule.hits >= 4)
    assert (controller.status_of("/healthz"), controller.status_of("/readyz")) == (200, 503)
    assert (proxy.ipam_writes, controller.metric("ipamgc_sync_passes_total")) == ([], 0)
    eventually(lambda: "pods" in lab.condition("Synced", "False"))
    rule.end()
    settles(lab, [LIVE])


def two_pods():
    state = World()
    state.running("shop/doomed", LEAK)
    return state


def test_a_410_on_a_watch_lists_again_and_notices_deletions(lab, proxy, start):
    lab.plant(two_pods())
    controller = start()
    proxy.mute("pods")
    lab.api.delete("Pod", "shop/doomed")
    proxy.on("watch", "pods", faults.EXPIRED, times=1)
    proxy.break_watches("pods")
    settles(lab, [LIVE])
    assert controller.metric("ipamgc_relists_total", resource="pods") == 1


def test_a_watch_cut_among_changes_that_share_a_version_loses_none(lab, proxy, start):
    state = two_pods()
    doomed = [state.of_kind("Pod")[-1], state.running("shop/doomed-too", "10.0.0.2")]
    lab.plant(state)
    proxy.on("watch", "pods", faults.first_event_only, times=1)
    start()
    lab.etcd.uproot(doomed)
    settles(lab, [LIVE])


def test_a_silent_watch_is_noticed_and_replaced(lab, proxy, start):
    lab.plant(two_pods())
    controller = start(program=altered("short-watches"))
    eventually(lambda: proxy.mute("pods") or any(call.muted for call in list(proxy.watches)))
    lab.api.delete("Pod", "shop/doomed")
    settles(lab, [LIVE])
    assert any("no answer" in line["error"] for line in controller.logged("watch interrupted"))
    assert controller.metric("ipamgc_relists_total") == 0


def test_a_claim_that_a_silent_watch_hides_is_seen_before_any_write(lab, proxy, start):
    state = leaky_world()
    state.booked("shop/also-gone", "10.0.0.2")
    lab.plant(state)
    lab.configure(**QUICK | {"leakGracePeriod": "1h"}, dryRun=False)
    start()
    proxy.mute("pods")
    lab.plant([world.pod("other/stranger", ips=[LEAK])])
    lab.configure(leakGracePeriod="100ms")
    settles(lab, [LIVE, LEAK], timeout=30)


def test_an_overloaded_api_server_gets_less_from_us(lab, proxy, start):
    state = World()
    for third in range(1, 41):
        state.block(f"10.0.{third}.0/26", "n1")
        state.booked(f"shop/gone-{third}", f"10.0.{third}.1")
    lab.plant(state)
    lab.configure(**QUICK | {"leakGracePeriod": "1h"}, dryRun=False)
    start()
    rule = proxy.on(
        ("get", *faults.WRITES),
        ("pods", "nodes", *faults.IPAM),
        faults.answer(429, **{"Retry-After": "2"}),
    )
    lab.configure(leakGracePeriod="100ms")
    eventually(lambda: rule.hits)
    time.sleep(5)
    assert rule.hits <= 3 * 8
    rule.end()
    settles(lab, [LIVE])


def test_writes_keep_to_their_rate(lab, proxy, start):
    state = World()
    for last in range(1, 21):
        state.booked(f"shop/gone-{last}", f"10.0.0.{last}")
    lab.plant(state)
    lab.configure(**QUICK | {"limits": {"writesPerSecond": 5}}, dryRun=False)
    start()
    settles(lab, [LIVE])
    # The first turn is taken before the fresh reads, so count from the second write.
    assert proxy.ipam_writes[-1].at - proxy.ipam_writes[1].at >= 19 / 5 - 0.5


def test_a_dead_task_fails_healthz(lab, start):
    lab.plant(World())
    controller = start(program=altered("broken-survey"), wait=False)
    eventually(lambda: controller.status_of("/healthz") == 500)
    assert "a bug" in controller.logged("a task died; failing /healthz")[0]["exception"]


def test_an_object_that_will_not_decode_is_a_doubt_and_holds_up_nothing(lab, start):
    state = leaky_world()
    state.booked("shop/odd", "10.0.0.2", age=9000)
    state.pod("shop/odd", annotations={"k8s.v1.cni.cncf.io/network-status": "{"})
    lab.plant(state)
    controller = start()
    settles(lab, [LIVE, "10.0.0.2"])
    controller.passes()
    assert controller.metric("ipamgc_undecodable_objects", resource="pods") == 1
    assert len([line for line in controller.logged() if line.get("name") == "shop/odd"]) == 1


@pytest.mark.lab
@pytest.mark.long
def test_an_api_server_restart_and_an_etcd_restore():
    with Lab() as lab:
        lab.plant(two_pods())
        lab.configure(**QUICK, dryRun=False)
        with Controller(
            lab.folder, lab.kubeconfig, "--lease-duration=4s", forked=True
        ) as controller:
            controller.ready().wait_for("ipamgc_leader", 1)
            lab.stop()
            shutil.copytree(lab.folder / "etcd", lab.folder / "backup")
            controller.wait_for("ipamgc_leader", 0)
            assert (controller.status_of("/healthz"), controller.status_of("/readyz")) == (200, 503)
            lab.start()
            for _ in range(300):
                lab.etcd.write([("/padding", "x")])
            lab.api.delete("Pod", "shop/doomed")
            settles(lab, [LIVE], timeout=120)
            version = int(lab.api.request("GET", "/api/v1/pods")["metadata"]["resourceVersion"])

            lab.stop()
            shutil.rmtree(lab.folder / "etcd")
            (lab.folder / "backup").rename(lab.folder / "etcd")
            lab.start()
            assert (
                int(lab.api.request("GET", "/api/v1/pods")["metadata"]["resourceVersion"]) < version
            )
            # The restored pod holds its address again, and another has gone.
            lab.api.delete("Pod", "shop/web")
            settles(lab, [LEAK], timeout=120)
            assert controller.metric("ipamgc_leader") == 1


def test_versions_that_go_backwards_without_an_outage_cause_a_relist(lab, proxy, start):
    lab.plant(two_pods())
    controller = start()
    older = {"kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": []}
    proxy.on("list", "pods", faults.answer(200, older), times=1)
    proxy.break_watches("pods")
    controller.wait_for("ipamgc_relists_total", 1, resource="pods")
    settles(lab, [LIVE, LEAK])

"""Repairs, by the command and by the controller."""

import itertools
import json

import pytest

from tests.e2e.test_crashes import REPAIRING, is_in_order, lost_block, lost_booking, plant
from tests.e2e.test_real_calico import calicoctl_check, small_cluster
from tests.lab import calico, cases, crds, world
from tests.lab import proxy as faults
from tests.lab.checker import Ipam
from tests.lab.cluster import DATASTORES
from tests.lab.cni import Cni, Kubelet
from tests.lab.processes import eventually, kill
from tests.lab.product import QUICK, ipamgc
from tests.lab.world import World
from tests.support import LIVE, leaky_world, settles

IPAM = ("IPAMBlock", "IPAMHandle", "BlockAffinity")
TUNNEL = "projectcalico.org/IPv4VXLANTunnelAddr"


@pytest.fixture
def repair(proxy):
    return lambda *flags: ipamgc("repair", "--kubeconfig", proxy.kubeconfig, *flags)


def without_ipam(state):
    return [body for body in state if body["kind"] not in IPAM]


def lose_ipam(lab):
    for kind in IPAM:
        for name in lab.api.names(kind):
            lab.api.delete(kind, name)


def owners(ipam):
    return {
        ip: (held["handle_id"], {k: v for k, v in held["secondary"].items() if k != "timestamp"})
        for ip, (held, _) in ipam.allocations.items()
    }


@pytest.mark.parametrize("schema", crds.SCHEMAS)
def test_it_works_when_all_ipam_data_is_gone(lab, proxy, repair, schema):
    state, both = World(), ["10.0.1.7", "fd00::7"]
    state.pool("six", "fd00::/64")
    state.node("n2", annotations={TUNNEL: "10.0.1.0"})
    state.block("10.0.1.0/26", "n2")
    state.block("fd00::/122", "n2")
    state.tunnel("10.0.1.0", "n2")
    state.running("shop/borrower", "10.0.1.9", "n1")
    for ip in both:
        state.booked("shop/db", ip, "n2")
    state.pod(
        "shop/db", "n2", both, annotations=world.cni_annotations(both, world.sandbox("shop/db"))
    )
    lab.plant(without_ipam(state))

    plan = repair("--dry-run", "-o", "json")
    assert (plan.returncode, len(json.loads(plan.stdout)["plan"])) == (0, 5), plan.stderr
    assert proxy.ipam_writes == []
    done = repair("--yes")
    assert done.returncode == 0, done.stdout + done.stderr
    lost, mended = Ipam(bodies=state), Ipam(lab.api)
    assert (owners(mended), mended.problems()) == (owners(lost), [])
    for name, affinity in lost.affinities.items():
        labels = calico.labelled(affinity)["metadata"]["labels"]
        assert mended.affinities[name]["metadata"]["labels"] == labels
        assert mended.affinities[name]["spec"]["state"] == "confirmed"
    assert len(proxy.seen(faults.WRITES, ["ipamblocks"])) == 3
    (event,) = lab.api.list("Event", fieldSelector="reason=RepairedByHand")
    assert event["message"].startswith("admin ran `ipamgc repair`")


def test_it_says_why_it_leaves_each_address(lab, proxy, repair):
    state = World()

    def holding(name, ip, box=None, **annotations):
        written = world.cni_annotations([ip], world.sandbox(box or name)) | annotations
        return state.pod(f"shop/{name}", ips=[ip], annotations=written)

    holding("good", "10.0.0.1")
    holding("one", "10.0.0.2")
    holding("two", "10.0.0.2")
    holding("thief", "10.0.0.3", box="shop/web")
    holding("restored", "10.0.0.4")["metadata"]["annotations"] = {}
    holding("liar", "10.0.0.5")["status"] = world.pod_status([], "Running")
    lab.plant(state)
    first = repair("--yes", "-o", "json")
    report = json.loads(first.stdout)
    assert (first.returncode, [f["ip"] for f in report["done"]]) == (1, ["10.0.0.1"])
    assert {refused["ip"]: refused["reason"] for refused in report["refused"]} == {
        "10.0.0.2": "duplicate",
        "10.0.0.3": "bad-sandbox",
        "10.0.0.4": "unconfirmed",
        "10.0.0.5": "annotation-only",
    }
    trusting = repair("--yes", "--trust-status", "--ip=10.0.0.3", "--ip=10.0.0.4", f"--ip={LIVE}")
    assert (trusting.returncode, "already-booked" in trusting.stdout) == (0, True)
    settles(lab, [LIVE, "10.0.0.1", "10.0.0.3", "10.0.0.4"])
    assert len(lab.api.names("IPAMHandle")) == 4


def test_the_controller_repairs_only_when_and_where_it_is_told_to(lab, proxy, start):
    state = leaky_world()
    lost_booking(state, 1)
    other = world.cni_annotations(["10.0.1.41"], world.sandbox("other"))
    state.pod("other/db", ips=["10.0.1.41"], annotations=other)
    lab.plant(state)
    lab.configure(**QUICK, dryRun=True)
    controller = start()
    eventually(lambda: controller.logged("would release address"))
    assert controller.logged("would book address") == []
    lab.configure(**REPAIRING)
    eventually(lambda: len(controller.logged("would book address")) == 2)
    assert proxy.ipam_writes == []

    lab.configure(dryRun=False, namespaces=["shop"])
    settles(lab, [LIVE, "10.0.1.40"])
    assert [call.verb for call in proxy.ipam_writes] == ["create", "update", "update", "delete"]
    (booked,) = controller.logged("booked address")
    assert booked["id"] in [line["id"] for line in controller.logged("would book address")]
    assert booked["former"]["ordinal"] == 40
    assert controller.metric("ipamgc_repairs_total") == 1
    eventually(lambda: [r["ip"] for r in lab.status().get("recentRepairs", ())] == ["10.0.1.40"])
    lab.configure(namespaces=[])
    settles(lab, [LIVE, "10.0.1.40", "10.0.1.41"])


def test_what_is_freed_again_is_booked_again_and_the_suspect_is_named(lab, start):
    state = World()
    (ip,) = lost_booking(state, 1)
    for body in state:  # Through the API server, so that it records who writes them.
        lab.api.add(body)
    lab.configure(**REPAIRING, dryRun=False)
    controller, empty = start(), state.of_kind("IPAMBlock")[-1]["spec"]
    settles(lab, [LIVE, ip])
    body = lab.api.get("IPAMBlock", "10-0-1-0-26") | {"spec": empty}
    lab.api.request("PUT", lab.api.path("IPAMBlock", "10-0-1-0-26"), body, fieldManager="calicoctl")
    (line,) = eventually(lambda: controller.logged("something keeps freeing this address"))
    assert (line["ip"], "calicoctl" in line["probably"]) == (ip, True)
    settles(lab, [LIVE, ip])


@pytest.mark.parametrize("meanwhile", ["ADD", "DEL"])
@pytest.mark.parametrize("build", [lost_block, lost_booking])
def test_the_cni_acts_just_before_each_write(lab, proxy, start, build, meanwhile):
    lab.plant(World())
    # Longer than a CNI call, as the floor ensures in a real cluster.
    lab.configure(**REPAIRING | {"orphanGracePeriod": "2s", "leakGracePeriod": "1s"}, dryRun=False)
    controller, held = start(), [LIVE]

    def act():
        kubelet = Kubelet(lab.api, Cni(lab.api, f"10.0.{n}.0/26"))
        if meanwhile == "ADD":
            lab.api.create(world.pod(f"shop/new-{n}", "n1"))
            held.append(kubelet.new_sandbox(f"shop/new-{n}", "n1")[0])
        else:
            kubelet.stop(f"shop/db-{n}", "n1", world.sandbox(f"shop/db-{n}"))
            held.remove(f"10.0.{n}.40")
        acted.append(n)

    acted = []
    for n in itertools.count(1):
        rule = proxy.on(faults.WRITES, faults.IPAM, faults.before(act), skip=n - 1, times=1)
        held.append(f"10.0.{n}.40")
        plant(lab, build, n)
        eventually(lambda: n in acted or is_in_order(lab, held))  # noqa: B023
        rule.end()
        eventually(lambda: is_in_order(lab, held), f"order after write {n}")
        if not rule.hits:
            break
    assert len(acted) >= 2
    assert not {line["ip"] for line in controller.logged("released address")} & set(held)


@pytest.mark.parametrize("when", [faults.before, faults.after])
@pytest.mark.parametrize("schema", DATASTORES)
def test_a_del_while_the_block_is_there_and_its_handles_are_not_leaves_nothing(
    lab, proxy, start, when
):
    state = World(bare=True)
    state.block("10.0.1.0/26", "n1")
    for last in range(1, 7):
        state.running(f"shop/p{last}", f"10.0.1.{last}")
    lab.plant([*World(), *state.of_kind("Pod")])
    handles = []

    def delete():
        handles.extend(lab.api.names("IPAMHandle"))
        Kubelet(lab.api, Cni(lab.api)).stop("shop/p1", "n1", world.sandbox("shop/p1"))

    proxy.on("create", "ipamblocks", when(delete), times=1)
    lab.configure(**REPAIRING, dryRun=False)
    controller, held = start(), [LIVE, *(f"10.0.1.{last}" for last in range(2, 7))]
    eventually(lambda: is_in_order(lab, held), "the repair")
    assert (handles, len(lab.api.names("IPAMHandle"))) == ([world.pod_handle("shop/web")], 6)
    (line,) = eventually(lambda: controller.logged("released address"))
    assert line["ip"] == "10.0.1.1"


def test_each_block_is_written_once(lab, proxy, repair):
    state = World()
    for third in (1, 2):
        state.block(f"10.0.{third}.0/26", "n1")
        for last in range(60):
            state.running(f"shop/p-{third}-{last}", f"10.0.{third}.{last}")
    lab.plant(
        [
            *without_ipam(state),
            world.empty_block("10.0.1.0/26", "host:n1"),
            world.affinity("10.0.1.0/26", "n1"),
        ]
    )
    lab.configure(limits={"writesPerSecond": 1000})
    assert repair("--yes").returncode == 0
    assert owners(Ipam(lab.api)) == owners(Ipam(bodies=state))
    assert sorted(call.verb for call in proxy.seen(faults.WRITES, ["ipamblocks"])) == [
        "create",
        "create",
        "update",
    ]


@calico.needs("calico-ipam", "calicoctl")
@pytest.mark.parametrize("schema", [crds.DEFAULT, crds.NATIVE])
def test_calicos_plugin_respects_a_repair_and_deletes_it_cleanly(lab, repair, schema):
    small_cluster(lab, "10.0.0.0/28", 30)
    kubelet = Kubelet(lab.api, calico.RealCni(lab))
    pods = {f"shop/p{n}": (f"n{n % 2 + 1}",) for n in range(6)}
    pods = {key: (node, *kubelet.start(key, node)) for key, (node,) in pods.items()}
    before = owners(Ipam(lab.api))
    lose_ipam(lab)
    assert repair("--yes").returncode == 0
    assert (owners(Ipam(lab.api)), calicoctl_check(lab)[0]) == (before, 0)

    for n in range(6, 16):
        pods[f"shop/p{n}"] = ("n1", *kubelet.start(f"shop/p{n}", "n1"))
    assert len({ip for _, ip, _ in pods.values()}) == 16
    for key, (node, _, container_id) in pods.items():
        kubelet.stop(key, node, container_id)
    settles(lab, [])
    assert (lab.api.names("IPAMHandle"), calicoctl_check(lab)[0]) == (set(), 0)


@calico.needs("kube-controllers")
def test_beside_calicos_collector_the_wrong_node_case_keeps_its_address(lab, start):
    cases.load(lab.api, ["wrong-node", "pod-gone"])
    lab.configure(**REPAIRING | {"leakGracePeriod": "1h"}, dryRun=False)
    peer, log = calico.kube_controllers(lab, grace="5s")
    try:
        controller = start()
        eventually(lambda: "Successfully garbage collected" in log.read_text(), "the peer")
        scans = log.read_text().count("Performing a full scan")
        eventually(lambda: log.read_text().count("Performing a full scan") > scans + 3)
        eventually(lambda: "10.105.0.1" in Ipam(lab.api).allocations)
    finally:
        kill(peer)
    assert owners(Ipam(lab.api))["10.105.0.1"][1]["node"] == "wrong-node-n2"
    assert controller.logged("corrected booking") + controller.logged("booked address")

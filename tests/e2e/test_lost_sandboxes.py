"""Rule 16: the address of a sandbox that was lost with no DEL, as in a reboot."""

import json

import pytest

from tests.lab import calico_etcd
from tests.lab import proxy as faults
from tests.lab.checker import Ipam
from tests.lab.cluster import DATASTORES, ETCD
from tests.lab.cni import Cni, Kubelet
from tests.lab.processes import eventually, kill
from tests.lab.world import ANNOTATION, World, cni_annotations, sandbox, sandbox_down
from tests.support import LEAK, LIVE, settles

# Where Calico keeps a pod's addresses, on each datastore.
ENDPOINTS = ("pods", "workloadendpoints")


def test_the_controller_frees_a_lost_sandbox_and_not_one_that_pulls_an_image(lab, start):
    world = World()
    world.node("n1", ready=True)
    for pod, ip, booked_ago in (("shop/lost", "10.0.0.1", 3600), ("shop/slow", "10.0.0.2", 590)):
        world.booked(pod, ip, age=booked_ago)
        annotations = cni_annotations([ip], sandbox(pod))
        waiting = world.pod(pod, phase="Running", annotations=annotations, age=7200)
        sandbox_down(waiting, 600, added=booked_ago)
    lab.plant(world)
    controller = start()
    settles(lab, [LIVE, "10.0.0.2"])
    controller.passes(2)
    settles(lab, [LIVE, "10.0.0.2"], timeout=1)


def endpoint(lab):
    """The addresses and the sandbox that Calico has for shop/lost."""
    if lab.schema == ETCD:
        stored = lab.etcd.under(calico_etcd.PREFIXES["WorkloadEndpoint"])
        specs = (json.loads(value)["spec"] for _, value, _ in stored)
        spec = next(spec for spec in specs if spec["pod"] == "lost")
        return {*spec.get("ipNetworks", ())}, spec["containerID"]
    annotations = lab.api.get("Pod", "shop/lost")["metadata"]["annotations"]
    addresses = {annotations[ANNOTATION + key] for key in ("podIP", "podIPs")}
    return addresses - {""}, annotations[ANNOTATION + "containerID"]


def lose_a_sandbox(lab, start):
    """While a controller looks on: on etcd, nothing else shows that the sandbox is no new one."""
    world = World()
    world.booked("shop/lost", LEAK, age=3600)
    annotations = cni_annotations([LEAK], sandbox("shop/lost"))
    running = world.pod("shop/lost", ips=[LEAK], annotations=annotations, age=7200)
    lab.plant(world)
    controller = start()
    lost = sandbox_down(running | {"status": {"phase": "Running"}}, 600, added=3600)
    lab.plant([lost])
    return controller


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("schema", DATASTORES)
def test_the_pod_gives_up_the_address_before_it_is_freed(lab, proxy, start, dies):
    between = []

    def look():
        between.append((endpoint(lab), LEAK in Ipam(lab.api).allocations))
        if dies:
            kill(first.process)

    proxy.on(("patch", "update"), ENDPOINTS, faults.after(look))
    first = lose_a_sandbox(lab, start)
    eventually(lambda: between, "the pod's addresses to be blanked")
    if dies:
        first.process.wait()
        start()
    settles(lab, [LIVE])
    assert between == [((set(), sandbox("shop/lost")), True)]


@pytest.mark.parametrize("schema", DATASTORES)
def test_a_sandbox_that_starts_just_before_the_blanking_keeps_its_endpoint(lab, proxy, start):
    added = []
    add = faults.before(
        lambda: added.append(Kubelet(lab.api, Cni(lab.api)).new_sandbox("shop/lost", "n1"))
    )
    proxy.on(("patch", "update"), ENDPOINTS, add, times=1)
    lose_a_sandbox(lab, start)
    ((ip, container_id),) = eventually(lambda: added, "the ADD")
    settles(lab, [LIVE, ip])
    assert endpoint(lab) == ({f"{ip}/32"}, container_id)


def test_an_address_stays_while_its_pod_cannot_be_blanked(lab, proxy, start):
    rule = proxy.on("patch", "pods", faults.answer(403))
    lose_a_sandbox(lab, start)
    assert "grant that permission" in lab.condition("WritesFailing", "True")
    assert proxy.ipam_writes == []
    rule.end()
    settles(lab, [LIVE])

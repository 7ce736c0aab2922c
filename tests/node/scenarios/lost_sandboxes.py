"""`sandbox-lost`, and the slow image pull that looks so like it."""

import time

from tests.lab.processes import eventually
from tests.node import traffic, truth
from tests.node.commands import check, findings
from tests.node.pods import NO_SUCH_POOL, POOL_FULL, State, asking_for

# The rule wants an allocation that is over a minute older than the sandbox's loss.
OLD_ENOUGH, FLOOR = 63, 180


def reboot_a_full_pool(cluster, pods, keys):
    """Checks that none of node2's pods can start, and returns the addresses that they held."""
    before, lost = {key: pods.state(key) for key in keys}, cluster.held_by(*keys)
    assert pods.room() == 0
    time.sleep(OLD_ENOUGH)
    cluster.node2.reboot()
    for key in keys:
        pods.refused(key, POOL_FULL)
        state = pods.reaches(key, status_ip=None)
        assert state == before[key]._replace(status_ip=None, sandbox_ready="False")
    assert cluster.node2.interfaces() == {}
    cluster.healthy()
    report = check(cluster)
    assert findings(report, "leaked-address") == dict.fromkeys(lost, "sandbox-lost")
    assert report["diagnosis"]["cause"] == "leaks"
    return lost


def test_after_a_reboot_in_a_full_pool_the_controller_brings_every_pod_back(
    cluster, pods, controller
):
    controller.configure(unsafeShortGrace=False)
    pods.start("bystander", on=cluster.node3)
    keys = pods.fill_the_pool(on=cluster.node2)
    earliest = time.monotonic() + OLD_ENOUGH + FLOOR
    lost = reboot_a_full_pool(cluster, pods, keys)
    eventually(controller.released, "the first release", FLOOR + 180, interval=1)
    assert time.monotonic() > earliest
    pods.running(*keys)
    # Once a pod has a new address, its old one is freed under another name.
    eventually(lambda: controller.released().keys() == lost, "the last release", interval=1)
    assert "sandbox-lost" in controller.released().values()
    truth.settles(cluster)
    traffic.flows(cluster)


def admit_only(cluster, client, server):
    spec = {
        "podSelector": {"matchLabels": {"app": server}},
        "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": client}}}]}],
    }
    body = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "spec": spec}
    cluster.create(body | {"metadata": {"namespace": "default", "name": server}})


def test_a_slow_pull_keeps_its_address_and_a_freed_one_takes_no_policy_along(
    cluster, pods, controller, registry
):
    """Two trials that share their minutes of waiting.

    One pod's first pull stalls, and so does that of a pod which has run and lost its sandbox.
    A third, which a policy admits, loses its sandbox and gets no other.
    """
    (again,) = pods.start("again", container=registry.container)
    (waiting,) = pods.start("waiting")
    old_enough = time.monotonic() + OLD_ENOUGH
    witnesses = pods.witnesses()
    server = cluster.sandbox_of(*pods.start("server", on=cluster.node3))
    admit_only(cluster, "waiting", "server")
    lost = cluster.sandbox_of(waiting)
    traffic.answered_by(traffic.NOBODY, witnesses, server.addresses)
    traffic.answered_by(server.identity, [lost], server.addresses)
    old = cluster.held_by(again, waiting)
    time.sleep(max(0, old_enough - time.monotonic()))

    registry.stall()
    with cluster.losing_sandboxes(again, waiting):
        pods.spoil_next_add(waiting)
    registry.wait_for_a_pull()
    first = pods.create("first", container=registry.container)
    eventually(lambda: {first, again} <= cluster.addresses().keys(), "their sandboxes")
    old_enough = time.monotonic() + OLD_ENOUGH
    pulling = {key: cluster.sandbox_of(key) for key in (first, again)}
    pods.refused(waiting, NO_SUCH_POOL)
    eventually(lambda: controller.released().keys() == old, "the old addresses", interval=1)
    assert {controller.released()[ip] for ip in lost.addresses} == {"sandbox-lost"}

    # While the annotation names an address, Felix takes whoever has it for the waiting pod.
    asking = asking_for(*lost.addresses)
    heir = cluster.sandbox_of(*pods.start("heir", on=cluster.node1, annotations=asking))
    traffic.answered_by(witnesses[2].identity, [heir], witnesses[2].addresses)
    assert traffic.answers([heir], server.addresses) == {traffic.NOBODY}
    traffic.answered_by(heir.identity, witnesses, heir.addresses)
    assert pods.state(waiting).annotation_ip == ""

    time.sleep(max(0, old_enough - time.monotonic()))
    controller.outlasts_grace()
    for key, phase in ((first, "Pending"), (again, "Running")):
        sandbox = pulling[key]
        assert pods.state(key) == State(phase, None, sandbox.addresses[0], sandbox.id, "False")
    assert controller.released().keys() == old
    assert findings(check(cluster), "leaked-address") == {}

    registry.flowing.set()
    pods.running(first, again)
    assert {key: cluster.sandbox_of(key) for key in pulling} == pulling
    truth.settles(cluster)

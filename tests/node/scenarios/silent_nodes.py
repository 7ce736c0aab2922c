"""Nothing is freed on a node that has not been heard from, until it is back or declared dead."""

import time

from tests.lab.processes import eventually
from tests.node import traffic, truth
from tests.node.commands import advice, check, cli, findings, paste
from tests.node.pods import POOL_FULL, asking_for
from tests.node.scenarios.repair import borrow

TAINT = "node.kubernetes.io/out-of-service"


def fencing(done, node):
    """The command that it has printed to declare this node dead."""
    (command,) = {c for c in advice(done.stdout) if TAINT in c and node.name in c}
    assert command.startswith("kubectl taint ")
    return command


def goes_silent(cluster, *nodes):
    eventually(lambda: all(cluster.ready(n) == "Unknown" for n in nodes), "NotReady", 120, 1)


def is_held(cluster, addresses):
    report = check(cluster)
    assert findings(report, "held-address") == dict.fromkeys(addresses, "node-unreachable")
    assert (findings(report, "leaked-address"), report["summary"]["leaked"]) == ({}, 0)


def heal(cluster, node, neighbour, old):
    """Felix must have cut the old container off before its address is freed."""

    def renewal():
        return cluster.api.get("Lease", f"kube-node-lease/{node.name}")["spec"]["renewTime"]

    last, began, heard = renewal(), time.monotonic(), None
    node.reconnect()
    while True:
        booked, passed = truth.booked(cluster.api), time.monotonic() - began
        heard = heard or (renewal() != last and passed)
        if traffic.answers([neighbour], old.addresses) == {traffic.NOBODY}:
            break
        assert booked.keys() >= set(old.addresses), "it was freed while it still answered"
        assert passed < 180, "it still answers"
        time.sleep(0.3)
    print(f"After the heal: Lease renewed at {heard} s, container cut off at {passed} s")


def test_behind_a_partition_traffic_stays_whole_and_healing_frees_everything(
    cluster, pods, controller
):
    """One address is wanted by a pod in a full pool, and one by a namesake with a fixed address."""
    node = cluster.node2
    witnesses = pods.witnesses()
    outliving = [cluster.sandbox_of(key) for key in pods.start("old", "web-0")]
    old, web = outliving
    (lost,) = pods.start("lost")
    pods.fill_the_pool(on=cluster.node3)
    waiting = pods.create("waiting", on=cluster.node1)
    pods.refused(waiting, POOL_FULL)
    traffic.flows(cluster)
    leaked = cluster.held_by(lost)
    held = leaked | cluster.held_by(old.pod, web.pod)

    # The Pods go while the Node still says Ready, so at first only its Lease tells.
    with cluster.losing_sandboxes(lost):
        node.cut_off()
    for key in (old.pod, web.pod, lost):
        cluster.api.delete("Pod", key)
    namesake = pods.create("web-0", on=cluster.node3, annotations=asking_for(*web.addresses))
    assert cluster.ready(node) == "True"
    early = cli(cluster, "release", "--grace=1s", "--yes")
    assert (early.returncode, held - truth.booked(cluster.api).keys()) == (1, set()), early
    goes_silent(cluster, node)
    controller.outlasts_grace()

    is_held(cluster, held)
    for arguments in (
        ["check"],
        ["explain", old.addresses[0]],
        ["explain", namesake],
        ["release", "--grace=1s", "--yes"],
        ["release", "--grace=1s", "--yes", f"--ip={old.addresses[0]}"],
    ):
        done = cli(cluster, *arguments)
        fencing(done, node)
        assert done.returncode == (arguments[0] != "explain"), done
    assert cluster.status()["findings"]["held-address"] == len(held)
    assert controller.released() == {}
    assert held <= truth.booked(cluster.api).keys()
    assert pods.not_running(waiting, namesake) == [waiting, namesake]
    for sandbox in outliving:
        assert traffic.answers(witnesses, sandbox.addresses) == {sandbox.identity}

    # The waiting pod could take the namesake's address, which is not what is on trial.
    pods.delete(waiting)
    heal(cluster, node, witnesses[1], old)
    eventually(lambda: not {old, web} & set(cluster.sandboxes()), "the old containers to end", 180)
    pods.running(namesake)
    traffic.answered_by("default/web-0@node3", witnesses, web.addresses, timeout=120)
    truth.settles(cluster)
    assert leaked <= controller.released().keys() <= held
    pods.start("waiting", on=cluster.node1)
    traffic.flows(cluster)


def test_with_only_its_kubelet_down_felix_cuts_the_container_off_and_the_address_waits(
    cluster, pods, controller
):
    witnesses = pods.witnesses()
    old = cluster.sandbox_of(*pods.start("runs-on"))
    traffic.flows(cluster)
    with cluster.node2.stopped("kubelet"):
        cluster.api.delete("Pod", old.pod)
        traffic.answered_by(traffic.NOBODY, witnesses, old.addresses)
        controller.outlasts_grace()
        assert cluster.sandbox_of(old.pod) == old
        assert controller.released() == {}
    eventually(lambda: old not in cluster.sandboxes(), "the kubelet to end it", 120)
    truth.settles(cluster)


def test_a_dead_nodes_addresses_are_freed_once_it_is_fenced_or_deleted(cluster, pods, controller):
    """The one that is deleted has lent an address, which outlives it."""
    survivor, fenced, deleted = cluster.nodes
    (borrower,) = borrow(cluster, pods, deleted, 1)
    lent = truth.block_of(cluster.api, cluster.addresses()[borrower])
    _, on_fenced, on_deleted = pods.witnesses()
    tunnels = {node: set(node.tunnels()) for node in (fenced, deleted)}
    for node, sandbox in ((fenced, on_fenced), (deleted, on_deleted)):
        node.power_off()
        cluster.api.delete("Pod", sandbox.pod)
    goes_silent(cluster, fenced, deleted)
    is_held(cluster, on_fenced.addresses + on_deleted.addresses)
    assert controller.released() == {}

    assert paste(cluster, fencing(cli(cluster, "check"), fenced)).returncode == 0
    controller.releases(dict.fromkeys(on_fenced.addresses, "pod-gone"))
    is_held(cluster, on_deleted.addresses)

    cluster.api.delete("Node", deleted.name)
    freed = {*on_fenced.addresses, *on_deleted.addresses, *tunnels[deleted]}
    eventually(lambda: controller.released().keys() == freed, "its addresses", 120, interval=1)
    fenced.start()
    cluster.run("kubectl", "taint", "node", fenced.name, f"{TAINT}-")
    cluster.healthy(fenced)
    assert set(fenced.tunnels()) == tunnels[fenced]
    traffic.flows(cluster, [survivor, fenced])
    assert lent in truth.owners(cluster.api)

    pods.delete(borrower)
    eventually(lambda: lent not in truth.owners(cluster.api), "the lent block to go", interval=1)
    truth.settles(cluster)
    assert deleted.name not in truth.owners(cluster.api).values()

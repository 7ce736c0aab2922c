"""A Node is deleted while its machine runs."""

from tests.lab.processes import eventually
from tests.node import traffic, truth
from tests.node.commands import check, findings
from tests.node.pods import asking_for


def test_one_that_registers_again_within_grace_loses_nothing(cluster, pods, controller):
    controller.configure(deletedNodeGracePeriod="1m")
    node, witnesses = cluster.node2, pods.witnesses()
    cluster.api.delete("Node", node.name)
    traffic.answered_by(traffic.NOBODY, witnesses[:1], witnesses[1].addresses)
    with node.stopped("kubelet"):
        pass
    cluster.healthy()
    traffic.flows(cluster, timeout=180)
    assert cluster.sandboxes() == witnesses
    truth.settles(cluster)
    assert controller.released() == {}


def test_one_that_stays_away_is_collected_and_can_join_a_full_pool_once_leaks_are_freed(
    cluster, pods, controller
):
    node, others = cluster.node3, cluster.nodes[:2]
    witnesses, tunnels = pods.witnesses(), node.tunnels()
    cluster.api.delete("Node", node.name)
    cluster.api.delete("Pod", witnesses[2].pod)  # Kubernetes would, within a minute.
    eventually(lambda: node.name not in truth.owners(cluster.api).values(), "its blocks", 120, 1)
    assert controller.released().keys() == set(tunnels)
    # They are still on its interfaces, but no other node has a route to it.
    assert node.tunnels() == tunnels
    pods.start("heir", on=cluster.node1, annotations=asking_for(*tunnels))
    traffic.flows(cluster, others)

    node.power_off()
    controller.configure(dryRun=True)
    # With its tunnel gone, the pool has room for one more.
    fillers = pods.fill_the_pool(on=cluster.node2, but=-1)
    leaked = pods.leak(*fillers[:2])
    node.start()
    eventually(lambda: cluster.ready(node) == "True", "it to register")

    def lacks_a_tunnel():
        return findings(check(cluster), "no-tunnel-address", by="node").keys() == {node.name}

    eventually(lacks_a_tunnel, "check to name the node", 180, interval=5)
    assert node.tunnels() == ()

    controller.configure(dryRun=False)
    cluster.healthy()
    pods.start("newcomer", on=node)
    traffic.flows(cluster)
    truth.settles(cluster)
    assert controller.released().keys() == leaked | set(tunnels)

"""The manual's steps for running beside Calico's collector, which is a process in the hub."""

import time

import pytest

from tests.lab import calico
from tests.lab.api import key_of
from tests.lab.processes import eventually, kill
from tests.node import traffic, truth
from tests.node.chart import GRACE, REPAIRING
from tests.node.daemons import Daemon

pytestmark = calico.needs("kube-controllers")


class Peer:
    def __init__(self, cluster):
        self._cluster = cluster
        # This gives it its configuration.
        process, _ = calico.kube_controllers(cluster, grace=f"{GRACE}s")
        kill(process)
        self._command, self.daemon = process.args, None

    def start(self, controllers="node,loadbalancer"):
        """As `kubectl set env` would."""
        self.stop()
        env = {
            "DATASTORE_TYPE": "kubernetes",
            "KUBECONFIG": self._cluster.kubeconfig,
            "ENABLED_CONTROLLERS": controllers,
        }
        self.daemon = Daemon("calico-kube-controllers", self._command, env=env)
        self.daemon.log.write_text("")
        self.daemon.start()

    def stop(self):
        if self.daemon:
            self.daemon.stop()

    def set_grace(self, period):
        """It exits to read its configuration again, and its Pod would be restarted."""
        patch = {"spec": {"controllers": {"node": {"leakGracePeriod": period}}}}
        self._cluster.api.patch("KubeControllersConfiguration", "default", patch)
        eventually(lambda: not self.daemon.running, "it to exit")
        self.daemon.start()

    def leaves(self, leaked):
        time.sleep(3 * GRACE)
        self.daemon.check()
        truth.settles(self._cluster, leaked=leaked, timeout=0)


@pytest.fixture
def peer(cluster):
    peer = Peer(cluster)
    yield peer
    peer.stop()


def test_both_collectors_run_together_and_it_leaves_repairs_alone(
    cluster, pods, controller, peer, watchdog
):
    peer.start()
    controller.configure(repair=REPAIRING)
    fillers = pods.fill_the_pool()
    leaked = pods.leak(*fillers[:6])
    live = cluster.addresses()
    pods.fill_the_pool("newcomer")
    truth.settles(cluster)
    with watchdog.allowing_unbooked():
        cluster.erase_ipam()
        truth.settles(cluster)
    peer.leaves(())
    assert controller.released().keys() <= leaked
    assert live.items() <= cluster.addresses().items()
    traffic.flows(cluster)


def test_a_grace_of_zero_turns_its_leak_collection_off_and_back_on(cluster, pods, controller, peer):
    peer.start()
    controller.configure(dryRun=True)
    first, second, _ = pods.start("first", "second", "bystander")
    peer.set_grace("0s")
    leaked = pods.leak(first)
    peer.leaves(leaked)
    controller.configure(dryRun=False)
    controller.releases(dict.fromkeys(leaked, "pod-gone"))

    controller.configure(dryRun=True)
    peer.set_grace(f"{GRACE}s")
    pods.leak(second)
    truth.settles(cluster)
    assert controller.released().keys() == leaked


def test_without_its_node_controller_ipamgc_collects_and_pods_start(
    cluster, pods, controller, peer
):
    peer.start("")
    eventually(lambda: not peer.daemon.running, "an empty list to be fatal")
    assert "Invalid controller" in peer.daemon.log.read_text()

    peer.start("loadbalancer")
    controller.configure(dryRun=True)
    leaked = pods.leak(*pods.start("lost"))
    peer.leaves(leaked)
    controller.configure(dryRun=False)
    controller.releases(dict.fromkeys(leaked, "pod-gone"))
    pods.start("while-it-runs")

    peer.stop()
    pods.delete(*pods.start("while-it-is-stopped"))
    truth.settles(cluster)


def test_it_frees_a_deleted_nodes_addresses_whatever_our_grace(
    cluster, pods, controller, peer, watchdog
):
    peer.start()
    controller.configure(deletedNodeGracePeriod="5m", leakGracePeriod="5m")
    node = cluster.node3
    sandbox = cluster.sandbox_of(*pods.start("runs-on", on=node))
    with watchdog.allowing_unbooked():
        node.cut_off()
        cluster.api.delete("Node", node.name)
        for key in (sandbox.pod, key_of(cluster.calico_pod(node))):
            cluster.api.delete("Pod", key)  # Kubernetes would, within a minute.
        eventually(lambda: sandbox.addresses[0] not in truth.booked(cluster.api), "its release")
        assert node.sandboxes() == [sandbox]
        node.power_off()
    assert controller.released() == {}

"""The simulated kubelet leaves a Pod as the real one does, after each event."""

import itertools

import pytest

from tests.lab import world
from tests.lab.cni import PoolFull
from tests.lab.kubelet import Kubelet
from tests.lab.processes import eventually
from tests.node.pods import ABSENT_POOL, NO_SUCH_POOL, State

TWIN, ELSEWHERE = "default/twin", "simulated"


class Addresses:
    """A CNI that books nothing."""

    def __init__(self):
        self.full, self._numbers = False, itertools.count(1)

    def add(self, *_):
        if self.full:
            raise PoolFull
        return f"192.0.2.{next(self._numbers)}"

    def delete(self, *_):
        pass


@pytest.fixture
def kubelet(cluster):
    # Without a Node, its pods would be collected. One that is never Ready gets no others.
    cluster.api.create(world.node(ELSEWHERE))
    cluster.api.create(world.pod(TWIN, ELSEWHERE))
    yield Kubelet(cluster.api, Addresses())
    cluster.api.delete("Pod", TWIN)
    cluster.api.delete("Node", ELSEWHERE)


def shape(pod):
    """All that does not depend on which address, ID or time it is."""
    state, (container,) = State.of(pod), pod["status"].get("containerStatuses", [{}])
    return {
        "phase": state.phase,
        "given": [value and "set" for value in state[1:4]],
        "agree": state.status_ip == state.annotation_ip,
        "conditions": {c["type"]: c["status"] for c in pod["status"].get("conditions", ())},
        "container": [list(container.get(field, ())) for field in ("state", "lastState")],
        "restarts": container.get("restartCount"),
    }


def alike(cluster, key):
    simulated = shape(cluster.api.get("Pod", TWIN))
    try:
        eventually(lambda: shape(cluster.api.get("Pod", key)) == simulated, timeout=60)
    except AssertionError:
        assert shape(cluster.api.get("Pod", key)) == simulated


def fail_an_add(kubelet):
    kubelet.cni.full = True
    with pytest.raises(PoolFull):
        kubelet.new_sandbox(TWIN, ELSEWHERE)


def test_a_pull_a_start_a_restart_and_a_stale_status(cluster, pods, kubelet, registry):
    registry.stall()
    key = pods.create("real", container=registry.container)
    ip, sandbox = kubelet.add_network(TWIN, ELSEWHERE)
    alike(cluster, key)

    registry.flowing.set()
    kubelet.report_running(TWIN, ip)
    alike(cluster, key)

    cluster.kill_sandbox(key)
    kubelet.end_sandbox(TWIN, ELSEWHERE, sandbox)
    _, sandbox = kubelet.new_sandbox(TWIN, ELSEWHERE)
    alike(cluster, key)

    pods.spoil_next_add(key)
    cluster.kill_sandbox(key)
    kubelet.end_sandbox(TWIN, ELSEWHERE, sandbox)
    fail_an_add(kubelet)
    pods.refused(key, NO_SUCH_POOL)
    alike(cluster, key)


def test_a_failed_first_add(cluster, pods, kubelet):
    key = pods.create("real", annotations=ABSENT_POOL)
    fail_an_add(kubelet)
    alike(cluster, key)


def test_a_lost_sandbox_and_its_successor(cluster, pods, kubelet):
    (key,) = pods.start("real")
    kubelet.new_sandbox(TWIN, ELSEWHERE)
    with cluster.losing_sandboxes(key):
        pods.spoil_next_add(key)
    kubelet.lose_sandbox(TWIN)
    fail_an_add(kubelet)
    pods.refused(key, NO_SUCH_POOL)
    alike(cluster, key)

    cluster.api.patch("Pod", key, {"metadata": {"annotations": dict.fromkeys(ABSENT_POOL)}})
    kubelet.cni.full = False
    kubelet.new_sandbox(TWIN, ELSEWHERE)
    alike(cluster, key)


def test_a_completion(cluster, pods, kubelet):
    key = pods.create("real", restartPolicy="Never", container={"command": ["sleep", "3"]})
    _, sandbox = kubelet.new_sandbox(TWIN, ELSEWHERE)
    kubelet.finish(TWIN, ELSEWHERE, sandbox)
    alike(cluster, key)

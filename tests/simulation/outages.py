"""A node falls silent: what Kubernetes and people then do, and how the node returns."""

import asyncio
from contextlib import asynccontextmanager

from ipamgc.core.model import ObjectKind
from ipamgc.timing import monotonic
from tests.simulation.loop import EPOCH
from tests.simulation.machine import FELIX_RECONNECT_SECONDS
from tests.simulation.truth import FENCES

_MOST_AT_ONCE = 2
_EVICTION_SECONDS = 300


def _healthy_machine(episode):
    machines = [machine for machine in episode.machines.values() if not machine.in_outage]
    spare = len(episode.machines) - len(machines) < _MOST_AT_ONCE
    return episode.chance.choice(machines) if spare else None


def _pods_on(episode, machine):
    return [key for key, pod in episode.workload.pods.items() if pod.record.node == machine.name]


async def _node_controller(episode, machine):
    """Marks the Node, and then evicts its pods. A Job's pod is replaced as soon as it is."""
    chance, workload = episode.chance, episode.workload
    await asyncio.sleep(chance.uniform(40, 50))
    machine.set_ready("Unknown", EPOCH + monotonic())
    await asyncio.sleep(_EVICTION_SECONDS)
    for key in _pods_on(episode, machine):
        # With terminationGracePeriodSeconds 0, every delete is a force delete.
        workload.force(key) if chance.random() < 0.2 else workload.delete(key)
        workload.start()


def _collect_pods(episode, machine):
    """As PodGC does on a node that is declared dead."""
    for key in _pods_on(episode, machine):
        episode.cluster.patch("Pod", key, {"status": {"phase": "Failed"}})
        episode.workload.force(key)


def _taint(machine, *keys):
    taints = [{"key": key, "effect": "NoExecute"} for key in keys]
    machine.cluster.patch("Node", machine.name, {"spec": {"taints": taints}})


async def _fence(episode, machine):
    """The taint counts only on a Node that is not Ready."""
    _taint(machine, episode.chance.choice(FENCES))
    await asyncio.sleep(episode.chance.uniform(1, 20))
    if episode.truth.is_declared_dead(machine.name):
        _collect_pods(episode, machine)


async def _delete_node(episode, machine):
    machine.retired, machine.tunnel = True, None
    episode.cluster.set(ObjectKind.NODE, machine.name, None)
    await asyncio.sleep(episode.chance.uniform(40, 70))
    _collect_pods(episode, machine)


@asynccontextmanager
async def _outage(episode, machine):
    chance, truth = episode.chance, episode.truth
    machine.in_outage = True
    truth.tell(f"{machine.name} falls silent")
    marking = None
    if not chance.happens("no node controller"):
        marking = truth.spawn(_node_controller(episode, machine))
    yield
    if marking:
        marking.cancel()
    truth.tell(f"{machine.name} is back")
    machine.come_back()
    machine.retired = False
    truth.spawn(machine.register())
    await asyncio.sleep(chance.uniform(0, 10))
    if not machine.node.record.ready:
        machine.set_ready("True", machine.clock())
    # Its Lease shows nothing of its pod watch.
    await asyncio.sleep(chance.uniform(30, 600) * chance.happens("stalled kubelet"))
    machine.awake.set()
    await asyncio.sleep(FELIX_RECONNECT_SECONDS)
    _taint(machine)
    machine.in_outage = False


async def _force_pods(episode, machine):
    """Somebody is impatient, and may also want the addresses back."""
    chance = episode.chance
    for key in _pods_on(episode, machine):
        if chance.random() < 0.7:
            episode.workload.force(key)
            # A StatefulSet's pod returns under its name, and a Job's under another.
            episode.workload.start(chance.choice([key, None, None]))
    if chance.random() < 0.6:
        episode.truth.spawn(episode.command("release"))


async def kubelet_down(episode):
    """Felix still hears of every deletion."""
    if machine := _healthy_machine(episode):
        machine.stop_kubelet()
        async with _outage(episode, machine):
            if episode.chance.random() < 0.5:
                await _force_pods(episode, machine)
            await asyncio.sleep(episode.chance.choice([30, 200, 1200]))


async def partition(episode):
    if machine := _healthy_machine(episode):
        chance = episode.chance
        machine.cut_off()
        async with _outage(episode, machine):
            await asyncio.sleep(chance.choice([5, 5, 100]) * chance.random())
            await _force_pods(episode, machine)
            await asyncio.sleep(chance.choice([40, 40, 100, 400, 2000]) * chance.uniform(0.3, 1))


async def partition_after_deletions(episode):
    """The cut comes so soon that Felix may have missed them, though the kubelet renewed since."""
    if machine := _healthy_machine(episode):
        machine.in_outage = True
        machine.awake.clear()
        await _force_pods(episode, machine)
        await asyncio.sleep(episode.chance.uniform(0, 4))
        machine.cut_off()
        async with _outage(episode, machine):
            await asyncio.sleep(episode.chance.uniform(30, 200))


async def fenced_node(episode):
    if machine := _healthy_machine(episode):
        chance = episode.chance
        machine.cut_off()
        async with _outage(episode, machine):
            await asyncio.sleep(chance.uniform(10, 120))
            if not chance.happens("wrong fence"):
                machine.power_off()
            await _fence(episode, machine)
            if chance.random() < 0.2:
                _taint(machine)  # Taken back, while the node is still cut off.
            await _force_pods(episode, machine)
            await asyncio.sleep(chance.choice([60, 300, 1100]))


async def replaced_node(episode):
    """The Node is deleted, Kubernetes deletes its pods, and later a machine takes the name."""
    if machine := _healthy_machine(episode):
        chance = episode.chance
        machine.cut_off()
        async with _outage(episode, machine):
            await _delete_node(episode, machine)
            await asyncio.sleep(chance.uniform(0, 45))
            if not chance.happens("wrong fence"):
                machine.power_off()
            await asyncio.sleep(1)
            if chance.random() < 0.8:
                episode.squat_unseen(*episode.controllers.values(), node=machine.name)
            await asyncio.sleep(chance.choice([1, 20, 80, 80, 400]))


async def lose_for_good(episode, machine):
    """Its leaks can then be collected only because it was declared dead."""
    machine.cut_off()
    machine.power_off()
    await _node_controller(episode, machine)
    await episode.chance.choice([_fence, _delete_node])(episode, machine)
    episode.truth.counts["nodes lost for good"] += 1

"""The faults of an episode. Each is a coroutine, and has ended when it returns."""

import asyncio

from ipamgc.core.model import ObjectKind
from ipamgc.timing import monotonic
from tests.simulation.cluster import IPAM
from tests.simulation.cni import addresses_of, bookings_of, without
from tests.simulation.processes import Command


def _controller(episode):
    return episode.chance.choice(list(episode.controllers.values()))


def _machine(episode):
    return episode.chance.choice(list(episode.machines.values()))


def _feed(episode):
    kind = episode.chance.choice([ObjectKind.POD, ObjectKind.NODE, *IPAM])
    return _controller(episode).store.feeds.get(kind)


def _break_all_watches(episode):
    for process in (*episode.controllers.values(), *episode.commands):
        for feed in process.store.feeds.values():
            feed.expire()


async def stalled_watch(episode):
    if feed := _feed(episode):
        feed.stall(episode.chance.uniform(5, 65))


async def expired_watch(episode):
    if feed := _feed(episode):
        feed.expire()


async def hidden_claim(episode):
    """Shortly before the oldest leak's grace ends, a pod takes it behind a stalled watch."""
    ends = [at + 900 - monotonic() for at, _, _ in episode.leaks()]
    await asyncio.sleep(min((left - 30 for left in ends if 30 < left < 400), default=0))
    episode.squat_unseen(*episode.controllers.values())


async def outage(episode):
    seconds = episode.chance.uniform(5, 60)
    episode.weather.outage_until = monotonic() + seconds
    _break_all_watches(episode)
    await asyncio.sleep(seconds)


async def crash(episode):
    _controller(episode).kill()


async def frozen_process(episode):
    process = _controller(episode)
    if not process.frozen and not process.task.done():
        process.frozen = True
        await asyncio.sleep(episode.chance.uniform(2, 90))
        asyncio.get_running_loop().thaw(process)


async def clock_step(episode):
    stepped = episode.chance.choice([_controller, _machine])(episode)
    stepped.clock_error = episode.chance.choice([0, 1, -1]) * episode.chance.uniform(30, 3600)


async def reboot(episode):
    _machine(episode).lose_sandboxes()


async def kubelet_down(episode):
    machine = _machine(episode)
    machine.awake.clear()
    await asyncio.sleep(episode.chance.choice([30, 200, 1200]))
    machine.awake.set()


async def replaced_node(episode):
    """The Node is deleted, Kubernetes deletes its pods, and later a machine takes the name."""
    machine, cluster, chance = _machine(episode), episode.cluster, episode.chance
    if machine.retired:
        return
    machine.retired, machine.tunnel = True, None
    machine.awake.clear()
    cluster.set(ObjectKind.NODE, machine.name, None)
    await asyncio.sleep(chance.uniform(40, 70))
    for key, pod in list(episode.workload.pods.items()):
        if pod.record.node == machine.name:
            cluster.set(ObjectKind.POD, key, None)
    await asyncio.sleep(chance.uniform(0, 45))
    machine.lose_sandboxes()
    machine.awake.set()
    await asyncio.sleep(1)
    if chance.random() < 0.8:
        episode.squat_unseen(*episode.controllers.values(), node=machine.name)
    await asyncio.sleep(chance.choice([1, 20, 80, 80, 400]))
    machine.retired = False
    await machine.register()


async def wrong_release(episode):
    """Another collector frees an address in use, with or without its handle."""
    cluster, chance = episode.cluster, episode.chance
    blocks = [
        block for block in cluster.items[ObjectKind.BLOCK].values() if block.spec["attributes"]
    ]
    if blocks:
        block = chance.choice(blocks)
        ip, held = chance.choice(list(bookings_of(block).items()))
        if chance.random() < 0.8:
            spec = without(block.spec, [addresses_of(block.spec["cidr"]).index(ip)])
            cluster.replace(ObjectKind.BLOCK, block, spec)
        if chance.random() < 0.7:
            cluster.set(ObjectKind.HANDLE, held["handle_id"], None)


async def lost_ipam(episode):
    episode.cluster.restore({kind: {} for kind in IPAM})


async def restored_ipam(episode):
    snapshot = episode.cluster.snapshot(IPAM)
    await asyncio.sleep(episode.chance.uniform(10, 300))
    episode.truth.tell("IPAM is set back")
    episode.cluster.restore(snapshot)


async def restored_etcd(episode):
    snapshot = episode.cluster.snapshot([*IPAM, ObjectKind.POD])
    await asyncio.sleep(episode.chance.uniform(10, 300))
    episode.truth.tell("IPAM and the Pods are set back")
    episode.restored_at = monotonic()
    episode.cluster.restore(snapshot)
    await outage(episode)


async def command_by_hand(episode):
    name = episode.chance.choice(["release", "release", "repair"])
    episode.commands.append(command := Command(f"{name}-{next(episode.numbers)}", episode))
    await asyncio.wait([command.task])
    episode.commands.remove(command)


async def hurried_clean_up(episode):
    """After a reboot, every ADD is slow, and somebody runs `release` meanwhile."""
    machine = _machine(episode)
    machine.overloaded = True
    machine.lose_sandboxes()
    await asyncio.sleep(episode.chance.uniform(1, 15))
    await command_by_hand(episode)
    machine.overloaded = False


async def edited_configuration(episode):
    edits = [
        {"dryRun": True},
        {"namespaces": ["shop"]},
        {"keep": {"namespaces": ["bank"], "cidrs": ["10.0.0.32/27"]}},
        {"repair": {"enabled": False}},
        {"repair": {"enabled": True, "trustStatus": True}},
        {"leakGracePeriod": "10s"},
        {"deletedNodeGracePeriod": "30m", "leakGracePeriod": "1m"},
        {"limits": {"writesPerSecond": 1}},
    ]
    episode.configure(**episode.chance.choice(edits))
    await asyncio.sleep(episode.chance.uniform(10, 300))
    episode.configure()


WEIGHTS = {
    stalled_watch: 8,
    expired_watch: 4,
    hidden_claim: 4,
    outage: 1,
    crash: 0.3,
    frozen_process: 3,
    clock_step: 2,
    reboot: 0.5,
    kubelet_down: 1,
    replaced_node: 3,
    wrong_release: 4,
    lost_ipam: 0.15,
    restored_ipam: 0.3,
    restored_etcd: 0.3,
    command_by_hand: 1,
    hurried_clean_up: 2,
    edited_configuration: 3,
}


async def make(episode):
    """Until the weather is calm, and then until the last has ended."""
    chance, truth = episode.chance, episode.truth
    # Each episode lacks some kinds altogether, so that the others meet more often.
    weights = [weight * (chance.random() < 0.8) + 1e-9 for weight in WEIGHTS.values()]
    running = []
    await asyncio.sleep(1)
    while not episode.weather.calm:
        (trouble,) = chance.choices(list(WEIGHTS), weights)
        truth.counts["faults"] += 1
        truth.tell(f"fault: {trouble.__name__}")
        running.append(truth.spawn(trouble(episode)))
        await asyncio.sleep(chance.uniform(5, 60))
    await asyncio.wait(running)

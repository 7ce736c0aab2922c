"""The faults of an episode. Each is a coroutine, and has ended when it returns."""

import asyncio

from ipamgc.core.model import ObjectKind
from ipamgc.timing import monotonic
from tests.simulation import outages
from tests.simulation.cluster import IPAM
from tests.simulation.cni import addresses_of, bookings_of, without
from tests.simulation.workload import NAMESPACES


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
    stepped.set_clock(episode.chance.choice([0, 1, -1]) * episode.chance.uniform(30, 3600))


async def reboot(episode):
    _machine(episode).lose_sandboxes()


async def reboot_with_a_wrong_clock(episode):
    """The clock is set back while the new sandboxes start, and their image pulls are slow."""
    machine = _machine(episode)
    machine.slow_registry = True
    machine.lose_sandboxes()
    await asyncio.sleep(3)
    machine.set_clock(episode.chance.uniform(-3600, -120) + min(machine.clock_error, 0) / 2)
    await asyncio.sleep(10)
    machine.slow_registry = False


async def sandboxes_die(episode):
    for worker in _machine(episode).workers.values():
        worker.order("die")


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
    status = episode.status
    leases = {machine: machine.lease() for machine in episode.machines.values()}
    await asyncio.sleep(episode.chance.uniform(10, 300))
    episode.truth.tell("IPAM, the Pods, the Leases and the status are set back")
    episode.status = status
    for machine, lease in leases.items():
        machine.restore_lease(lease)
    episode.cluster.restore(snapshot)
    await outage(episode)


async def command_by_hand(episode):
    await episode.command(episode.chance.choice(["release", "release", "repair"]))


async def release_through_a_proxy(episode):
    """`release --ip`, by a user from whom the pod that has taken the address is hidden."""
    hidden = episode.chance.choice(NAMESPACES)
    addresses = [ip for _, ip, key in episode.leaks() if not key.startswith(hidden)][-3:]
    for ip in addresses:
        episode.workload.squat(ip, f"{hidden}/app-{episode.chance.randrange(40)}")
    await episode.command("release", addresses=addresses, hidden_namespace=hidden)


async def squatter_behind_a_partition(episode):
    """Pods take leaked addresses without IPAM, and then a node is cut off."""
    for _, ip, _ in episode.leaks()[-5:]:
        episode.workload.squat(ip)
    await asyncio.sleep(episode.chance.uniform(10, 30))
    await outages.partition(episode)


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
    reboot_with_a_wrong_clock: 0.3,
    sandboxes_die: 0.3,
    outages.kubelet_down: 0.5,
    outages.partition: 3,
    outages.partition_after_deletions: 1,
    squatter_behind_a_partition: 0.3,
    outages.fenced_node: 1,
    outages.replaced_node: 2,
    wrong_release: 4,
    lost_ipam: 0.15,
    restored_ipam: 0.3,
    restored_etcd: 0.3,
    command_by_hand: 1,
    release_through_a_proxy: 0.5,
    hurried_clean_up: 2,
    edited_configuration: 3,
}


async def make(episode):
    """Until the weather is calm, and then until the last has ended."""
    chance, truth = episode.chance, episode.truth
    # Each episode lacks some kinds altogether, so that the others meet more often.
    weights = [weight * (chance.random() < 0.8) + 1e-9 for weight in WEIGHTS.values()]
    if only := episode.climate.troubles:
        weights = [trouble in only for trouble in WEIGHTS]
    running = []
    await asyncio.sleep(1)
    while not episode.weather.calm:
        (trouble,) = chance.choices(list(WEIGHTS), weights)
        truth.counts["faults"] += 1
        truth.tell(f"fault: {trouble.__name__}")
        running.append(truth.spawn(trouble(episode)))
        await asyncio.sleep(chance.uniform(5, 60))
    await asyncio.wait(running)

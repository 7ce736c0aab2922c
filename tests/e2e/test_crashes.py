"""Death after each write of each action, and writes whose replies are lost."""

import asyncio
import itertools

import pytest

from ipamgc.core.catalogue import CATALOGUE
from ipamgc.core.findings import Finding
from ipamgc.engine.executor import unit_key
from tests.lab import proxy as faults
from tests.lab import world
from tests.lab.checker import Ipam
from tests.lab.cluster import DATASTORES
from tests.lab.in_process import InProcess
from tests.lab.processes import eventually, kill
from tests.lab.product import QUICK
from tests.lab.world import World
from tests.support import LEAK, LIVE, leaky_world, settles, surveyed

REPAIRING = {**QUICK, "repair": {"enabled": True, "gracePeriod": "100ms"}}


@pytest.fixture(params=DATASTORES)
def schema(request):
    return request.param


# Each adds a fault in block 10.0.n.0/26, and returns the addresses that must be booked in the end.


def dual_stack_leak(state, n):
    state.pool(f"six-{n}", f"fd00:{n}::/64")
    state.block(f"fd00:{n}::/122", "n1")
    state.block(f"10.0.{n}.0/26", "n1")
    state.running(f"shop/live-{n}", f"10.0.{n}.0")
    for ip in (f"10.0.{n}.1", f"fd00:{n}::1"):
        state.booked(f"shop/gone-{n}", ip)
    return [f"10.0.{n}.0"]


def deleted_node(state, n):
    state.block(f"10.0.{n}.0/26", f"gone-{n}")
    state.tunnel(f"10.0.{n}.0", f"gone-{n}")
    return []


def spare_block(state, n):
    state.block(f"10.0.{n}.0/26", "n1")
    return []


def last_address_of_an_ownerless_block(state, n):
    state.block(f"10.0.{n}.0/26", None)
    state.booked(f"shop/gone-{n}", f"10.0.{n}.1")
    return []


def stale_affinity(state, n):
    state.add(world.affinity(f"10.0.{n}.0/26", "n1"))
    return []


def orphan_handle(state, n):
    state.handle(f"orphan-{n}", block={"10.0.0.0/26": 1})
    return []


def lost_block(state, n):
    key, ip = f"shop/db-{n}", f"10.0.{n}.40"
    state.pod(key, ips=[ip], annotations=world.cni_annotations([ip], world.sandbox(key)))
    return [ip]


def lost_booking(state, n):
    state.block(f"10.0.{n}.0/26", "n1")
    return lost_block(state, n)


def booking_of_another_pod(state, n):
    held = lost_booking(state, n)
    state.booked(f"shop/gone-{n}", held[0])
    return held


def lost_handle(state, n):
    held = lost_booking(state, n)
    state.booked(f"shop/db-{n}", held[0], handle_object=False)
    return held


FAULTS = [
    dual_stack_leak,
    deleted_node,
    spare_block,
    last_address_of_an_ownerless_block,
    stale_affinity,
    orphan_handle,
    lost_block,
    lost_booking,
    booking_of_another_pod,
    lost_handle,
]


def plant(lab, build, n):
    state = World(bare=True)
    held = build(state, n)
    lab.plant(body for body in state if body is not state.info)
    return held


def is_in_order(lab, held):
    ipam = Ipam(lab.api)
    in_use = {world.name_of(ip.rpartition(".")[0] + ".0/26") for ip in held}
    return (
        ipam.allocations.keys() == set(held)
        and not ipam.problems()
        and {name for name in ipam.blocks if name.startswith("10-")} == in_use
        and all(a["spec"]["state"] == "confirmed" for a in ipam.affinities.values())
        and not any("gone" in a["secondary"].get("pod", "") for a, _ in ipam.allocations.values())
    )


async def test_the_faults_here_call_for_every_action():
    state = World()
    for n, build in enumerate(FAULTS, 1):
        build(state, n)

    def actions(findings):
        return {unit_key(finding)[0] for finding in findings if finding.traits.remedy}

    possible = (Finding(kind=kind, reason=reason, name="") for kind, reason in CATALOGUE)
    assert actions(entry.finding for entry in (await surveyed(state)).ledger) == actions(possible)


def dies_after_each_write(lab, proxy, build, start):
    lab.plant(World())
    running, held = [start()], [LIVE]
    die = faults.after(lambda: kill(running[-1]))
    try:
        # Each round dies one write later, until there is no such write.
        for survived in itertools.count():
            rule = proxy.on(faults.WRITES, faults.IPAM, die, skip=survived, times=1)
            held.extend(plant(lab, build, survived + 1))
            eventually(lambda rule=rule: is_in_order(lab, held) or rule.hits, "the writes")
            if not rule.hits:
                break
            running[-1].wait()
            running.append(start())
            eventually(lambda: is_in_order(lab, held), f"the rest after write {survived + 1}")
    finally:
        kill(running[-1])
    assert survived == len(running) - 1 >= 1


@pytest.mark.parametrize("build", FAULTS)
def test_the_engine_dies_after_each_write_and_the_next_one_finishes(lab, proxy, build):
    spec = REPAIRING | {"dryRun": False}
    dies_after_each_write(lab, proxy, build, lambda: InProcess(lab, proxy, spec))


def test_the_process_is_killed_after_each_write_and_the_next_one_finishes(lab, proxy, start):
    lab.configure(**REPAIRING, dryRun=False)
    dies_after_each_write(lab, proxy, deleted_node, lambda: start().process)


@pytest.mark.parametrize("loss", [faults.lose_reply, faults.drop_connection])
def test_every_reply_is_lost(lab, proxy, start, loss):
    lab.plant(World())
    lab.configure(**REPAIRING, dryRun=False)
    builds = [dual_stack_leak, deleted_node, stale_affinity, lost_block, booking_of_another_pod]
    held = [LIVE, *(ip for n, build in enumerate(builds, 1) for ip in plant(lab, build, n))]
    rule = proxy.on(faults.WRITES, faults.IPAM, loss)
    start()
    eventually(lambda: is_in_order(lab, held), "the writes", timeout=150)
    assert rule.hits >= 2 * len(builds)


def test_after_a_lost_block_reply_nothing_is_subtracted_from_the_handle(lab, proxy, start):
    lab.plant(leaky_world())
    lab.configure(
        dryRun=False,
        leakGracePeriod="100ms",
        sync={"minInterval": "100ms", "fullScanInterval": "1s"},
    )
    proxy.on("update", "ipamblocks", faults.lose_reply)
    controller = start()
    (line,) = eventually(lambda: controller.logged("release unconfirmed: no reply"))
    controller.passes()
    assert line["ip"] == LEAK
    assert [call.resource for call in proxy.ipam_writes] == ["ipamblocks"]
    lab.configure(orphanGracePeriod="100ms", unsafeShortGrace=True)
    settles(lab, [LIVE])


def test_every_write_is_journalled_before_and_after_with_its_former_value(lab, proxy, start):
    lab.plant(World())
    plant(lab, deleted_node, 1)
    controller = start()
    eventually(lambda: is_in_order(lab, [LIVE]))
    controller.passes(1)
    lines = [line for line in controller.logged() if line["event"] in ("writing", "written")]
    assert [(line["event"], line["verb"], line["resource"]) for line in lines] == [
        (event, call.verb, call.resource)
        for call in proxy.ipam_writes
        for event in ("writing", "written")
    ]
    block, handle, affinity = (line["former"] for line in lines[:6:2])
    assert block["allocations"]["0"]["handle_id"] == "vxlan-tunnel-addr-" + lab.calico_name(
        "gone-1"
    )
    assert (handle["block"], affinity["state"]) == ({"10.0.1.0/26": 1}, "confirmed")


@pytest.mark.parametrize("dies", [False, True])
def test_a_live_blocks_affinity_does_not_stay_marked(lab, proxy, start, dies):
    state = World()
    state.block("10.0.1.0/26", "n1")
    lab.plant(state)

    def allocate():
        lab.plant([state.running("shop/new", "10.0.1.0"), *state.of_kind("IPAMHandle")])
        live = lab.api.get("IPAMBlock", "10-0-1-0-26")
        lab.api.update({**live, "spec": state.of_kind("IPAMBlock")[-1]["spec"]})
        if dies:
            kill(first.process)

    async def allocate_and_fail(proxy, call):
        await asyncio.to_thread(allocate)
        return await faults.answer(500)(proxy, call)

    rule = proxy.on("delete", "ipamblocks", allocate_and_fail, times=1)
    first = start(wait=False)
    eventually(lambda: rule.hits)
    if dies:
        first.process.wait()
        assert lab.api.get("BlockAffinity", "n1-10-0-1-0-26")["spec"]["state"] == "pendingDeletion"
        start()
    eventually(lambda: is_in_order(lab, [LIVE, "10.0.1.0"]), "the affinity to be confirmed")

"""Death after each write of each routine, and writes whose replies are lost."""

import pytest

from tests.lab import proxy as faults
from tests.lab import world
from tests.lab.processes import eventually, kill
from tests.lab.world import World
from tests.support import LEAK, LIVE, leaky_world, settles


def dual_stack_leak():
    state = leaky_world()
    state.pool("six", "fd00::/64")
    state.block("fd00::/122", "n1")
    state.booked("shop/gone", "fd00::1")
    return state


def deleted_node():
    state = World()
    state.block("10.0.1.0/26", "gone")
    state.tunnel("10.0.1.0", "gone")
    return state


def last_address_of_an_ownerless_block():
    state = World()
    state.block("10.0.1.0/26", None)
    state.booked("shop/gone", "10.0.1.1")
    return state


def stale_affinity():
    state = World()
    state.add(world.affinity("10.0.1.0/26", "n1"))
    return state


def orphan_handle():
    state = World()
    state.handle("orphan", block={"10.0.0.0/26": 1})
    return state


# Each routine with its number of writes. A deleted node's last three are the empty-block routine.
ROUTINES = {
    dual_stack_leak: 4,
    deleted_node: 5,
    last_address_of_an_ownerless_block: 2,
    stale_affinity: 2,
    orphan_handle: 1,
}
CRASHES = [(build, write) for build, writes in ROUTINES.items() for write in range(writes)]


def all_collected(lab):
    settles(lab, [LIVE])
    eventually(lambda: lab.api.names("IPAMBlock") <= {"10-0-0-0-26", "fd00---122"}, "blocks to go")
    settles(lab, [LIVE])


@pytest.mark.parametrize(("build", "write"), CRASHES)
def test_the_process_dies_after_a_write_and_the_next_one_finishes(lab, proxy, start, build, write):
    lab.plant(build())
    first = start(wait=False)
    proxy.on(
        faults.WRITES, faults.IPAM, faults.after(lambda: kill(first.process)), skip=write, times=1
    )
    eventually(lambda: first.process.poll() is not None, f"write number {write + 1}")
    start()
    all_collected(lab)


@pytest.mark.parametrize("loss", [faults.lose_reply, faults.drop_connection])
@pytest.mark.parametrize("build", [dual_stack_leak, deleted_node, stale_affinity])
def test_every_reply_is_lost(lab, proxy, start, build, loss):
    lab.plant(build())
    rule = proxy.on(faults.WRITES, faults.IPAM, loss)
    start()
    all_collected(lab)
    assert rule.hits >= 2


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
    all_collected(lab)

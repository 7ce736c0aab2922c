"""What is freed on a node that is cut off, and what stays for a block that is lost."""

import pytest

from ipamgc.cache.changes import Changes, Observer
from ipamgc.core.addresses import parse_address
from ipamgc.core.verdicts import Judge
from tests.lab.world import World
from tests.support import LEAK, cache_of, findings, leaky_world, verdicts

HELD, GONE = ("keep", "node-unreachable", 17), ("leak", "pod-gone", 8)
OUT_OF_SERVICE = "node.kubernetes.io/out-of-service"


@pytest.mark.parametrize(
    ("ready", "taint", "verdict"),
    [
        (True, None, GONE),
        (False, None, HELD),
        ("Unknown", None, HELD),
        ("Unknown", "node.kubernetes.io/unreachable", HELD),
        ("Unknown", OUT_OF_SERVICE, GONE),
        ("Unknown", "node.cloudprovider.kubernetes.io/shutdown", GONE),
    ],
)
async def test_a_leak_is_held_until_its_node_is_ready_or_fenced(ready, taint, verdict):
    world = leaky_world()
    taints = [{"key": taint, "effect": "NoExecute"}] if taint else []
    world.node("n1", ready=ready)["spec"] = {"taints": taints}
    assert verdicts(world)[LEAK] == verdict
    assert bool(await findings(world, "held-address")) == (verdict == HELD)
    assert bool(await findings(world, "leaked-address")) == (verdict == GONE)


@pytest.mark.parametrize(
    ("lender", "borrower", "verdict"), [(False, True, GONE), (True, False, HELD)]
)
def test_a_borrowed_address_goes_by_the_node_that_ran_its_pod(lender, borrower, verdict):
    world = World()
    world.node("n1", ready=lender)
    world.node("n2", ready=borrower)
    world.booked("shop/gone", LEAK, "n2")
    assert verdicts(world)[LEAK] == verdict


def test_deleting_the_node_ends_the_hold():
    world = World()
    world.booked("shop/gone", LEAK, "n2")
    assert verdicts(world)[LEAK] == GONE


@pytest.mark.parametrize(("ready", "verdict"), [(True, GONE), ("Unknown", HELD)])
def test_a_hold_outlasts_the_allocation_that_another_collector_frees(ready, verdict):
    world = World()
    world.node("n2", ready=ready)
    world.booked("shop/forced", LEAK, "n2")
    changes = Changes(Observer())
    cache_of(world, changes.cache)
    changes.take()
    for later in (World(), leaky_world()):
        cache_of(later.of_kind("IPAMBlock"), changes.cache)
    judge = Judge(changes.cache)
    assert judge.verdict(*judge.bookings_at(parse_address(LEAK))).reason == verdict[1]


@pytest.mark.parametrize("pods_live", [True, False])
async def test_the_affinity_of_a_lost_block_stays_while_pods_live_in_it(pods_live):
    world = World()
    world.block("10.0.1.0/26", "n1")
    world.remove("IPAMBlock", "10-0-1-0-26")
    if pods_live:
        world.pod("shop/db", ips=["10.0.1.5"])
    assert bool(await findings(world, "stale-affinity")) != pods_live

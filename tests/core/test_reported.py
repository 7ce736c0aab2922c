"""Findings that are reported only, and the figures behind them."""

import pytest

from ipamgc.core.diagnosis import Relief, diagnose
from tests.lab.world import ANNOTATION, World, calico, rfc3339
from tests.support import findings, leaky_world, surveyed


async def test_a_healthy_cluster_has_no_findings():
    assert len((await surveyed(World())).ledger) == 0


async def test_a_claimed_address_that_is_not_booked_is_reported_inside_pools_only():
    world = World()
    for number, ip in enumerate(["10.0.0.9", "10.0.7.1", "172.16.0.1"]):
        world.pod(f"a/p{number}", ips=[ip])
    world.pod("a/ending", ips=["10.0.0.10"])["metadata"]["deletionTimestamp"] = rfc3339()
    expected = {"10.0.0.9": "free-in-block", "10.0.7.1": "no-block"}
    assert await findings(world, "unallocated-address") == expected


@pytest.mark.parametrize(
    ("pods", "duplicate"),
    [
        (["launcher-one"], False),
        (["launcher-one", "target"], False),
        (["virt-launcher-one-x7k2p"], False),
        (["launcher-one", "nginx"], True),
        (["launcher-one", "target", "nginx"], True),
        (["nginx"], True),
    ],
)
async def test_two_owners_are_a_duplicate_unless_they_are_a_vm_s_migration(pods, duplicate):
    world = World()
    world.pod("a/twin", ips=["10.0.0.0"])
    world.vm("vms/one", "10.0.0.1")
    target = {"namespace": "vms", "pod": "target", "node": "n2"}
    world.of_kind("IPAMBlock")[0]["spec"]["attributes"][-1]["alternateOwnerAttrs"] = target
    for name in pods:
        world.pod(f"vms/{name}", "n2" if name == "target" else "n1", ips=["10.0.0.1"])
    found = await findings(world, "duplicate-address")
    assert set(found) == {"10.0.0.0", *["10.0.0.1"] * duplicate}


async def test_a_missing_handle_is_reported_but_not_for_windows():
    world = World()
    world.allocate("10.0.0.1", "manual", handle_object=False)
    world.allocate("10.0.0.2", "windows-reserved-ipam-handle", handle_object=False)
    assert set(await findings(world, "missing-handle")) == {"10.0.0.1"}


async def test_an_address_used_on_another_node_is_a_mismatch_and_a_borrowed_one_is_not():
    world = World()
    world.running("a/borrower", "10.0.0.1", "n2")
    world.running("a/moved", "10.0.0.2")["spec"]["nodeName"] = "n2"
    assert set(await findings(world, "node-mismatch")) == {"10.0.0.2"}


async def test_a_booking_that_names_another_pod_than_its_holder_is_a_mismatch():
    world = World()
    for last, name in enumerate(["gone", "ending", "done"], 1):
        world.booked(f"a/{name}", f"10.0.0.{last}")
        world.pod(f"b/p{last}", ips=[f"10.0.0.{last}"])
    world.pod("a/ending", ips=["10.0.0.2"])["metadata"]["deletionTimestamp"] = rfc3339()
    blanked = {ANNOTATION + "podIPs": "", ANNOTATION + "containerID": "x"}
    world.pod("b/p3", ips=["10.0.0.3"], annotations=blanked)
    (found,) = (entry.finding for entry in (await surveyed(world)).ledger)
    assert (found.kind, found.pod, found.displaced) == ("owner-mismatch", "b/p1", "a/gone")


async def test_a_pod_and_a_tunnel_that_hold_each_other_s_bookings_are_mismatches():
    world = World()
    world.booked("a/gone", "10.0.0.1")
    world.node("n1", annotations={"projectcalico.org/IPv4VXLANTunnelAddr": "10.0.0.1"})
    world.tunnel("10.0.0.2", "n1")
    world.pod("a/holder", ips=["10.0.0.2"])
    expected = {"10.0.0.1": "booked-to-other-pod", "10.0.0.2": "booked-to-tunnel"}
    assert await findings(world, "owner-mismatch") == expected


async def test_outside_every_pool_only_primary_addresses_are_duplicates():
    world = World()
    secondary = {"k8s.v1.cni.cncf.io/network-status": '[{"ips": ["192.168.0.1"]}]'}
    for name in ("a/one", "a/two"):
        world.pod(name, ips=["172.16.0.1"], annotations=secondary)
    assert await findings(world, "duplicate-address") == {"172.16.0.1": "several-owners"}


async def test_invalid_pools_say_why():
    world = World()
    world.pool("inner", "10.0.9.0/24")
    world.pool("narrow", "10.1.0.0/28")
    world.pool("picky", "10.2.0.0/24", nodeSelector="a ==")
    world.pool("junk", "ten")
    assert await findings(world, "invalid-pool") == {
        "pool": "overlap",
        "inner": "overlap",
        "narrow": "block-size",
        "picky": "selector",
        "junk": "unreadable",
    }


@pytest.mark.parametrize(
    ("state", "cordoned", "reason"),
    [(True, False, "no-matching-pool"), (True, True, None), (False, False, None)],
)
async def test_only_a_node_that_takes_pods_is_starved(state, cordoned, reason):
    world = World()
    world.namespace("shop")
    world.pool("pool", "10.0.0.0/16", nodeSelector="has(zone)")
    world.node("n1", ready=state)["spec"] = {"unschedulable": cordoned}
    assert (await findings(world, "cannot-allocate")).get("n1") == reason


@pytest.mark.parametrize(
    ("state", "reason"), [("pendingDeletion", "left-marked"), ("pending", "left-pending")]
)
async def test_an_unconfirmed_affinity_is_reported_unless_its_block_is_to_go(state, reason):
    world = World()
    world.block("10.0.1.0/26", "n1")
    for affinity in world.of_kind("BlockAffinity"):
        affinity["spec"]["state"] = state
    assert await findings(world, "stale-affinity") == {"n1-10-0-0-0-26": reason}


async def test_invalid_blocks_say_why():
    world = World()
    world.block("10.0.0.0/24", "n1")
    world.block("10.0.5.0/26", "n1")["spec"]["cidr"] = "ten"
    expected = {"10-0-0-0-24": "overlap", "10-0-0-0-26": "overlap", "10-0-5-0-26": "malformed"}
    assert await findings(world, "invalid-block") == expected


@pytest.mark.parametrize(
    ("blocks", "configured", "reason"),
    [(15, 0, None), (16, 0, "near-limit"), (20, 0, "at-limit"), (20, 40, None), (2, 2, "at-limit")],
)
async def test_a_node_is_warned_of_the_block_limit(blocks, configured, reason):
    world = World()
    world.settings(maxBlocksPerHost=configured)
    world.pool("six", "fd00::/64")
    world.block("fd00::/122", "n1")
    for third in range(1, blocks):
        world.block(f"10.0.{third}.0/26", "n1")
    assert (await findings(world, "block-limit")).get("n1/IPv4") == reason


def small_pool(reserved, used):
    world = World(bare=True)
    world.node("n1")
    world.pool("small", "10.1.0.0/29", blockSize=30)
    world.block("10.1.0.0/30", "n1")
    for last in range(used):
        world.running(f"a/p{last}", f"10.1.0.{last}")
    for number, cidr in enumerate(reserved):
        world.add(calico("IPReservation", f"r{number}", reservedCIDRs=[cidr]))
    return world


@pytest.mark.parametrize(
    ("reserved", "used", "free", "free_blocks", "reason"),
    [
        ([], 4, 4, 1, None),
        (["10.1.0.4/31"], 4, 2, 1, None),
        (["10.1.0.4/30"], 3, 1, 0, "no-free-block"),
        (["10.1.0.4/31", "10.1.0.6/31", "10.1.0.5"], 4, 0, 0, "no-free-address"),
        (["10.1.0.4/30", "10.1.0.0/31"], 1, 2, 0, "no-free-block"),
        (["10.0.0.0/8"], 2, 0, 0, "no-free-address"),
    ],
)
async def test_exhaustion_counts_each_reserved_address_once(
    reserved, used, free, free_blocks, reason
):
    world = small_pool(reserved, used)
    (use,) = (await surveyed(world)).uses
    assert (use.free, use.free_blocks) == (free, free_blocks)
    assert (await findings(world, "pool-exhausted")).get("small") == reason


async def test_a_block_counts_for_its_pool_or_for_none():
    world = World()
    world.block("10.9.0.0/26", "n1")
    world.running("a/b", "10.9.0.1", "n2")
    uses = {
        use.pool and use.pool.name: (use.allocated, use.borrowed)
        for use in (await surveyed(world)).uses
    }
    assert uses == {"pool": (1, 0), None: (1, 1)}


def storm():
    world = World()
    world.pod("a/stuck")
    for last in range(1, 9):
        world.booked("a/stuck", f"10.0.0.{last}", box=str(last), age=20 - last)
    return world


def at_limit():
    world = leaky_world()
    world.settings(maxBlocksPerHost=1)
    return world


def full_of_leaks():
    world = small_pool(["10.1.0.4/30"], 3)
    world.booked("a/gone", "10.1.0.3")
    return world


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (World, "healthy"),
        (leaky_world, "leaks"),
        (full_of_leaks, "leaks"),
        (storm, "retry-storm"),
        (at_limit, "block-limit"),
        (lambda: small_pool(["10.1.0.4/30"], 3), "no-free-blocks"),
        (lambda: small_pool(["10.1.0.4/30"], 4), "capacity"),
    ],
)
async def test_the_diagnosis_names_the_cause(build, cause):
    surveyor = await surveyed(build())
    assert (
        diagnose([entry.finding for entry in surveyor.ledger], surveyor.uses, Relief(), []).cause
        == cause
    )

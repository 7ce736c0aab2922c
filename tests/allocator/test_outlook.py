"""What the survey makes of the model's answers."""

import time

import pytest
from msgspec.structs import replace

from ipamgc.cache.changes import Dirty
from ipamgc.core import shortages
from ipamgc.core.model import Installation, Pool
from ipamgc.core.selectors import MOST_POOLS
from ipamgc.engine import outlook as outlook_module
from ipamgc.engine.outlook import Outlook
from tests.lab import world
from tests.support import cache_of

VXLAN = {"vxlanMode": "Always"}


async def look(outlook, kind, *, everything=True):
    found = await outlook.look(Dirty(everything), {}, ())
    return [finding for finding in found if finding.kind == kind]


async def reasons(state, kind):
    return [finding.reason for finding in await look(Outlook(cache_of(state)), kind)]


def calico_node(*, age=9000, ready=True, tunnel=None, **pool):
    """Node n1, at 192.0.2.1, and pool `p`, which is one block."""
    state = world.World(bare=True)
    state.namespace("app")
    state.pool("p", "10.1.0.0/30", **{"blockSize": 30} | pool)
    annotations = {"projectcalico.org/IPv4Address": "192.0.2.1/24"}
    annotations |= {f"projectcalico.org/IPv4{tunnel}TunnelAddr": "10.1.0.0"} if tunnel else {}
    node = state.node("n1", annotations=annotations, ready=ready)
    node["metadata"]["creationTimestamp"] = world.rfc3339(age)
    return state


def used(state, addresses=1):
    state.block("10.1.0.0/30", "n1")
    for host in range(addresses):
        state.running(f"app/p{host}", f"10.1.0.{host}")
    return state


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (calico_node(), None),
        (calico_node(**VXLAN), "not-assigned"),
        (calico_node(**VXLAN, assignmentMode="Manual"), "not-assigned"),
        (calico_node(**VXLAN, tunnel="VXLAN"), None),
        (calico_node(**VXLAN, tunnel="IPIP"), "not-assigned"),
        (calico_node(ipipMode="CrossSubnet"), "not-assigned"),
        (calico_node(**VXLAN, ready=False), None),
        (calico_node(**VXLAN, nodeSelector="!all()"), None),
        (calico_node(**VXLAN, disabled=True), None),
        (calico_node(**VXLAN, allowedUses=["Workload"]), "no-matching-pool"),
        (used(calico_node(**VXLAN, nodeSelector="!all()")), "no-matching-pool"),
        (used(calico_node(**VXLAN, disabled=True)), "no-enabled-pool"),
        (used(calico_node(**VXLAN), 4), "no-free-address"),
    ],
)
async def test_a_missing_tunnel_address(state, reason):
    assert await reasons(state, "no-tunnel-address") == ([reason] if reason else [])


async def test_a_new_node_is_asked_about_again_though_nothing_changes(monkeypatch):
    outlook = Outlook(cache_of(calico_node(**VXLAN, age=0)))
    assert not await look(outlook, "no-tunnel-address")
    later = time.time() + shortages.STARTING_SECONDS + 1
    monkeypatch.setattr(outlook_module, "wall_clock", lambda: later)
    (found,) = await look(outlook, "no-tunnel-address", everything=False)
    assert found.detail == "node n1 has no VXLAN address: pool p would give it one"


@pytest.mark.parametrize(
    ("cidr", "spec", "reason"),
    [
        ("192.0.2.0/24", {}, "node-address"),
        ("192.0.2.0/24", {"disabled": True}, None),
        ("192.0.2.0/26", {"allowedUses": ["LoadBalancer"]}, "node-address"),
        ("192.0.2.64/26", {"allowedUses": ["LoadBalancer"]}, None),
        ("10.96.1.0/24", {}, "service-range"),
        ("10.64.0.0/10", {}, "service-range"),
        ("10.112.0.0/12", {}, None),
    ],
)
async def test_a_pool_that_overlaps_another_network(cidr, spec, reason):
    state = calico_node()
    state.pool("other", cidr, **spec)
    outlook = Outlook(cache := cache_of(state))
    await look(outlook, "pool-overlap")
    cache.installation = Installation(service_cidrs=("10.96.0.0/12", "fd00::/108", "nonsense"))
    found = await look(outlook, "pool-overlap", everything=False)
    assert [(f.pool, f.reason) for f in found] == ([("other", reason)] if reason else [])


@pytest.mark.parametrize(
    ("holder", "age", "waits"),
    [("app/new", 0, False), ("app/new", 9000, True), ("app/other", 0, True), (None, 0, True)],
)
async def test_an_annotation_is_an_address_only_if_it_was_booked_for_this_pod(holder, age, waits):
    state = used(calico_node())
    if holder:
        state.booked(holder, "10.1.0.1", age=age)
    state.pod("app/plain")
    state.pod("app/new", annotations=world.cni_annotations(["10.1.0.1"], world.sandbox("app/new")))
    state.of_kind("IPPool")[0]["spec"]["disabled"] = True
    outlook = Outlook(cache_of(state))
    found = await outlook.look(Dirty(everything=True), {}, ())
    assert [f.pod for f in found if f.pod] == ["app/new"] * waits + ["app/plain"]
    assert outlook.served == ["app/new"] * (not waits)


async def test_a_node_of_another_network_and_its_pods_are_not_refused():
    state = calico_node(**VXLAN, allowedUses=["Tunnel"])
    state.pod("app/new")
    outlook = Outlook(cache := cache_of(state))
    assert len(await look(outlook, "cannot-allocate")) == 2
    cache.node_table.put(replace(cache.node("n1"), other_network=True))
    assert await outlook.look(Dirty(everything=True), {}, ()) == []
    assert outlook.served == []


async def test_past_the_limit_on_pools_nothing_is_guessed():
    state = calico_node(disabled=True)
    state.pod("app/new")
    outlook = Outlook(cache := cache_of(state))
    cache.pool_table.put_all([Pool(f"pool-{n}") for n in range(MOST_POOLS)])
    (found,) = await outlook.look(Dirty(everything=True), {}, ())
    assert found.detail == "there are 10,001 pools, and ipamgc models at most 10,000"
    assert [why.unseen for why in outlook.unanswered] == [
        "the IPPools, of which there are more than 10,000"
    ]

import random

import pytest

from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.core.model import Node
from ipamgc.engine.state import PassResult, State
from ipamgc.operator.metrics import families
from ipamgc.telemetry.metrics import OTHER, top
from tests.lab.world import World, rfc3339
from tests.support import surveyed


def series_of(result):
    return {
        family.name.removeprefix("ipamgc_"): {
            (*s.labels.values(),): s.value for s in family.samples
        }
        for family in families(State(result=result))
    }


async def test_findings_are_counted_where_they_lie():
    result = PassResult()
    for kind, more in [
        (Kind.LEAKED_ADDRESS, {"pod": "shop/a"}),
        (Kind.LEAKED_ADDRESS, {}),
        (Kind.EMPTY_BLOCK, {}),
        (Kind.UNALLOCATED_ADDRESS, {"pool": "p"}),
        (Kind.CANNOT_ALLOCATE, {"pod": "shop/b", "pool": "p"}),
        (Kind.CANNOT_ALLOCATE, {"pools": ("a", "b", "c", "d")}),
        (Kind.BLOCK_LIMIT, {}),
        (Kind.HELD_ADDRESS, {"pod": "shop/c", "nodes_to_hear": (Node("silent"), Node("n"))}),
    ]:
        result.add(Finding(kind=kind, reason="r", name="x", node="n", **more))
    wanted = {
        "leaked_addresses_by_namespace": {("shop",): 1, ("",): 1},
        "leaked_addresses_by_node": {("n",): 2},
        "unbooked_addresses": {("p", "n"): 1},
        "cannot_allocate_pods": {("r", "p", "n"): 1},
        "cannot_allocate_pods_by_namespace": {("r", "shop"): 1},
        "cannot_allocate_nodes": {("r", "a,b,c", "n"): 1},
        "faults": {("block-limit", "r", "none", "n"): 1},
        "held_addresses": {("silent",): 1},
    }
    assert {name: series_of(result)[name] for name in wanted} == wanted
    assert [finding.pod for finding in result.refused_pods] == ["shop/b"]


def test_the_top_is_bounded_keeps_sums_and_hides_no_rare_reason():
    counts = {("common", f"n{i}"): random.Random(i).randint(2, 50) for i in range(5000)}
    counts["rare", "n1"] = 1
    kept = top(counts, 20, for_each=1)
    assert (len(kept), sum(kept.values()), kept["rare", "n1"]) == (22, sum(counts.values()), 1)
    assert {n for labels, n in kept.items() if labels[1] != OTHER} == {1, 50}
    assert top(dict(reversed(counts.items())), 20, for_each=1) == kept


ZONE = {"nodeSelector": "zone == 'a'"}
MANUAL, BALANCERS = {"assignmentMode": "Manual"}, {"allowedUses": ["LoadBalancer"]}


@pytest.mark.parametrize(
    ("full", "other", "serves", "fallback"),
    [
        ({}, {}, True, 8),
        (ZONE, {"nodeSelector": "all()"}, True, 8),
        (ZONE, ZONE, True, 8),
        ({}, ZONE, True, 0),
        ({}, {"namespaceSelector": "has(a)"}, True, 0),
        ({}, {"cidr": "fd00::/125", "blockSize": 125}, True, 0),
        ({}, MANUAL, True, 0),
        ({}, {"disabled": True}, True, 0),
        ({}, BALANCERS, True, 0),
        (MANUAL, {}, True, 0),
        (BALANCERS, {}, False, 0),
        ({"disabled": True}, {}, False, 0),
        ({"deleting": True}, {}, False, 0),
    ],
)
async def test_a_pool_falls_back_only_on_those_that_take_its_pods(full, other, serves, fallback):
    state = World(bare=True)
    pool = state.pool("full", "10.0.0.0/24", **full)
    state.pool("other", **{"cidr": "10.0.1.0/29", "blockSize": 29} | other)
    if pool["spec"].pop("deleting", False):
        pool["metadata"]["deletionTimestamp"] = rfc3339()
    series = series_of(PassResult(uses=(await surveyed(state)).uses))
    assert series["pool_serves_pods"]["full",] == serves
    assert series["pool_fallback_addresses"]["full",] == fallback

import random

import pytest
from ipamgc.telemetry.pool_metrics import pool_rows
from ipamgc.telemetry.tally import OTHER, Tally, top

from ipamgc.core.addresses import parse_cidr
from ipamgc.core.allocator import PoolUse
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.core.model import Pool


def test_findings_are_counted_where_they_lie():
    tally = Tally()
    for kind, more in [
        (Kind.LEAKED_ADDRESS, {"pod": "shop/a"}),
        (Kind.LEAKED_ADDRESS, {}),
        (Kind.EMPTY_BLOCK, {}),
        (Kind.UNALLOCATED_ADDRESS, {"pool": "p"}),
        (Kind.CANNOT_ALLOCATE, {"pod": "shop/b", "pool": "p"}),
        (Kind.CANNOT_ALLOCATE, {"pools": ("a", "b", "c", "d")}),
        (Kind.BLOCK_LIMIT, {}),
    ]:
        tally.add(Finding(kind=kind, reason="r", name="x", node="n", **more))
    assert tally.leaks_by_namespace == {("shop",): 1, ("",): 1}
    assert (tally.leaks_by_node, tally.unbooked) == ({("n",): 2}, {("p", "n"): 1})
    assert (tally.refused_pods, tally.starved_nodes) == (
        {("r", "p", "n"): 1},
        {("r", "a,b,c", "n"): 1},
    )
    assert tally.faults == {("block-limit", "r", "none", "n"): 1}
    assert [finding.pod for finding in tally.waiting] == ["shop/b"]


def test_the_top_is_bounded_keeps_sums_and_hides_no_rare_reason():
    counts = {("common", f"n{i}"): random.Random(i).randint(2, 50) for i in range(5000)}
    counts["rare", "n1"] = 1
    kept = top(counts, 20, for_each=1)
    assert (len(kept), sum(kept.values()), kept["rare", "n1"]) == (22, sum(counts.values()), 1)
    assert {n for labels, n in kept.items() if labels[1] != OTHER} == {1, 50}
    assert top(dict(reversed(counts.items())), 20, for_each=1) == kept


ZONE = {"node_selector": "zone == 'a'"}


@pytest.mark.parametrize(
    ("full", "other", "serves", "fallback"),
    [
        ({}, {}, True, 7),
        (ZONE, {"node_selector": "all()"}, True, 7),
        (ZONE, ZONE, True, 7),
        ({}, ZONE, True, 0),
        ({}, {"namespace_selector": "has(a)"}, True, 0),
        ({}, {"span": parse_cidr("fd00::/64")}, True, 0),
        ({}, {"manual": True}, True, 0),
        ({}, {"disabled": True}, True, 0),
        ({}, {"allowed_uses": ("LoadBalancer",)}, True, 0),
        ({"manual": True}, {}, True, 0),
        ({"allowed_uses": ("LoadBalancer",)}, {}, False, 0),
        ({"deleting": True}, {}, False, 0),
    ],
)
def test_a_pool_falls_back_only_on_those_that_take_its_pods(full, other, serves, fallback):
    span = {"span": parse_cidr("10.0.0.0/24")}
    uses = [
        PoolUse(Pool(name="full", **span | full), free=1),
        PoolUse(Pool(name="other", **span | other), free=7),
    ]
    series = {name: values.get("full") for name, _, values, _ in pool_rows(uses)}
    assert (series["pool_serves_pods"], series["pool_fallback_addresses"]) == (serves, fallback)

import dataclasses
import random

import pytest
from msgspec.structs import replace

from ipamgc.config import parse_spec
from ipamgc.core.catalogue import Kind
from ipamgc.core.disposition import NEVER, Breaker, Obstacle, WritePolicy, disposition
from ipamgc.core.findings import Finding
from ipamgc.core.ledger import Area, Ledger
from ipamgc.core.model import Node

AREA = Area("b")
SHORT = {"leakGracePeriod": "1s", "deletedNodeGracePeriod": "1s", "orphanGracePeriod": "1s"}
UNSAFE = {**SHORT, "unsafeShortGrace": True}


def finding(reason="pod-gone", kind=Kind.LEAKED_ADDRESS, **fields):
    defaults = {"name": "b", "address": 1, "pod": "a/b", "node": "n1", "pool": "p", "handle": "h"}
    return Finding(kind=kind, reason=reason, **defaults | fields)


def due(ledger, now=0, wall=0, cooldown=0, **spec):
    (entry,) = ledger
    policy = dataclasses.replace(
        parse_spec(spec).policy, cooldown=cooldown, clock_origin=wall - now
    )
    return ledger.disposition(entry, policy, now).due_at


@pytest.mark.parametrize(
    ("found", "spec", "seconds"),
    [
        (finding(), {}, 900),
        (finding(), SHORT, 1),
        (finding(), {"leakGracePeriod": "0s"}, NEVER),
        (finding(node_gone=True), {}, 60),
        (finding(node_gone=True), {"deletedNodeGracePeriod": "1h"}, 3600),
        (finding(node_gone=True), {"leakGracePeriod": "0s"}, 60),
        (finding(node_gone=True), {"deletedNodeGracePeriod": "0s"}, 900),
        (finding(node_gone=True, pod="a/etcd-n1"), {}, 900),
        (finding("node-gone", node_gone=True, pod=""), {}, 60),
        (finding("node-gone", node_gone=True, pod=""), {"deletedNodeGracePeriod": "0s"}, NEVER),
        (finding("vm-gone", node_gone=True), {}, 900),
        (finding("vm-gone"), UNSAFE, 300),
        (finding("address-replaced"), SHORT, 180),
        (finding("pod-recreated", node_gone=True), SHORT, 180),
        (finding("sandbox-superseded"), SHORT, 180),
        (finding("sandbox-superseded"), UNSAFE, 1),
        (finding("spare", Kind.EMPTY_BLOCK), {"leakGracePeriod": "5m"}, 300),
        (finding("spare", Kind.EMPTY_BLOCK), {"leakGracePeriod": "0s"}, NEVER),
        (
            finding("windows-node-gone", Kind.EMPTY_BLOCK, node_gone=True),
            {"leakGracePeriod": "1s"},
            60,
        ),
        (finding("tombstone", Kind.EMPTY_BLOCK), SHORT, 180),
        (finding("unused", Kind.ORPHAN_HANDLE), {"leakGracePeriod": "1s"}, 900),
        (finding("unused", Kind.ORPHAN_HANDLE), SHORT, 180),
        (finding("unused", Kind.ORPHAN_HANDLE), {**UNSAFE, "orphanGracePeriod": "0s"}, NEVER),
        (finding("block-missing", Kind.STALE_AFFINITY), SHORT, 180),
        (finding("block-missing", Kind.STALE_AFFINITY), UNSAFE, 1),
        (finding(), {"pools": ["p", "q"]}, 900),
        (finding(), {"pools": ["q"]}, NEVER),
        (finding(pool=""), {"pools": ["p"]}, NEVER),
        (finding("unused", Kind.ORPHAN_HANDLE, pools=("p", "q")), {"pools": ["p"]}, NEVER),
        (finding("malformed", Kind.INVALID_BLOCK), UNSAFE, NEVER),
    ],
)
def test_how_long_garbage_waits(found, spec, seconds):
    ledger = Ledger()
    ledger.record(AREA, [found], now=0)
    assert due(ledger, **spec) == seconds


@pytest.mark.parametrize(
    ("between", "then", "seconds"),
    [
        ([finding()], finding(), 900),
        ([finding()], finding("pod-finished"), 900),
        ([], finding(), 1100),
        ([finding()], finding(version=2), 1100),
        ([finding()], finding(handle="other"), 1100),
        ([finding()], finding(nodes_to_hear=(Node("n2"),)), 1100),
    ],
)
def test_a_break_or_a_new_handle_or_sequence_number_restarts_the_clock(between, then, seconds):
    ledger = Ledger()
    for now, found in ((0, [finding()]), (100, between), (200, [then])):
        ledger.record(AREA, found, now)
    assert due(ledger) == seconds


def test_the_deleted_node_clock_runs_from_the_later_of_the_two_deletions():
    ledger = Ledger()
    ledger.node_gone_since["n1"] = 0
    ledger.record(AREA, [finding(node_gone=True)], now=500)
    assert due(ledger) == 560
    del ledger.node_gone_since["n1"]
    ledger.record(AREA, [finding(node_gone=True)], now=600)
    assert due(ledger) == 660


def test_the_wait_starts_again_when_a_deleted_nodes_finished_pod_is_deleted_too():
    ledger = Ledger()
    ledger.record(AREA, [finding("pod-finished", node_gone=True)], now=0)
    ledger.record(AREA, [finding("pod-gone", node_gone=True)], now=50)
    assert due(ledger) == 110


def test_a_deleted_nodes_block_goes_as_soon_as_its_last_address_has():
    ledger = Ledger()
    ledger.node_gone_since["n1"] = 0
    ledger.record(AREA, [finding("node-gone", Kind.EMPTY_BLOCK, node_gone=True)], now=500)
    assert due(ledger) == 500


GOVERNED_BY = [
    (finding(), {"leak"}),
    (finding("address-replaced"), {"leak"}),
    (finding("vm-gone"), {"leak"}),
    (finding("spare", Kind.EMPTY_BLOCK), {"leak"}),
    (finding(node_gone=True), {"deleted_node"}),
    (finding("pod-recreated", node_gone=True), {"deleted_node"}),
    (finding("node-gone", node_gone=True, pod=""), {"deleted_node"}),
    (finding("node-gone", Kind.EMPTY_BLOCK, node_gone=True), {"deleted_node"}),
    (finding("windows-node-gone", Kind.EMPTY_BLOCK, node_gone=True), {"deleted_node"}),
    (finding(node_gone=True, pod="a/etcd-n1"), {"leak", "deleted_node"}),
    (finding("vm-gone", node_gone=True), {"leak", "deleted_node"}),
    (finding("tombstone", Kind.EMPTY_BLOCK), {"orphan"}),
    (finding("unused", Kind.ORPHAN_HANDLE), {"orphan"}),
    (finding("left-marked", Kind.STALE_AFFINITY), {"orphan"}),
]


@pytest.mark.parametrize(("found", "governing"), GOVERNED_BY)
def test_no_wait_is_ever_shortened_by_another(found, governing):
    chance = random.Random(found.reason)
    for _ in range(300):
        waits = {name: 10 ** chance.uniform(-1, 5) for name in ("leak", "deleted_node", "orphan")}
        policy = WritePolicy(**waits, unsafe_short_grace=chance.random() < 0.5)
        since, node_went = chance.uniform(0, 5000), chance.uniform(0, 5000)
        due_at = disposition(found, policy, since=since, node_gone_since=node_went).due_at
        node_clock = node_went if found.kind is Kind.EMPTY_BLOCK else max(since, node_went)
        for name in governing:
            assert due_at >= (node_clock if name == "deleted_node" else since) + waits[name]
        assert due_at >= since + policy.floor(found)


@pytest.mark.parametrize(
    ("released_at", "seconds"), [(1000, 61), (900, 0), (2000, 1061), (None, NEVER)]
)
def test_a_cooldown_runs_on_calicos_clock(released_at, seconds):
    ledger = Ledger()
    ledger.record(AREA, [finding("cooldown", Kind.COOLING_ADDRESS, released_at=released_at)], 0)
    assert due(ledger, wall=1000, cooldown=60) == seconds


@pytest.mark.parametrize(
    ("accused", "pods", "change", "is_open"),
    [
        (21, 100, {}, True),
        (20, 100, {}, False),
        (21, 210, {}, False),
        (21, 209, {}, True),
        (99, 100, {"node_gone": True}, False),
        (99, 100, {"reason": "pod-gone"}, False),
        (99, 100, {"pod": "a/one-storm"}, False),
    ],
)
def test_the_breaker_needs_both_many_pods_and_a_large_share(accused, pods, change, is_open):
    found = [replace(finding("address-replaced", pod=f"a/{n}"), **change) for n in range(accused)]
    policy = WritePolicy(leak=1, deleted_node=1, orphan=1, breaker=Breaker(10))
    policy = policy.weighing(found, lambda scope: pods)
    assert (disposition(found[0], policy).obstacle is Obstacle.BREAKER) == is_open
    assert disposition(finding(), policy).obstacle is None


@pytest.mark.parametrize(
    ("then", "same"),
    [
        ({"nodes_to_hear": (Node("n1", schedulable=False), Node("n2"))}, True),
        ({"nodes_to_hear": (Node("n1", epoch=2), Node("n2"))}, False),
        ({"nodes_to_hear": (Node("n2"),), "node_gone": True}, True),
        ({"nodes_to_hear": (Node("n2", epoch=2),), "node_gone": True}, False),
    ],
)
def test_each_node_to_hear_from_must_stay_as_it_was_unless_it_is_the_deleted_one(then, same):
    first = finding(node="n1", nodes_to_hear=(Node("n1"), Node("n2")))
    assert first.is_same_garbage(finding(node="n1", **then)) == same

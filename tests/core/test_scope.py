import pytest

from ipamgc.config import parse_spec
from ipamgc.core.addresses import parse_address
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding


def finding(kind=Kind.LEAKED_ADDRESS, ip="10.0.0.1", **fields):
    defaults = {"pod": "shop/web" if ip else "", "pool": "p", "block": "10.0.0.0/26"}
    address = parse_address(ip) if ip else None
    return Finding(kind=kind, reason="", name="b", address=address, **defaults | fields)


LEAK, TUNNEL = finding(), finding(pod="")
STOPPED_VM = finding(pod="", handle="k8s-pod-network.vmi.shop.one")
CORRECTION = finding(Kind.OWNER_MISMATCH, displaced="bank/db")
TO_A_TUNNEL = finding(Kind.OWNER_MISMATCH, pod="", displaced="shop/gone")
FROM_A_TUNNEL = finding(Kind.OWNER_MISMATCH, displaced="")
BLOCK = finding(Kind.EMPTY_BLOCK, None)
HANDLE = finding(
    Kind.ORPHAN_HANDLE, None, block="", blocks=("10.1.0.0/26", "10.0.0.0/26"), pools=("p", "q")
)


@pytest.mark.parametrize(
    ("found", "spec", "field"),
    [
        (LEAK, {}, ""),
        (LEAK, {"namespaces": ["shop"]}, ""),
        (LEAK, {"namespaces": ["sho"]}, "namespaces"),
        (TUNNEL, {"namespaces": ["shop"]}, "namespaces"),
        (BLOCK, {"namespaces": ["shop"]}, "namespaces"),
        (STOPPED_VM, {"namespaces": ["shop"]}, ""),
        (CORRECTION, {"namespaces": ["shop"]}, "namespaces"),
        (CORRECTION, {"namespaces": ["shop", "bank"]}, ""),
        (TO_A_TUNNEL, {"namespaces": ["shop"]}, "namespaces"),
        (FROM_A_TUNNEL, {"namespaces": ["shop"]}, "namespaces"),
        (LEAK, {"namespaces": ["shop"], "keep": {"namespaces": ["shop"]}}, "keep.namespaces"),
        (STOPPED_VM, {"keep": {"namespaces": ["shop"]}}, "keep.namespaces"),
        (CORRECTION, {"keep": {"namespaces": ["bank"]}}, "keep.namespaces"),
        (BLOCK, {"keep": {"namespaces": ["shop"]}}, ""),
        (LEAK, {"keep": {"cidrs": ["10.0.0.1"]}}, "keep.cidrs"),
        (LEAK, {"keep": {"cidrs": ["10.0.0.2/31", "::/0"]}}, ""),
        (BLOCK, {"keep": {"cidrs": ["10.0.0.2/31"]}}, "keep.cidrs"),
        (HANDLE, {"keep": {"cidrs": ["10.0.0.0/16"]}}, "keep.cidrs"),
        (finding(Kind.ORPHAN_HANDLE, None, block="?"), {"keep": {"cidrs": ["::1"]}}, "keep.cidrs"),
        (LEAK, {"pools": ["q"]}, "pools"),
        (HANDLE, {"pools": ["p"]}, "pools"),
        (HANDLE, {"pools": ["p", "q"]}, ""),
    ],
)
def test_which_field_rules_a_finding_out(found, spec, field):
    scope = parse_spec(spec).policy.scope
    assert (scope.why_kept(found) or scope.why_outside(found)) == field


@pytest.mark.parametrize(
    ("spec", "pods"),
    [
        ({}, 1030),
        ({"namespaces": ["shop"]}, 30),
        ({"keep": {"namespaces": ["shop"]}}, 1000),
        ({"pools": ["small"]}, 50),
        ({"pools": ["small"], "namespaces": ["shop"]}, 30),
    ],
)
def test_the_pods_that_the_breaker_weighs_against(spec, pods):
    scope = parse_spec(spec).policy.scope
    assert scope.count_pods({"shop": 30, "rest": 1000}, {"small": 50, "large": 990}) == pods

"""A pod or a node: what it has, and what Calico would give it."""

from collections.abc import Iterator
from typing import Any

from ipamgc.commands.explain.address import explain_address
from ipamgc.commands.explain.inquiry import Inquiry
from ipamgc.commands.explain.states import node_state, pod_state
from ipamgc.core.addresses import format_address
from ipamgc.core.allocator import ADVICE, Answer, PoolVerdict, Prospect, fixes
from ipamgc.core.allocator.cluster import ASSUMED_VERSION
from ipamgc.core.model import Node, Pod
from ipamgc.core.verdicts import bookings


def explain_pod(inquiry: Inquiry, name: str) -> dict[str, Any]:
    pod = inquiry.cache.pod(name)
    booked = (booking.address for booking in inquiry.judge.pod_bookings(name))
    addresses = sorted({*(pod.claims if pod else ()), *booked})
    told = [explain_address(inquiry, address, pod=name) for address in addresses]
    explained = {
        "addresses": told,
        "exists": bool(pod),
        "state": pod_state(inquiry.cache, name),
    }
    if pod and (asker := _asker(pod, told)):
        answer = inquiry.allocator.for_pod(pod)
        explained["allocation"] = _allocation(inquiry, answer, inquiry.cache.node(pod.node), asker)
    return explained


def _asker(pod: Pod, addresses: list[dict[str, Any]]) -> str:
    if pod.waiting:
        # Through an image pull, only Calico's annotation shows that the sandbox has an address.
        kept = {address["ip"] for address in addresses if address.get("reason") == "in-use"}
        has_one = any(format_address(address) in kept for address in pod.annotated)
        return "another sandbox of this pod" if has_one else "this pod"
    # The requests of pods that have their addresses are not kept.
    asks_nothing = not (pod.names_pools or pod.names_families)
    ordinary = pod.node and pod.claims and not (pod.host_network or pod.finished)
    return "a new pod like it on that node" if ordinary and asks_nothing else ""


def explain_node(inquiry: Inquiry, name: str) -> dict[str, Any]:
    cache = inquiry.cache
    node, blocks = cache.node(name), inquiry.judge.blocks(cache.blocks_with_node(name))
    booked = (b.address for block in blocks for b in bookings(block) if b.allocation.node == name)
    addresses = sorted({*(node.claims if node else ()), *booked})
    explained = {
        "addresses": [explain_address(inquiry, address) for address in addresses],
        "exists": bool(node),
        "state": node_state(cache, name),
        "blocks": [
            {"cidr": block.cidr, "allocated": len(block.allocations)}
            for block in blocks
            if block.host == name
        ],
    }
    if node:
        answer = inquiry.allocator.for_node(node)
        where = f" of namespace {answer.namespace}" * bool(answer.namespace)
        if answer.outcome is Prospect.REFUSED:
            where = f" of any namespace (shown for {answer.namespace})" * bool(where)
        asker = f"a new pod{where} on this node"
        explained["allocation"] = _allocation(inquiry, answer, node, asker)
    return explained


def _allocation(inquiry: Inquiry, answer: Answer, node: Node | None, asker: str) -> dict[str, Any]:
    return {
        "for": asker,
        **_answer(answer),
        "advice": ADVICE.get(answer.reason, ""),
        "fix": next(map(fixes.enable_pool, answer.disabled), ""),
        "families": [
            {
                "family": f"IPv{part.family}",
                **_answer(part),
                "pools": [verdict._asdict() for verdict in _verdicts(inquiry, part, node)],
            }
            for part in answer.families
        ],
        "assumes": list(_assumptions(inquiry, answer)),
    }


def _answer(answer: Answer) -> dict[str, Any]:
    return {
        "outcome": answer.outcome.value,
        "reason": answer.reason,
        "detail": answer.detail,
        "unseen": answer.unseen,
    }


def _verdicts(inquiry: Inquiry, answer: Answer, node: Node | None) -> list[PoolVerdict]:
    """Every pool of the family, those that may be used first."""
    allocator = inquiry.allocator
    if answer.address is not None:
        why = f"holds {format_address(answer.address)}"
        return [PoolVerdict(name, answer.reason or "serves", why) for name in answer.pools]
    verdicts = []
    for name in answer.eligible:
        alone = allocator.alone(node, allocator.pools.by_name[name]) if node else answer
        if name in answer.pools and not answer.reason:
            verdicts.append(PoolVerdict(name, "serves", f"would give one {alone.detail}"))
        elif alone.outcome is not Prospect.SERVED:
            verdicts.append(PoolVerdict(name, alone.reason, f"gives none: {alone.detail}"))
        elif answer.reason:
            verdicts.append(PoolVerdict(name, answer.reason, "has room that the node cannot reach"))
        else:
            verdicts.append(PoolVerdict(name, "spare", "has room too"))
    return [*verdicts, *answer.excluded]


def _assumptions(inquiry: Inquiry, answer: Answer) -> Iterator[str]:
    if any(part.address is None for part in answer.families):
        yield "the node's CNI file names no pools"
        if inquiry.cache.namespaces() is None and answer.outcome is Prospect.SERVED:
            yield "the namespace asks for nothing (Namespaces were not seen)"
    if answer.families and not inquiry.allocator.features.version_known:
        yield "Calico is v{}.{} (the cluster does not say)".format(*ASSUMED_VERSION)

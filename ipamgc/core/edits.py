"""Edits to Calico's objects, on the whole spec so that fields we don't know survive."""

from collections.abc import Collection, Container, Mapping
from typing import Any

from ipamgc.core.addresses import Span
from ipamgc.core.times import NANOSECONDS, format_rfc3339

Spec = dict[str, Any]


def free_ordinals(
    block: Spec, *, free: Collection[int], cool: Collection[int] = (), released_at: str = ""
) -> Spec:
    """The block with some ordinals freed and others put in cooldown, as one write."""
    spec = dict(block)
    allocations, attributes = list(spec["allocations"]), list(spec["attributes"])
    sequence = spec.get("sequenceNumber") or 0
    stamps = dict(spec.get("sequenceNumberForAllocation") or {})
    for ordinal in (*free, *cool):
        if allocations[ordinal] is None:
            raise ValueError(f"ordinal {ordinal} of {spec['cidr']} is not allocated")
    for ordinal in free:
        allocations[ordinal] = None
        stamps.pop(str(ordinal), None)
    # At the tail, so that these are the last addresses to be handed out again.
    spec["unallocated"] = [*(spec["unallocated"] or ()), *sorted(free)]
    for ordinal in cool:
        allocations[ordinal] = len(attributes)
        attributes.append({"releasedAt": released_at})
        stamps[str(ordinal)] = sequence
    return _rewritten(spec, allocations, attributes, stamps)


def book_ordinals(block: Spec, bookings: Mapping[int, Spec]) -> Spec:
    """The block with these attributes at these ordinals, whatever was there, as one write."""
    allocations, attributes = list(block["allocations"]), list(block.get("attributes") or ())
    stamps = dict(block.get("sequenceNumberForAllocation") or {})
    for ordinal, attribute in sorted(bookings.items()):
        allocations[ordinal] = len(attributes)
        attributes.append(attribute)
        stamps[str(ordinal)] = block.get("sequenceNumber") or 0
    unallocated = [ordinal for ordinal in block["unallocated"] or () if ordinal not in bookings]
    return _rewritten({**block, "unallocated": unallocated}, allocations, attributes, stamps)


def _rewritten(
    block: Spec, allocations: list[int | None], attributes: list[Spec], stamps: dict[str, int]
) -> Spec:
    used = sorted({index for index in allocations if index is not None})
    renumbered = {old: new for new, old in enumerate(used)}
    return {
        **block,
        "attributes": [attributes[index] for index in used],
        "allocations": [None if index is None else renumbered[index] for index in allocations],
        "sequenceNumberForAllocation": stamps,
        "sequenceNumber": (block.get("sequenceNumber") or 0) + 1,
    }


def new_block(span: Span, node: str, *, now: float, last: Container[int] = ()) -> Spec:
    """An empty block. Calico hands out the ordinals in `last` after all the others."""
    return {
        "cidr": span.cidr,
        "affinity": f"host:{node}",
        "affinityClaimTime": format_rfc3339(now),
        "allocations": [None] * span.size,
        "unallocated": sorted(range(span.size), key=lambda ordinal: ordinal in last),
        "attributes": [],
        # As Calico seeds it, so that it is above that of any earlier block in this place.
        "sequenceNumber": int(now * NANOSECONDS),
        "deleted": False,
    }


def former_attributes(spec: Spec, ordinal: int) -> Spec:
    """Everything the block says of one allocation: enough to put it back by hand."""
    sequence = (spec.get("sequenceNumberForAllocation") or {}).get(str(ordinal), 0)
    attributes = spec["attributes"][spec["allocations"][ordinal]]
    # As text: many log pipelines round integers above 2^53.
    return {**attributes, "ordinal": ordinal, "sequenceNumber": str(sequence)}


def subtract_from_handle(handle: Spec, cidr: str, count: int) -> Spec:
    """Raise ValueError if the handle counts fewer addresses in that block than were freed."""
    counts = dict(handle.get("block") or {})
    if counts.get(cidr, 0) < count:
        raise ValueError(f"it counts {counts.get(cidr, 0)} addresses in {cidr}, not {count}")
    counts[cidr] -= count
    if not counts[cidr]:
        del counts[cidr]
    return {**handle, "block": counts}


def former_value(old: Spec, new: Spec | None) -> Spec:
    """What a write replaces. Of a block, only the ordinals that change: null if one was free."""
    if "allocations" not in old:
        return old

    def held(spec: Spec | None, ordinal: int) -> Spec | None:
        index = spec["allocations"][ordinal] if spec else None
        return spec["attributes"][index] if spec and index is not None else None

    changed = {
        str(ordinal): None if index is None else former_attributes(old, ordinal)
        for ordinal, index in enumerate(old["allocations"])
        if held(old, ordinal) != held(new, ordinal)
    }
    sequence = str(old.get("sequenceNumber") or 0)
    place = {"cidr": old["cidr"], "affinity": old.get("affinity")}
    return {**place, "sequenceNumber": sequence, "allocations": changed}

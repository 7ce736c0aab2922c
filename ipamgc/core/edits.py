"""Edits to Calico's objects, on the whole body so that fields we don't know survive."""

import copy
from collections.abc import Collection
from typing import Any

Body = dict[str, Any]


def free_ordinals(
    block: Body, *, free: Collection[int], cool: Collection[int] = (), released_at: str = ""
) -> Body:
    """The block with some ordinals freed and others put in cooldown, as one write."""
    edited = copy.deepcopy(block)
    spec = edited["spec"]
    allocations, attributes = spec["allocations"], list(spec["attributes"])
    sequence = spec.get("sequenceNumber") or 0
    stamps = spec.get("sequenceNumberForAllocation") or {}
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

    used = sorted({index for index in allocations if index is not None})
    renumbered = {old: new for new, old in enumerate(used)}
    spec["attributes"] = [attributes[index] for index in used]
    spec["allocations"] = [renumbered.get(index) for index in allocations]
    spec["sequenceNumberForAllocation"] = stamps
    spec["sequenceNumber"] = sequence + 1
    return edited


def former_attributes(block: Body, ordinal: int) -> Body:
    """Everything the block says of one allocation: enough to put it back by hand."""
    spec = block["spec"]
    sequence = (spec.get("sequenceNumberForAllocation") or {}).get(str(ordinal), 0)
    attributes = spec["attributes"][spec["allocations"][ordinal]]
    # As text: many log pipelines round integers above 2^53.
    return {**attributes, "ordinal": ordinal, "sequenceNumber": str(sequence)}


def subtract_from_handle(handle: Body, cidr: str, count: int) -> Body:
    """Raise ValueError if the handle counts fewer addresses in that block than were freed."""
    edited = copy.deepcopy(handle)
    counts = edited["spec"].get("block") or {}
    if counts.get(cidr, 0) < count:
        raise ValueError(f"it counts {counts.get(cidr, 0)} addresses in {cidr}, not {count}")
    counts[cidr] -= count
    if not counts[cidr]:
        del counts[cidr]
    return edited


def with_state(affinity: Body, state: str) -> Body:
    return {**affinity, "spec": {**affinity["spec"], "state": state}}

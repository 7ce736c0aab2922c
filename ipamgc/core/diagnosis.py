"""The one line that answers "why is my pool full?"."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ipamgc.core.capacity import PoolUse
from ipamgc.core.findings import REPORTED, Finding, Kind

# One pod with this many leaks, and at least half of them all, is the story.
_STORM = 5


class Diagnosis(NamedTuple):
    cause: str
    text: str


def counted(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def diagnose(findings: Sequence[Finding], uses: Sequence[PoolUse]) -> Diagnosis:
    def having(reason: str) -> list[Finding]:
        return [finding for finding in findings if finding.reason == reason]

    leaks = [finding for finding in findings if finding.kind is Kind.LEAKED_ADDRESS]
    leaked = counted(len(leaks), "leaked address")
    also = f" Also {leaked}." if leaks else ""
    for pod, count in Counter(leak.pod for leak in leaks if leak.pod).most_common(1):
        if count >= _STORM and count * 2 >= len(leaks):
            return Diagnosis(
                "retry-storm", f"Retry storm: pod {pod} has leaked {count:,} addresses."
            )
    for full in having("no-free-address"):
        if here := sum(leak.pool == full.pool for leak in leaks):
            text = f"Leaks: pool {full.pool} is full, with {counted(here, 'leaked address')}."
            return Diagnosis("leaks", text)
        text = f"Real capacity: pool {full.pool} is full, and nothing in it is leaked."
        return Diagnosis("capacity", text)
    for node in having("at-limit"):
        text = f"Block limit: node {node.node} has {node.detail}.{also}"
        return Diagnosis("block-limit", text)
    for full in having("no-free-block"):
        text = f"No free blocks: pool {full.pool} has free addresses, all in claimed blocks.{also}"
        return Diagnosis("no-free-blocks", text)
    allocated = sum(use.allocated for use in uses)
    if leaks:
        return Diagnosis("leaks", f"Leaks: {leaked} among {allocated:,} allocated.")
    if others := sum(finding.kind in REPORTED for finding in findings):
        return Diagnosis("other", f"No leaked addresses, but {counted(others, 'other finding')}.")
    return Diagnosis("healthy", f"Healthy: no leaks among {counted(allocated, 'allocation')}.")

"""The one way to judge an object, whether the view is the cache or fresh reads."""

from collections.abc import Container, Iterable, Sequence

from ipamgc.core import faults, garbage
from ipamgc.core.addresses import Address
from ipamgc.core.catalogue import Rule
from ipamgc.core.findings import Finding
from ipamgc.core.verdicts import Judge


def find(
    judge: Judge, rule: Rule, name: str, only: Container[Address | None] | None = None
) -> list[Finding]:
    """What one rule finds in the object of this name. `only` spares the work on other addresses."""
    found: Iterable[Finding | None] = ()
    if rule is Rule.HANDLE:
        found = [garbage.orphan_handle(judge, name)]
    elif rule is Rule.AFFINITY:
        found = [garbage.stale_affinity(judge, name)]
    elif (block := judge.block(name)) is None:
        found = faults.missing_block_faults(judge.view, name) if rule is Rule.FAULTS else ()
    elif rule is Rule.FAULTS:
        found = faults.block_faults(judge, block)
    elif rule is Rule.EMPTY_BLOCK:
        found = [garbage.empty_block(judge, block)]
    elif rule is Rule.ADDRESSES:
        found = garbage.address_garbage(judge, block, only)
    return [finding for finding in found if finding]


def find_again(judge: Judge, suspects: Sequence[Finding]) -> list[Finding]:
    """Those that still stand, as they are now. The suspects share one rule and one object."""
    before, first = {suspect.key: suspect for suspect in suspects}, suspects[0]
    found = find(judge, first.traits.rule, first.name, {suspect.address for suspect in suspects})
    return [
        finding
        for finding in found
        if (was := before.get(finding.key))
        and finding.is_same_garbage(was)
        # Deleting an affinity and confirming it have different waits.
        and (finding.traits.remedy, finding.is_repair) == (was.traits.remedy, was.is_repair)
    ]

"""Every current finding and its first sighting, grouped by what is judged together."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from ipamgc.core.addresses import block_name
from ipamgc.core.catalogue import Kind, Rule
from ipamgc.core.disposition import Disposition, WritePolicy, disposition
from ipamgc.core.findings import Finding, Key


class Area(NamedTuple):
    """A block, even a missing one; a handle; or with neither, the outlook."""

    block: str = ""
    handle: str = ""

    @classmethod
    def of(cls, finding: Finding) -> "Area":
        match finding.traits.rule:
            case Rule.OUTLOOK:
                return cls()
            case Rule.HANDLE:
                return cls(handle=finding.name)
            case Rule.AFFINITY:
                return cls(block=block_name(finding.block))
        return cls(block=finding.name)


class Entry(Struct, gc=False):
    finding: Finding
    since: float
    # Dry-run has logged its decision on this garbage.
    dry_run_logged: bool = False


def _address(entry: Entry) -> int:
    return entry.finding.address or 0


class Ledger:
    def __init__(self) -> None:
        # Sorted lists, since a key and a slot would add a sixth to each finding's memory.
        self.areas: dict[Area, list[Entry]] = {}
        self.node_gone_since: dict[str, float] = {}
        # Leaks that ended without a write of ours, until someone takes them.
        self.ended_leaks: list[Entry] = []

    def __iter__(self) -> Iterator[Entry]:
        return iter([entry for area in self.areas.values() for entry in area])

    def __len__(self) -> int:
        return sum(map(len, self.areas.values()))

    def record(self, area: Area, findings: Iterable[Finding], now: float) -> None:
        """Replace an area's findings. Garbage seen without a break keeps its clock."""
        before = {entry.finding.key: entry for entry in self.areas.pop(area, ())}
        entries: dict[Key, Entry] = {}
        for finding in findings:
            entry = before.get(finding.key)
            if entry is None or not entry.finding.is_same_garbage(finding):
                entry = Entry(finding, now)
            elif finding.node_gone and finding.reason != entry.finding.reason:
                entry.since = now  # A finished pod has now been deleted too.
            elif entry.finding.node_gone and not finding.node_gone:
                entry.since = now  # Its Node has been made anew.
            entry.finding = finding
            entries[finding.key] = entry
            if finding.node_gone:
                self.node_gone_since.setdefault(finding.node, now)
        if entries:
            self.areas[area] = sorted(entries.values(), key=_address)
        self._ended(entry for key, entry in before.items() if entries.get(key) is not entry)

    def _at_place_of(self, finding: Finding) -> Entry | None:
        entries, address = self.areas.get(Area.of(finding), []), finding.address or 0
        start, end = (bisect_left(entries, at, key=_address) for at in (address, address + 1))
        return next((e for e in entries[start:end] if e.finding.key == finding.key), None)

    def entry(self, finding: Finding) -> Entry | None:
        entry = self._at_place_of(finding)
        return entry if entry and entry.finding.is_same_garbage(finding) else None

    def forget(self, finding: Finding, *, written: bool = False) -> None:
        if entry := self._at_place_of(finding):
            self.areas[area := Area.of(finding)].remove(entry)
            self._ended([] if written else [entry])
            if not self.areas[area]:
                del self.areas[area]

    def _ended(self, entries: Iterable[Entry]) -> None:
        self.ended_leaks += [e for e in entries if e.finding.kind is Kind.LEAKED_ADDRESS]

    def disposition(
        self, entry: Entry, policy: WritePolicy, now: float, refusal: str = ""
    ) -> Disposition:
        gone_since = self.node_gone_since.get(entry.finding.node, now)
        return disposition(
            entry.finding, policy, since=entry.since, node_gone_since=gone_since, refusal=refusal
        )

"""The suspects that a saved report names, for `release --from-report`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ipamgc.core.addresses import Address, parse_address
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.dumps.files import Text, open_bytes, unpacked
from ipamgc.dumps.limits import MAX_OBJECTS, DumpError
from ipamgc.dumps.parsers import json_pieces

MAX_SUSPECTS = 500_000
# No object has a longer name.
_NAME_CHARS = 253
_LISTS = ("findings", "allocations", "leakedHandles", "blocks", "borrowed", "nodes", "pools")


@dataclass
class Suspects:
    addresses: set[Address] = field(default_factory=set)
    objects: set[tuple[str, str]] = field(default_factory=set)
    cluster_guids: set[str] = field(default_factory=set)

    def include(self, finding: Finding) -> bool:
        # calicoctl's reports name a handle by its ID, which a datastore may hold in lower case.
        names = {(finding.kind, finding.name), (finding.kind, finding.name.lower())}
        return finding.address in self.addresses or not self.objects.isdisjoint(names)


def read_suspects(paths: Iterable[str]) -> Suspects:
    """Those of `calicoctl ipam check -o` reports, or of our own `check -o json`."""
    suspects = Suspects()
    for path in paths:
        with open_bytes(path) as (name, stream):
            try:
                _read(Text(name, unpacked(name, stream)), suspects)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise DumpError(
                    f"{name}: this is not a report of `calicoctl ipam check -o` or of "
                    f"`ipamgc check -o json` ({type(error).__name__}: {error!s:.200})"
                ) from None
    return suspects


def _read(text: Text, suspects: Suspects) -> None:
    for count, (value, key, _) in enumerate(json_pieces(text, _LISTS)):
        _add(key, value, suspects)
        if count > MAX_OBJECTS or sum(map(len, vars(suspects).values())) > MAX_SUSPECTS:
            raise DumpError(
                f"{text.name}: it is over the limit of {MAX_OBJECTS:,} entries or "
                f"{MAX_SUSPECTS:,} suspects for a report"
            )


def _add(key: str | None, value: Any, suspects: Suspects) -> None:
    if key == "findings":
        if value["kind"] == Kind.LEAKED_ADDRESS:
            suspects.addresses.add(parse_address(value["ip"]))
        elif value["kind"] in (Kind.EMPTY_BLOCK, Kind.ORPHAN_HANDLE, Kind.STALE_AFFINITY):
            suspects.objects.add((Kind(value["kind"]), _name(value["name"])))
    elif key == "allocations":
        ip, allocations = value
        if not any(entry.get("inUse") or entry.get("coolingDown") for entry in allocations):
            suspects.addresses.add(parse_address(ip))
    elif key == "leakedHandles":
        suspects.objects.add((Kind.ORPHAN_HANDLE, _name(value["ID"].lower())))
    elif key is None:
        if "findings" not in value and "allocations" not in value:
            raise ValueError("it has neither findings nor allocations")
        if guid := value.get("clusterGUID"):
            suspects.cluster_guids.add(_name(guid))


def _name(name: Any) -> str:
    if not isinstance(name, str) or len(name) > _NAME_CHARS:
        raise ValueError(f"a name is not text, or is over the limit of {_NAME_CHARS} characters")
    return name

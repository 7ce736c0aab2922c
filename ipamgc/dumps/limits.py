"""How much a dump may hold, so that a small file cannot exhaust memory."""

from collections import Counter
from typing import Any

import msgspec

from ipamgc.core.model import Block, Handle, Node, Pod, Record
from ipamgc.errors import SetupError

# A cluster of 150,000 pods makes about 4 GiB of indented JSON in 350,000 objects.
MAX_FILE_BYTES = 16 << 30
MAX_OBJECTS = 2_000_000
MAX_OBJECT_CHARS = 16 << 20
MAX_OBJECT_VALUES = 500_000
MAX_DEPTH = 200
MAX_NAME_CHARS = 1024
# Of each kind of object, of allocations, and of addresses that pods and nodes claim.
MAX_KEPT = 400_000
# Pods, handles and blocks are stored packed. The rest take several times their size.
MAX_PACKED_BYTES = 192 << 20
MAX_PLAIN_BYTES = 64 << 20

TOO_LARGE = f"one object is over the limit of 16 MiB or {MAX_OBJECT_VALUES:,} values"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"

_encode = msgspec.json.Encoder(enc_hook=str).encode


class DumpError(SetupError):
    pass


def refuse_unfolding_block(body: dict[str, Any]) -> None:
    """Every slot may point at one long attribute, which decoding then copies for each."""
    match body:
        case {"spec": {"allocations": list(slots), "attributes": list(attributes)}}:
            sizes = dict(enumerate(len(_encode(attribute)) for attribute in attributes))
            if sum(sizes.get(slot, 0) for slot in slots if type(slot) is int) > MAX_OBJECT_CHARS:
                raise ValueError(TOO_LARGE)


class Budget:
    """Counts what the cache is given. Raises ValueError at a limit."""

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()

    def spend_on(self, record: Record) -> None:
        if len(record.name) > MAX_NAME_CHARS:
            raise ValueError(f"its name is over the limit of {MAX_NAME_CHARS:,} characters")
        self._spend("objects of its kind", 1, MAX_KEPT, type(record).__name__)
        if isinstance(record, Block):
            self._spend("allocations", len(record.allocations), MAX_KEPT)
        elif isinstance(record, Pod | Node):
            self._spend("claimed addresses", len(record.claims), MAX_KEPT)
        self.spend_bytes(record, packed=isinstance(record, Pod | Handle | Block))

    def spend_bytes(self, kept: object, *, packed: bool) -> None:
        limit = MAX_PACKED_BYTES if packed else MAX_PLAIN_BYTES
        self._spend("bytes of the fields that are kept", len(_encode(kept)), limit, str(packed))

    def _spend(self, what: str, amount: int, limit: int, account: str = "") -> None:
        self._spent[what + account] += amount
        if self._spent[what + account] > limit:
            raise ValueError(f"the dump is over the limit of {limit:,} {what}")

"""Tables of slim records. Those that grow with the number of pods are packed into SQLite.

A Python object costs about a hundred bytes a field; a row costs little more than its content.
Records come back whole, and a pod or block is looked up by its whole name. The searches across
tables go by 48-bit digests alone: there a collision can hide an orphan or a missing handle, or
name a block too many. It can never make an address look leaked.
"""

import itertools
import sqlite3
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec
import structlog

from ipamgc.core.addresses import IPV6, Address
from ipamgc.core.model import ObjectKind, Record

log = structlog.get_logger()

R = TypeVar("R", bound=Record)
Listener = Callable[[ObjectKind, Any, Any], None]
_EXAMPLES = 20


class Table(ABC, Generic[R]):
    """A sink for one resource. `listener(kind, old, new)` hears of real changes only."""

    def __init__(self, kind: ObjectKind, listener: Listener) -> None:
        self.kind = kind
        self.label = kind.value
        self._listener = listener
        self.count = 0
        self.changes = 0
        self.unreadable = 0
        # Why, by name, for the first few of them.
        self.unreadable_examples: dict[str, str] = {}
        # SQLite stores 0 and 1 in no bytes, so from there a relist would grow every row.
        self._generation = 2

    @abstractmethod
    def get(self, name: str) -> R | None: ...

    @abstractmethod
    def size_in_bytes(self) -> int: ...

    @abstractmethod
    def _insert(self, record: R) -> None: ...

    @abstractmethod
    def _delete(self, record: R) -> None: ...

    @abstractmethod
    def _renew(self, name: str) -> None:
        """Stamp an unchanged record with the present generation."""

    @abstractmethod
    def _outdated(self) -> list[str]:
        """Some of the names of earlier generations; none only if none is left."""

    def close(self) -> None:
        """Give back memory that Python's collector does not know of."""

    def _replace(self, old: R, new: R) -> None:
        self._delete(old)
        self._insert(new)

    def put_all(self, records: Sequence[R]) -> None:
        for record in records:
            self.put(record)

    def put(self, record: R) -> None:
        old = self.get(record.name)
        if old == record:
            self._renew(record.name)
            return
        if old is None:
            self._insert(record)
        else:
            self._replace(old, record)
        self._changed(old, record)

    def remove(self, name: str) -> None:
        if (old := self.get(name)) is not None:
            self._delete(old)
            self._changed(old, None)

    def discard(self, record: R) -> None:
        self.remove(record.name)

    def begin_generation(self) -> None:
        self._generation += 1

    def sweep(self) -> Iterator[str]:
        while names := self._outdated():
            for name in names:
                self.remove(name)
                yield name

    def _changed(self, old: R | None, new: R | None) -> None:
        self.changes += 1
        self.count += (new is not None) - (old is not None)
        was_unreadable = bool(old and old.unreadable)
        self.unreadable += bool(new and new.unreadable) - was_unreadable
        if old and was_unreadable:
            self.unreadable_examples.pop(old.name, None)
        if new and new.unreadable and len(self.unreadable_examples) < _EXAMPLES:
            self.unreadable_examples[new.name] = new.unreadable
        if new and new.unreadable and not was_unreadable:
            log.warning(
                "cannot decode an object; keeping all that depends on it",
                resource=self.label,
                name=new.name,
                error=new.unreadable,
            )
        self._listener(self.kind, old, new)


class PlainTable(Table[R]):
    """For resources counted in thousands at most. `index_by` gives a record's lookup keys."""

    def __init__(
        self,
        kind: ObjectKind,
        listener: Listener,
        index_by: Callable[[R], Iterable[object]] = lambda record: (),
    ) -> None:
        super().__init__(kind, listener)
        self.records: dict[str, R] = {}
        self._index_by = index_by
        self._index: dict[object, tuple[R, ...]] = {}
        self._not_renewed: set[str] = set()

    def get(self, name: str) -> R | None:
        return self.records.get(name)

    def find(self, key: object) -> tuple[R, ...]:
        return self._index.get(key, ())

    def size_in_bytes(self) -> int:
        """An estimate from one record, so that asking is always cheap."""
        sample = next(iter(self.records.values()), None)
        fields = [getattr(sample, name) for name in sample.__struct_fields__] if sample else []
        each = sys.getsizeof(sample) + sum(sys.getsizeof(value) for value in fields if value)
        return sys.getsizeof(self.records) + sys.getsizeof(self._index) + each * self.count

    def begin_generation(self) -> None:
        self._not_renewed = set(self.records)

    def _insert(self, record: R) -> None:
        self.records[record.name] = record
        for key in self._index_by(record):
            self._index[key] = (*self.find(key), record)

    def _delete(self, record: R) -> None:
        del self.records[record.name]
        self._renew(record.name)
        for key in self._index_by(record):
            if rest := tuple(other for other in self.find(key) if other.name != record.name):
                self._index[key] = rest
            else:
                self._index.pop(key, None)

    def _renew(self, name: str) -> None:
        self._not_renewed.discard(name)

    def _outdated(self) -> list[str]:
        outdated, self._not_renewed = list(self._not_renewed), set()
        return outdated


H = TypeVar("H", bound=Hashable)

BATCH = 500
_PAGE_BYTES = 16384
_PAST_IPV4 = 1 << 32
_COMMON_NETWORK = "k8s-pod-network"
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder().decode


def digest(name: str) -> int:
    """SipHash, keyed for each process so that no name can be made to collide, in six bytes."""
    return hash(name) >> 16


def squeeze(text: str) -> bytes:
    """Lossless, and half the size for the IDs and handles that end in hex."""
    head, dot, digits = text.rpartition(".")
    try:
        tail = bytes.fromhex(digits)
    except ValueError:
        tail = b""
    if len(tail) > 127 or tail.hex() != digits:
        return b"\0" + text.encode()
    if head == _COMMON_NETWORK:
        return (128 + len(tail)).to_bytes() + tail
    return len(tail).to_bytes() + tail + (head + dot).encode()


def unsqueeze(packed: bytes) -> str:
    end = (packed[0] & 127) + 1
    prefix = f"{_COMMON_NETWORK}." if packed[0] >> 7 else ""
    return prefix + packed[end:].decode() + packed[1:end].hex()


def to_column(address: Address) -> int | bytes:
    """SQLite sorts integers before blobs, and so IPv4 before IPv6, as we do."""
    # A span may end in the void between the families, which no SQLite integer reaches.
    if address < _PAST_IPV4:
        return address
    return _PAST_IPV4 if address < IPV6 else (address - IPV6).to_bytes(16)


def from_column(column: int | bytes) -> Address:
    return column if isinstance(column, int) else IPV6 + int.from_bytes(column)


class Numbering(Generic[H]):
    """Small numbers for the values that many rows refer to, for as long as any does."""

    def __init__(self) -> None:
        self.ids: dict[H, int] = {}
        self.values: dict[int, H] = {}
        self._uses: dict[int, int] = {}
        self._unused = itertools.count()

    def acquire(self, value: H) -> int:
        if (number := self.ids.get(value)) is None:
            self.ids[value] = number = next(self._unused)
            self.values[number], self._uses[number] = value, 0
        self._uses[number] += 1
        return number

    def release(self, value: H) -> None:
        self._uses[number := self.ids[value]] -= 1
        if not self._uses[number]:
            del self._uses[number], self.values[number], self.ids[value]


class PackedTable(Table[R]):
    """The schema has a table named after the kind, with columns `name` and `generation`."""

    def __init__(self, kind: ObjectKind, listener: Listener, schema: str) -> None:
        super().__init__(kind, listener)
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        # One transaction that never ends, with no journal: there is nothing to roll back to.
        settings = f"page_size={_PAGE_BYTES}; PRAGMA journal_mode=OFF; PRAGMA temp_store=MEMORY"
        self._db.executescript(f"PRAGMA {settings}; {schema} BEGIN;")
        self._run = self._db.cursor().execute

    def close(self) -> None:
        self._db.close()

    __del__ = close

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self._run(query, values).fetchall()

    def _batches(self, query: str, after: object) -> Iterator[list[Any]]:
        """Rows in order of their first column. The table may change between two batches."""
        while rows := self._rows(f"{query}>? ORDER BY 1 LIMIT {BATCH}", after):
            yield rows
            after = rows[-1][0]

    def _absent(self, table: str, column: str, ids: list[int]) -> set[int]:
        query = (
            "SELECT value FROM json_each(?)"
            f" WHERE NOT EXISTS (SELECT 1 FROM {table} WHERE {table}.{column}=value)"
        )
        return set(self._column(query, msgspec.json.encode(ids).decode()))

    def _column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self._run(query, values).fetchall()]

    def _renew(self, name: str) -> None:
        self._rows(f"UPDATE {self.label} SET generation=? WHERE name=?", self._generation, name)

    def _outdated(self) -> list[str]:
        query = f"SELECT name FROM {self.label} WHERE generation<? LIMIT {BATCH}"
        return self._column(query, self._generation)

    def size_in_bytes(self) -> int:
        return int(self._column("PRAGMA page_count")[0] * _PAGE_BYTES)


class DigestTable(PackedTable[R]):
    """Its `id` is the digest of the name. A first list goes in a batch at a time."""

    @abstractmethod
    def _insert_all(self, records: Sequence[R]) -> None: ...

    def _insert(self, record: R) -> None:
        self._insert_all([record])

    def put_all(self, records: Sequence[R]) -> None:
        # An id that comes twice counts once, so names that collide go the long way, past `get`.
        if len(self._absent(self.label, "id", [digest(r.name) for r in records])) < len(records):
            super().put_all(records)
            return
        self._insert_all(records)
        for record in records:
            self._changed(None, record)

"""Tables of slim records. Those that grow with the number of pods are kept in SQLite.

A Python object costs about a hundred bytes a field. SQLite holds only a few pages in memory, and
the rest in a temporary file that has no name and ends with the process.
"""

import sqlite3
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from ipamgc.core.model import Record
from ipamgc.errors import DiskError
from ipamgc.telemetry.logs import log

R = TypeVar("R", bound=Record)
# Told the old record and the new, after each real change.
Listener = Callable[[R | None, R | None], None]
_EXAMPLES = 20
_BATCH = 500
_PAGE_BYTES, _PAGES_IN_MEMORY = 4096, 96


def unheard(old: object, new: object) -> None:
    pass


class Table(ABC, Generic[R]):
    """A sink for one resource."""

    def __init__(self, label: str, listener: Listener[R]) -> None:
        self.label, self._listener = str(label), listener
        self.count = 0
        self.changes = 0
        self.unreadable = 0
        # Why, by name, for the first few of them.
        self.unreadable_examples: dict[str, str] = {}

    @abstractmethod
    def get(self, name: str) -> R | None: ...

    @abstractmethod
    def size_in_bytes(self) -> int:
        """What it takes of the process's memory."""

    @abstractmethod
    def begin_generation(self) -> None: ...

    @abstractmethod
    def _store(self, records: Sequence[R]) -> None:
        """Add or replace them, as of the present generation."""

    @abstractmethod
    def _delete(self, name: str) -> None: ...

    @abstractmethod
    def _outdated(self) -> Iterable[str]:
        """The names that were stored in earlier generations."""

    def _reindex(self, gone: Sequence[R], come: Sequence[R]) -> None:
        """For a table that finds its records by more than their names."""

    def close(self) -> None:
        """Give back what Python's collector does not know of."""

    def put_all(self, records: Sequence[R]) -> None:
        for record in records:
            self.put(record)

    def put(self, record: R) -> None:
        old = self.get(record.name)
        self._store([old if old == record else record])
        if old != record:
            self._reindex([old] if old else [], [record])
            self._changed(old, record)

    def remove(self, name: str) -> None:
        if (old := self.get(name)) is not None:
            self._delete(name)
            self._reindex([old], [])
            self._changed(old, None)

    def put_or_remove(self, name: str, record: R | None) -> None:
        self.put(record) if record else self.remove(name)

    def sweep(self) -> Iterator[str]:
        for name in self._outdated():
            self.remove(name)
            yield name

    def _changed(self, old: R | None, new: R | None) -> None:
        self.changes += 1
        self.count += (new is not None) - (old is not None)
        if old and old.unreadable:
            self.unreadable -= 1
            self.unreadable_examples.pop(old.name, None)
        if new and new.unreadable:
            self.unreadable += 1
            if len(self.unreadable_examples) < _EXAMPLES:
                self.unreadable_examples[new.name] = new.unreadable
            if not (old and old.unreadable):
                event = "cannot decode an object; keeping all that depends on it"
                log.warning(event, resource=self.label, name=new.name, error=new.unreadable)
        self._listener(old, new)


class PlainTable(Table[R]):
    """For resources counted in thousands at most. `index_by` gives a record's lookup keys."""

    def __init__(
        self,
        label: str,
        listener: Listener[R],
        index_by: Callable[[R], Iterable[object]] = lambda record: (),
    ) -> None:
        super().__init__(label, listener)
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

    def _store(self, records: Sequence[R]) -> None:
        for record in records:
            self.records[record.name] = record
            self._not_renewed.discard(record.name)

    def _delete(self, name: str) -> None:
        del self.records[name]

    def _outdated(self) -> Iterable[str]:
        outdated, self._not_renewed = self._not_renewed, set()
        return outdated

    def _reindex(self, gone: Sequence[R], come: Sequence[R]) -> None:
        for key in (key for record in gone for key in self._index_by(record)):
            if rest := tuple(other for other in self._index.pop(key, ()) if other not in gone):
                self._index[key] = rest
        for record in come:
            self._index.update((key, (*self.find(key), record)) for key in self._index_by(record))


def _disk_is_usable() -> bool:
    try:
        with closing(sqlite3.connect("")) as db:
            db.executescript("PRAGMA cache_size=1; CREATE TABLE probe AS SELECT zeroblob(100000)")
    except sqlite3.DatabaseError as error:
        log.info("no temporary file can be written, so the cache is in memory", error=str(error))
        return False
    return True


class StoredTable(Table[R]):
    """Each record is a row of JSON. `indexes` is the schema of whatever `_reindex` keeps."""

    # Whether new tables use a file. None until the first one is made.
    use_disk: ClassVar[bool | None] = None

    def __init__(
        self, label: str, shape: type[R], listener: Listener[R] = unheard, indexes: str = ""
    ) -> None:
        super().__init__(label, listener)
        if StoredTable.use_disk is None:
            StoredTable.use_disk = _disk_is_usable()
        self._decode, self._generation = msgspec.json.Decoder(shape).decode, 0
        self._on_disk = StoredTable.use_disk
        place = "" if self._on_disk else ":memory:"
        self._db = sqlite3.connect(place, isolation_level=None, check_same_thread=False)
        # One transaction that never ends, with no journal: there is nothing to roll back to.
        self._db.executescript(
            f"""PRAGMA page_size={_PAGE_BYTES}; PRAGMA cache_size={_PAGES_IN_MEMORY};
                PRAGMA journal_mode=OFF; PRAGMA temp_store={"FILE" if self._on_disk else "MEMORY"};
                BEGIN; CREATE TABLE records (name PRIMARY KEY, generation, body) WITHOUT ROWID;
                {indexes}"""
        )

    def close(self) -> None:
        self._db.close()

    __del__ = close

    def _rows(self, query: str, *values: object, each: Iterable[Any] | None = None) -> list[Any]:
        """With `each`, the statement runs once for every row of values."""
        try:
            if each is not None:
                return self._db.executemany(query, each).fetchall()
            return self._db.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            # A failed write leaves the table in any state, so nothing may read it again.
            self.close()
            if not self._on_disk:
                raise
            StoredTable.use_disk = False
            raise DiskError(error) from None

    def _column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self._rows(query, *values)]

    def _pack(self, record: R) -> bytes:
        return msgspec.json.encode(replace(record, name=""))

    def _unpack(self, name: str, body: bytes) -> R:
        return replace(self._decode(body), name=name)

    def get(self, name: str) -> R | None:
        rows = self._rows("SELECT body FROM records WHERE name=?", name)
        return self._unpack(name, rows[0][0]) if rows else None

    def starting(self, prefix: str) -> list[R]:
        query = "SELECT name, body FROM records WHERE name BETWEEN ?1 AND ?1 || char(0x10ffff)"
        return [self._unpack(*row) for row in self._rows(query, prefix)]

    def name_batches(self, condition: str = "TRUE", *values: object) -> Iterator[list[str]]:
        """In order. The table may change between two batches."""
        query = f"SELECT name FROM records WHERE name>? AND {condition} ORDER BY 1 LIMIT {_BATCH}"
        names = [""]
        while names := self._column(query, names[-1], *values):
            yield names

    def names(self, condition: str = "TRUE", *values: object) -> Iterator[str]:
        return (name for batch in self.name_batches(condition, *values) for name in batch)

    def absent(
        self, keys: Sequence[Any], table: str = "records", column: str = "name"
    ) -> list[Any]:
        held = f"SELECT 1 FROM {table} WHERE {column}=value"
        query = f"SELECT value FROM json_each(?) WHERE NOT EXISTS ({held})"
        return self._column(query, msgspec.json.encode(keys).decode())

    def size_in_bytes(self) -> int:
        pages: int = self._column("PRAGMA page_count")[0]
        return (min(pages, _PAGES_IN_MEMORY) if self._on_disk else pages) * _PAGE_BYTES

    def put_all(self, records: Sequence[R]) -> None:
        """A first list comes in order of name, so its batches need no look at each record."""
        names = {record.name for record in records}
        among = "SELECT 1 FROM records WHERE name BETWEEN ? AND ? LIMIT 1"
        if not names or len(names) < len(records) or self._rows(among, min(names), max(names)):
            super().put_all(records)
            return
        self._store(records)
        self._reindex([], records)
        for record in records:
            self._changed(None, record)

    def begin_generation(self) -> None:
        self._generation += 1

    def _store(self, records: Sequence[R]) -> None:
        rows = [(record.name, self._generation, self._pack(record)) for record in records]
        self._rows("REPLACE INTO records VALUES (?,?,?)", each=rows)

    def _delete(self, name: str) -> None:
        self._rows("DELETE FROM records WHERE name=?", name)

    def _outdated(self) -> Iterable[str]:
        return self.names("generation<?", self._generation)

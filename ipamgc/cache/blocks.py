"""Blocks by name, by address and by what they mention, and the handles that they use."""

import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from sys import intern

import msgspec

from ipamgc.cache.tables import (
    BATCH,
    DigestTable,
    Listener,
    Numbering,
    PackedTable,
    decode,
    digest,
    encode,
    from_column,
    squeeze,
    to_column,
    unsqueeze,
)
from ipamgc.core.addresses import Span
from ipamgc.core.allocator.cluster import BlockUse
from ipamgc.core.model import Block, Handle, ObjectKind

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_decode_block = msgspec.msgpack.Decoder(Block).decode
# Keeps apart the digests of a handle, a pod and a node that have one name.
_KINDS = {"handle": 0, "pod": 1, "node": 2}


def nodes_of(block: Block) -> set[str]:
    return {block.host, *[allocation.node for allocation in block.allocations]} - {""}


def _mentions(block: Block) -> set[int]:
    return {
        *map(digest, block.handle_names),
        *[digest(a.pod) ^ _KINDS["pod"] for a in block.allocations if a.pod],
        *[digest(name) ^ _KINDS["node"] for name in nodes_of(block)],
    }


class BlockTable(PackedTable[Block]):
    def __init__(self, listener: Listener) -> None:
        super().__init__(
            ObjectKind.BLOCK,
            listener,
            """CREATE TABLE ipamblocks (id INTEGER PRIMARY KEY, name UNIQUE, first, last, host,
                                        generation, by_node, irregular);
               CREATE INDEX by_address ON ipamblocks (first, last);
               CREATE TABLE bodies (id INTEGER PRIMARY KEY, body);
               CREATE TABLE mentions (what, block, PRIMARY KEY (what, block)) WITHOUT ROWID;""",
        )
        self._sizes: Counter[int] = Counter()
        self._packer = zstd.ZstdCompressor(level=1)

    def get(self, name: str) -> Block | None:
        found = self._column(
            "SELECT body FROM ipamblocks JOIN bodies USING (id) WHERE name=?", name
        )
        return _decode_block(zstd.ZstdDecompressor().decompress(found[0])) if found else None

    def names(self) -> list[str]:
        return self._column("SELECT name FROM ipamblocks ORDER BY first")

    def spans(self) -> list[Span]:
        rows = self._rows("SELECT first, last FROM ipamblocks WHERE first IS NOT NULL")
        return [Span(from_column(first), from_column(last)) for first, last in rows]

    def mentioning(self, what: str, name: str) -> list[str]:
        """Blocks that may mention this handle, pod or node."""
        return self.with_digest(digest(name) ^ _KINDS[what])

    def with_digest(self, mention: int) -> list[str]:
        query = "SELECT name FROM mentions JOIN ipamblocks ON id=block WHERE what=?"
        return self._column(query, mention)

    def never_mentioned(self, digests: list[int]) -> set[int]:
        return self._absent("mentions", "what", digests)

    def nodes_in(self, name: str) -> set[str]:
        rows = self._rows("SELECT host, by_node FROM ipamblocks WHERE name=?", name)
        return {node for host, by_node in rows for node in (host, *decode(by_node))}

    def overlapping(self, span: Span) -> list[str]:
        """CIDRs either nest or are apart, so a wider block starts at a multiple of its size."""
        query = "SELECT name FROM ipamblocks WHERE first BETWEEN ? AND ?"
        names = self._column(query, *map(to_column, span))
        starts = {span.first - span.first % size for size in self._sizes if size > span.size}
        for start in starts - {span.first}:
            query = "SELECT name FROM ipamblocks WHERE first=? AND last>=?"
            names += self._column(query, to_column(start), to_column(span.first))
        return names

    def uses(self) -> Iterator[BlockUse]:
        query = "SELECT id, name, first, last, host, by_node, irregular FROM ipamblocks WHERE id"
        for rows in self._batches(query, 0):
            for _, name, first, last, host, by_node, irregular in rows:
                span = None if first is None else Span(from_column(first), from_column(last))
                counts = {intern(node): count for node, count in decode(by_node).items()}
                yield BlockUse(intern(name), span, intern(host), counts, bool(irregular))

    def _insert(self, record: Block) -> None:
        span = record.span
        ends = map(to_column, span) if span else (None, None)
        query = "INSERT INTO ipamblocks (name, first, last) VALUES (?,?,?)"
        self._store(self._run(query, (record.name, *ends)).lastrowid, record, set())
        if span:
            self._sizes[span.size] += 1

    def _replace(self, old: Block, new: Block) -> None:
        if old.cidr == new.cidr:
            self._store(self._id(old), new, _mentions(old))
        else:
            super()._replace(old, new)

    def _delete(self, record: Block) -> None:
        block_id = self._id(record)
        self._mention(block_id, before=_mentions(record), after=set())
        self._run("DELETE FROM ipamblocks WHERE id=?", (block_id,))
        self._run("DELETE FROM bodies WHERE id=?", (block_id,))
        if span := record.span:
            self._sizes -= Counter([span.size])

    def _id(self, record: Block) -> int:
        return int(self._column("SELECT id FROM ipamblocks WHERE name=?", record.name)[0])

    def _store(self, block_id: int | None, record: Block, mentioned: set[int]) -> None:
        by_node = encode(dict(Counter([a.node for a in record.allocations])))
        query = "UPDATE ipamblocks SET host=?, generation=?, by_node=?, irregular=? WHERE id=?"
        irregular = record.deleted or bool(record.problem)
        self._run(query, (record.host, self._generation, by_node, irregular, block_id))
        body = self._packer.compress(encode(record), self._packer.FLUSH_FRAME)
        self._run("INSERT OR REPLACE INTO bodies VALUES (?,?)", (block_id, body))
        self._mention(block_id, before=mentioned, after=_mentions(record))

    def _mention(self, block_id: int | None, *, before: set[int], after: set[int]) -> None:
        for query, changed in (
            ("DELETE FROM mentions WHERE what=? AND block=?", before - after),
            ("INSERT INTO mentions VALUES (?,?)", after - before),
        ):
            if changed:
                self._db.executemany(query, [(what, block_id) for what in changed])


_NAMED = "id=? AND name IN (?,?)"
# The first byte of a squeezed `k8s-pod-network.<64 hex digits>`.
_SANDBOX_FORM = 128 + 32
# With the digest, 72 bits tell one shortened name from another.
_SHORT_BYTES = 4


def _key(name: str) -> tuple[int, bytes, bytes]:
    """Its digest, and its name both whole and shortened."""
    whole = squeeze(name)
    return digest(name), whole, whole[:_SHORT_BYTES] if whole[0] == _SANDBOX_FORM else whole


class HandleTable(DigestTable[Handle]):
    def __init__(self, listener: Listener, blocks: BlockTable) -> None:
        super().__init__(
            ObjectKind.HANDLE,
            listener,
            """CREATE TABLE ipamhandles (id, name, generation, version, content,
                                         PRIMARY KEY (id, name)) WITHOUT ROWID;""",
        )
        self._blocks = blocks
        # The handles of one block are all alike but for their names and versions.
        self._contents = Numbering[tuple[str, tuple[str, ...], bool]]()

    def get(self, name: str) -> Handle | None:
        query = f"SELECT version, content FROM ipamhandles WHERE {_NAMED}"
        for version, content in self._rows(query, *_key(name)):
            return Handle(name, *self._contents.values[content], unsqueeze(version))
        return None

    def follow(self, old: Block | None, new: Block | None) -> None:
        """Must hear of every change to a block."""
        if not self.count:
            return
        before, after = (block.handle_names if block else set() for block in (old, new))
        for name in before ^ after:
            handle_id, whole, short = _key(name)
            wanted, present = (short, whole) if name in after else (whole, short)
            query = "UPDATE OR IGNORE ipamhandles SET name=? WHERE id=? AND name=?"
            self._run(query, (wanted, handle_id, present))

    def missing(self, names: Collection[str]) -> set[str]:
        """A collision can hide one from this report, which decides nothing."""
        absent = self._absent(self.label, "id", [*map(digest, names)])
        return {name for name in names if digest(name) in absent} if absent else set()

    def unmentioned(self) -> Iterator[list[str]]:
        """In batches, so that the tables may change meanwhile."""
        for rows in self._batches("SELECT id FROM ipamhandles WHERE id", -(1 << 63)):
            yield [
                name
                for handle_id in self._blocks.never_mentioned([row[0] for row in rows])
                for packed in self._column("SELECT name FROM ipamhandles WHERE id=?", handle_id)
                if (name := self._name(handle_id, packed)) is not None
            ]

    def _insert_all(self, records: Sequence[Handle]) -> None:
        keys = [_key(record.name) for record in records]
        unused, rows = self._blocks.never_mentioned([key[0] for key in keys]), []
        for (handle_id, whole, short), record in zip(keys, records, strict=True):
            name, version = whole if handle_id in unused else short, squeeze(record.version)
            content = record.unreadable, tuple(map(intern, record.blocks)), record.deleted
            rows.append(
                (handle_id, name, self._generation, version, self._contents.acquire(content))
            )
        self._db.executemany("INSERT INTO ipamhandles VALUES (?,?,?,?,?)", rows)

    def _delete(self, record: Handle) -> None:
        self._run(f"DELETE FROM ipamhandles WHERE {_NAMED}", _key(record.name))
        self._contents.release((record.unreadable, record.blocks, record.deleted))

    def _renew(self, name: str) -> None:
        self._rows(
            f"UPDATE ipamhandles SET generation=? WHERE {_NAMED}", self._generation, *_key(name)
        )

    def _outdated(self) -> list[str]:
        query = "SELECT id, name, content FROM ipamhandles WHERE generation<? LIMIT ?"
        names: list[str] = []
        while not names and (rows := self._rows(query, self._generation, BATCH)):
            for handle_id, packed, content in rows:
                if (name := self._name(handle_id, packed)) is not None:
                    names.append(name)
                else:
                    self._run("DELETE FROM ipamhandles WHERE id=? AND name=?", (handle_id, packed))
                    self._contents.release(self._contents.values[content])
                    self.count -= 1
        return names

    def _name(self, handle_id: int, packed: bytes) -> str | None:
        """None only if it was shortened because another's digest is the same."""
        if packed[0] != _SANDBOX_FORM or len(packed) > _SHORT_BYTES:
            return unsqueeze(packed)
        blocks = filter(None, map(self._blocks.get, self._blocks.with_digest(handle_id)))
        names = (name for block in blocks for name in block.handle_names)
        return next((n for n in names if digest(n) == handle_id and _key(n)[2] == packed), None)

"""The tables that grow with the number of pods, packed into in-memory SQLite.

A Python object costs about a hundred bytes a field; a row costs little more than its content.
Records come back whole. Digests are used only to find candidates, which are then compared by
name, so a collision costs a lookup and never changes an answer.
"""

import itertools
import sqlite3
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec

from ipamgc.cluster.tables import R, Table
from ipamgc.core.addresses import IPV6, Address, Span
from ipamgc.core.capacity import BlockUse
from ipamgc.core.model import Block, Claim, Handle, Pod
from ipamgc.core.view import Claims

# SipHash with a key drawn for each process, so that no name can be made to collide.
digest = hash

_BATCH = 500
_COMMON_PREFIX = "k8s-pod-network."
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode
_decode_block = msgspec.msgpack.Decoder(Block).decode


def squeeze(text: str) -> bytes:
    """Lossless, and half the size for the IDs and handles that end in hex."""
    common = text.startswith(_COMMON_PREFIX)
    text = text.removeprefix(_COMMON_PREFIX)
    cut = (text.rfind(".") + 1) or (text.rfind(":") + 1)
    try:
        tail = bytes.fromhex(text[cut:])
    except ValueError:
        tail = b""
    if not 0 < len(tail) < 128 or tail.hex() != text[cut:]:
        tail, cut = b"", len(text)
    return bytes((common << 7 | len(tail),)) + tail + text[:cut].encode()


def unsqueeze(packed: bytes) -> str:
    end = (packed[0] & 127) + 1
    prefix = _COMMON_PREFIX if packed[0] >> 7 else ""
    return prefix + packed[end:].decode() + packed[1:end].hex()


def _column(address: Address) -> int | bytes:
    """SQLite sorts integers before blobs, and so IPv4 before IPv6, as we do."""
    return address if address < IPV6 else (address - IPV6).to_bytes(16)


def _address(column: int | bytes) -> Address:
    return column if isinstance(column, int) else IPV6 + int.from_bytes(column)


class PackedTable(Table[R]):
    def __init__(self, label: str, schema: str) -> None:
        super().__init__(label)
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        # One transaction that never ends, with no journal: there is nothing to roll back to.
        self._db.executescript(
            f"PRAGMA page_size=16384; PRAGMA journal_mode=OFF; PRAGMA temp_store=MEMORY; {schema}"
        )
        self._db.execute("BEGIN")
        self._run = self._db.cursor().execute

    def close(self) -> None:
        self._db.close()

    __del__ = close

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self._run(query, values).fetchall()

    def _absent(self, table: str, column: str, ids: list[int]) -> set[int]:
        query = (
            "SELECT value FROM json_each(?)"
            f" WHERE NOT EXISTS (SELECT 1 FROM {table} WHERE {table}.{column}=value)"
        )
        return {row[0] for row in self._rows(query, msgspec.json.encode(ids).decode())}

    def size_in_bytes(self) -> int:
        return int(self._rows("PRAGMA page_count")[0][0] * self._rows("PRAGMA page_size")[0][0])


class _NodeIds:
    """Small numbers for the node names that rows refer to, for as long as any does."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}
        self.names: dict[int, str] = {}
        self._uses: Counter[str] = Counter()
        self._unused = itertools.count()

    def acquire(self, name: str) -> int:
        if name not in self.ids:
            self.ids[name] = number = next(self._unused)
            self.names[number] = name
        self._uses[name] += 1
        return self.ids[name]

    def release(self, name: str) -> None:
        self._uses[name] -= 1
        if not self._uses[name]:
            del self._uses[name], self.names[self.ids.pop(name)]


class PodTable(PackedTable[Pod]):
    def __init__(self) -> None:
        super().__init__(
            "pods",
            """CREATE TABLE pods (id, name, node, terminating, generation, rest,
                                  PRIMARY KEY (id, name)) WITHOUT ROWID;
               CREATE TABLE claims (address, pod, PRIMARY KEY (address, pod)) WITHOUT ROWID;""",
        )
        self._twins: set[int] = set()
        self._nodes = _NodeIds()

    def get(self, name: str) -> Pod | None:
        found = None
        for pod in self._with_id(digest(name)):
            if pod.name == name:
                found = pod
            else:
                # Every insert follows a get, so this sees each collision.
                self._twins.add(digest(name))
        return found

    def _with_id(self, pod_id: int) -> list[Pod]:
        pods = []
        query = "SELECT name, node, terminating, rest FROM pods WHERE id=?"
        for name, node, terminating, rest in self._rows(query, pod_id):
            why, finished, host, mirror, created, sandbox, claims = _decode(rest)
            state = finished, host, mirror, bool(terminating), created, unsqueeze(sandbox)
            pods.append(
                Pod(name, why, self._nodes.names[node], *state, tuple(map(_address, claims)))
            )
        return pods

    def claims(self, span: Span, limit: int = -1) -> Claims:
        found: Claims = {}
        nodes = self._nodes.names
        for column, pod_id, name, node, terminating in self._rows(
            "SELECT address, id, name, node, terminating FROM claims JOIN pods ON pods.id=pod"
            " WHERE address BETWEEN ? AND ? LIMIT ?",
            *map(_column, span),
            limit,
        ):
            address = _address(column)
            if pod_id in self._twins and address not in (self.get(name) or Pod("")).claims:
                continue
            found.setdefault(address, []).append(Claim(name, nodes[node], bool(terminating)))
        return found

    def names_on(self, nodes: Iterable[str]) -> dict[str, set[str]]:
        """Reads the whole table, so ask for many nodes at once."""
        found: dict[str, set[str]] = {node: set() for node in nodes}
        query = "SELECT node, name FROM pods WHERE node IN (SELECT value FROM json_each(?))"
        ids = [self._nodes.ids[node] for node in found if node in self._nodes.ids]
        for node, name in self._rows(query, msgspec.json.encode(ids).decode()):
            found[self._nodes.names[node]].add(name)
        return found

    def namespaces(self, most: int) -> list[str]:
        query = "SELECT DISTINCT substr(name, 1, instr(name, '/') - 1) FROM pods LIMIT ?"
        return [row[0] for row in self._rows(query, most)]

    def _insert(self, record: Pod) -> None:
        pod_id, claims = digest(record.name), [*map(_column, record.claims)]
        node = self._nodes.acquire(record.node)
        flags = record.unreadable, record.finished, record.host_network, record.mirror
        rest = _encode((*flags, record.created, squeeze(record.sandbox), claims))
        self._run(
            "INSERT INTO pods VALUES (?,?,?,?,?,?)",
            (pod_id, record.name, node, int(record.terminating), self._generation, rest),
        )
        self._claim(pod_id, claims)

    def _claim(self, pod_id: int, columns: Iterable[int | bytes]) -> None:
        for column in columns:
            self._run("INSERT OR IGNORE INTO claims VALUES (?,?)", (column, pod_id))

    def _delete(self, record: Pod) -> None:
        pod_id = digest(record.name)
        self._run("DELETE FROM pods WHERE id=? AND name=?", (pod_id, record.name))
        self._nodes.release(record.node)
        for address in record.claims:
            self._run("DELETE FROM claims WHERE address=? AND pod=?", (_column(address), pod_id))
        if pod_id in self._twins:
            for twin in self._with_id(pod_id):
                self._claim(pod_id, map(_column, twin.claims))

    def _renew(self, name: str) -> None:
        query = "UPDATE pods SET generation=? WHERE id=? AND name=?"
        self._run(query, (self._generation, digest(name), name))

    def _outdated(self) -> list[str]:
        query = "SELECT name FROM pods WHERE generation<? LIMIT ?"
        return [row[0] for row in self._rows(query, self._generation, _BATCH)]


def _handle_id(name: str) -> int:
    return digest("handle " + name)


class HandleTable(PackedTable[Handle]):
    def __init__(self) -> None:
        super().__init__(
            "ipamhandles",
            "CREATE TABLE handles (id, name, generation, rest, PRIMARY KEY (id, name))"
            " WITHOUT ROWID;",
        )

    def get(self, name: str) -> Handle | None:
        query = "SELECT name, rest FROM handles WHERE id=?"
        for packed, rest in self._rows(query, _handle_id(name)):
            if unsqueeze(packed) == name:
                why, blocks, deleted, version = _decode(rest)
                return Handle(name, why, tuple(blocks), deleted, unsqueeze(version))
        return None

    def missing(self, names: Collection[str]) -> set[str]:
        """A collision can hide one from this report, which decides nothing."""
        absent = self._absent("handles", "id", [*map(_handle_id, names)])
        return {name for name in names if _handle_id(name) in absent} if absent else set()

    def unmentioned(self, blocks: "BlockTable") -> Iterator[list[str]]:
        """In batches, so that the tables may change meanwhile."""
        query, start = "SELECT id FROM handles WHERE id>=? ORDER BY id LIMIT ?", -(1 << 63)
        while start < 1 << 63 and (ids := [row[0] for row in self._rows(query, start, _BATCH)]):
            yield [
                unsqueeze(row[0])
                for handle_id in blocks._absent("mentions", "what", ids)
                for row in self._rows("SELECT name FROM handles WHERE id=?", handle_id)
            ]
            start = ids[-1] + 1

    def _insert(self, record: Handle) -> None:
        rest = _encode((record.unreadable, record.blocks, record.deleted, squeeze(record.version)))
        row = _handle_id(record.name), squeeze(record.name), self._generation, rest
        self._run("INSERT INTO handles VALUES (?,?,?,?)", row)

    def _delete(self, record: Handle) -> None:
        key = _handle_id(record.name), squeeze(record.name)
        self._run("DELETE FROM handles WHERE id=? AND name=?", key)

    def _renew(self, name: str) -> None:
        query = "UPDATE handles SET generation=? WHERE id=? AND name=?"
        self._run(query, (self._generation, _handle_id(name), squeeze(name)))

    def _outdated(self) -> list[str]:
        query = "SELECT name FROM handles WHERE generation<? LIMIT ?"
        return [unsqueeze(row[0]) for row in self._rows(query, self._generation, _BATCH)]


def nodes_of(block: Block) -> set[str]:
    return {block.host, *[allocation.node for allocation in block.allocations]} - {""}


def _mentions(block: Block) -> set[int]:
    names = ["handle " + name for name in block.handle_names]
    names += ["pod " + a.pod for a in block.allocations if a.pod]
    names += ["node " + name for name in nodes_of(block)]
    return set(map(digest, names))


class BlockTable(PackedTable[Block]):
    def __init__(self) -> None:
        super().__init__(
            "ipamblocks",
            """CREATE TABLE blocks (id INTEGER PRIMARY KEY, name UNIQUE, first, last, host,
                                    generation, by_node);
               CREATE INDEX by_address ON blocks (first, last);
               CREATE TABLE bodies (id INTEGER PRIMARY KEY, body);
               CREATE TABLE mentions (what, block, PRIMARY KEY (what, block)) WITHOUT ROWID;""",
        )
        self._sizes: Counter[int] = Counter()

    def get(self, name: str) -> Block | None:
        for (body,) in self._rows(
            "SELECT body FROM blocks JOIN bodies USING (id) WHERE name=?", name
        ):
            return _decode_block(zlib.decompress(body))
        return None

    def names(self) -> list[str]:
        return [row[0] for row in self._rows("SELECT name FROM blocks ORDER BY first")]

    def mentioning(self, what: str, name: str) -> list[str]:
        """Blocks that may mention this handle, pod or node."""
        query = "SELECT name FROM mentions JOIN blocks ON id=block WHERE what=?"
        return [row[0] for row in self._rows(query, digest(f"{what} {name}"))]

    def nodes_in(self, name: str) -> set[str]:
        rows = self._rows("SELECT host, by_node FROM blocks WHERE name=?", name)
        return {node for host, by_node in rows for node in (host, *_decode(by_node))}

    def overlapping(self, span: Span) -> list[str]:
        """CIDRs either nest or are apart, so a wider block starts at a multiple of its size."""
        rows = self._rows(
            "SELECT name FROM blocks WHERE first BETWEEN ? AND ?", *map(_column, span)
        )
        starts = {span.first - span.first % size for size in self._sizes if size > span.size}
        for start in starts - {span.first}:
            query = "SELECT name FROM blocks WHERE first=? AND last>=?"
            rows += self._rows(query, _column(start), _column(span.first))
        return [row[0] for row in rows]

    def uses(self) -> Iterator[BlockUse]:
        """Read in batches, so that the table may change meanwhile."""
        query = "SELECT id, name, first, last, host, by_node FROM blocks WHERE id>? LIMIT ?"
        after = 0
        while rows := self._rows(query, after, _BATCH):
            for _, name, first, last, host, by_node in rows:
                span = None if first is None else Span(_address(first), _address(last))
                yield BlockUse(name, span, host, _decode(by_node))
            after = rows[-1][0]

    def _insert(self, record: Block) -> None:
        span = record.span
        ends = map(_column, span) if span else (None, None)
        query = "INSERT INTO blocks (name, first, last) VALUES (?,?,?)"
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
        self._run("DELETE FROM blocks WHERE id=?", (block_id,))
        self._run("DELETE FROM bodies WHERE id=?", (block_id,))
        if span := record.span:
            self._sizes -= Counter([span.size])

    def _id(self, record: Block) -> int:
        return int(self._rows("SELECT id FROM blocks WHERE name=?", record.name)[0][0])

    def _store(self, block_id: int | None, record: Block, mentioned: set[int]) -> None:
        by_node = _encode(dict(Counter([a.node for a in record.allocations])))
        query = "UPDATE blocks SET host=?, generation=?, by_node=? WHERE id=?"
        self._run(query, (record.host, self._generation, by_node, block_id))
        # A small window and table: setting up the usual ones takes longer than the work.
        packer = zlib.compressobj(level=1, wbits=12, memLevel=5)
        body = packer.compress(_encode(record)) + packer.flush()
        self._run("INSERT OR REPLACE INTO bodies VALUES (?,?)", (block_id, body))
        self._mention(block_id, before=mentioned, after=_mentions(record))

    def _mention(self, block_id: int | None, *, before: set[int], after: set[int]) -> None:
        for query, changed in (
            ("DELETE FROM mentions WHERE what=? AND block=?", before - after),
            ("INSERT INTO mentions VALUES (?,?)", after - before),
        ):
            if changed:
                self._db.executemany(query, [(what, block_id) for what in changed])

    def _renew(self, name: str) -> None:
        self._run("UPDATE blocks SET generation=? WHERE name=?", (self._generation, name))

    def _outdated(self) -> list[str]:
        query = "SELECT name FROM blocks WHERE generation<? LIMIT ?"
        return [row[0] for row in self._rows(query, self._generation, _BATCH)]

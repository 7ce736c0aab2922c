"""Blocks by name, by address and by what they mention."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from sys import intern

from msgspec import json
from msgspec.structs import replace

from ipamgc.core.addresses import NetworkIndex
from ipamgc.core.model import Block, BlockUse, ObjectKind
from ipamgc.tables import Listener, StoredTable


def _digest(kind: ObjectKind, name: str) -> int:
    """Keyed for each process, so that no name can be made to collide. A collision can hide an
    orphan handle, or name a block too many. It can never make an address look leaked."""
    return hash((kind, name)) >> 16


def _mentions(blocks: Sequence[Block]) -> set[tuple[int, str]]:
    return {(_digest(*mention), block.name) for block in blocks for mention in block.mentions}


# One change has the same few blocks read several times.
@lru_cache(maxsize=16)
def _decode(name: str, body: bytes) -> Block:
    return replace(json.decode(zlib.decompress(body), type=Block), name=name)


class BlockTable(StoredTable[Block]):
    def __init__(self, listener: Listener[Block]) -> None:
        mentions = "CREATE TABLE mentions (what, block, PRIMARY KEY (what, block)) WITHOUT ROWID"
        super().__init__(ObjectKind.BLOCK, Block, listener, mentions)
        self.uses: dict[str, BlockUse] = {}
        self.by_network = NetworkIndex[str]()

    def mentioning(self, kind: ObjectKind, name: str) -> list[str]:
        return self._column("SELECT block FROM mentions WHERE what=?", _digest(kind, name))

    def unmentioned(self, handles: list[str]) -> list[str]:
        by_digest = {_digest(ObjectKind.HANDLE, name): name for name in handles}
        return [by_digest[digest] for digest in self.absent([*by_digest], "mentions", "what")]

    def _pack(self, record: Block) -> bytes:
        return zlib.compress(super()._pack(record), level=1)

    def _unpack(self, name: str, body: bytes) -> Block:
        return _decode(name, body)

    def _reindex(self, gone: Sequence[Block], come: Sequence[Block]) -> None:
        before, after = _mentions(gone), _mentions(come)
        self._rows("DELETE FROM mentions WHERE what=? AND block=?", each=before - after)
        self._rows("INSERT INTO mentions VALUES (?,?)", each=sorted(after - before))
        for block in gone:
            if span := self.uses.pop(block.name).span:
                self.by_network.remove(span, block.name)
        for block in come:
            name, by_node = intern(block.name), Counter([intern(a.node) for a in block.allocations])
            irregular = block.deleted or bool(block.problem)
            self.uses[name] = BlockUse(name, block.span, intern(block.host), {**by_node}, irregular)
            if block.span:
                self.by_network.add(block.span, name)

"""Namespaces by name. Most are alike, so each is stored as its difference from the first few."""

import zlib
from collections.abc import Iterator

import msgspec

from ipamgc.cache.tables import Listener, PackedTable, encode
from ipamgc.core.model import Namespace, ObjectKind

# A namespace that packs to more bytes than this is unlike those before, and joins the samples.
_ALIKE_BYTES = 48
_MOST_SAMPLE_BYTES = 8192
_BARE_DEFLATE = -14

_decode = msgspec.msgpack.Decoder(Namespace).decode


class NamespaceTable(PackedTable[Namespace]):
    def __init__(self, listener: Listener) -> None:
        super().__init__(
            ObjectKind.NAMESPACE,
            listener,
            "CREATE TABLE namespaces (name PRIMARY KEY, generation, samples, body) WITHOUT ROWID;",
        )
        # It only grows, and each row notes how much of it there was.
        self._samples = b""

    def get(self, name: str) -> Namespace | None:
        query = "SELECT name, samples, body FROM namespaces WHERE name=?"
        return next((self._record(*row) for row in self._rows(query, name)), None)

    def __iter__(self) -> Iterator[Namespace]:
        batches = self._batches("SELECT name, samples, body FROM namespaces WHERE name", "")
        return (self._record(*row) for rows in batches for row in rows)

    def _record(self, name: str, samples: int, body: bytes) -> Namespace:
        known = self._samples[:samples] + name.encode()
        return _decode(zlib.decompressobj(_BARE_DEFLATE, known).decompress(body))

    def _insert(self, record: Namespace) -> None:
        plain, known = encode(record), self._samples + record.name.encode()
        packer = zlib.compressobj(level=2, wbits=_BARE_DEFLATE, memLevel=4, zdict=known)
        body = packer.compress(plain) + packer.flush()
        row = record.name, self._generation, len(self._samples), body
        self._run("INSERT INTO namespaces VALUES (?,?,?,?)", row)
        if len(body) > _ALIKE_BYTES and len(self._samples) + len(plain) <= _MOST_SAMPLE_BYTES:
            self._samples += plain

    def _delete(self, record: Namespace) -> None:
        self._run("DELETE FROM namespaces WHERE name=?", (record.name,))

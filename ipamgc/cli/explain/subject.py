"""What the user asked about."""

from typing import NamedTuple

from ipamgc.cache.cache import Cache
from ipamgc.core.addresses import Span, address_or_none, format_address, span_of_cidr
from ipamgc.core.findings import Finding
from ipamgc.errors import SetupError


class Referent(NamedTuple):
    """What the text means in one cluster. `kind` is address, pod, node, pool or cidr."""

    kind: str
    name: str
    span: Span | None = None
    # The text for something else that goes by this name.
    namesake: str = ""

    def concerns(self, finding: Finding) -> bool:
        if self.kind in ("pod", "node"):
            nodes = finding.node, finding.held_on
            return self.name == finding.pod if self.kind == "pod" else self.name in nodes
        pools = finding.pool, *(finding.pools if finding.blocks else ())
        if self.kind == "pool" and self.name in pools:
            return True
        if self.span is None:
            return False
        if finding.address is not None:
            return self.span.holds(finding.address)
        cidrs = (finding.blocks or [finding.block]) if self.kind != "address" else ()
        return any(map(self.span.overlaps, filter(None, map(span_of_cidr, cidrs))))


class Subject:
    def __init__(self, text: str) -> None:
        """Raise SetupError for text that could name nothing in any cluster."""
        self._text = text = text.strip()
        self._address = address_or_none(text.removesuffix("/128" if ":" in text else "/32"))
        self._span = None if self._address is not None else _network(text)
        malformed = ":" in text or text.count("/") > 1 or not text.strip("0123456789./")
        if self._address is None and not self._span and (malformed or not all(text.split("/"))):
            raise SetupError(
                f"{text!r} is not an address, a CIDR, a NAMESPACE/POD, or a node's or pool's name"
            )

    def referent(self, cache: Cache) -> Referent:
        text, address, span = self._text, self._address, self._span
        if address is not None:
            return Referent("address", format_address(address), Span(address, address))
        if span:
            same = [pool.name for pool in cache.pools() if pool.span == span]
            if len(same) == 1:
                return Referent("pool", same[0], span)
            return Referent("cidr", span.cidr, span)
        kind, slash, name = text.partition("/")
        if not slash:
            kind, name = "", text
        # `pool` and `node` are good names for a namespace too.
        elif kind not in ("pool", "node") or cache.pod(text) or cache.blocks_with_pod(text):
            return Referent("pod", text)
        pool = cache.pool_table.get(name)
        if not kind and pool and (cache.node(name) or cache.blocks_with_node(name)):
            return Referent("node", name, namesake=f"pool/{name}")
        if kind == "pool" or (pool and not kind):
            return Referent("pool", name, pool.span if pool else None)
        return Referent("node", name)


def _network(text: str) -> Span | None:
    if (span := span_of_cidr(text)) is None:
        return None
    bare = text.partition("/")[0]
    if address_or_none(bare) != span.first:
        raise SetupError(f"{text!r} has host bits set: give the address {bare}, or {span.cidr}")
    return span

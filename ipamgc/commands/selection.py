"""What a command that writes is narrowed to by its options."""

from collections.abc import Iterable
from dataclasses import dataclass

from ipamgc.cache.cache import Cache
from ipamgc.core.addresses import Address
from ipamgc.core.findings import Finding
from ipamgc.core.scope import Scope
from ipamgc.dumps.reports import Suspects
from ipamgc.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Each part that is given narrows it further."""

    addresses: frozenset[Address] = frozenset()
    nodes: frozenset[str] = frozenset()
    scope: Scope = Scope()  # noqa: RUF009
    suspects: Suspects | None = None

    @classmethod
    def of(
        cls,
        addresses: Iterable[Address] = (),
        nodes: Iterable[str] = (),
        pools: Iterable[str] = (),
        namespaces: Iterable[str] = (),
        suspects: Suspects | None = None,
    ) -> "Selection":
        scope = Scope(pools=frozenset(pools), namespaces=frozenset(namespaces))
        return cls(
            addresses=frozenset(addresses), nodes=frozenset(nodes), scope=scope, suspects=suspects
        )

    def includes(self, finding: Finding) -> bool:
        suspects = self.suspects
        # calicoctl's reports name a handle by its ID, which a datastore may hold in lower case.
        suspected = suspects is None or (
            finding.address in suspects.addresses
            or not suspects.objects.isdisjoint(
                (finding.kind, name) for name in (finding.name, finding.name.lower())
            )
        )
        return (
            suspected
            and (not self.addresses or finding.address in self.addresses)
            and (not self.nodes or finding.node in self.nodes)
            and self.scope.covers(finding)
        )

    def refuse_mistakes(self, cache: Cache, findings: list[Finding]) -> None:
        for pool in sorted(self.scope.pools):
            if not cache.pool_table.get(pool):
                known = ", ".join(sorted(cache.pool_table.records)) or "none"
                raise SetupError(f"There is no IPPool {pool!r}; this cluster has: {known}")
        for node in sorted(self.nodes - {affinity.node for affinity in cache.affinities()}):
            if not cache.node(node) and not cache.blocks_with_node(node):
                raise SetupError(f"No Node, block or allocation has the name {node!r}: check it")
        for name in sorted(self.scope.namespaces - {f.pod.partition("/")[0] for f in findings}):
            if cache.namespaces() is not None and not cache.namespace(name):
                raise SetupError(f"No Namespace or leak has the name {name!r}: check it")
        guid = cache.info.guid if cache.info else ""
        if self.suspects and guid and self.suspects.cluster_guids - {guid}:
            raise SetupError("The report is from another cluster (its clusterGUID differs)")

"""Where ipamgc may write. What lies outside is still judged and reported."""

from collections.abc import Mapping
from dataclasses import dataclass

from ipamgc.core.addresses import LAST_ADDRESS, Span, span_of_cidr, span_of_name
from ipamgc.core.findings import Finding
from ipamgc.core.model import namespace_of


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Empty `pools` or `namespaces` means all of them."""

    pools: frozenset[str] = frozenset()
    namespaces: frozenset[str] = frozenset()
    kept_namespaces: frozenset[str] = frozenset()
    kept_spans: tuple[Span, ...] = ()

    def covers(self, finding: Finding) -> bool:
        return not (self.why_kept(finding) or self.why_outside(finding))

    def why_kept(self, finding: Finding) -> str:
        """The field of the configuration that protects it, from the commands too, if one does."""
        if self.kept_namespaces and not self.kept_namespaces.isdisjoint(_namespaces(finding)):
            return "keep.namespaces"
        if any(kept.overlaps(span) for kept in self.kept_spans for span in _spans(finding)):
            return "keep.cidrs"
        return ""

    def why_outside(self, finding: Finding) -> str:
        """The field of the configuration that leaves it out, if one does."""
        if self.pools and not self.pools.issuperset(finding.pools or [finding.pool]):
            return "pools"
        # Blocks, handles, affinities and tunnels belong to no namespace, so a list rules them out.
        if self.namespaces and not self.namespaces.issuperset(_namespaces(finding)):
            return "namespaces"
        return ""

    def count_pods(self, by_namespace: Mapping[str, int], by_pool: Mapping[str, int]) -> int:
        """About how many pods are in scope. A pool has at most one for each of its allocations."""
        pods = sum(
            count
            for name, count in by_namespace.items()
            if name not in self.kept_namespaces and (not self.namespaces or name in self.namespaces)
        )
        return min(pods, sum(by_pool.get(name, 0) for name in self.pools)) if self.pools else pods


def _namespaces(finding: Finding) -> set[str]:
    """Of all that a write would touch. The empty name stands for what is in no namespace."""
    # A stopped VM's address names no pod, but its handle is <network>.vmi.<namespace>.<VM>.
    of_vm = finding.handle.partition(".vmi.")[2].partition(".")[0]
    pods = (pod for pod in (finding.pod or of_vm, finding.displaced) if pod is not None)
    return {*map(namespace_of, pods)} | ({of_vm} - {""})


def _spans(finding: Finding) -> list[Span]:
    if finding.address is not None:
        # Booking it would create its whole block.
        whole = finding.reason == "no-block" and span_of_name(finding.name)
        return [whole or Span(finding.address, finding.address)]
    cidrs = finding.blocks or filter(None, [finding.block])
    return [span_of_cidr(cidr) or Span(0, LAST_ADDRESS) for cidr in cidrs]

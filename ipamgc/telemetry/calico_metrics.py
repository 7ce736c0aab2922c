"""calico-kube-controllers' own series, under its names, for dashboards that depend on them."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric, UnknownMetricFamily

from ipamgc.telemetry.metrics import Readings, family

_NO_POOL, _NO_NODE, _NO_AFFINITY = "no_ippool", "unknown_node", "no_affinity"
_LABELS = ("ippool", "node")


def calico_families(readings: Readings) -> Iterator[Metric]:
    if readings.result is None:
        return
    uses = {use.pool.name if use.pool else _NO_POOL: use for use in readings.result.uses}
    for name, per_node_name, description, attribute, nameless in (
        ("allocations_in_use", "allocations", "Allocations", "allocated_by_node", _NO_NODE),
        ("allocations_borrowed", "allocations_borrowed", "Borrowed", "borrowed_by_node", _NO_NODE),
        ("blocks", "blocks", "Blocks", "blocks_by_node", _NO_AFFINITY),
    ):
        series = {
            (pool, node or nameless): count
            for pool, use in uses.items()
            for node, count in getattr(use, attribute).items()
        }
        yield family(f"ipam_{name}", f"{description}, by pool and node.", series, _LABELS)
        per_node = Counter[str]()
        for (_, node), count in series.items():
            per_node[node] += count
        yield family(f"ipam_{per_node_name}_per_node", f"{description}.", per_node, ["node"])

    candidates = Counter[tuple[str, str]]()
    for (pool, _, node), count in readings.result.leaks.items():
        candidates[pool or _NO_POOL, node or _NO_NODE] += count
    yield family("ipam_allocations_gc_candidates", "Leaks not yet freed.", candidates, _LABELS)

    # A counter, but typed as one the client library would add _total to its name.
    freed = UnknownMetricFamily("ipam_allocations_gc_reclamations", "Leaks freed.", labels=_LABELS)
    zeros = {(pool, node): 0.0 for pool, use in uses.items() for node in use.allocated_by_node}
    counted = {(pool or _NO_POOL, node): n for (pool, node), n in readings.released_by_node.items()}
    for (pool, node), total in (zeros | counted).items():
        freed.add_metric([pool, node or _NO_NODE], total)
    yield freed

    pools = {name: use for name, use in uses.items() if use.pool}
    sizes = {name: use.size for name, use in pools.items()}
    reserved = {name: use.reserved for name, use in pools.items()}
    yield family("ipam_ippool_size", "Addresses in the pool.", sizes, ["ippool"])
    yield family("ipam_ippool_reserved", "Addresses under an IPReservation.", reserved, ["ippool"])

"""The metrics, as tables that are drawn afresh, so that a series ends with its subject."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from copy import copy
from itertools import starmap

from prometheus_client.core import Metric, UnknownMetricFamily

from ipamgc import __version__
from ipamgc.core.allocator import PoolUse
from ipamgc.core.catalogue import CATALOGUE, LEAK_REASONS, REPAIRABLE, REPORTED, WATCHED, Kind
from ipamgc.core.findings import NO_POOL
from ipamgc.core.model import Pool
from ipamgc.core.times import parse_duration
from ipamgc.engine.state import PassResult, State
from ipamgc.telemetry.memstats import TOP_PARTS, Parts, memory_limit
from ipamgc.telemetry.metrics import Labels, Series, family, top
from ipamgc.timing import monotonic

# The name without its prefix, the help, the series, and the names of the labels.
Row = tuple[str, str, Series | float, str]
_Labelled = tuple[Series, str]

_OWN_METRICS = {Kind.CANNOT_ALLOCATE, Kind.UNALLOCATED_ADDRESS, Kind.HELD_ADDRESS}
_FAULTS = {kind for kind, reason in CATALOGUE if CATALOGUE[kind, reason].wait is None} | REPAIRABLE
_TOP_SOURCES = 10
_TOP_PLACES = 20
_EVERYTHING = "all()"


def families(state: State) -> Iterator[Metric]:
    """Read at once, so that a scrape shows one moment, but built one by one: pools may be many."""
    rows = _controller_rows(state)
    if state.judged:
        rows.append(
            ("datastore_usable", "1 if IPAM can be judged.", not state.datastore_problem, "")
        )
    if result := state.result:
        rows.append(("strict_affinity", "1 if nodes cannot borrow.", state.strict_affinity, ""))
        rows += [*_finding_rows(result), *_pool_rows(result.uses)]
    read = [(f"ipamgc_{name}", text, copy(of), labels.split()) for name, text, of, labels in rows]
    return starmap(family, read)


def memory_family(parts: Parts) -> Metric:
    sizes = {name: sum(n for path, n in parts.items() if path[0] == name) for name in TOP_PARTS}
    return family("ipamgc_memory_bytes", "What the resident memory is used for.", sizes, ["part"])


def _zeros(result: PassResult | None, values: Sequence[str]) -> dict[Labels, int]:
    """For each pool, so that increase() sees its first event."""
    uses = result.uses if result else ()
    return {(use.pool.name, value): 0 for use in uses if use.pool for value in values}


def _controller_rows(state: State) -> list[Row]:
    spec, journal = state.spec, state.journal
    released = _zeros(state.result, LEAK_REASONS)
    released.update(journal.released.items())
    kinds = sorted(REPAIRABLE)
    places = [*_zeros(state.result, kinds), *((NO_POOL, kind) for kind in kinds)]
    repairs = {(kind, pool): journal.repaired[pool, kind] for pool, kind in places}
    unknown = {field: len(names) for field, names in state.unknown_names.items()}
    interval, decisions = parse_duration(spec.sync.full_scan_interval), journal.dry_run_decisions
    return [
        ("build_info", "The running version.", {__version__: 1}, "version"),
        ("dry_run", "1 in dry-run.", spec.dry_run, ""),
        ("leader", "1 if this replica holds the Lease, or needs none.", state.is_leader, ""),
        ("breaker_open", "1 while the breaker holds releases.", state.breaker.is_open, ""),
        ("gates_open", "1 if nothing but dry-run stops its writes.", state.gates_open, ""),
        ("config_valid", "1 if the IPAMGCConfig is valid.", not state.config_problem, ""),
        ("config_drift", "1 if the spec differs from the chart's values.", bool(state.drift), ""),
        ("scope_unknown_names", "Names in the scope that do not exist.", unknown, "field"),
        ("repair_enabled", "1 if repair.enabled is set.", spec.repair.enabled, ""),
        ("repairs_total", "Repairs made.", repairs, "kind pool"),
        ("repairs_undone", "Addresses booked anew in the last hour.", journal.undone.count, ""),
        ("pod_events_total", "Events on waiting pods.", state.pod_events, "outcome"),
        ("memory_limit_bytes", "The container's memory limit; 0 if unknown.", memory_limit(), ""),
        ("full_scan_interval_seconds", "As configured.", interval, ""),
        ("released_addresses_total", "Leaks freed.", released, "pool reason"),
        ("collected_objects_total", "Other garbage collected.", journal.collected, "kind"),
        ("dry_run_decisions_total", "What dry-run would have done.", decisions, "kind reason"),
        ("dry_run_outcomes_total", "What became of its findings.", journal.outcomes, "outcome"),
        ("spared_total", "Due garbage that a fresh read cleared.", journal.spared, ""),
        ("writes_total", "IPAM writes.", journal.writes, "resource outcome"),
        ("api_requests_total", "Requests to the API server.", state.requests, "verb code"),
        ("relists_total", "Complete lists after the first.", state.relists, "resource"),
        ("cached_objects", "Objects in the cache.", state.cached, "resource"),
        ("undecodable_objects", "Objects that would not decode.", state.unreadable, "resource"),
    ]


def _count(
    result: PassResult, kinds: Container[Kind], labels: str, has_pod: bool | None = None
) -> Counter[Labels]:
    counts = Counter[Labels]()
    for place, count in result.by_place.items():
        if place.kind in kinds and has_pod in (None, place.has_pod):
            counts[tuple(str(getattr(place, label)) for label in labels.split())] += count
    return counts


def _finding_rows(result: PassResult) -> Iterator[Row]:
    leak, refusal, held = [Kind.LEAKED_ADDRESS], [Kind.CANNOT_ALLOCATE], [Kind.HELD_ADDRESS]
    unbooked = [Kind.UNALLOCATED_ADDRESS]
    leaks = {**_zeros(result, LEAK_REASONS), **_count(result, leak, "pool reason")}
    yield "leaked_addresses", "Addresses leaked now, due or not.", leaks, "pool reason"
    counts = _count(result, REPORTED, "kind")
    yield "findings", "Current findings.", {k.value: counts[k.value,] for k in WATCHED}, "kind"
    age, overdue = (
        max(0, monotonic() - at) for at in (result.first_leak_seen, result.first_leak_due)
    )
    yield "oldest_leak_age_seconds", "Since the oldest leak was first seen.", age, ""
    yield "leak_overdue_seconds", "The longest that a leak has outlived its grace.", overdue, ""

    def places(kinds: Container[Kind], labels: str, has_pod: bool | None = None) -> _Labelled:
        groups = len({"kind", "reason"} & {*labels.split()})
        return top(_count(result, kinds, labels, has_pod), _TOP_PLACES, for_each=groups), labels

    where, others = "reason pool node", _FAULTS - _OWN_METRICS
    yield "held_addresses", "Held on nodes that have not been heard from.", *places(held, "node")
    yield "cannot_allocate_pods", "Pods that Calico refuses.", *places(refusal, where, True)
    yield "cannot_allocate_nodes", "Nodes that can start no pod.", *places(refusal, where, False)
    yield "unbooked_addresses", "In use, yet free.", *places(unbooked, "pool node")
    yield "faults", "Other findings but garbage.", *places(others, f"kind {where}")
    wanted = top({(node,): n for node, n in result.waiting_for_held.items()}, _TOP_PLACES)
    yield "held_addresses_wanted", "Refused pods that a held address would serve.", wanted, "node"
    by_node = top(_count(result, leak, "node"), _TOP_SOURCES)
    yield "leaked_addresses_by_node", "Leaks now, for the nodes with most.", by_node, "node"
    leaking, refused = Counter[Labels](), Counter[Labels]()
    for (kind, reason, namespace), count in result.by_namespace.items():
        leaking[namespace,] += count * (kind in leak)
        refused[reason, namespace] += count * (kind in refusal and bool(namespace))
    most = top(+leaking, _TOP_SOURCES)
    yield "leaked_addresses_by_namespace", "Leaks now, where there are most.", most, "pod_namespace"
    most, labels = top(+refused, _TOP_PLACES, for_each=1), "reason pod_namespace"
    yield "cannot_allocate_pods_by_namespace", "Pods that Calico refuses.", most, labels


def _pool_rows(uses: Sequence[PoolUse]) -> Iterator[Row]:
    pools = {use.pool: use for use in uses if use.pool}
    for name, text, attribute in (
        ("size_addresses", "Addresses in the pool.", "size"),
        ("allocated_addresses", "Addresses allocated, leaks included.", "allocated"),
        ("reserved_addresses", "Addresses under an IPReservation.", "reserved"),
        ("free_addresses", "Addresses neither allocated nor reserved.", "free"),
        ("borrowed_addresses", "Addresses used outside their block's node.", "borrowed"),
        ("size_blocks", "Blocks that the pool can hold.", "total_blocks"),
        ("blocks", "Blocks that exist.", "blocks"),
        ("free_blocks", "Blocks that can still be claimed.", "free_blocks"),
        ("serves_pods", "1 if pods can get addresses from it.", "serves_pods"),
    ):
        series = {pool.name: getattr(use, attribute) for pool, use in pools.items()}
        yield f"pool_{name}", text, series, "pool"
    disabled = {pool.name: not use.enabled for pool, use in pools.items()}
    yield "pool_disabled", "1 if Calico allocates nothing from it.", disabled, "pool"
    automatic = {pool: use for pool, use in pools.items() if use.serves_pods and not pool.manual}
    for name, attribute in (("addresses", "free"), ("blocks", "free_blocks")):
        free = {pool: getattr(use, attribute) for pool, use in automatic.items()}
        fallback = dict.fromkeys((pool.name for pool in pools), 0) | _fallback(free)
        yield f"pool_fallback_{name}", "Free in pools that take its pods.", fallback, "pool"
    fullest = {(pool.name, use.fullest_node[0]): use.fullest_node[1] for pool, use in pools.items()}
    counts = {place: count for place, count in fullest.items() if place[1]}
    yield "pool_fullest_node_addresses", "Addresses of the fullest node.", counts, "pool node"


def _fallback(free: dict[Pool, int]) -> dict[str, int]:
    """What is free in the other pools that surely take each pool's pods, going by selector text."""

    def audience(pool: Pool) -> tuple[int, str, str]:
        nodes, namespaces = pool.node_selector.strip(), pool.namespace_selector.strip()
        return pool.span.family if pool.span else 0, nodes or _EVERYTHING, namespaces or _EVERYTHING

    by_audience, fallback = Counter[tuple[int, str, str]](), {}
    for pool, count in free.items():
        by_audience[audience(pool)] += count
    for pool, own in free.items():
        version, nodes, namespaces = audience(pool)
        wider = {(version, a, b) for a in (nodes, _EVERYTHING) for b in (namespaces, _EVERYTHING)}
        fallback[pool.name] = sum(by_audience[each] for each in wider) - own
    return fallback


def calico_families(state: State) -> Iterator[Metric]:
    """calico-kube-controllers' own series, under its names, for dashboards that depend on them."""
    if state.result is None:
        return
    no_pool, no_node, labels = "no_ippool", "unknown_node", ("ippool", "node")
    uses = {use.pool.name if use.pool else no_pool: use for use in state.result.uses}
    for name, per_node_name, text, attribute, nameless in (
        ("allocations_in_use", "allocations", "Allocations", "allocated_by_node", no_node),
        ("allocations_borrowed", "allocations_borrowed", "Borrowed", "borrowed_by_node", no_node),
        ("blocks", "blocks", "Blocks", "blocks_by_node", "no_affinity"),
    ):
        series, per_node = {}, Counter[str]()
        for pool, use in uses.items():
            for node, count in getattr(use, attribute).items():
                series[pool, node or nameless] = count
                per_node[node or nameless] += count
        yield family(f"ipam_{name}", f"{text}, by pool and node.", series, labels)
        yield family(f"ipam_{per_node_name}_per_node", f"{text}.", per_node, ["node"])

    leaks = _count(state.result, [Kind.LEAKED_ADDRESS], "pool node").items()
    candidates = {(no_pool if p == NO_POOL else p, node or no_node): n for (p, node), n in leaks}
    yield family("ipam_allocations_gc_candidates", "Leaks not yet freed.", candidates, labels)

    # A counter, but typed as one the client library would add _total to its name.
    freed = UnknownMetricFamily("ipam_allocations_gc_reclamations", "Leaks freed.", labels=labels)
    zeros = {(pool, node): 0 for pool, use in uses.items() for node in use.allocated_by_node}
    counted = {(p or no_pool, node): n for (p, node), n in state.journal.released_by_node.items()}
    for (pool, node), total in (zeros | counted).items():
        freed.add_metric([pool, node or no_node], total)
    yield freed

    sizes = {name: use.size for name, use in uses.items() if use.pool}
    reserved = {name: use.reserved for name, use in uses.items() if use.pool}
    yield family("ipam_ippool_size", "Addresses in the pool.", sizes, ["ippool"])
    yield family("ipam_ippool_reserved", "Addresses under an IPReservation.", reserved, ["ippool"])

"""Prometheus metrics. Most are drawn afresh for each scrape, so a series ends with its subject."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ipamgc import __version__
from ipamgc.core.allocator import PoolUse
from ipamgc.core.findings import NO_POOL, REPORTED, Kind
from ipamgc.core.repairs import REPAIRABLE
from ipamgc.core.verdicts import LEAK_REASONS
from ipamgc.telemetry.pool_metrics import pool_rows
from ipamgc.telemetry.tally import Tally, place_rows

Series = Mapping[Any, float]

_SERIES_A_PIECE = 500


@dataclass(frozen=True, kw_only=True)
class PassResult:
    finished: float
    seconds: float
    full_scan: bool
    kinds: Counter[Kind]
    # By pool, reason and node.
    leaks: Counter[tuple[str, str, str]]
    # Monotonic, and infinite if there is none.
    first_leak_seen: float
    first_leak_due: float
    uses: Sequence[PoolUse]
    tally: Tally = field(default_factory=Tally)


@dataclass(kw_only=True)
class Readings:
    """A copy of the controller's state, so that a scrape shows one moment however long it takes."""

    now: float
    result: PassResult | None
    dry_run: bool
    repair_enabled: bool
    leader: bool
    breaker_open: bool
    gates_open: bool
    config_valid: bool
    config_drift: bool
    # None before the first pass.
    datastore_usable: bool | None
    strict_affinity: bool
    unknown_names: Series
    memory_limit: int
    full_scan_interval: float
    released: Series
    released_by_node: Series
    collected: Series
    repaired: Series
    repairs_undone: int
    dry_run_decisions: Series
    writes: Series
    spared: int
    pod_events: Series
    requests: Series
    relists: Series
    cached: Series = field(default_factory=dict)
    unreadable: Series = field(default_factory=dict)


class SyncMetrics:
    """The metrics that accumulate, with those of the process."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        prometheus.GCCollector(registry=registry)
        self.triggers = prometheus.Counter(
            "ipamgc_sync_triggers", "Changes that asked for a pass.", registry=registry
        )
        self._passes = prometheus.Counter("ipamgc_sync_passes", "Passes run.", registry=registry)
        self._duration = prometheus.Histogram(
            "ipamgc_sync_duration_seconds",
            "Time that a pass took, writes included.",
            buckets=(0.01, 0.05, 0.25, 1, 5, 15, 60),
            registry=registry,
        )
        self._last_pass = prometheus.Gauge(
            "ipamgc_last_successful_sync_timestamp_seconds",
            "When a pass over a complete view last ended.",
            registry=registry,
        )
        self._loop_lag = prometheus.Histogram(
            "ipamgc_event_loop_lag_seconds",
            "How late a timer fired.",
            buckets=(0.01, 0.05, 0.1, 0.25, 1),
            registry=registry,
        )

    def families(self) -> list[Metric]:
        return list(self._registry.collect())

    def observe_lag(self, seconds: float) -> None:
        self._loop_lag.observe(seconds)

    def passed(self, result: PassResult) -> None:
        self._passes.inc()
        self._duration.observe(result.seconds)
        self._last_pass.set(result.finished)


def family(
    name: str, description: str, series: Series | float, labels: Sequence[str] = ()
) -> Metric:
    """A counter if the name ends in _total, else a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(name, description, labels=labels)
    for key, value in series.items() if isinstance(series, Mapping) else [((), series)]:
        metric.add_metric([key] if isinstance(key, str) else key, float(value))
    return metric


class _Alone(NamedTuple):
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


def render(families: Iterable[Metric]) -> Iterator[bytes]:
    """In small pieces: series by node run to megabytes, and take long to write out."""
    for metric in families:
        piece = copy.copy(metric)
        for start in range(0, len(metric.samples) or 1, _SERIES_A_PIECE):
            piece.samples = metric.samples[start : start + _SERIES_A_PIECE]
            text = prometheus.generate_latest(_Alone(piece))
            # A family has its HELP and TYPE lines only once.
            yield text.split(b"\n", 2)[2] if start else text


def controller_families(r: Readings) -> Iterator[Metric]:
    pools = [use.pool.name for use in r.result.uses if use.pool] if r.result else []
    # Zeros, so that increase() sees a pool's first release.
    zeros = {(pool, reason): 0 for pool in pools for reason in LEAK_REASONS}
    repairs = {
        (kind.value, pool): r.repaired.get((kind.value, pool), 0)
        for kind in sorted(REPAIRABLE)
        for pool in (*pools, NO_POOL)
    }
    rows: list[tuple[str, str, Series | float, str]] = [
        ("build_info", "The running version.", {__version__: 1}, "version"),
        ("dry_run", "1 in dry-run.", r.dry_run, ""),
        ("leader", "1 if this replica holds the Lease, or needs none.", r.leader, ""),
        ("breaker_open", "1 while the breaker holds releases.", r.breaker_open, ""),
        ("gates_open", "1 if nothing but dry-run stops this replica writing.", r.gates_open, ""),
        ("config_valid", "1 if the IPAMGCConfig is valid.", r.config_valid, ""),
        ("config_drift", "1 if the spec differs from the chart's values.", r.config_drift, ""),
        ("scope_unknown_names", "Names in the scope that do not exist.", r.unknown_names, "field"),
        ("repair_enabled", "1 if repair.enabled is set.", r.repair_enabled, ""),
        ("repairs_total", "Repairs made.", repairs, "kind pool"),
        ("repairs_undone", "Addresses booked anew in the last hour.", r.repairs_undone, ""),
        ("pod_events_total", "Events on waiting pods.", r.pod_events, "outcome"),
        ("memory_limit_bytes", "The container's memory limit; 0 if unknown.", r.memory_limit, ""),
        ("full_scan_interval_seconds", "As configured.", r.full_scan_interval, ""),
        ("released_addresses_total", "Leaks freed.", {**zeros, **r.released}, "pool reason"),
        ("collected_objects_total", "Other garbage collected.", r.collected, "kind"),
        (
            "dry_run_decisions_total",
            "What dry-run would have done.",
            r.dry_run_decisions,
            "kind reason",
        ),
        ("spared_total", "Due garbage that a fresh read cleared.", r.spared, ""),
        ("writes_total", "IPAM writes.", r.writes, "resource outcome"),
        ("api_requests_total", "Requests to the API server.", r.requests, "verb code"),
        ("relists_total", "Complete lists after the first.", r.relists, "resource"),
        ("cached_objects", "Objects in the cache.", r.cached, "resource"),
        ("undecodable_objects", "Cached objects that would not decode.", r.unreadable, "resource"),
    ]
    if r.datastore_usable is not None:
        rows.append(("datastore_usable", "1 if IPAM can be judged.", r.datastore_usable, ""))
    if result := r.result:
        leaks = Counter(zeros)
        for (pool, reason, _), count in result.leaks.items():
            leaks[pool or NO_POOL, reason] += count
        kinds = {kind.value: result.kinds[kind] for kind in REPORTED}
        age, overdue = (max(0, r.now - t) for t in (result.first_leak_seen, result.first_leak_due))
        rows += [
            ("leaked_addresses", "Addresses leaked now, due or not.", leaks, "pool reason"),
            ("strict_affinity", "1 if nodes cannot borrow addresses.", r.strict_affinity, ""),
            ("findings", "Current findings.", kinds, "kind"),
            ("oldest_leak_age_seconds", "Since the oldest leak was first seen.", age, ""),
            (
                "leak_overdue_seconds",
                "The longest that a leak has outlived its grace.",
                overdue,
                "",
            ),
            *pool_rows(result.uses),
            *place_rows(result.tally),
        ]
    for name, description, series, labels in rows:
        yield family(f"ipamgc_{name}", description, series, labels.split())

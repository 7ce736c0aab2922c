"""The metrics that accumulate, and how any family is built and written out."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ipamgc.timing import monotonic

Series = Mapping[Any, float]
Labels = tuple[str, ...]

OTHER = "(other)"
_SERIES_A_PIECE = 500
_LAG_TICK_SECONDS = 0.1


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
        self.worst_loop_lag = 0.0

    def families(self) -> list[Metric]:
        return list(self._registry.collect())

    async def watch_loop(self) -> NoReturn:
        """Measures how long the event loop is kept from its timers."""
        while True:
            expected = monotonic() + _LAG_TICK_SECONDS
            await asyncio.sleep(_LAG_TICK_SECONDS)
            self._loop_lag.observe(lag := max(0, monotonic() - expected))
            self.worst_loop_lag = max(self.worst_loop_lag, lag)

    def passed(self, seconds: float, finished: float) -> None:
        self._passes.inc()
        self._duration.observe(seconds)
        self._last_pass.set(finished)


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


def top(counts: Mapping[Labels, int], limit: int, *, for_each: int = 0) -> dict[Labels, int]:
    """The largest few, and the rest as one, so that sums stay true.

    The first `for_each` labels form groups, and each group has its own few.
    """
    groups: defaultdict[Labels, list[Labels]] = defaultdict(list)
    for labels in counts:
        groups[labels[:for_each]].append(labels)
    kept = {}
    for group, members in groups.items():
        # Ties go by name, lest series come and go between scrapes.
        members.sort(key=lambda labels: (-counts[labels], labels))
        kept.update({labels: counts[labels] for labels in members[:limit]})
        if rest := members[limit:]:
            others = (OTHER,) * (len(rest[0]) - for_each)
            kept[*group, *others] = sum(counts[labels] for labels in rest)
    return kept

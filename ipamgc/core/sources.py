"""Where leaks come from: by namespace, workload, node and age."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from ipamgc.core.findings import Finding
from ipamgc.core.report import Json
from ipamgc.core.times import format_rfc3339

# A source whose newest leak was booked within this time is still leaking.
RUNNING_SECONDS = 3600
AGES = (("under 1h", RUNNING_SECONDS), ("under 1d", 86_400), ("under 30d", 30 * 86_400))
OLDER, UNDATED = "older", "undated"

# A workload with this many leaks from retries, and at least half of all leaks, is the story.
_STORM = 5
_RETRIES = 3

# The pod is usually gone, with its ownerReferences, so its name is all there is. Kubernetes draws
# the parts that it generates from these characters alone.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_GENERATED = re.compile(
    rf"-(\d+-)*\d+-{_RANDOM}{{5}}$"  # a CronJob's or an indexed Job's
    rf"|-{_RANDOM}{{6,10}}-{_RANDOM}{{5}}$"  # a Deployment's
    rf"|-{_RANDOM}{{5}}$"  # a DaemonSet's or a Job's
    r"|-\d+$"  # a StatefulSet's
)
_LONGEST_GENERATED_NAME = 63
_LONGEST_NAME = 253


class Source(Json):
    name: str
    leaked: int
    pods: int
    # The first and the last allocation. None where no leak has a timestamp.
    oldest: str | None
    newest: str | None
    running: bool


def workload_of(pod: str) -> str:
    """namespace/name without the suffixes that tell replicas apart."""
    namespace, slash, name = pod.partition("/")
    if len(name) > _LONGEST_NAME:
        return pod
    if len(name) == _LONGEST_GENERATED_NAME and re.search(rf"[^-]{_RANDOM}{{5}}$", name):
        # Cut to length: the random five follow whatever is left of the template's hash.
        return namespace + slash + re.sub(rf"-{_RANDOM}{{0,10}}$", "", name[:-5])
    return namespace + slash + (_GENERATED.sub("", name, count=1) or name)


def _grouped(leaks: Iterable[Finding], key: Callable[[Finding], str]) -> dict[str, list[Finding]]:
    groups = defaultdict(list)
    for leak in leaks:
        if name := key(leak):
            groups[name].append(leak)
    return groups


def source_of(name: str, leaks: Sequence[Finding], now: float) -> Source:
    times = sorted(leak.booked_at for leak in leaks if leak.booked_at)
    oldest, newest = map(format_rfc3339, (times[0], times[-1])) if times else (None, None)
    pods, running = {leak.pod for leak in leaks} - {""}, times and now - times[-1] < RUNNING_SECONDS
    return Source(name, len(leaks), len(pods), oldest, newest, bool(running))


def ranked(leaks: Iterable[Finding], key: Callable[[Finding], str], now: float = 0) -> list[Source]:
    sources = (source_of(*group, now) for group in _grouped(leaks, key).items())
    return sorted(sources, key=lambda source: (-source.leaked, source.name))


def by_age(leaks: Iterable[Finding], now: float) -> dict[str, int]:
    counts = dict.fromkeys([*dict(AGES), OLDER, UNDATED], 0)
    for leak in leaks:
        fits = (name for name, seconds in AGES if now - (leak.booked_at or 0) < seconds)
        counts[next(fits, OLDER) if leak.booked_at else UNDATED] += 1
    return counts


def storm(leaks: Sequence[Finding]) -> Source | None:
    """The workload whose pods, failing to start again and again, made most of these leaks.

    It has the pod's name if there is only one.
    """
    by_pod = _grouped(leaks, lambda leak: leak.pod).values()
    retries = [leak for own in filter(_has_retried, by_pod) for leak in own]
    for worst in ranked(retries, lambda leak: workload_of(leak.pod))[:1]:
        if worst.leaked >= _STORM and worst.leaked * 2 >= len(leaks):
            pod = next(leak.pod for leak in retries if workload_of(leak.pod) == worst.name)
            return replace(worst, name=pod) if worst.pods == 1 else worst
    return None


def _has_retried(leaks: list[Finding]) -> bool:
    return (
        len(leaks) >= _STORM
        or len({leak.handle for leak in leaks}) >= _RETRIES
        or any(leak.reason == "sandbox-superseded" for leak in leaks)
    )

"""Memory and event-loop figures that are always cheap to read."""

import asyncio
import gc
import os
import resource
import sys
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

_LAG_TICK_SECONDS = 0.1


def memory_limit() -> int:
    """The cgroup's limit in bytes, or 0 if there is none."""
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int(Path(path).read_text())
            return limit if limit < 1 << 60 else 0
    return 0


def resident_bytes() -> tuple[int, int]:
    """Now, and at the peak."""
    with suppress(OSError, KeyError):
        lines = Path("/proc/self/status").read_text().splitlines()
        fields = {line.partition(":")[0]: line.split()[1:] for line in lines}
        return int(fields["VmRSS"][0]) << 10, int(fields["VmHWM"][0]) << 10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak <<= 0 if sys.platform == "darwin" else 10
    return peak, peak


def process_stats() -> dict[str, Any]:
    rss, peak = resident_bytes()
    return {
        "rssBytes": rss,
        "peakRssBytes": peak,
        "gc": {"pending": gc.get_count(), "generations": gc.get_stats()},
        "tasks": len(asyncio.all_tasks()),
        "openDescriptors": len(os.listdir("/dev/fd")) - 1,
        "heapTracing": tracemalloc.is_tracing(),
    }


class LoopWatch:
    """Measures how long the event loop is kept from its timers."""

    def __init__(self, observe: Callable[[float], None]) -> None:
        self._observe = observe
        self.worst_lag = 0.0

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            expected = loop.time() + _LAG_TICK_SECONDS
            await asyncio.sleep(_LAG_TICK_SECONDS)
            lag = max(0, loop.time() - expected)
            self.worst_lag = max(self.worst_lag, lag)
            self._observe(lag)

"""Heap, CPU and task profiles. Each costs nothing until it is asked for."""

import asyncio
import gzip
import math
import signal
import time
import traceback
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.machinery import SourceFileLoader
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ipamgc.protobuf import declare
from ipamgc.telemetry.logs import log
from ipamgc.telemetry.memstats import Parts, is_near_limit

_PB = declare(
    "pprof",
    ValueType={"type": (1, "int"), "unit": (2, "int")},
    Sample={"location_id": (1, "[]int"), "value": (2, "[]int")},
    Line={"function_id": (1, "int"), "line": (2, "int")},
    Location={"id": (1, "int"), "line": (4, "[]Line")},
    Function={"id": (1, "int"), "name": (2, "int"), "filename": (4, "int")},
    Profile={
        "sample_type": (1, "[]ValueType"),
        "sample": (2, "[]Sample"),
        "location": (4, "[]Location"),
        "function": (5, "[]Function"),
        "string_table": (6, "[]string"),
        "time_nanos": (9, "int"),
        "duration_nanos": (10, "int"),
        "comment": (13, "[]int"),
    },
)


class Frame(NamedTuple):
    function: str
    file: str
    line: int


# Innermost frame first.
Stack = tuple[Frame, ...]


@dataclass
class Profile:
    # (type, unit) of each value; the last is the one that pprof shows.
    types: list[tuple[str, str]]
    samples: dict[Stack, list[int]] = field(default_factory=dict)
    seconds: float = 0
    comment: str = ""

    def add(self, stack: Stack, *values: int) -> None:
        before = self.samples.get(stack, [0] * len(values))
        self.samples[stack] = [a + b for a, b in zip(before, values, strict=True)]

    def as_pprof(self) -> bytes:
        strings = {"": 0}
        locations: dict[Frame, int] = {}

        def string(text: str) -> int:
            return strings.setdefault(text, len(strings))

        message = _PB["Profile"](time_nanos=time.time_ns(), duration_nanos=int(self.seconds * 1e9))
        for kind, unit in self.types:
            message.sample_type.add(type=string(kind), unit=string(unit))
        for stack, values in self.samples.items():
            ids = [locations.setdefault(frame, len(locations) + 1) for frame in stack]
            message.sample.add(location_id=ids, value=values)
        # pprof merges the functions that have one name.
        for (name, file, line), number in locations.items():
            message.location.add(id=number).line.add(function_id=number, line=line)
            # It would strip <module> and the like, taking them for C++ templates.
            name = name.replace("<", "[").replace(">", "]")
            message.function.add(id=number, name=string(name), filename=string(file))
        if self.comment:
            message.comment.append(string(self.comment))
        message.string_table.extend(strings)
        return gzip.compress(message.SerializeToString())

    def as_text(self) -> str:
        kind, unit = self.types[-1]
        total = sum(values[-1] for values in self.samples.values())
        lines = [f"{kind}: {total} {unit} in all", *([self.comment] if self.comment else [])]
        for stack, values in sorted(self.samples.items(), key=lambda item: -item[1][-1]):
            lines += ["", f"{values[-1]} {unit}"]
            lines += [
                f"    {name}  {file}:{line}".removesuffix("  :0") for name, file, line in stack
            ]
        return "\n".join(lines) + "\n"


_SAMPLE_SECONDS = 0.01
_DEEPEST_STACK = 64
_HEAP_FRAMES = 8
# A snapshot takes about twice the tracer's own memory again, so this keeps a profile near 30 MiB.
_TRACER_BUDGET_BYTES = 8 << 20
_GUARD_SECONDS = 0.05


@lru_cache(maxsize=1024)
def _frame(code: CodeType, line: int | None) -> Frame:
    return Frame(f"{Path(code.co_filename).stem}.{code.co_qualname}", code.co_filename, line or 0)


async def cpu_profile(seconds: float) -> Profile:
    """Samples the main thread, where all our work is done, each time 10 ms of CPU are spent."""
    profile = Profile([("samples", "count"), ("cpu", "nanoseconds")], seconds=seconds)
    last = time.process_time_ns()

    def sample(number: int, innermost: FrameType | None) -> None:
        nonlocal last
        frames = islice(traceback.walk_stack(innermost), _DEEPEST_STACK)
        # Signals merge during a long call into C, so weigh by the clock and not by the count.
        before, last = last, time.process_time_ns()
        profile.add(tuple(_frame(frame.f_code, line) for frame, line in frames), 1, last - before)

    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, _SAMPLE_SECONDS, _SAMPLE_SECONDS)
    try:
        await asyncio.sleep(seconds)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        # Not the default action: for a signal still on its way, that would end the process.
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
    return profile


def task_profile() -> Profile:
    profile = Profile([("tasks", "count")])
    for task in asyncio.all_tasks():
        stack = []
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            stack.append(_frame(frame.f_code, frame.f_lineno))
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
        profile.add(tuple(reversed(stack)) or (Frame(task.get_name(), "", 0),), 1)
    return profile


def memory_profile(parts: Parts) -> Profile:
    profile = Profile([("inuse_space", "bytes")])
    for path, size in parts.items():
        # Whole paths as names, or pprof would draw one node for all that are called "objects".
        names = ["/".join(path[:depth]) for depth in range(len(path), 0, -1)]
        profile.add(tuple(Frame(name, "", 0) for name in (*names, "RSS")), size)
    return profile


async def _trace_within_budget(seconds: float) -> bool:
    """Waits while the tracer runs. False as soon as it takes too much memory."""
    end = time.monotonic() + seconds
    while time.monotonic() < end and tracemalloc.is_tracing():
        tracer = tracemalloc.get_tracemalloc_memory()
        if tracer > _TRACER_BUDGET_BYTES or is_near_limit(more=3 * tracer):
            return False
        await asyncio.sleep(_GUARD_SECONDS)
    return True


async def trace_heap_from_now_on() -> None:
    """For --trace-heap: every later heap profile then covers all the time since. It never ends."""
    tracemalloc.start(_HEAP_FRAMES)
    await _trace_within_budget(math.inf)
    tracemalloc.stop()
    log.warning("heap tracing stopped: it went over its memory budget")
    await asyncio.Event().wait()


async def heap_profile(seconds: float) -> Profile:
    """What was allocated in the window, or since --trace-heap began, and is still alive."""
    ours, began = not tracemalloc.is_tracing(), time.monotonic()
    profile = Profile([("inuse_objects", "count"), ("inuse_space", "bytes")])
    if ours:
        tracemalloc.start(_HEAP_FRAMES)
    try:
        if not await _trace_within_budget(seconds):
            profile.comment = "cut short: tracing reached its memory budget"
        snapshot = tracemalloc.take_snapshot() if tracemalloc.is_tracing() else None
    finally:
        if ours:
            tracemalloc.stop()
    profile.seconds = time.monotonic() - began
    if snapshot:
        await asyncio.to_thread(_add_heap_samples, profile, snapshot)
    return profile


def _add_heap_samples(profile: Profile, snapshot: tracemalloc.Snapshot) -> None:
    codes_in = cache(_code_objects)

    # This runs under the tracer, where each allocation is slow.
    @cache
    def frame(traced: tracemalloc.Frame) -> Frame:
        file, line = traced.filename, traced.lineno
        above = (code for code in codes_in(file) if code.co_firstlineno <= line)
        names = (c.co_qualname for c in above if any(at == line for _, _, at in c.co_lines()))
        return Frame(f"{Path(file).stem}.{next(names, '<unknown>')}", file, line)

    for statistic in snapshot.statistics("traceback"):
        stack: Stack = tuple(map(frame, reversed(statistic.traceback)))
        profile.add(stack, statistic.count, statistic.size)


def _code_objects(file: str) -> list[CodeType]:
    """tracemalloc records only files and lines. These name the functions: last and inmost first."""
    codes: list[CodeType] = []
    with suppress(OSError, SyntaxError, ValueError):
        codes += filter(None, [SourceFileLoader(file, file).get_code(file)])
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, CodeType)]
    return sorted(codes, key=lambda code: code.co_firstlineno)[::-1]

"""Memory figures that are always cheap to read, and what the memory is used for."""

import asyncio
import ctypes
import gc
import os
import re
import resource
import sys
import tracemalloc
from asyncio.sslproto import SSLProtocol
from collections import Counter
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

# Bytes by path in a tree, such as ("libraries", "kopf", "objects").
Parts = Counter[tuple[str, ...]]
TOP_PARTS = "interpreter", "libraries", "tables", "findings", "buffers", "allocator", "unexplained"

_MAPPING = re.compile(
    r"^[0-9a-f]+-(?:\S+ +){5}(.*)\n(?:.*\n)*?Rss: +(\d+)(?:.*\n)*?Anonymous: +(\d+)", re.M
)
_POOLS_FREE = re.compile(rb"(?:available blocks|unused pools.*|quantization) *= *([\d,]+)")
_libc = ctypes.CDLL(None)
_imports = Parts()


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    ]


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


def is_near_limit(*, more: int = 0) -> bool:
    return 0 < memory_limit() * 0.9 <= resident_bytes()[0] + more


def _held_by_allocators() -> Parts:
    """Freed, and kept for reuse. Where an allocator does not say, it stays unexplained."""
    held = Parts()
    with suppress(AttributeError):
        _libc.mallinfo2.restype = _MallocInfo
        held["allocator", "malloc"] = _libc.mallinfo2().free
    with suppress(AttributeError):
        # sys._debugmallocstats gives the same, but only on stderr.
        write_stats = ctypes.pythonapi._PyObject_DebugMallocStats
        text, _libc.fmemopen.restype = ctypes.create_string_buffer(8192), ctypes.c_void_p
        write_stats(file := ctypes.c_void_p(_libc.fmemopen(text, len(text), b"w")))
        _libc.fclose(file)
        sizes = _POOLS_FREE.findall(text.value)
        held["allocator", "Python's pools"] = sum(int(n.replace(b",", b"")) for n in sizes)
    return held


def _not_yet_charged() -> int:
    """Memory in use that no file backs, less what the imports so far explain."""
    resident, files = map(int, Path("/proc/self/statm").read_bytes().split()[1:3])
    in_use = (resident - files) * resource.getpagesize() - _held_by_allocators().total()
    return in_use - _imports.total()


def measure_imports() -> None:
    """From now on, each library is charged what the process grows by while it is imported."""
    if _imports or not os.path.exists("/proc/self/statm"):
        return
    execute, importing = SourceFileLoader.exec_module, [""]

    def measured(loader: SourceFileLoader, module: ModuleType) -> None:
        library = loader.name.partition(".")[0]
        # A standard module goes to whoever first needs it.
        if library == importing[-1] or library in sys.stdlib_module_names or library[0] == "_":
            return execute(loader, module)
        importing.append(library)
        before = _not_yet_charged()
        try:
            return execute(loader, module)
        finally:
            importing.pop()
            grown = _not_yet_charged() - before
            _imports["libraries", library, "objects"] += grown

    _imports["interpreter", "objects"] = _not_yet_charged()
    SourceFileLoader.exec_module = measured  # type: ignore[method-assign,assignment]


def size_of(value: object) -> float:
    """With its share of the strings, numbers and records in it, by how many others hold them."""
    size: float = sys.getsizeof(value)
    for name in getattr(value, "__struct_fields__", ()):
        size += size_of(getattr(value, name)) / max(1, sys.getrefcount(getattr(value, name)) - 1)
    return size


def breakdown(tables: dict[str, int], findings: int) -> Parts:
    """The resident set, in parts that sum to it."""
    parts, rss = _imports + _held_by_allocators(), 0
    parts.update({("tables", name): size for name, size in tables.items()})
    parts["findings",] = findings
    connections = (each for each in gc.get_referrers(SSLProtocol) if isinstance(each, SSLProtocol))
    parts["buffers", "TLS"] = sum(len(getattr(each, "_ssl_buffer", b"")) for each in connections)
    with suppress(OSError):
        smaps = Path("/proc/self/smaps").read_text(errors="replace")
        for file, resident, anonymous in (found.groups() for found in _MAPPING.finditer(smaps)):
            rss += int(resident) << 10
            parts[*_owner(file), "mapped files"] += (int(resident) - int(anonymous)) << 10
    left = (rss or resident_bytes()[0]) - parts.total()
    # Free memory that was never touched is not resident, and an allocator counts it all the same.
    parts[("unexplained",) if left >= 0 else ("allocator", "malloc")] += left
    return +parts


def _owner(file: str) -> tuple[str, ...]:
    _, installed, inside = file.rpartition("site-packages/")
    name = inside if installed else os.path.basename(file)
    if not installed and ("python" in name or ".so" not in name):
        return ("interpreter",)
    return "libraries", re.split("[/.]", name)[0]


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

"""Output that fits 80 columns, and that text from the cluster cannot style or steer."""

import json
import math
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec.structs import astuple
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ipamgc.telemetry.logs import printable
from ipamgc.timing import Progress

WIDTH = 80
_BAR = 10
_QUIET_SECONDS = 1.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit 1, which means findings.
        raise BrokenPipeError


class Screen:
    """Gathers lines, and prints them at the end of its `with` block."""

    def __init__(self) -> None:
        self._console = _Console(
            width=min(WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDTH,
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            markup=False,
            emoji=False,
            highlight=False,
        )
        self._lines: list[Text] = []

    def __enter__(self) -> "Screen":
        return self

    def __exit__(self, *_: object) -> None:
        for line in self._lines:
            self._console.print(line, soft_wrap=True)

    @property
    def height(self) -> int:
        return sum(max(1, math.ceil(line.cell_len / WIDTH)) for line in self._lines)

    def _print(self, renderable: Any, indent: int) -> None:
        for line in self._console.render_lines(Padding(renderable, (0, 0, 0, indent)), pad=False):
            self._lines.append(Text.assemble(*((part.text, part.style or "") for part in line)))
            self._lines[-1].rstrip()

    def paragraph(self, text: str, style: str = "") -> None:
        self.say()
        self.say(text, style)

    def more(self, left_out: int, where: str = "--all lists them", *, indent: int = 0) -> None:
        if left_out > 0:
            self.say(f"and {left_out:,} more ({where})", "dim", indent=indent)

    def say(self, text: str = "", style: str = "", *, indent: int = 0) -> None:
        self._print(Text(printable(text) or " ", style, overflow="fold"), indent)

    def verbatim(self, text: str, style: str = "", *, indent: int = 0) -> None:
        """One line however long, for what people copy."""
        self._lines.append(Text(" " * indent + printable(text), style))

    def table(
        self, headings: Sequence[str] | None, rows: Iterable[Sequence[object]], *, indent: int = 0
    ) -> None:
        """Columns of numbers are set to the right, and long text folds."""
        cells = list(rows)
        if not cells:
            return
        table = Table(box=None, pad_edge=False, show_header=headings is not None)
        for index, first in enumerate(cells[0]):
            number = isinstance(first, int)
            widest = max(len(_cell(row[index])) for row in cells)
            table.add_column(
                headings[index] if headings else "",
                justify="right" if number else "left",
                overflow="fold",
                no_wrap=number or widest <= 18,
            )
        for row in cells:
            table.add_row(*(Text(_cell(cell)) for cell in row))
        self._print(table, indent)

    def section(self, headings: Sequence[str], rows: Sequence[Any], *, indent: int = 0) -> None:
        """A table after an empty line, if it has rows. A row may be a struct."""
        if rows:
            self.say()
            cells = (astuple(row) if isinstance(row, msgspec.Struct) else row for row in rows)
            self.table(headings, cells, indent=indent)


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def bar(share: float) -> str:
    filled = int(min(share, 1) * _BAR + 0.5)
    full, empty = "█░" if "utf" in (sys.stdout.encoding or "").lower() else "#."
    return f"{full * filled}{empty * (_BAR - filled)} {int(min(share, 1) * 100):>3}%"


def amount(number: int) -> str:
    """An IPv6 pool's figures would fill the line."""
    return f"{number:,}" if number < 10**7 else f"{number:.1e}".replace("e+", "e")


def print_json(document: Any) -> None:
    json.dump(msgspec.to_builtins(document), sys.stdout, indent=2)
    sys.stdout.write("\n")


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {printable(text)}\n")


@contextmanager
def progress(total: int = 0) -> Iterator[Progress]:
    """On stderr, once the work has proved to be long. A terminal gets one line, redrawn."""
    on_terminal, drawn = sys.stderr.isatty(), False
    next_at = time.monotonic() + _QUIET_SECONDS * (1 if on_terminal else 3)

    def show(what: str, count: int) -> None:
        nonlocal next_at, drawn
        if time.monotonic() >= next_at:
            next_at, drawn = time.monotonic() + (0.1 if on_terminal else 5), True
            line = f"{bar(count / total)} {count:,} of {total:,}" if total else f"{what}: {count:,}"
            sys.stderr.write(f"{line:<40}\r" if on_terminal else f"{line}\n")
            sys.stderr.flush()

    try:
        yield show
    finally:
        if drawn and on_terminal:
            sys.stderr.write(" " * 40 + "\r")

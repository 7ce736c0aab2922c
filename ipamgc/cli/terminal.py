"""Output that fits 80 columns, and that text from the cluster cannot style or steer."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ipamgc.telemetry.logs import printable
from ipamgc.timing import Progress

WIDTH = 80
_QUIET_SECONDS = 1.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit 1, which means findings.
        raise BrokenPipeError


class Screen:
    def __init__(self) -> None:
        self._console = _Console(
            width=min(WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDTH,
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            markup=False,
            emoji=False,
            highlight=False,
        )

    def _print(self, renderable: Any, indent: int) -> None:
        for line in self._console.render_lines(Padding(renderable, (0, 0, 0, indent)), pad=False):
            text = Text.assemble(*((part.text, part.style or "") for part in line))
            text.rstrip()
            self._console.print(text, soft_wrap=True)

    def say(self, text: str = "", style: str = "", *, indent: int = 0) -> None:
        self._print(Text(printable(text) or " ", style, overflow="fold"), indent)

    def verbatim(self, text: str, style: str = "", *, indent: int = 0) -> None:
        """One line however long, for what people copy."""
        self._console.print(Text(" " * indent + printable(text), style), soft_wrap=True)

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


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def print_json(document: Any) -> None:
    json.dump(document, sys.stdout, indent=2)
    sys.stdout.write("\n")


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {printable(text)}\n")


@contextmanager
def progress() -> Iterator[Progress]:
    """On stderr, once the work has proved to be long. A terminal gets one line, redrawn."""
    on_terminal, drawn = sys.stderr.isatty(), False
    next_at = time.monotonic() + _QUIET_SECONDS * (1 if on_terminal else 3)

    def show(what: str, count: int) -> None:
        nonlocal next_at, drawn
        if time.monotonic() >= next_at:
            next_at, drawn = time.monotonic() + (0.1 if on_terminal else 5), True
            line = f"{what}: {count:,}"
            sys.stderr.write(f"{line:<40}\r" if on_terminal else f"{line}\n")
            sys.stderr.flush()

    try:
        yield show
    finally:
        if drawn and on_terminal:
            sys.stderr.write(" " * 40 + "\r")

"""How a command ends. Exit 1 is an answer, so no failure may give it. It must import quickly."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from ipamgc.errors import ApiError, DiskError, RequestError, SetupError

FINDINGS = 1
COULD_NOT = 2
INTERRUPTED = 130

_TRACEBACK_VARIABLE = "IPAMGC_TRACEBACK"
_READ = (
    ". This command needs the ClusterRole ipamgc-read of the chart or deploy/rbac.yaml: get and "
    "list on Calico's IPAM objects, pods, nodes, namespaces, events, services, node Leases and the "
    "IPAMGCConfig"
)
_WRITE = (
    _READ.replace("ipamgc-read", "ipamgc-write")
    + "; watch; create, update and delete on blocks, handles and affinities; and patch on "
    "pods/status"
)
_ROLES = {"check": _READ, "explain": _READ, "dump": _READ, "release": _WRITE, "repair": _WRITE}
_PACKAGE = Path(__file__).parents[1]


def describe(error: BaseException, command: str = "") -> str:
    """What went wrong, in one line."""
    if os.environ.get(_TRACEBACK_VARIABLE):
        traceback.print_exception(error)
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RequestError):
        forbidden = isinstance(error, ApiError) and error.code == 403
        return error.with_advice + (_ROLES.get(command, "") if forbidden else "")
    if isinstance(error, SetupError | click.ClickException):
        return str(error)
    if isinstance(error, DiskError):
        return f"A temporary file failed ({error}): make room, or set TMPDIR to another folder"
    if isinstance(error, MemoryError):
        return "Out of memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    places = [
        f" at {Path(frame.filename).relative_to(_PACKAGE)}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_relative_to(_PACKAGE)
    ]
    cause = " ".join(traceback.format_exception_only(error)[0].split())
    return (
        f"Unexpected error{''.join(places[-1:])} ({cause}): this is a bug in ipamgc. "
        f"Set {_TRACEBACK_VARIABLE}=1 to get the details for a report"
    )


def complain(text: str) -> None:
    from ipamgc.telemetry.logs import printable

    click.echo(f"ipamgc: {printable(text)}", err=True)


@contextmanager
def plain_errors(
    say: Callable[[str], object] = complain, context: click.Context | None = None
) -> Iterator[None]:
    """One line and an exit code, in place of a traceback."""
    try:
        try:
            yield
        finally:
            _flush()
    except (SystemExit, click.exceptions.Exit, click.UsageError):
        raise
    except (KeyboardInterrupt, click.Abort):
        say("interrupted")
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        sys.exit(COULD_NOT)
    except BaseException as error:
        try:
            say(describe(error, (context and context.invoked_subcommand) or ""))
        finally:
            sys.exit(COULD_NOT)


def _flush() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        # Python would try again as it exits, and change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise

"""One log stream on stderr, ours and the libraries', and the lines of --log-allocations."""

import logging
import sys
from typing import Any, TextIO

import structlog
from structlog.typing import EventDict, Processor

from ipamgc.core.addresses import format_address
from ipamgc.core.model import Allocation, Block
from ipamgc.core.times import format_rfc3339

log = structlog.get_logger()


def printable(text: str) -> str:
    """Text from the cluster, made harmless to a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _console_line(logger: Any, method: str, event: EventDict) -> str:
    head = f"{event.pop('timestamp')} {event.pop('level'):<7} {event.pop('event')}"
    trace = event.pop("exception", "")
    line = " ".join([head, *(f"{key}={value!r}" for key, value in event.items())])
    return "\n".join(map(printable, [line, *trace.splitlines()]))


def configure(level: str, log_format: str, stream: TextIO | None = None) -> None:
    threshold = logging.getLevelNamesMapping()[level.upper()]
    render = structlog.processors.JSONRenderer() if log_format == "json" else _console_line
    chain: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*chain, render],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=lambda *names: structlog.WriteLogger(stream or sys.stderr),
    )
    handler = logging.StreamHandler(stream or sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.add_logger_name, *chain],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, render],
        )
    )
    # The libraries are chatty at info.
    library_level = threshold if threshold == logging.DEBUG else max(threshold, logging.WARNING)
    logging.basicConfig(handlers=[handler], level=library_level, force=True)
    # It logs what it then raises, and we report that once.
    logging.getLogger("kubernetes_asyncio").setLevel(logging.CRITICAL)
    logging.captureWarnings(True)
    sys.unraisablehook = lambda lost: log.debug("exception ignored", error=repr(lost.exc_value))


def block_changed(old: Block | None, new: Block | None) -> None:
    block = new or old
    # What a block that will not decode holds is unknown, which is not the same as nothing.
    if block is None or block.span is None or any(b and b.unreadable for b in (old, new)):
        return
    before, after = _held(old), _held(new)
    for event, these, those in (
        ("address returned", before, after),
        ("address booked", after, before),
    ):
        for key, allocation in these.items():
            if key not in those:
                ip = format_address(block.span.first + allocation.ordinal)
                log.info(event, ip=ip, block=block.cidr, **_holder(allocation))


def _held(block: Block | None) -> dict[tuple[int, str, str, str, str], Allocation]:
    """An address that is cooling down has been returned."""
    allocations = (a for a in (block.allocations if block else ()) if a.released_at is None)
    return {(a.ordinal, a.handle, a.pod, a.node, a.timestamp): a for a in allocations}


def _holder(allocation: Allocation) -> dict[str, str]:
    fields = {
        "owner": allocation.owner.label,
        "pod": allocation.pod,
        "vm": allocation.vm,
        "service": allocation.service,
        "node": allocation.node,
        "handle": allocation.handle,
        "bookedAt": format_rfc3339(allocation.booked_at) if allocation.booked_at else "",
    }
    return {name: value for name, value in fields.items() if value}

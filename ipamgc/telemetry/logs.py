"""One log stream on stderr, ours and the libraries'."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor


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


def configure(level: str, log_format: str) -> None:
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
        logger_factory=lambda *names: structlog.WriteLogger(sys.stderr),
    )
    handler = logging.StreamHandler(sys.stderr)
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
    sys.unraisablehook = lambda ignored: structlog.get_logger().debug(
        "exception ignored", error=repr(ignored.exc_value)
    )

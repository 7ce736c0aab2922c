"""The body of a Kubernetes Event."""

from typing import Any

from ipamgc.core.times import format_rfc3339
from ipamgc.telemetry.logs import printable
from ipamgc.timing import wall_clock

LONGEST_MESSAGE = 1024


def event_about(
    subject: dict[str, Any], level: str, reason: str, message: str, component: str
) -> dict[str, Any]:
    now = format_rfc3339(wall_clock())
    return {
        "metadata": {"generateName": "ipamgc-"},
        "involvedObject": subject,
        "type": level,
        "reason": reason,
        "message": printable(message)[:LONGEST_MESSAGE],
        "source": {"component": component},
        "reportingComponent": component,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }

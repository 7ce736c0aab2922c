"""What `ipamgc run` was started with."""

from dataclasses import dataclass
from typing import Any

LEASE_NAME = "ipamgc"


@dataclass(frozen=True, kw_only=True)
class Options:
    kubeconfig: str | None
    context: str | None
    listen: tuple[str, int]
    debug_listen: tuple[str, int] | None
    namespace: str | None
    leader_elect: bool
    lease_seconds: float
    initial_config: dict[str, Any]
    calico_metrics: bool
    trace_heap: bool

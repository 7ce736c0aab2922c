"""Whether a node has been heard from: its Lease was renewed twice in a row while we read it.

A Node stays Ready for most of a minute after it is cut off, and for good if nothing marks it. One
renewal is too little: it may come just before a cut, or just after one, before Felix has caught up.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ipamgc.core.findings import Finding
from ipamgc.datastore.protocol import Datastore
from ipamgc.errors import RequestError
from ipamgc.timing import Backoff, for_each, monotonic

DENIED = "its Lease may not be read: grant get on leases in namespace kube-node-lease"
# A kubelet renews four times in its Lease's duration.
_SHARE_BETWEEN_READS = 0.28
_SHARE_UNTIL_SILENT = 0.8
_FAILURES_UNTIL_SILENT = 3


@dataclass
class _Listener:
    # The renewal that we saw last. The other times are ours, and those of reads are their starts.
    renewed: float = math.inf
    renewed_after: float = -math.inf
    last_read_at: float = -math.inf
    last_steady_at: float = field(default_factory=monotonic)
    heard_after: float = -math.inf
    next_read_at: float = -math.inf
    failures: int = 0
    backoff: Backoff = field(default_factory=Backoff)
    looks_expired_at: float = math.inf


class Heartbeats:
    def __init__(
        self,
        store: Datastore,
        silent: dict[str, str],
        changed: Callable[[str], None] = lambda node: None,
    ) -> None:
        """`silent` is kept up to date with the reason for each node whose Lease fails the test."""
        self._store, self._silent, self._changed = store, silent, changed
        self._nodes: dict[str, _Listener] = {}

    def has_heard(self, finding: Finding, since: float) -> bool:
        listeners = (self._nodes.get(node.name) for node in finding.nodes_to_hear)
        return all(listener and listener.heard_after >= since for listener in listeners)

    def looks_expired(self, node: str, wall: float) -> bool:
        """By two clocks that may disagree, so it is only a reason to read again."""
        return node in self._nodes and wall > self._nodes[node].looks_expired_at

    async def listen(self, wanted: Mapping[str, float]) -> float:
        """Read the Leases of nodes not heard from since these moments. Returns when to again."""
        for node in self._silent.keys() - wanted.keys():
            self._set_silent(node, "")
        nodes = self._nodes = {node: self._nodes.get(node) or _Listener() for node in wanted}
        due = [node for node in self._unheard(wanted) if nodes[node].next_read_at <= monotonic()]
        await for_each(due, self._read)
        return min((nodes[node].next_read_at for node in self._unheard(wanted)), default=math.inf)

    def _unheard(self, wanted: Mapping[str, float]) -> list[str]:
        return [node for node, since in wanted.items() if self._nodes[node].heard_after < since]

    async def settle(self, wanted: Mapping[str, float]) -> None:
        """Listen until each is heard from, or silent."""
        while True:
            again_at = await self.listen(wanted)
            if all(node in self._silent for node in self._unheard(wanted)):
                return
            await asyncio.sleep(again_at - monotonic())

    async def _read(self, node: str) -> None:
        listener, began = self._nodes[node], monotonic()
        try:
            heartbeat, problem = await self._store.heartbeat(node), "it has no Lease"
        except RequestError as error:
            listener.failures += 1
            lasts = not error.is_transient or listener.failures >= _FAILURES_UNTIL_SILENT
            why = DENIED if error.is_denied else f"its Lease cannot be read: {error}"
            heartbeat, problem = None, why if lasts else self._silent.get(node, "")
        if heartbeat is None:
            listener.next_read_at = monotonic() + listener.backoff.next_delay()
            self._set_silent(node, problem)
            return
        pause = heartbeat.duration * _SHARE_BETWEEN_READS
        # A longer step shows a break. An earlier time is a clock step, or a restore of etcd.
        if 0 < heartbeat.renewed - listener.renewed < began - listener.last_read_at + pause:
            listener.heard_after, listener.last_steady_at = listener.renewed_after, began
            self._set_silent(node, "")
        elif began > listener.last_steady_at + heartbeat.duration * _SHARE_UNTIL_SILENT:
            self._set_silent(node, "its Lease is not being renewed")
        if heartbeat.renewed != listener.renewed:
            listener.renewed, listener.renewed_after = heartbeat.renewed, listener.last_read_at
        listener.last_read_at, listener.failures = began, 0
        listener.next_read_at = monotonic() + pause
        listener.looks_expired_at = heartbeat.renewed + heartbeat.duration

    def _set_silent(self, node: str, why: str) -> None:
        if why != self._silent.get(node, ""):
            self._silent.pop(node, None)
            self._silent.update({node: why} if why else {})
            self._changed(node)

"""Kubernetes Events, on the IPAMGCConfig and on each pod that Calico refuses."""

import asyncio
import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from ipamgc.core.findings import Finding
from ipamgc.engine.state import State
from ipamgc.errors import ApiError
from ipamgc.kube.client import Body, Client
from ipamgc.kube.resources import EVENTS, LONGEST_MESSAGE, PODS, event_about
from ipamgc.operator.conditions import conditions
from ipamgc.operator.kopf_thread import ConfigEvent
from ipamgc.operator.status import Decisions
from ipamgc.telemetry.logs import log, printable
from ipamgc.timing import Backoff, monotonic

# Between two Events of one reason.
_GAP_SECONDS = 30
_LOOK_SECONDS = 1
_OPENINGS = {
    "WouldRelease": "Dry-run would collect",
    "Released": "Collected",
    "WouldRepair": "Dry-run would repair",
    "Repaired": "Repaired",
}
# A condition, and the status of it that deserves a Warning with this reason.
_WARNINGS = {
    ("BreakerOpen", "True"): "BreakerOpen",
    ("ConfigValid", "False"): "InvalidConfig",
    ("DatastoreUsable", "False"): "DatastoreUnusable",
    ("ScopeFound", "False"): "UnknownScope",
    ("PodsCanAllocate", "False"): "CannotAllocate",
    ("RepairsUndone", "True"): "RepairsUndone",
}


class ConfigEvents:
    def __init__(
        self, state: Callable[[], State], decisions: Decisions, post: Callable[[ConfigEvent], None]
    ) -> None:
        self._state, self._decisions, self._post = state, decisions, post
        self._warned: set[str] = set()
        self._posted_at: dict[str, float] = {}
        self._last_applied = ""

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self.post_what_is_due()

    def post_what_is_due(self) -> None:
        state = self._state()
        if (resource := state.resource) is None:
            return

        def post(level: str, reason: str, message: str) -> bool:
            if monotonic() < self._posted_at.get(reason, -math.inf) + _GAP_SECONDS:
                return False
            self._posted_at[reason] = monotonic()
            self._post(ConfigEvent(resource, level, reason, printable(message)))
            return True

        # A standby may be the first to see new values.
        applied, batches = state.last_applied, self._decisions.batches
        if applied != self._last_applied and post("Normal", "ConfigApplied", applied):
            self._last_applied = applied
        if not state.is_leader:
            return
        for reason, batch in list(batches.items()):
            if post("Normal", reason, f"{_OPENINGS[reason]} {batch}"):
                del batches[reason]
        warnings = {
            _WARNINGS[c.type, c.status]: c.message
            for c in conditions(state)
            if (c.type, c.status) in _WARNINGS
        }
        self._warned = {
            reason
            for reason, message in warnings.items()
            if reason in self._warned or post("Warning", reason, message)
        }


GAP_SECONDS = 1
# Kubernetes keeps an Event for an hour.
REPEAT_SECONDS = 1800
# For another cause, or after a failure.
RETRY_SECONDS = 60
_BATCH = 10


class _Told(NamedTuple):
    at: float
    # Empty if the Event could not be written.
    reason: str


class PodEvents:
    """These do not go through kopf, which would not tell us that they are denied."""

    def __init__(self, client: Client, identity: str) -> None:
        self._client, self._identity = client, identity
        self._told: dict[tuple[str, str | int], _Told] = {}
        self._backoff = Backoff(2, 600)
        self.outcomes: Counter[str] = Counter(ok=0, denied=0, error=0)
        self.denied = False

    async def run(self, refused: Callable[[], Sequence[Finding]]) -> NoReturn:
        while True:
            batch = self._most_deserving(refused())
            for finding in batch:
                # It may have started meanwhile, or we may have lost the Lease.
                if finding in refused():
                    await asyncio.sleep(await self._post(finding))
            if not batch:
                await asyncio.sleep(GAP_SECONDS)

    def _most_deserving(self, refused: Sequence[Finding]) -> list[Finding]:
        """Pods never told come first, and namespaces take turns, so that none can crowd out all."""
        self._told = {k: self._told[k] for f in refused if (k := _key(f)) in self._told}
        if not refused:
            self.denied = False
        now, turns, due = monotonic(), Counter[str](), []
        for finding in refused:
            told = self._told.get(_key(finding))
            wait = REPEAT_SECONDS if told and told.reason == finding.reason else RETRY_SECONDS
            if told is None or now >= told.at + wait:
                turns[namespace := finding.namespace] += 1
                due.append(((told is not None, turns[namespace]), finding))
        return [finding for _, finding in heapq.nsmallest(_BATCH, due, key=lambda pair: pair[0])]

    async def _post(self, finding: Finding) -> float:
        """Returns the time to wait before the next."""
        body = self._event(finding)
        try:
            path = EVENTS.collection(finding.namespace)
            await self._client.json("create", path, body=body)
        except ApiError as error:
            self._told[_key(finding)] = _Told(monotonic(), "")
            # A namespace that is being deleted, or is over its quota, gives a 403 too.
            denied = error.code == 403 and "cannot create resource" in str(error)
            self.outcomes["denied" if denied else "error"] += 1
            log.warning("cannot put an Event on a waiting pod", pod=finding.pod, error=str(error))
            self.denied |= denied
            return self._backoff.next_delay() if denied or error.is_transient else GAP_SECONDS
        self._told[_key(finding)] = _Told(monotonic(), finding.reason)
        self.outcomes["ok"] += 1
        self.denied = False
        self._backoff.reset()
        return GAP_SECONDS

    def _event(self, finding: Finding) -> Body:
        namespace, _, name = finding.pod.partition("/")
        cause = (
            f"Calico cannot give this pod an address ({finding.reason}): "
            f"{finding.detail.rstrip('.')}. {finding.traits.advice}"
        )
        more = f" For more, run: ipamgc explain {finding.pod}"
        # kubectl describe finds a pod's Events by its UID.
        pod = PODS.body(namespace=namespace, name=name, uid=finding.version)
        message = printable(cause)[: LONGEST_MESSAGE - len(more)] + more
        event = event_about(pod, "Warning", "CannotAllocate", message, "ipamgc")
        return event | {"reportingInstance": self._identity[-128:]}


def _key(finding: Finding) -> tuple[str, str | int]:
    return finding.pod, finding.version

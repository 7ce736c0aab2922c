"""Leader election on a Lease, timed by our own monotonic clock and nobody's wall clock."""

import asyncio
import math
import random
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NoReturn

from ipamgc.errors import ApiError
from ipamgc.kube.client import Body, Client
from ipamgc.kube.resources import LEASES
from ipamgc.telemetry.logs import log
from ipamgc.timing import Backoff, monotonic


class Lease:
    def __init__(
        self,
        client: Client,
        *,
        namespace: str,
        name: str,
        identity: str,
        seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        self._client = client
        self._namespace, self._name = namespace, name
        self._key = f"{namespace}/{name}"
        self._identity = identity
        self._seconds = seconds
        self._on_change = on_change
        self._held_until = float("-inf")
        self._announced = False
        self._ours: Body | None = None
        self._seen_version, self._seen_at = "", 0.0

    @property
    def held(self) -> bool:
        """Lapses by itself, a third of the Lease early, whether or not `run` gets to run."""
        return monotonic() < self._held_until

    async def run(self) -> NoReturn:
        period = self._seconds * 2 / 15
        backoff = Backoff(period, self._seconds / 3)
        while True:
            try:
                await self._acquire_or_renew()
                backoff.reset()
                delay = period * random.uniform(0.9, 1.1)
            except ApiError as error:
                self._ours = None
                if error.code != 409:
                    log.warning("cannot take or renew the Lease", lease=self._key, error=str(error))
                delay = max(backoff.next_delay(), error.retry_after)
            if self.held != self._announced:
                self._announced = self.held
                log.info("leading" if self.held else "standing by", identity=self._identity)
                self._on_change()
            await asyncio.sleep(delay)

    async def give_up(self) -> None:
        """Call after `run` has been cancelled and the last write is done."""
        was_held, self._held_until = self.held, float("-inf")
        if not was_held:
            return
        try:
            lease = await self._client.get(LEASES, self._key, urgent=True, timeout=1)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                lease["spec"].update(holderIdentity="", leaseDurationSeconds=1)
                path = LEASES.path(self._key)
                await self._client.json("update", path, body=lease, urgent=True, timeout=1)
        except ApiError as error:
            log.warning("cannot give up the Lease; it will run out", error=str(error))

    async def _acquire_or_renew(self) -> None:
        options = {"urgent": True, "timeout": self._seconds / 3}
        lease = self._ours or await self._client.get(LEASES, self._key, **options)
        spec = dict((lease or {}).get("spec") or {})
        holder = spec.get("holderIdentity")
        if lease and holder and holder != self._identity:
            self._held_until = float("-inf")
            if lease["metadata"]["resourceVersion"] != self._seen_version:
                self._seen_version = lease["metadata"]["resourceVersion"]
                self._seen_at = monotonic()
            if monotonic() < self._seen_at + (spec.get("leaseDurationSeconds") or self._seconds):
                return
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if holder != self._identity:
            transitions = spec.get("leaseTransitions", 0) + 1 if lease else 0
            spec.update(acquireTime=stamp, leaseTransitions=transitions)
        spec.update(
            holderIdentity=self._identity,
            leaseDurationSeconds=math.ceil(self._seconds),
            renewTime=stamp,
        )
        if lease:
            verb, path = "update", LEASES.path(self._key)
        else:
            verb, path = "create", LEASES.collection(self._namespace)
            lease = LEASES.body(metadata={"name": self._name})
        # Counted from before the request: a rival's count cannot start any earlier.
        sent = monotonic()
        written = await self._client.json(verb, path, body={**lease, "spec": spec}, **options)
        if written.get("kind") != LEASES.kind:
            raise ApiError(f"{verb} {path}: the reply is not a Lease")
        self._ours, self._held_until = written, sent + self._seconds * 2 / 3

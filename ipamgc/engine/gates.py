"""The conditions under which anything may be written, and the proof that they hold."""

import asyncio
import math
from collections.abc import Iterable, Mapping
from typing import Protocol

from ipamgc.cache import usability
from ipamgc.cache.mirror import Mirror
from ipamgc.core.disposition import WritePolicy
from ipamgc.core.findings import Finding
from ipamgc.core.model import ObjectKind
from ipamgc.core.sources import workload_of
from ipamgc.datastore.protocol import Datastore
from ipamgc.errors import ApiError, ConflictError, GateShutError, RequestError
from ipamgc.timing import for_each, monotonic, paced

# How old the proof that the cache is current may be when fresh reads begin.
CURRENT_SECONDS = 10
# How long fresh reads may take. Slow ones must not starve the write, so this is generous.
READING_SECONDS = 60
# How long after them a write may leave. A long Retry-After or a frozen process outlasts it.
FRESH_SECONDS = 10
# With more missing pods than this, one of each workload stands for the others.
_PODS_READ_SINGLY = 500
_MADE_UP = "ipamgc-probe"


class Authority(Protocol):
    """What may be done: the controller has it from its configuration, a command from its user."""

    @property
    def policy(self) -> WritePolicy: ...

    @property
    def problem(self) -> str:
        """Why this process may not act now: no Lease, no valid configuration, a dead task."""

    def is_ripe(self, finding: Finding) -> bool:
        """Its grace is over, and its node has been heard from since it was first seen."""

    async def reread(self) -> None: ...


class HiddenPodsError(RequestError):
    """A pod that we cannot list may claim any address."""

    is_transient, is_denied = False, True

    def __init__(self, sign: str) -> None:
        super().__init__(
            f"Some pods are hidden from this user ({sign}), so nothing is written: "
            "use an identity, and a proxy, that show the pods of every namespace"
        )


class Gates:
    def __init__(
        self,
        store: Datastore,
        mirror: Mirror,
        authority: Authority,
        missing_pods: Mapping[str, Iterable[str]],
    ) -> None:
        """`missing_pods` has, for each block, the pods that it names and the cache lacks."""
        self._store, self._mirror, self._authority = store, mirror, authority
        self._missing_pods, self._absent_pods = missing_pods, set[str]()
        self._proving = asyncio.Lock()
        # Every list that fills the mirror begins after now, which is a proof in itself.
        self._caught_up_at, self._proved_at = monotonic(), -math.inf

    @property
    def problem(self) -> str:
        return self._authority.problem or self._mirror.problem or self._mirror.datastore_problem

    def require_new_proof(self) -> None:
        """What has just fallen due needs a proof from now."""
        self._caught_up_at = self._proved_at = -math.inf

    async def prove(self) -> "Proof":
        """Make sure of what fresh reads cannot show: that nobody else claims an address."""
        async with self._proving:
            self.check()
            if monotonic() > self._proved_at + CURRENT_SECONDS:
                await self._refuse_hidden_pods()
                if monotonic() > self._caught_up_at + CURRENT_SECONDS:
                    await self._catch_up()
                self._proved_at = self._caught_up_at
        return Proof(self)

    async def _catch_up(self) -> None:
        if not await self._mirror.catch_up(monotonic()):
            raise GateShutError("the watches could not be shown to be current")
        self._caught_up_at = monotonic()

    async def _refuse_hidden_pods(self) -> None:
        """A proxy may filter lists by user. Then the hidden pods' addresses look leaked."""
        missing = {pod for of_block in self._missing_pods.values() for pod in of_block}
        # Such a proxy refuses even a pod that does not exist, in a namespace that it hides.
        pods, namespaces = self._mirror.cache.pod_table, self._mirror.cache.namespace_table
        empty = [name async for name in paced(namespaces.names()) if not pods.has_any_in(name)]
        missing.update(f"{namespace}/{_MADE_UP}" for namespace in (_MADE_UP, *empty))
        self._absent_pods &= missing
        unread = sorted(missing - self._absent_pods)
        if len(unread) > _PODS_READ_SINGLY:
            seen = {*map(workload_of, self._absent_pods)}
            unread = [*{w: pod for pod in unread if (w := workload_of(pod)) not in seen}.values()]
        found = await self._read_pods(unread)
        if not found:
            return
        # It may have been created just now. Then the cache soon has it.
        read_at = monotonic()
        await self._catch_up()
        if self._mirror.knows_pods_at(read_at):
            unlisted = [name for name in found if not self._mirror.cache.pod(name)]
            for name, created in (await self._read_pods(unlisted)).items():
                if created == found[name]:
                    raise HiddenPodsError(f"pod {name} exists, and is in no list")

    async def _read_pods(self, names: list[str]) -> dict[str, int]:
        """When each of those that exist was created."""
        found = {}

        async def read(name: str) -> None:
            try:
                pod = await self._store.get(ObjectKind.POD, name)
            except ApiError as error:
                raise HiddenPodsError(str(error)) if error.code == 403 else error from None
            if pod and pod.record.created:
                found[name] = pod.record.created
            else:
                self._absent_pods.add(name)

        await for_each(names, read)
        return found

    async def reread(self) -> None:
        await self._authority.reread()
        info = await self._store.get(ObjectKind.INFO, "default")
        if problem := usability.info_problem(info.record if info else None):
            raise GateShutError(problem)
        # A proof by list pauses a watch, and the last look at the cache needs them all running.
        async with self._proving:
            self.check()

    def check(self, *, writing: bool = False) -> None:
        dry_run = writing and self._authority.policy.dry_run
        if problem := self.problem or "dry-run is on" * dry_run:
            raise GateShutError(problem)


class Proof:
    """Taken before fresh reads, and confirmed after them. No write leaves without one."""

    def __init__(self, gates: Gates) -> None:
        self._gates = gates
        self._began = monotonic()
        self._expires_at: float | None = None

    @property
    def is_fresh(self) -> bool:
        return self._expires_at is not None and monotonic() <= self._expires_at

    async def confirm(self) -> None:
        """Read the gates themselves again. Doing so twice does not make the proof last longer."""
        await self._gates.reread()
        if self._expires_at is None:
            if monotonic() > self._began + READING_SECONDS:
                raise ConflictError("the fresh reads took too long")
            self._expires_at = monotonic() + FRESH_SECONDS

    def check(self, *, decisive: bool) -> None:
        self._gates.check(writing=True)
        if decisive and not self.is_fresh:
            raise ConflictError("the fresh reads are fresh no longer")

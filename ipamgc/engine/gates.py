"""The conditions under which anything may be written, and the proof that they hold."""

import asyncio
import math
from typing import Protocol

from ipamgc.cache import usability
from ipamgc.cache.mirror import Mirror
from ipamgc.core.findings import Finding
from ipamgc.core.model import ObjectKind
from ipamgc.core.repairs import RepairOptions
from ipamgc.core.scope import Scope
from ipamgc.datastore.protocol import Datastore
from ipamgc.errors import ConflictError, GateShutError
from ipamgc.timing import monotonic

# How old the proof that the cache is current may be when fresh reads begin.
CURRENT_SECONDS = 10
# How long fresh reads may take. Slow ones must not starve the write, so this is generous.
READING_SECONDS = 60
# How long after them a write may leave. A long Retry-After or a frozen process outlasts it.
FRESH_SECONDS = 10


class Mandate(Protocol):
    """What may be done: the controller has it from its configuration, a command from its user."""

    @property
    def dry_run(self) -> bool: ...

    @property
    def scope(self) -> Scope: ...

    @property
    def repair_options(self) -> RepairOptions: ...

    @property
    def writes_per_second(self) -> float: ...

    @property
    def problem(self) -> str:
        """Why this process may not act now: no Lease, no valid configuration, a dead task."""

    def is_ripe(self, finding: Finding) -> bool:
        """Its grace is over, and the breaker does not hold it."""

    async def reread(self) -> None: ...


class Gates:
    def __init__(self, store: Datastore, mirror: Mirror, mandate: Mandate) -> None:
        self._store, self._mirror, self._mandate = store, mirror, mandate
        self._catching_up = asyncio.Lock()
        # Every list that fills the mirror begins after now, which is a proof in itself.
        self._proved_at = monotonic()

    @property
    def problem(self) -> str:
        return self._mandate.problem or self._mirror.problem or self._mirror.datastore_problem

    def require_new_proof(self) -> None:
        """What has just fallen due needs a proof from now."""
        self._proved_at = -math.inf

    async def prove(self) -> "Proof":
        """Make sure of what fresh reads cannot show: that nobody else claims an address."""
        async with self._catching_up:
            self.check()
            if monotonic() > self._proved_at + CURRENT_SECONDS:
                if not await self._mirror.catch_up(monotonic()):
                    raise GateShutError("the watches could not be shown to be current")
                self._proved_at = monotonic()
        return Proof(self)

    async def reread(self) -> None:
        await self._mandate.reread()
        info = await self._store.get(ObjectKind.INFO, "default")
        if problem := usability.info_problem(info.record if info else None):
            raise GateShutError(problem)
        self.check()

    def check(self, *, writing: bool = False) -> None:
        if problem := self.problem or ("dry-run is on" * (writing and self._mandate.dry_run)):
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

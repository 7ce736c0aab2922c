"""What an action is, and its only means of writing: paced, gated, journalled, conditional."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import ClassVar, TypeVar

from ipamgc.cache.cache import Cache
from ipamgc.cache.fresh import FreshView, ObjectKey
from ipamgc.core.addresses import format_address
from ipamgc.core.disposition import WritePolicy
from ipamgc.core.edits import Spec, former_value
from ipamgc.core.findings import Finding
from ipamgc.core.judging import find_again
from ipamgc.core.model import ObjectKind
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.protocol import BeforeSend, Datastore, Stored
from ipamgc.engine.gates import Proof
from ipamgc.engine.journal import Decision, Journal, Write
from ipamgc.errors import ConflictError, RequestError

T = TypeVar("T")


class Writer:
    """For one attempt at one action.

    A decisive write leaves only while the fresh reads are fresh and the verdicts still stand. The
    others are bookkeeping that can take no address from anyone, whatever has changed.
    """

    def __init__(
        self,
        store: Datastore,
        journal: Journal,
        proof: Proof,
        decisions: Sequence[Decision],
        *,
        turn: Callable[[], Awaitable[None]],
        last_look: Callable[[], None],
    ) -> None:
        self._store, self._journal, self._proof = store, journal, proof
        self._decisions, self._turn, self._last_look = decisions, turn, last_look
        self.is_done = False
        # What it wrote or tried to, and so must be read again.
        self.touched: set[ObjectKey] = set()

    async def create(
        self, kind: ObjectKind, name: str, spec: Spec, *, decisive: bool = True
    ) -> Stored:
        send = partial(self._store.create, kind, name, spec)
        return await self._write(Write("create", kind, name, None), send, decisive)

    async def update(self, stored: Stored, spec: Spec, *, decisive: bool = True) -> Stored:
        write = Write("update", stored.kind, stored.record.name, former_value(stored.spec, spec))
        return await self._write(write, partial(self._store.update, stored, spec), decisive)

    async def delete(self, stored: Stored, *, decisive: bool = True) -> None:
        write = Write("delete", stored.kind, stored.record.name, former_value(stored.spec, None))
        await self._write(write, partial(self._store.delete, stored), decisive)

    async def forget_sandbox(self, pod: Stored) -> None:
        addresses = {"podIPs": [*map(format_address, pod.record.annotated)]}
        write = Write("patch", pod.kind, pod.record.name, addresses)
        await self._write(write, partial(self._store.forget_sandbox, pod), decisive=False)

    async def read(self, kind: ObjectKind, name: str) -> Stored | None:
        """A fresh read between two writes."""
        self.touched.add((kind, name))
        return await self._store.get(kind, name)

    def done(self) -> None:
        """The findings are dealt with. What follows is bookkeeping."""
        self.is_done = True
        for decision in self._decisions:
            self._journal.decided(decision)

    async def _write(
        self, write: Write, send: Callable[[BeforeSend], Awaitable[T]], decisive: bool
    ) -> T:
        sent = False

        def before_send() -> None:
            nonlocal sent
            self._proof.check(decisive=decisive)
            if decisive:
                self._last_look()
            self._journal.sending(write)
            sent = True

        if not decisive:
            await self._turn()
        self.touched.add((write.kind, write.name))
        try:
            reply = await send(before_send)
        except (ConflictError, RequestError) as error:
            if sent:
                self._journal.answered(write, error)
                unknown = isinstance(error, RequestError) and error.may_have_happened
                if unknown and decisive and write.kind is ObjectKind.BLOCK:
                    self._journal.unconfirmed(self._decisions)
            raise
        self._journal.answered(write)
        return reply


class Action(ABC):
    """Deals with findings that share one object. A crash between any two of its writes leaves only
    something that a later pass collects or completes."""

    # The most decisive writes of one attempt. They wait their turns before the fresh reads.
    decisive_writes: ClassVar[int] = 1
    # The most findings of one attempt, so that its reads end while they are still fresh.
    batch: ClassVar[int] = 256
    # All the work of a lower rank ends before this begins.
    rank: ClassVar[int] = 2

    def __init__(
        self, suspects: Sequence[Finding], store: Datastore, cache: Cache, policy: WritePolicy
    ) -> None:
        self.suspects, self.name = suspects, suspects[0].name
        self.store, self.cache, self.policy = store, cache, policy

    async def read_first(self, fresh: FreshView) -> None:  # noqa: B027
        """Whatever must be read before all the rest, which is read in no order."""

    def judge_again(self, judge: Judge) -> list[Finding]:
        """The suspects that still stand. It must ask the view for all that `write` will need."""
        return find_again(judge, self.suspects)

    @abstractmethod
    def former(self, finding: Finding, fresh: FreshView) -> Spec:
        """Enough to put it back by hand."""

    @abstractmethod
    async def write(self, due: Sequence[Finding], fresh: FreshView, writer: Writer) -> None: ...

    def follow_up(self) -> Finding | None:
        """Garbage that the writes have made, and that need not wait for another pass."""
        return None

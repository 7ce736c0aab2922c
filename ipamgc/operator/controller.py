"""The long-running parts, how they are wired, and the order in which they stop."""

import asyncio
import secrets
import socket
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ipamgc.config import Spec
from ipamgc.core.findings import Finding
from ipamgc.core.ledger import Entry
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.engine import Engine
from ipamgc.engine.journal import Journal
from ipamgc.engine.state import State
from ipamgc.errors import ApiError, DiskError, RequestError, SetupError
from ipamgc.kube.client import Body, Client
from ipamgc.kube.lease import Lease
from ipamgc.kube.target import Target
from ipamgc.operator.events import ConfigEvents, PodEvents
from ipamgc.operator.kopf_thread import KopfThread
from ipamgc.operator.listener import Address
from ipamgc.operator.live_config import LEASE_NAME, LiveConfig
from ipamgc.operator.status import Decisions, StatusWriter
from ipamgc.telemetry import logs
from ipamgc.telemetry.logs import log
from ipamgc.telemetry.metrics import SyncMetrics
from ipamgc.telemetry.profiles import trace_heap_from_now_on
from ipamgc.timing import Backoff, monotonic, wait_and_clear


@dataclass(frozen=True, kw_only=True)
class Options:
    target: Target
    listen: tuple[str, int]
    debug_listen: Address | None
    namespace: str | None
    leader_elect: bool
    lease_seconds: float
    initial_config: dict[str, Any]
    managed_config: str | None
    pod_events: bool
    log_allocations: bool
    calico_metrics: bool
    trace_heap: bool


_TICK_SECONDS = 2
_LOCKED_SECONDS = 5
_REDISCOVER_SECONDS = 300
# With half a second for kopf and two for the Lease, this keeps a shutdown under ten.
_FINISH_SECONDS = 6
_STUCK_PASS_SECONDS = 900


class Tasks:
    """None of them may end before the process does."""

    def __init__(self) -> None:
        self._running: list[asyncio.Task[Any]] = []
        self._stopping = False
        self._dead: list[str] = []

    @property
    def problem(self) -> str:
        return f"dead task: {', '.join(self._dead)}" if self._dead else ""

    def spawn(self, name: str, work: Coroutine[Any, Any, Any]) -> None:
        self._running.append(task := asyncio.create_task(work, name=name))
        task.add_done_callback(self._ended)

    async def stop(self) -> None:
        self._stopping = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        if not (task.cancelled() and self._stopping):
            self._dead.append(task.get_name())
            error = None if task.cancelled() else task.exception()
            log.critical("a task died; failing /healthz", task=task.get_name(), exc_info=error)


class Controller:
    def __init__(self, client: Client, options: Options) -> None:
        self._client, self._options = client, options
        self.namespace = namespace = options.namespace or client.credentials.choice.namespace
        self.identity = identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._finish_by: float | None = None
        self._tasks, self._settings_changed = Tasks(), asyncio.Event()
        self.metrics = SyncMetrics()
        self._decisions = Decisions()
        self._journal = Journal(self._decisions.note)
        self._config = LiveConfig(
            client,
            seed=options.initial_config,
            config_map=options.managed_config and f"{namespace}/{options.managed_config}",
            on_change=self._on_settings_changed,
        )
        lease = Lease(
            client,
            namespace=namespace,
            name=LEASE_NAME,
            identity=identity,
            seconds=options.lease_seconds,
            on_change=self._on_settings_changed,
        )
        self._lease = lease if options.leader_elect else None
        self._engine: Engine | None = None
        self._earlier_relists = Counter[str]()
        self._kopf = KopfThread(
            options.target.pinned_to(client.connection),
            identity=identity,
            on_config=self._config.noticed,
        )
        self._status = StatusWriter(client, self.state, self._decisions, self._config.reread)
        self._events = ConfigEvents(self.state, self._decisions, self._kopf.post)
        self._pod_events = PodEvents(client, identity)

    def start(self, store: Datastore) -> None:
        spawn = self._tasks.spawn
        if self._options.trace_heap:
            spawn("heap tracing", trace_heap_from_now_on())
        spawn("loop watch", self.metrics.watch_loop())
        spawn("kopf", self._kopf.run())
        spawn("configuration", self._config.follow(lambda: self.is_leader))
        spawn("engine", self._keep_an_engine(store))
        spawn("status", self._status.run())
        spawn("events", self._events.run())
        if self._options.pod_events:
            spawn("pod events", self._pod_events.run(self._refused_pods))
        if self._lease:
            spawn("lease", self._lease.run())

    def begin_shutdown(self) -> None:
        self._finish_by = self._finish_by or monotonic() + _FINISH_SECONDS
        if self._engine:
            self._engine.stop_taking_work()

    async def stop(self) -> None:
        """Finish the blocks in hand, and only then give up the Lease."""
        self.begin_shutdown()
        with suppress(TimeoutError, ApiError):
            async with asyncio.timeout_at(self._finish_by):
                if self._engine:
                    await self._engine.finish()
                await self._status.write()
        await self._tasks.stop()
        if self._lease:
            await self._lease.give_up()

    @property
    def spec(self) -> Spec:
        return self._config.spec

    @property
    def resource(self) -> Body | None:
        return self._config.body

    @property
    def is_leader(self) -> bool:
        return self._lease is None or self._lease.held

    @property
    def problem(self) -> str:
        standby = "" if self.is_leader else "Another replica holds the Lease"
        return self._tasks.problem or self._config.problem or standby

    async def reread(self) -> None:
        await self._config.reread()

    def state(self) -> State:
        state, config = self._engine.state if self._engine else State(), self._config
        stuck = state.pass_began and monotonic() > state.pass_began + _STUCK_PASS_SECONDS
        state.relists.update(self._earlier_relists)
        return replace(
            state,
            spec=config.spec,
            resource=config.body,
            config_problem=config.problem or None,
            drift=config.drift or None,
            last_applied=config.last_applied,
            is_leader=self.is_leader,
            shutting_down=self._finish_by is not None,
            fault="a pass is stuck" if stuck else self._tasks.problem or None,
            journal=self._journal,
            pod_events_denied=self._pod_events.denied,
            pod_events=self._pod_events.outcomes,
            requests=self._client.requests + self._kopf.requests,
        )

    def entries(self) -> Iterator[tuple[Entry, float]]:
        return self._engine.entries() if self._engine else iter(())

    def cache_bytes(self) -> dict[str, int]:
        tables = self._engine.cache.tables if self._engine else ()
        return {table.label: table.size_in_bytes() for table in tables}

    async def _keep_an_engine(self, store: Datastore) -> NoReturn:
        """Another datastore or pod source needs a new one, and so does a failed disk."""
        # Until the pod source is known, a pod watch might be just what the user ruled out.
        while self._config.body is None:
            await wait_and_clear(self._settings_changed, _TICK_SECONDS)
        logged = self._options.log_allocations
        while True:
            self._settings_changed.clear()
            self._engine = engine = Engine(
                store,
                self,
                journal=self._journal,
                metrics=self.metrics,
                on_block_changed=logs.block_changed if logged else lambda old, new: None,
            )
            log.info("following the cluster", group=store.name, pod_source=engine.pod_source)
            if self._finish_by:
                engine.stop_taking_work()
            try:
                store = await self._run_engine(engine, store)
            except* DiskError:
                log.warning("the cache's file has failed; starting again in memory", exc_info=True)
            self._earlier_relists, self._engine = self.state().relists, None
            # At once, or this cache would stand beside the next until Python's next collection.
            engine.cache.close()

    async def _run_engine(self, engine: Engine, store: Datastore) -> Datastore:
        """Returns the datastore for the next."""
        async with asyncio.TaskGroup() as group:
            running = group.create_task(engine.run(), name="passes")
            looking = group.create_task(_until_moved(engine, store), name="rediscovery")
            while engine.pod_source == self.spec.pod_source and not looking.done():
                if await wait_and_clear(self._settings_changed, _TICK_SECONDS):
                    engine.settings_changed()
            await engine.finish()
            running.cancel()
            return store if looking.cancel() else looking.result()

    def _on_settings_changed(self) -> None:
        if self._config.body is None:
            # If we have just become the leader, it is now ours to create.
            self._config.noticed(None)
        self._settings_changed.set()

    def _refused_pods(self) -> Sequence[Finding]:
        state = self.state()
        may_tell = state.is_leader and not state.view_problem
        return state.result.refused_pods if state.result and may_tell else ()


async def _until_moved(engine: Engine, store: Datastore) -> Datastore:
    """Looks often while the datastore seems abandoned, and seldom otherwise."""
    backoff = Backoff(_TICK_SECONDS, 60)
    looked_at, patience = monotonic(), backoff.next_delay()
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        state = engine.state
        if state.locked:
            # A migration to the other API group begins with a lock.
            patience = min(patience, _LOCKED_SECONDS)
        abandoned = state.locked is not False or (state.judged and state.view_problem)
        if monotonic() < looked_at + (patience if abandoned else _REDISCOVER_SECONDS):
            continue
        if not abandoned:
            backoff.reset()
        looked_at, patience = monotonic(), backoff.next_delay()
        with suppress(RequestError, SetupError):
            if (found := await store.look_again()) is not store:
                return found

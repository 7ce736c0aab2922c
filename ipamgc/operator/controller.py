"""The long-running parts, how they are wired, and the order in which they stop."""

import asyncio
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import structlog
from prometheus_client.core import Metric

from ipamgc.config import Spec
from ipamgc.core.disposition import Entry
from ipamgc.core.findings import Finding
from ipamgc.core.times import parse_duration
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.engine import Engine
from ipamgc.engine.journal import Journal
from ipamgc.engine.state import EngineState
from ipamgc.errors import ApiError, RequestError, SetupError
from ipamgc.kube.client import Client
from ipamgc.kube.lease import Lease
from ipamgc.kube.target import Target
from ipamgc.operator.events import ConfigEvents, PodEvents
from ipamgc.operator.kopf_thread import KopfThread
from ipamgc.operator.live_config import LiveConfig
from ipamgc.operator.state import ControllerState
from ipamgc.operator.status import Decisions, StatusWriter
from ipamgc.operator.tasks import News, Tasks, wait_and_clear
from ipamgc.telemetry import logs
from ipamgc.telemetry.memstats import LoopWatch, memory_limit
from ipamgc.telemetry.metrics import Readings, SyncMetrics
from ipamgc.telemetry.profiles import trace_heap_from_now_on
from ipamgc.timing import Backoff, monotonic

LEASE_NAME = "ipamgc"


@dataclass(frozen=True, kw_only=True)
class Options:
    target: Target
    listen: tuple[str, int]
    debug_listen: tuple[str, int] | None
    namespace: str | None
    leader_elect: bool
    lease_seconds: float
    initial_config: dict[str, Any]
    managed_config: str | None
    pod_events: bool
    log_allocations: bool
    calico_metrics: bool
    trace_heap: bool


class ReplicaControls:
    def __init__(self, live_config: LiveConfig, lease: Lease | None, tasks: Tasks) -> None:
        self._live_config, self._lease, self._tasks = live_config, lease, tasks

    @property
    def spec(self) -> Spec:
        return self._live_config.spec

    @property
    def is_configured(self) -> bool:
        return self._live_config.body is not None

    @property
    def is_leader(self) -> bool:
        return self._lease is None or self._lease.held

    @property
    def problem(self) -> str:
        standby = "" if self.is_leader else "Another replica holds the Lease"
        return self._tasks.problem or self._live_config.problem or standby

    async def reread(self) -> None:
        await self._live_config.reread()


log = structlog.get_logger()

_TICK_SECONDS = 2
_LOCKED_SECONDS = 5
_REDISCOVER_SECONDS = 300


class EngineKeeper:
    def __init__(
        self,
        new_engine: Callable[[Datastore], Engine],
        controls: ReplicaControls,
        controls_changed: asyncio.Event,
    ) -> None:
        self._new_engine, self._controls = new_engine, controls
        self._controls_changed = controls_changed
        self._engine: Engine | None = None
        self._earlier_relists: Counter[str] = Counter()
        self._stopping = False

    @property
    def state(self) -> EngineState:
        return self._engine.state if self._engine else EngineState()

    @property
    def relists(self) -> Counter[str]:
        relists = self._earlier_relists.copy()
        for resource, lists in self.state.lists.items():
            relists[resource] += max(0, lists - 1)
        return relists

    def entries(self) -> Iterator[tuple[Entry, float]]:
        return self._engine.entries() if self._engine else iter(())

    def cache_bytes(self) -> dict[str, int]:
        return self._engine.cache_bytes() if self._engine else {}

    def stop_taking_work(self) -> None:
        self._stopping = True
        if self._engine:
            self._engine.stop_taking_work()

    async def finish(self) -> None:
        self.stop_taking_work()
        if self._engine:
            await self._engine.finish()

    async def run(self, store: Datastore) -> NoReturn:
        # Until the pod source is known, a pod watch might be just what the user ruled out.
        while not self._controls.is_configured:
            await wait_and_clear(self._controls_changed, _TICK_SECONDS)
        while True:
            self._controls_changed.clear()
            self._engine = engine = self._new_engine(store)
            log.info("following the cluster", group=store.name, pod_source=engine.pod_source)
            if self._stopping:
                engine.stop_taking_work()
            async with asyncio.TaskGroup() as group:
                running = group.create_task(engine.run(), name="passes")
                looking = group.create_task(_until_moved(engine, store), name="rediscovery")
                while engine.pod_source == self._controls.spec.pod_source and not looking.done():
                    if await wait_and_clear(self._controls_changed, _TICK_SECONDS):
                        engine.controls_changed()
                store = store if looking.cancel() else looking.result()
                await engine.finish()
                running.cancel()
            self._earlier_relists, self._engine = self.relists, None
            engine.close()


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
        abandoned = state.locked is not False or (state.result and state.view_problem)
        if monotonic() < looked_at + (patience if abandoned else _REDISCOVER_SECONDS):
            continue
        if not abandoned:
            backoff.reset()
        looked_at, patience = monotonic(), backoff.next_delay()
        with suppress(RequestError, SetupError):
            if (found := await store.look_again()) is not store:
                return found


# With half a second for kopf and two for the Lease, this keeps a shutdown under ten.
_FINISH_SECONDS = 6
_STUCK_PASS_SECONDS = 900


class Controller:
    def __init__(self, client: Client, options: Options) -> None:
        self._client, self._options = client, options
        self.namespace = namespace = options.namespace or client.credentials.namespace
        self.identity = identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._finish_by: float | None = None
        self._news, self._controls_changed = News(), asyncio.Event()
        self._tasks = Tasks(self._news.tell)
        self._metrics = SyncMetrics()
        self._loop_watch = LoopWatch(self._metrics.observe_lag)
        self._decisions = Decisions()
        self._journal = Journal(self._decisions.note)
        self._config = LiveConfig(
            client,
            seed=options.initial_config,
            config_map=options.managed_config and f"{namespace}/{options.managed_config}",
            on_change=self._on_controls_changed,
        )
        lease = Lease(
            client,
            namespace=namespace,
            name=LEASE_NAME,
            identity=identity,
            seconds=options.lease_seconds,
            on_change=self._on_controls_changed,
        )
        self._lease = lease if options.leader_elect else None
        self._controls = ReplicaControls(self._config, self._lease, self._tasks)
        self._engines = EngineKeeper(self._new_engine, self._controls, self._controls_changed)
        self._kopf = KopfThread(
            options.target.pinned_to(client.connection),
            identity=identity,
            on_config=self._config.noticed,
        )
        self._status = StatusWriter(client, self.state, self._decisions, self._config.reread)
        self._events = ConfigEvents(self.state, self._decisions, self._kopf.post)
        self._pod_events = PodEvents(client, identity)

    def start(self, store: Datastore) -> None:
        spawn, controls = self._tasks.spawn, self._controls
        if self._options.trace_heap:
            spawn("heap tracing", trace_heap_from_now_on())
        spawn("loop watch", self._loop_watch.run())
        spawn("kopf", self._kopf.run())
        spawn("configuration", self._config.follow(lambda: controls.is_leader))
        spawn("engine", self._engines.run(store))
        spawn("status", self._status.run(self._news.listen()))
        spawn("events", self._events.run(self._news.listen()))
        if self._options.pod_events:
            spawn("pod events", self._pod_events.run(self._refused_pods))
        if self._lease:
            spawn("lease", self._lease.run())

    def begin_shutdown(self) -> None:
        self._finish_by = self._finish_by or monotonic() + _FINISH_SECONDS
        self._engines.stop_taking_work()

    async def stop(self) -> None:
        """Finish the blocks in hand, and only then give up the Lease."""
        self.begin_shutdown()
        with suppress(TimeoutError, ApiError):
            async with asyncio.timeout_at(self._finish_by):
                await self._engines.finish()
                await self._status.write()
        await self._tasks.stop()
        if self._lease:
            await self._lease.give_up()

    def state(self) -> ControllerState:
        engine, config = self._engines.state, self._config
        stuck = engine.pass_began and monotonic() > engine.pass_began + _STUCK_PASS_SECONDS
        return ControllerState(
            engine=engine,
            spec=config.spec,
            resource=config.body,
            config_problem=config.problem,
            drift=config.drift,
            last_applied=config.last_applied,
            is_leader=self._controls.is_leader,
            shutting_down=self._finish_by is not None,
            fault="a pass is stuck" if stuck else self._tasks.problem,
            repairs_undone_by=self._journal.undone_by,
            pod_events_denial=self._pod_events.denial,
        )

    def readings(self) -> Readings:
        state, journal = self.state(), self._journal
        engine = state.engine
        return Readings(
            now=monotonic(),
            result=state.result,
            dry_run=state.spec.dry_run,
            repair_enabled=state.spec.repair.enabled,
            leader=state.is_leader,
            breaker_open=engine.breaker.is_open,
            gates_open=engine.gates_open,
            config_valid=not state.config_problem,
            config_drift=bool(state.drift),
            datastore_usable=not engine.datastore_problem if engine.result else None,
            strict_affinity=engine.strict_affinity,
            unknown_names={field: len(names) for field, names in state.unknown_names.items()},
            memory_limit=memory_limit(),
            full_scan_interval=parse_duration(state.spec.sync.full_scan_interval),
            released=dict(journal.released),
            released_by_node=dict(journal.released_by_node),
            collected=dict(journal.collected),
            repaired=dict(journal.repaired),
            repairs_undone=journal.undone,
            dry_run_decisions=dict(journal.dry_run_decisions),
            writes=dict(journal.writes),
            spared=journal.spared,
            pod_events=dict(self._pod_events.outcomes),
            requests=self._client.requests + self._kopf.requests,
            relists=self._engines.relists,
            cached=engine.cached,
            unreadable=engine.unreadable,
        )

    def accumulated_metrics(self) -> list[Metric]:
        return self._metrics.families()

    def entries(self) -> Iterator[tuple[Entry, float]]:
        return self._engines.entries()

    def cache_bytes(self) -> dict[str, int]:
        return self._engines.cache_bytes()

    @property
    def worst_loop_lag(self) -> float:
        return self._loop_watch.worst_lag

    def _new_engine(self, store: Datastore) -> Engine:
        logged = self._options.log_allocations
        return Engine(
            store,
            self._controls,
            journal=self._journal,
            metrics=self._metrics,
            on_pass=self._news.tell,
            on_block_changed=logs.block_changed if logged else lambda old, new: None,
        )

    def _on_controls_changed(self) -> None:
        if self._config.body is None:
            # If we have just become the leader, it is now ours to create.
            self._config.noticed(None)
        self._controls_changed.set()
        self._news.tell()

    def _refused_pods(self) -> Sequence[Finding]:
        state = self.state()
        may_tell = state.is_leader and not state.view_problem
        return state.result.tally.waiting if state.result and may_tell else ()

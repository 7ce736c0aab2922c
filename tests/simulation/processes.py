"""ipamgc's own processes: controllers, and commands run by hand."""

import asyncio
import contextvars
import math
from contextlib import suppress
from typing import NamedTuple

from ipamgc.cli.manual_run import ManualRun
from ipamgc.cli.plan import ReleasePlan, RepairPlan, Selection
from ipamgc.cli.snapshot import judge_store, load_store
from ipamgc.config import parse_spec
from ipamgc.core.addresses import parse_address
from ipamgc.core.model import ObjectKind
from ipamgc.engine.engine import Engine
from ipamgc.engine.journal import Journal
from ipamgc.errors import ApiError, RequestError, SetupError
from ipamgc.kube.lease import Lease
from ipamgc.kube.target import Connection
from ipamgc.telemetry.metrics import SyncMetrics
from ipamgc.timing import monotonic
from tests.simulation.loop import PROCESS
from tests.simulation.store import Link, MemoryStore
from tests.simulation.truth import Naming


class Sent(NamedTuple):
    at: float
    may_lead: bool
    polls: bool
    # When each pod was last read; under None, all of them.
    pods_read: dict
    # The status that it had last read.
    status: dict


class LeaseServer:
    """The API server, as far as a Lease needs it."""

    def __init__(self):
        self.body = None

    @property
    def holder(self):
        return self.body and self.body["spec"]["holderIdentity"]

    def write(self, body):
        version = self.body and self.body["metadata"]["resourceVersion"]
        if body["metadata"].get("resourceVersion") != version:
            raise ApiError("the Lease has changed", code=409)
        self.body = {**body, "metadata": {"resourceVersion": str(int(version or 0) + 1)}}
        return self.body


class Process(Link):
    polls = watches_pods = False

    def __init__(self, name, episode):
        self.name, self.episode, self.weather = name, episode, episode.weather
        self.chance = self.weather.dice(name)
        self.frozen, self.parked, self.clock_error = False, [], 0.0
        self.store, self._pods_read = MemoryStore(episode.cluster, self), {}
        # (UID, address) for each pod that its cache has held with that address.
        self.seen_with_address, self._status = set(), {}
        context = contextvars.copy_context()
        context.run(PROCESS.set, self)
        self.task = episode.truth.spawn(self.run(), context)

    def set_clock(self, error):
        self.clock_error = error

    def kill(self):
        asyncio.get_running_loop().thaw(self)
        self.task.cancel()

    async def travel(self):
        chance = self.chance
        slow = chance.happens("slow request")
        await asyncio.sleep(chance.uniform(1, 7) if slow else chance.random() * 0.03)
        if monotonic() < self.weather.outage_until or chance.happens("failed request"):
            raise ApiError("no answer")

    def event_delay(self):
        return self.chance.random() * (3 if self.chance.happens("slow event") else 0.3)

    def saw(self, kind, name=None):
        if kind is ObjectKind.POD:
            self._pods_read[name] = monotonic()
        self.episode.meddle(self, kind, name)

    def was_shown(self, kind, item):
        if kind is ObjectKind.POD:
            named = Naming.of(item)
            self.seen_with_address |= {(item.uid, named.reported), (item.uid, named.without_ipam)}

    def may_lead(self):
        return True

    def sending(self):
        return Sent(monotonic(), self.may_lead(), self.polls, dict(self._pods_read), self._status)

    def written(self, sent, kind, old, new):
        self.episode.truth.check_write(self, sent, kind, old, new)
        if self.chance.happens("crash after a write"):
            self.episode.truth.counts["crashes after a write"] += 1
            self.episode.truth.tell(f"{self.name} crashes after a write to {kind}")
            self.kill()

    def specs_in_force(self, since):
        configs = self.episode.truth.configs
        ends = [*(at for at, _, _ in configs[1:]), math.inf]
        return [spec for (_, _, spec), end in zip(configs, ends, strict=True) if end >= since]

    async def read_config(self):
        await self.travel()
        (_, raw, _), status = self.episode.truth.configs[-1], self.episode.status
        await self.travel()
        self._status = status
        return {"spec": raw, "status": status}


class Controller(Process):
    """The engine and the Lease, with as little as can stand in for the operator."""

    engine = lease = resource = None

    @property
    def polls(self):
        return self.spec.pod_source == "poll"

    @property
    def watches_pods(self):
        return not self.polls

    @property
    def problem(self):
        return "" if self.lease.held else "Another replica holds the Lease"

    def may_lead(self):
        return self.episode.leases.holder == self.name

    async def reread(self):
        async with self._reading:
            self.resource = await self.read_config()
            if (raw := self.resource["spec"]) is not self._raw:
                self._raw, self.spec = raw, parse_spec(raw)
                self._changed()

    def _changed(self):
        if self.engine:
            self.engine.settings_changed()

    async def _follow_config(self):
        while True:
            await asyncio.sleep(5)
            with suppress(RequestError):
                if self.episode.truth.configs[-1][1] is not self._raw:
                    await self.reread()

    async def _write_status(self):
        """As the operator does: a new leader reads it first, and each write follows a change."""
        taken_over = False
        while True:
            await asyncio.sleep(2)
            with suppress(RequestError):
                if self.lease.held and not taken_over:
                    await self.reread()
                taken_over, result = self.lease.held, self.engine._result
                if taken_over and result:
                    status = {"usedElsewhere": [*map(dict, result.used_elsewhere)]}
                    if status != self.episode.status:
                        await self.travel()
                        self.episode.status = status

    async def get(self, resource, key, **options):
        await self.travel()
        return self.episode.leases.body

    async def json(self, verb, path, body, **options):
        await self.travel()
        return self.episode.leases.write(body)

    async def run(self):
        self._reading, (_, self._raw, self.spec) = asyncio.Lock(), self.episode.truth.configs[-1]
        self.resource = {"spec": self._raw, "status": self.episode.status}
        self.lease = Lease(
            self, namespace="a", name="b", identity=self.name, seconds=15, on_change=self._changed
        )
        self.engine = Engine(self.store, self, journal=Journal(), metrics=SyncMetrics())
        try:
            async with asyncio.TaskGroup() as group:
                for work in (self.engine.run(), self.lease.run(), self._follow_config()):
                    group.create_task(work)
                group.create_task(self._write_status())
        finally:
            self.engine.cache.close()


def _no_progress(what, count):
    pass


class Command(Process):
    """`release` or `repair`, with the user's yes at once or some time after the plan."""

    def __init__(self, name, episode, addresses=(), hidden_namespace=None):
        self._selection = Selection(addresses=frozenset(map(parse_address, addresses)))
        self._hidden_namespace = hidden_namespace
        super().__init__(name, episode)

    def hides(self, kind, name):
        return kind is ObjectKind.POD and name.partition("/")[0] == self._hidden_namespace

    def specs_in_force(self, since):
        """The configuration binds a command only by `keep`."""
        wait = f"{self._grace}s"
        own = {"leakGracePeriod": wait, "deletedNodeGracePeriod": wait, "dryRun": False}
        own["repair"] = {"enabled": self.name.startswith("repair")}
        return [
            parse_spec({**own, "keep": spec.keep.model_dump()})
            for spec in super().specs_in_force(since)
        ]

    async def run(self):
        chance, selection = self.chance, self._selection
        self._grace = chance.choice([0, 30, 30, 180])
        with suppress(RequestError, SetupError):
            snapshot = await load_store(self.store, _no_progress)
            snapshot.config_body = await self.read_config()
            await judge_store(
                snapshot,
                self.store,
                _no_progress,
                lambda _, f: selection.includes(f),
                to_write=True,
            )
            snapshot.connection = Connection("", "", "")
            if self.name.startswith("repair"):
                trust = chance.random() < 0.5
                plan = RepairPlan(snapshot, selection, network_name="", trust_status=trust)
            else:
                plan = ReleasePlan(snapshot, selection, grace=self._grace, ignore_breaker=False)
            await asyncio.sleep(chance.choice([0, 20]) * chance.random())
            await ManualRun(self.store, plan, self.read_config).run()

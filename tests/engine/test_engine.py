"""The engine in process, on virtual time, with the real default grace periods."""

import asyncio

import pytest

from ipamgc.cli.snapshot import judge_store, load_store
from ipamgc.config import parse_spec
from ipamgc.core.model import ObjectKind
from ipamgc.engine.engine import Engine
from ipamgc.engine.journal import Journal
from ipamgc.errors import RequestError
from ipamgc.telemetry.metrics import SyncMetrics
from ipamgc.timing import monotonic
from tests.lab import world
from tests.lab.world import World
from tests.simulation.cluster import Cluster
from tests.simulation.cni import all_bookings
from tests.simulation.store import Link, MemoryStore
from tests.support import LEAK, LIVE, leaky_world

pytestmark = pytest.mark.looptime


class Running(Link):
    problem, failing, resource = "", False, None

    def __init__(self, state, spec):
        self.cluster, self.writes, self.began = Cluster(), [], monotonic()
        self.cluster.plant(state)
        self.spec, self.store = (
            parse_spec({"dryRun": False, **spec}),
            MemoryStore(self.cluster, self),
        )
        self.engine = Engine(self.store, self, journal=Journal(), metrics=SyncMetrics())
        self.task = asyncio.create_task(self.engine.run())

    async def reread(self):
        await self.after_fresh_reads()

    async def after_fresh_reads(self):
        pass

    def sending(self):
        self.writes.append(monotonic() - self.began)
        if self.failing:
            raise RequestError("injected")

    async def booked_at(self, second):
        await asyncio.sleep(self.began + second - monotonic())
        assert not self.task.done()
        return set(all_bookings(self.cluster))


@pytest.fixture
async def run():
    started = []
    yield lambda state, **spec: started.append(Running(state, spec)) or started[-1]
    for running in started:
        running.task.cancel()


async def test_a_leak_goes_when_its_grace_ends_and_not_before(run):
    running = run(leaky_world())
    assert await running.booked_at(899) == {LIVE, LEAK}
    assert await running.booked_at(922) == {LIVE, LEAK}  # Its node's Lease is read three times.
    assert await running.booked_at(928) == {LIVE}


async def test_a_trigger_before_the_lists_end_does_not_put_off_the_first_pass(run):
    running = run(leaky_world())
    running.engine.settings_changed()
    await running.booked_at(1)
    assert running.engine.state.findings == 1


@pytest.mark.parametrize(("grace", "seconds"), [("1m", 60), ("1h", 3600)])
async def test_a_deleted_nodes_wait_starts_when_its_pod_goes_and_holds(run, grace, seconds):
    state = World()
    state.node("n2")
    state.block("10.0.1.0/26", "n2")
    state.running("shop/db", "10.0.1.5", "n2")
    running = run(state, deletedNodeGracePeriod=grace)
    await running.booked_at(10)
    running.cluster.set(ObjectKind.NODE, "n2", None)
    await running.booked_at(60)
    running.cluster.set(ObjectKind.POD, "shop/db", None)
    assert await running.booked_at(59 + seconds) == {LIVE, "10.0.1.5"}
    assert await running.booked_at(71 + seconds) == {LIVE}
    assert list(running.cluster.items[ObjectKind.BLOCK]) == ["10-0-0-0-26"]


async def test_a_claim_behind_a_stalled_watch_is_seen_before_the_write(run):
    running = run(leaky_world())
    await running.booked_at(880)
    running.store.feeds[ObjectKind.POD].stall(60)
    running.cluster.plant([world.pod("other/stranger", ips=[LEAK])])
    assert (await running.booked_at(2000), running.writes) == ({LIVE, LEAK}, [])


async def test_a_repair_comes_within_its_grace_and_one_pass(run):
    running = run(World(), repair={"enabled": True})
    await running.booked_at(100)
    running.cluster.set(ObjectKind.BLOCK, "10-0-0-0-26", None)
    assert await running.booked_at(109.9) == set()
    assert await running.booked_at(115) == {LIVE}


async def test_a_second_holder_that_appears_after_the_fresh_reads_stops_only_that_repair(run):
    running = run(World(), repair={"enabled": True})
    await running.booked_at(100)

    async def plant_a_twin():
        running.cluster.plant([world.pod("other/twin", ips=[LIVE])])
        await asyncio.sleep(1)

    running.after_fresh_reads = plant_a_twin
    running.cluster.set(ObjectKind.BLOCK, "10-0-0-0-26", None)
    assert (await running.booked_at(200), running.writes) == (set(), [])


@pytest.mark.parametrize(("kept", "corrected"), [("bank", False), ("other", True)])
async def test_a_booking_in_a_kept_namespace_is_not_corrected_for_its_node(run, kept, corrected):
    state = World()
    state.node("n2")
    state.booked("bank/gone", LEAK)
    sandbox = world.cni_annotations([LEAK], world.sandbox("shop/db"))
    state.add(world.pod("shop/db", "n2", [LEAK], annotations=sandbox))
    running = run(state, repair={"enabled": True}, keep={"namespaces": [kept]})
    await running.booked_at(100)
    assert bool(running.writes) == corrected


async def test_a_write_that_keeps_failing_backs_off_to_five_minutes(run):
    running = run(leaky_world())
    running.failing = True
    await running.booked_at(4500)
    assert 15 < len(running.writes) < 30
    assert 200 < running.writes[-1] - running.writes[-2] < 400
    assert "injected" in running.engine.state.write_error
    running.failing = False
    assert (await running.booked_at(4900), running.engine.state.write_error) == ({LIVE}, None)


async def test_a_standby_keeps_its_clocks_and_acts_at_once_when_it_leads(run):
    running = run(leaky_world())
    running.problem = "Another replica holds the Lease"
    assert await running.booked_at(1000) == {LIVE, LEAK}
    running.problem = ""
    running.engine.settings_changed()
    assert await running.booked_at(1006) == {LIVE}


async def test_in_poll_mode_it_waits_for_a_list_that_began_after_the_grace(run):
    running = run(leaky_world(), podSource="poll", sync={"fullScanInterval": "7m"})
    assert await running.booked_at(1255) == {LIVE, LEAK}
    assert await running.booked_at(1292) == {LIVE}


@pytest.mark.parametrize(("to_write", "leaked"), [(True, {LEAK}), (False, {LEAK, LIVE})])
async def test_no_plan_has_an_address_whose_pod_went_during_the_look(to_write, leaked):
    state, cluster = World(), Cluster()
    state.booked("shop/web", LEAK, box="earlier")
    cluster.plant(state)
    store = MemoryStore(cluster)
    snapshot = await load_store(store, print)
    cluster.set(ObjectKind.POD, "shop/web", None)
    await judge_store(snapshot, store, print, lambda cache, finding: True, to_write=to_write)
    assert {finding.as_json()["ip"] for finding in snapshot.findings} == leaked

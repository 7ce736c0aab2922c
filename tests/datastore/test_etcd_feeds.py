"""The cache on the etcd datastore: what it merges, and its proof that all of that is current."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from ipamgc.cache.cache import Cache
from ipamgc.core.addresses import parse_address
from ipamgc.core.model import ObjectKind
from ipamgc.datastore.decoders.codecs import CODECS
from ipamgc.datastore.etcd import follower
from ipamgc.datastore.etcd.client import _reports_progress_safely
from ipamgc.datastore.etcd.nodes import Hosts
from ipamgc.datastore.etcd.pods import PodJoin, decode_endpoint
from ipamgc.datastore.etcd.wire import MESSAGES, Entry
from ipamgc.errors import RequestError
from ipamgc.timing import monotonic
from tests.lab import proxy as faults
from tests.lab import world
from tests.lab.calico_etcd import as_text, calico_node, endpoint, host_of
from tests.lab.cluster import ETCD
from tests.lab.world import World
from tests.support import cache_of

FOLLOWED = (ObjectKind.BLOCK, ObjectKind.AFFINITY, ObjectKind.NODE, ObjectKind.POD)
ITS_ENDPOINT = endpoint("shop/new", host_of("n1"), ["10.0.0.5/32"], world.sandbox("new"))


@pytest.fixture
def schema():
    return ETCD


class Followed:
    def __init__(self, store):
        self.store, self.cache, self._changed = store, Cache(), asyncio.Event()
        self.feeds = {k: store.feed(k, self.cache.table(k), self._changed) for k in FOLLOWED}

    async def is_current(self):
        moment, feeds = monotonic(), self.feeds.values()
        await asyncio.gather(*(feed.current(moment) for feed in feeds))
        return all(feed.current_as_of >= moment and not feed.problem for feed in feeds)

    async def until_current(self):
        while not await self.is_current():
            await asyncio.sleep(0.05)


@pytest.fixture
def following(lab, opened):
    @asynccontextmanager
    async def follow():
        async with opened() as store, asyncio.timeout(90), asyncio.TaskGroup() as group:
            followed = Followed(store)
            running = [group.create_task(feed.run()) for feed in followed.feeds.values()]
            await followed.until_current()
            yield followed
            for task in running:
                task.cancel()

    state = World()
    state.pod("shop/new")
    lab.plant(state)
    return follow


@pytest.mark.parametrize(
    ("resource", "change", "seen"),
    [
        ("workloadendpoints", ITS_ENDPOINT, lambda cache: cache.pod("shop/new").claims),
        ("caliconodes", calico_node("outside"), lambda cache: cache.node("outside")),
        (
            "ipamblocks",
            ("/calico/ipam/v2/assignment/ipv4/block/10.0.0.0-26", None),
            lambda cache: not cache.block_table.count,
        ),
    ],
)
async def test_no_proof_passes_over_a_silent_watch(
    lab, proxy, following, monkeypatch, resource, change, seen
):
    async with following() as followed:
        monkeypatch.setattr(follower, "STALL_SECONDS", 0.3)
        proxy.mute(resource)
        lab.etcd.write(as_text([change]))
        await asyncio.sleep(0.1)
        assert not seen(followed.cache)
        await followed.until_current()
        assert seen(followed.cache)


async def test_a_cut_watch_resumes_and_only_a_compacted_one_lists_again(lab, proxy, following):
    async with following() as followed:
        blocks = followed.feeds[ObjectKind.BLOCK]
        for compacted, third in ((False, 1), (True, 2)):
            proxy.mute("ipamblocks")
            proxy.mute("workloadendpoints")
            lab.plant([world.empty_block(f"10.0.{third}.0/26", None)])
            lab.etcd.write(as_text([(ITS_ENDPOINT[0], None) if compacted else ITS_ENDPOINT]))
            if compacted:
                lab.etcd.compact()
            proxy.break_watches("ipamblocks")
            proxy.break_watches("workloadendpoints")
            await followed.until_current()
            assert (blocks.lists, followed.cache.block_table.count) == (third, third + 1)
            assert bool(followed.cache.pod("shop/new").claims) != compacted


async def test_what_names_a_host_follows_its_calico_node(lab, following):
    def names(cache):
        (affinity,) = cache.affinities()
        block = cache.block("10-0-0-0-26")
        return {block.host, block.allocations[0].node, affinity.node}

    async with following() as followed:
        for entry, name in (
            ((calico_node(host_of("n1"))[0], None), host_of("n1")),
            (calico_node(host_of("n1"), "n1"), "n1"),
        ):
            lab.etcd.write(as_text([entry]))
            await followed.until_current()
            assert names(followed.cache) == {name}
            assert bool(followed.cache.pod("shop/web").sandbox) == (name == "n1")
        assert {feed.lists for feed in followed.feeds.values()} == {1}


async def test_a_fresh_read_doubts_a_name_that_is_out_of_date(lab, opened):
    lab.plant(World())
    async with opened() as store:
        assert await store.get(ObjectKind.NODE, "new") is None
        lab.etcd.write(as_text([calico_node("new", "n2"), calico_node(host_of("n1"), "n3")]))
        assert (await store.get(ObjectKind.NODE, "new")).record.foreign
        assert (await store.get(ObjectKind.NODE, "n1")).record.foreign


async def test_a_failed_read_never_passes_for_an_absence(lab, proxy, opened):
    lab.plant(World())
    reads = {
        "ipamblocks": (ObjectKind.BLOCK, "10-0-0-0-26"),
        "caliconodes": (ObjectKind.NODE, "n1"),
        "workloadendpoints": (ObjectKind.POD, "shop/web"),
    }
    async with opened() as store:
        for fault in (*faults.READ_FAULTS.values(), faults.answer(200, "{}")):
            for resource, key in reads.items():
                rule = proxy.on(None, resource, fault)
                with pytest.raises(RequestError):
                    await store.get(*key)
                rule.end()


def entry_of(pair):
    ((key, text),) = as_text([pair])
    return Entry(key, 1, 1, text.encode())


def test_an_endpoints_change_does_not_save_a_deleted_pod_from_a_relist():
    table = Cache().pod_table
    join = PodJoin(Hosts(), table)
    pods = cache_of([world.pod("shop/new"), world.pod("shop/stays")]).pod_table
    for listed in (["shop/new", "shop/stays"], ["shop/stays"]):
        join.begin_generation()
        join.put_all([pods.get(name) for name in listed])
        for name in ("shop/new", "shop/stays"):
            address = f"10.0.0.{len(listed)}/32"
            join.endpoints.put(
                decode_endpoint(entry_of(endpoint(name, "n1", [address], "sandbox")))
            )
        list(join.sweep())
    assert (table.get("shop/new"), table.get("shop/stays").claims) == (None, (0x0A000001,))


def test_only_pods_have_endpoints_and_an_unreadable_one_is_kept():
    key, value = endpoint("shop/a--b-k8s-c", "x-k8s-y", [], "id")
    assert decode_endpoint(entry_of((key.replace("-k8s-a", "-openstack-a"), value))) is None
    found = decode_endpoint(entry_of((key, "[")))
    assert (found.pod, found.host, bool(found.unreadable)) == ("shop/a--b-k8s-c", "x-k8s-y", True)


async def test_a_loss_is_confirmed_only_of_a_sandbox_that_was_seen_running(lab, following):
    """After a DEL and an ADD, a new sandbox's endpoint is as fresh as the first one was."""
    names = ("shop/lost", "shop/replaced", "shop/unseen")
    state = World()
    running = [state.running(name, f"10.0.0.{n}") for n, name in enumerate(names, 11)]
    down = [world.sandbox_down(world.pod(name, phase="Running"), 600) for name in names]
    lab.plant(running)
    lab.etcd.plant(down[2:])
    async with following() as followed:
        key, value = endpoint(names[1], host_of("n1"), ["10.0.0.12/32"], world.sandbox("second"))
        # The status may keep the address for a while, and the new sandbox may get the same one.
        lab.etcd.plant(world.sandbox_down(pod, 600) for pod in running[:2])
        await followed.until_current()
        for entry in ((key, None), (key, value)):
            lab.etcd.write(as_text([entry]))
        await followed.until_current()
        lab.etcd.plant(down[:2])
        await followed.until_current()
        cached = [followed.cache.pod(name) for name in names]
        assert [(bool(pod.sandbox_lost_at), pod.loss_confirmed) for pod in cached] == [
            (True, True),
            (True, False),
            (True, False),
        ]
        fresh = [await followed.store.get(ObjectKind.POD, name) for name in names]
        assert [stored.record for stored in fresh] == cached

        await followed.store.forget_sandbox(fresh[0], lambda: None)
    async with following() as restarted:
        pod = restarted.cache.pod(names[0])
        assert (pod.claims, pod.loss_confirmed, bool(pod.sandbox_lost_at)) == ((), True, True)


async def test_stray_endpoints_are_those_of_no_living_pod_on_their_node(lab, following, opened):
    lab.plant([world.pod("shop/done", phase="Succeeded"), world.pod("shop/moved", "n2")])
    strays = {"shop/gone": "10.0.0.7", "shop/done": "10.0.0.8", "shop/moved": "10.0.0.9"}
    entries = [endpoint(pod, host_of("n1"), [f"{ip}/32"], "id") for pod, ip in strays.items()]
    lab.etcd.write(as_text([*entries, ITS_ENDPOINT]))
    expected = {pod: (parse_address(ip),) for pod, ip in strays.items()}
    async with opened() as store:
        await store.load(ObjectKind.POD, Cache().pod_table)
        assert store.stray_endpoints() == expected
    async with following() as followed:
        assert followed.store.stray_endpoints() == expected
        lab.api.delete("Pod", "shop/new")
        lab.plant([world.pod("shop/gone")])
        lab.etcd.write([(entries[1][0], None)])
        await followed.until_current()
        assert followed.store.stray_endpoints().keys() == {"shop/moved", "shop/new"}


async def test_a_node_has_its_calico_nodes_addresses_or_is_unregistered(lab, opened):
    own = {"projectcalico.org/IPv4Address": "192.0.2.7/24"}
    lab.plant([*World(), world.node("started", own)])
    lab.etcd.plant([world.node("lost")])
    cache = Cache()
    async with opened() as store:
        await store.load(ObjectKind.NODE, cache.node_table)
        dumped = [
            CODECS[ObjectKind.NODE].from_body(body) async for body in store.bodies(ObjectKind.NODE)
        ]
    assert dumped == [cache.node(name) for name in ("lost", "n1", "started")]
    lost, _, started = dumped
    assert (lost.unregistered, lost.runs_calico) == (True, False)
    assert (started.unregistered, started.runs_calico) == (False, True)
    assert started.addresses == (parse_address("192.0.2.7"),)


async def test_a_proof_loads_no_value_where_etcd_reports_progress(lab, proxy, following):
    async with following() as followed:
        lab.etcd.write([("/elsewhere", "x")])
        proxy.calls.clear()
        await followed.until_current()
    calls = proxy.seen(["list"], ["workloadendpoints"])
    counts_only = {MESSAGES["RangeRequest"].FromString(call.body).count_only for call in calls}
    is_old = not _reports_progress_safely(lab.versions["etcd"])
    assert counts_only == ({True, False} if is_old else {True})


@pytest.mark.parametrize(
    ("version", "is_safe"),
    [("", False), ("3.4.30", False), ("3.4.31", True), ("3.5.12", False), ("3.6.0-rc.1", True)],
)
def test_progress_is_believed_only_of_releases_where_it_cannot_overtake_events(version, is_safe):
    assert _reports_progress_safely(version) == is_safe

"""The cache on the etcd datastore: what it merges, and its proof that all of that is current."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from ipamgc.cache.cache import Cache
from ipamgc.core.model import ObjectKind
from ipamgc.datastore.etcd import follower
from ipamgc.datastore.etcd.nodes import Hosts
from ipamgc.datastore.etcd.pods import Endpoints, PodJoin
from ipamgc.datastore.etcd.wire import Entry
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
        self.cache, self._changed = Cache(), asyncio.Event()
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
            assert followed.cache.pod("shop/new").waiting == compacted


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
    return Entry(key.encode(), 1, 1, text.encode())


def test_an_endpoints_change_does_not_save_a_deleted_pod_from_a_relist():
    table = Cache().pod_table
    join = PodJoin(Hosts(), table)
    pods = cache_of([world.pod("shop/new"), world.pod("shop/stays")]).pod_table
    for listed in (["shop/new", "shop/stays"], ["shop/stays"]):
        join.begin_generation()
        join.put_all([pods.get(name) for name in listed])
        for name in ("shop/new", "shop/stays"):
            address = f"10.0.0.{len(listed)}/32"
            join.endpoints.put(entry_of(endpoint(name, "n1", [address], "sandbox")))
        list(join.sweep())
    assert (table.get("shop/new"), table.get("shop/stays").claims) == (None, (0x0A000001,))


def test_only_pods_have_endpoints_and_an_unreadable_one_is_kept():
    endpoints, (key, value) = Endpoints(), endpoint("shop/a--b-k8s-c", "x-k8s-y", [], "id")
    endpoints.put(entry_of((key.replace("-k8s-a", "-openstack-a"), value)))
    endpoints.put(entry_of((key, "[")))
    (found,) = endpoints.of("shop/a--b-k8s-c")
    assert (endpoints.count, found.host, found.addresses) == (1, "x-k8s-y", None)

"""A proof that the cache is current rests on what the API server said, never on its silence."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from ipamgc.cache.cache import Cache
from ipamgc.core.model import ObjectKind
from ipamgc.datastore import kubernetes
from ipamgc.kube import reflector
from ipamgc.kube.client import Client
from ipamgc.kube.target import Target
from ipamgc.kube.wire import PROTOBUF
from ipamgc.timing import monotonic
from tests.lab import world


async def cut_off_from_etcd(proxy, call):
    """Such a server accepts a watch, and ends it on time."""
    response = web.StreamResponse(headers={"Content-Type": PROTOBUF})
    await response.prepare(call.request)
    await asyncio.sleep(int(call.query["timeoutSeconds"]))
    return response


async def queued_and_then_closed(proxy, call):
    await asyncio.sleep(1)
    return web.Response(body=b"", content_type=PROTOBUF)


@pytest.fixture(params=["short", "long"])
def following(request, lab, proxy, monkeypatch):
    @asynccontextmanager
    async def follow():
        table = Cache().pod_table
        async with Client.connect(Target(proxy.kubeconfig)) as client, asyncio.timeout(60):
            store = kubernetes.KubernetesDatastore(client, kubernetes.V1)
            feed = store.feed(ObjectKind.POD, table, asyncio.Event())
            task = asyncio.create_task(feed.run())
            await feed.in_order()
            yield feed, table
            assert (feed.problem, feed.lists) == ("", 1)
            task.cancel()

    if request.param == "long":
        monkeypatch.setattr(reflector, "SHORT_LIST_ITEMS", 0)
    lab.plant([world.pod("shop/stays"), world.pod("shop/goes")])
    return follow


@pytest.mark.parametrize("watch", [cut_off_from_etcd, queued_and_then_closed])
async def test_what_no_watch_shows_is_in_the_cache_after_a_proof(lab, proxy, following, watch):
    async with following() as (feed, table):
        proxy.mute("pods")
        proxy.on("watch", "pods", watch)
        lab.plant([world.pod("shop/fixed", ips=["10.0.0.5"])])
        lab.api.delete("Pod", "shop/goes")
        await feed.current(asked := monotonic())
        assert feed.current_as_of >= asked
        assert (bool(table.get("shop/fixed")), table.get("shop/goes")) == (True, None)


async def test_quiet_pods_are_proved_and_the_watch_then_goes_on(lab, following):
    async with following() as (feed, table):
        lab.etcd.write([("/elsewhere", "x")])
        await feed.current(asked := monotonic())
        assert feed.current_as_of >= asked
        lab.plant([world.pod("shop/fixed", ips=["10.0.0.5"])])
        while not table.get("shop/fixed"):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("following", ["long"], indirect=True)
async def test_an_event_past_the_target_spares_a_long_list(lab, proxy, following):
    async def after_a_change(proxy, call):
        lab.plant([world.pod("shop/new")])
        return await proxy.forward(call)

    async with following() as (feed, _):
        lab.etcd.write([("/elsewhere", "x")])
        proxy.on("watch", "pods", after_a_change, times=1)
        proxy.calls.clear()
        await feed.current(asked := monotonic())
        assert feed.current_as_of >= asked
        assert [call.query["limit"] for call in proxy.seen(["list"], ["pods"])] == ["1"]

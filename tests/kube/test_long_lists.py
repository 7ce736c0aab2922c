"""A long list comes in one reply, and no part of one passes for the whole."""

import asyncio
import json
import random

import pytest

from ipamgc.cache.cache import Cache
from ipamgc.core.model import ObjectKind, Pod
from ipamgc.datastore import kubernetes
from ipamgc.datastore.kubernetes import KubernetesDatastore
from ipamgc.errors import ApiError, ReplyTooLargeError
from ipamgc.kube import lists, wire
from ipamgc.kube.client import Client
from ipamgc.kube.resources import NODES, PODS
from ipamgc.kube.target import Target
from ipamgc.kube.wire import JsonListStream, ProtobufListStream
from tests.lab import proxy as faults
from tests.lab import world

COUNT = 120
BEHIND = faults.answer(504, faults.status(504, message="Timeout: Too large resource version: 9"))
HANDLES = kubernetes.V1.resources[ObjectKind.HANDLE]
STREAMS = {ObjectKind.POD: ProtobufListStream, ObjectKind.HANDLE: JsonListStream}
ITEM_START = f'{{"apiVersion":"{HANDLES.api_version}","kind":"IPAMHandle","metadata":'


def at_once(call):
    return call.query.get("resourceVersion", "0") != "0"


def made(kind, name):
    if kind is ObjectKind.POD:
        return world.pod(f"a/{name}")
    # Text that looks like the place for a cut.
    handle = world.calico("IPAMHandle", name, handleID=name, block={}, deleted=False)
    handle["metadata"]["annotations"] = {"items": f'"items":[{{}},{ITEM_START}{{}}}}]}}'}
    return handle


def delete_first(lab, kind):
    lab.api.delete(*(("Pod", "a/p000") if kind is ObjectKind.POD else ("IPAMHandle", "p000")))


@pytest.fixture(params=STREAMS)
def kind(request):
    return request.param


@pytest.fixture
async def client(lab, proxy, monkeypatch, kind):
    monkeypatch.setattr(lists, "LONG_LIST_ITEMS", 10)
    lab.plant([world.namespace("a")])
    lab.plant(made(kind, f"p{number:03}") for number in range(COUNT))
    async with Client.connect(Target(proxy.kubeconfig)) as connected:
        yield connected


async def loaded(client, kind):
    cache = Cache()
    cache.pod_table.put(Pod("a/deleted"))
    await KubernetesDatastore(client, kubernetes.V1).load(kind, cache.table(kind))
    assert cache.pod("a/deleted") is None or kind is not ObjectKind.POD
    return cache.table(kind).count


def in_chunks(stream, body, largest, chance):
    items, at = [], 0
    while at < len(body):
        items += stream.feed(body[at : (at := at + chance.randint(1, largest))]).items
    last = stream.finish()
    return [bytes(item) for item in (*items, *last.items)], last.version, len(last.items)


async def test_it_is_no_older_than_a_consistent_read(lab, proxy, client, kind):
    # A later change, without which an old etcd's watch cache would not catch up.
    proxy.on("list", kind, faults.before(lambda: delete_first(lab, kind)), when=at_once)
    before = lab.api.request("GET", "/api/v1/pods", limit=1)["metadata"]["resourceVersion"]
    assert await loaded(client, kind) == COUNT - 1
    first, second = (call.query for call in proxy.seen(["list"], [kind]))
    assert ("resourceVersion" in first, "limit" in second) == (False, False)
    assert second["resourceVersionMatch"] == "NotOlderThan"
    assert int(second["resourceVersion"]) >= int(before)


@pytest.mark.parametrize("fault", [*faults.READ_FAULTS, "behind"])
async def test_after_any_fault_pages_give_the_whole_list(lab, proxy, client, kind, fault):
    async def fail(proxy, call):
        await asyncio.to_thread(delete_first, lab, kind)
        return await faults.READ_FAULTS.get(fault, BEHIND)(proxy, call)

    proxy.on("list", kind, fail, when=at_once)
    assert await loaded(client, kind) == COUNT - 1
    queries = [call.query for call in proxy.seen(["list"], [kind])]
    assert "continue" in queries[-1]
    assert "0" not in [query.get("resourceVersion") for query in queries]


async def test_however_a_reply_is_cut_it_gives_the_same_items_or_is_refused(client, kind):
    resource, protobuf, stream = (
        kubernetes.V1.resources[kind],
        kind is ObjectKind.POD,
        STREAMS[kind],
    )

    async def listed(**query):
        async with client.open(
            "list", resource.collection(), protobuf=protobuf, query=query
        ) as reply:
            return await reply.read()

    body = await listed()
    whole, chance = wire.read_page(body, protobuf=protobuf, kind=resource.kind), random.Random(1)
    for largest in (1, 7, 5000):
        items, version, held_back = in_chunks(stream(resource), body, largest, chance)
        assert (items, version) == ([*map(bytes, whole.items)], whole.version)
        assert len(items) == COUNT
        assert held_back <= 1
    for length in chance.sample(range(len(body) - 10), 100):
        with pytest.raises(ApiError):
            in_chunks(stream(resource), body[:length], 5000, chance)
    with pytest.raises(ApiError, match="NodeList"):
        in_chunks(stream(NODES), body, 5000, chance)
    paged = await listed(limit=3)
    with pytest.raises(ApiError, match=f"not a whole {resource.kind}List"):
        in_chunks(stream(resource), paged, 5000, chance)


@pytest.mark.parametrize(
    ("remaining", "item_bytes", "asked_protobuf", "got_protobuf", "streamed"),
    [
        (1999, 500, False, False, False),
        (2000, 500, False, False, True),
        (800, 10_000, False, False, False),
        (900, 10_000, False, False, True),
        (2000, 500, True, True, True),
        (2000, 500, True, False, False),
    ],
)
def test_a_list_is_long_by_items_or_by_bytes(
    remaining, item_bytes, asked_protobuf, got_protobuf, streamed
):
    listing = lists.Listing(HANDLES, bytes, bytes if asked_protobuf else None)
    first = wire.Page("1", "next", [b""] * 50, got_protobuf, 50 * item_bytes, remaining)
    assert listing.is_better_streamed(first) == streamed


def test_a_cut_inside_an_item_is_refused():
    inner = json.loads(ITEM_START + "{}}")
    body = {"items": [inner | {"spec": [inner, inner]}]}
    with pytest.raises(ApiError, match="not a IPAMHandleList"):
        JsonListStream(HANDLES).feed(json.dumps(body, separators=(",", ":")).encode())


@pytest.mark.parametrize("head", [b"", b"k8s\0\n\t\x12\7PodList\x12\xff\xff\xff\x7f\n\3\x12\x011"])
def test_a_part_over_the_size_limit_is_refused(head):
    endless = b"\x12\xff\xff\xff\x3f" + bytes(17 << 20)
    with pytest.raises(ReplyTooLargeError):
        ProtobufListStream(PODS).feed((head or b"k8s\0") + endless)


def test_a_json_item_over_the_size_limit_is_refused():
    with pytest.raises(ReplyTooLargeError):
        JsonListStream(HANDLES).feed(b'{"items":["' + bytes(17 << 20))

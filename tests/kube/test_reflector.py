"""The reflector in process, on virtual time. tests/e2e shows the same against a real server."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from ipamgc.cache.cache import Cache
from ipamgc.core.model import ObjectKind
from ipamgc.datastore.decoders import codecs
from ipamgc.errors import ApiError
from ipamgc.kube.lists import Listing
from ipamgc.kube.reflector import Reflector
from ipamgc.kube.resources import NODES
from ipamgc.timing import monotonic
from tests.lab import world

pytestmark = pytest.mark.looptime


class Server:
    """Stands in for the client. Its only change is a new Node."""

    def __init__(self):
        self.nodes, self.watches, self.silent, self.refusal = [], 0, set(), None
        self.page_slots, self.is_long, self.lags = asyncio.Semaphore(), False, False

    def add(self, name):
        self.nodes.append(node := world.node(name))
        node["metadata"]["resourceVersion"] = str(len(self.nodes))

    async def _list(self, query):
        metadata = {"resourceVersion": str(len(self.nodes))}
        listed = {"kind": "NodeList", "metadata": metadata, "items": self.nodes}
        if self.is_long and query["limit"] == 1:
            metadata |= {"continue": "more", "remainingItemCount": 10_000}
        yield json.dumps(listed).encode()

    @asynccontextmanager
    async def open(self, verb, path, *, query, timeout, **options):
        if verb == "list":
            content = SimpleNamespace(iter_any=lambda: self._list(query))
            yield SimpleNamespace(content_type="application/json", content=content)
            return
        self.watches += 1
        number, ends = self.watches, monotonic() + query["timeoutSeconds"]
        if self.refusal:
            raise ApiError("refused", code=self.refusal)

        async def events(sent):
            while monotonic() < ends or number in self.silent:
                if monotonic() > ends + timeout - query["timeoutSeconds"]:
                    raise ApiError("no answer")
                for node in [] if number in self.silent or self.lags else self.nodes[sent:]:
                    sent += 1
                    yield json.dumps({"type": "ADDED", "object": node}).encode() + b"\n"
                await asyncio.sleep(0.5)

        content = SimpleNamespace(iter_any=lambda: events(int(query["resourceVersion"])))
        yield SimpleNamespace(content_type="application/json", content=content)


async def following(optional=False):
    """Not a fixture, for time is virtual only inside a test. Its task ends with the loop."""
    server, table = Server(), Cache().node_table
    server.add("first")
    listing = Listing(NODES, codecs.CODECS[ObjectKind.NODE].from_json)
    reflector = Reflector(server, listing, table, asyncio.Event(), optional=optional)
    server.task = asyncio.create_task(reflector.run())
    await asyncio.sleep(1)
    return server, table, reflector


async def test_watch_follows_watch_and_nothing_is_listed_again():
    server, table, reflector = await following()
    for number in range(20):
        server.add(f"n{number}")
        await asyncio.sleep(30)
    assert (table.count, reflector.lists, reflector.problem) == (21, 1, "")
    assert 10 <= server.watches <= 14


async def test_a_silent_watch_is_replaced_within_seventy_seconds():
    server, table, reflector = await following()
    server.silent.add(server.watches)
    server.add("hidden")
    await asyncio.sleep(40)
    assert table.count == 1
    await asyncio.sleep(30)
    assert (table.count, reflector.lists) == (2, 1)


@pytest.mark.parametrize(("is_long", "seconds"), [(False, 0), (True, 3)])
async def test_a_watch_that_lags_proves_nothing_and_a_list_does(is_long, seconds):
    server, table, reflector = await following()
    server.is_long, server.lags = is_long, True
    server.add("hidden")
    await reflector.current(asked := monotonic())
    assert (table.count, reflector.current_as_of >= asked) == (2, True)
    assert (monotonic() - asked, reflector.lists, reflector.problem) == (seconds, 1, "")


@pytest.mark.parametrize("is_long", [False, True])
async def test_a_proof_does_not_wait_for_a_silent_watch(is_long):
    server, table, reflector = await following()
    server.is_long = is_long
    server.silent.add(server.watches)
    server.add("hidden")
    await reflector.current(asked := monotonic())
    assert (table.count, reflector.current_as_of >= asked, monotonic() < asked + 2) == (
        2,
        True,
        True,
    )


async def test_versions_that_go_backwards_give_no_proof_and_a_new_list():
    server, table, reflector = await following()
    server.add("lost in a restore")
    await asyncio.sleep(1)
    server.nodes.pop()
    await reflector.current(asked := monotonic())
    assert (reflector.current_as_of < asked, "backwards" in reflector.problem) == (True, True)
    await asyncio.sleep(2)
    assert (table.count, reflector.lists, reflector.problem) == (1, 2, "")


@pytest.mark.parametrize(("optional", "most"), [(False, 32), (True, 4)])
async def test_a_refused_watch_backs_off_and_an_optional_one_far_more(optional, most):
    server, _, reflector = await following(optional)
    server.refusal = 403
    await asyncio.sleep(600)
    assert (reflector.error.is_denied, most // 2 < server.watches <= most) == (True, True)

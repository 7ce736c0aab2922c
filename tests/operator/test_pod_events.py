"""The pace of Events on waiting pods, on virtual time. test_reports.py has the real server."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.errors import ApiError
from ipamgc.operator.events import PodEvents
from ipamgc.timing import monotonic

pytestmark = pytest.mark.looptime


class Server:
    def __init__(self):
        self.asked, self.error = [], None

    async def json(self, verb, path, body):
        self.asked.append((monotonic(), body))
        if self.error:
            raise self.error

    @property
    def pods(self):
        return [body["involvedObject"]["name"] for _, body in self.asked]


def refusal(pod, reason="no-free-address", uid="1", detail="The pool is full."):
    return Finding(
        kind=Kind.CANNOT_ALLOCATE, reason=reason, name=pod, pod=pod, version=uid, detail=detail
    )


@asynccontextmanager
async def running(refused):
    server = Server()
    events = PodEvents(server, "me")
    task = asyncio.create_task(events.run(lambda: refused))
    yield server, events
    assert not task.done()
    task.cancel()


async def test_a_pod_is_told_again_only_for_news_or_before_its_event_expires():
    refused = [refusal("shop/a")]
    async with running(refused) as (server, _):
        await asyncio.sleep(30)
        refused[0] = refusal("shop/a", "block-limit")
        await asyncio.sleep(1900)
        assert [round(at - server.asked[0][0], -1) for at, _ in server.asked] == [0, 60, 1860]
        refused[0] = refusal("shop/a", "block-limit", uid="2")
        await asyncio.sleep(3)
        assert server.asked[-1][1]["involvedObject"]["uid"] == "2"


async def test_a_crowd_gets_one_a_second_and_holds_up_no_other_namespace():
    refused = [*(refusal(f"batch/job-{n}") for n in range(2000)), refusal("shop/web")]
    async with running(refused) as (server, _):
        await asyncio.sleep(24.5)
        assert (len(set(server.pods)), len(server.pods), server.pods[1]) == (25, 25, "web")
        refused.clear()
        await asyncio.sleep(60)
        assert len(server.pods) == 25


async def test_a_denial_is_said_seldom_tried_again_and_forgotten_when_it_ends():
    async with running([refusal(f"shop/p{n}") for n in range(50)]) as (server, events):
        server.error = ApiError('User "x" cannot create resource "events"', code=403)
        await asyncio.sleep(3600)
        assert (events.denied, len(server.asked) < 20) == (True, True)
        server.error = None
        await asyncio.sleep(900)
        assert (events.denied, events.outcomes["ok"]) == (False, 50)


async def test_a_namespace_that_is_being_deleted_is_no_denial():
    async with running([refusal("old/a")]) as (server, events):
        server.error = ApiError("namespace old is being terminated", code=403)
        await asyncio.sleep(5)
        assert (events.denied, events.outcomes["error"]) == (False, 1)


async def test_what_a_pod_asks_for_stays_short_text():
    async with running([refusal("shop/a", detail="\x1b[2J\udc80" * 999)]) as (server, _):
        await asyncio.sleep(1)
    message = server.asked[0][1]["message"]
    assert (len(message), message.isprintable()) == (1024, True)
    assert message.endswith("ipamgc explain shop/a")

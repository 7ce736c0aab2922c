"""The Lease in process, on virtual time."""

import asyncio

import pytest

from ipamgc.errors import ApiError
from ipamgc.kube.lease import Lease
from tests.simulation.processes import LeaseServer

pytestmark = pytest.mark.looptime


class Replica:
    def __init__(self, name, server):
        self.server, self.trouble = server, None
        self.lease = Lease(
            self, namespace="a", name="b", identity=name, seconds=15, on_change=lambda: None
        )
        self.task = asyncio.create_task(self.lease.run())

    async def get(self, resource, key, **options):
        if self.trouble == "refused":
            raise ApiError("refused", code=500)
        await asyncio.sleep(1000 if self.trouble else 0.01)
        return self.server.body

    async def json(self, verb, path, body, **options):
        await self.get(None, None)
        return self.server.write(body)


async def two_replicas():
    server = LeaseServer()
    first = Replica("first", server)
    await asyncio.sleep(1)
    return first, Replica("second", server)


async def leaders(replicas, seconds):
    """Who held it, in each half second."""
    seen = []
    for _ in range(seconds * 2):
        await asyncio.sleep(0.5)
        seen.append(tuple(replica.lease.held for replica in replicas))
    return seen


async def test_the_first_leads_for_as_long_as_it_renews():
    replicas = await two_replicas()
    assert set(await leaders(replicas, 120)) == {(True, False)}


@pytest.mark.parametrize("trouble", ["refused", "hangs"])
async def test_a_leader_that_cannot_renew_stops_well_before_the_other_starts(trouble):
    replicas = await two_replicas()
    await asyncio.sleep(30)
    replicas[0].trouble = trouble
    seen = await leaders(replicas, 22)
    assert (seen.count((True, False)) <= 20, seen.count((False, False)) >= 9) == (True, True)
    assert ((True, True) in seen, seen[-1]) == (False, (False, True))


async def test_a_lease_that_is_given_up_is_taken_at_once():
    replicas = await two_replicas()
    replicas[0].task.cancel()
    await replicas[0].lease.give_up()
    assert (await leaders(replicas, 3))[-1] == (False, True)

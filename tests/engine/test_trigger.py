"""On virtual time."""

import asyncio
import itertools
import math

import pytest

from ipamgc.engine.engine import Trigger
from ipamgc.timing import RateLimit, monotonic
from tests.lab.reference import FACTS

pytestmark = pytest.mark.looptime


async def passes_for(moments, *, lasting=0.0, deadline=math.inf):
    trigger, began, starts = Trigger(lambda: 5), monotonic(), []

    async def loop():
        while True:
            await trigger.next_pass(
                began + deadline if monotonic() < began + deadline else math.inf
            )
            starts.append(round(monotonic() - began, 3))
            await asyncio.sleep(lasting)

    task = asyncio.create_task(loop())
    for moment in moments:
        await asyncio.sleep(began + moment - monotonic())
        trigger.fire()
    await asyncio.sleep(1000)
    task.cancel()
    return starts


@pytest.mark.parametrize("lasting", [0, 0.3, 8])
async def test_the_46_reference_triggers_give_at_most_7_passes_and_the_last_is_not_lost(lasting):
    triggers = FACTS["syncTriggerSeconds"]
    starts = await passes_for(triggers, lasting=lasting)
    assert (len(triggers), len(starts) <= 7) == (46, True)
    assert starts[-1] >= triggers[-1]
    assert all(later - earlier >= 5 for earlier, later in itertools.pairwise(starts))


async def test_triggers_during_a_pass_earn_exactly_one_more():
    assert await passes_for([0, 1, 2, 3], lasting=20) == [0, 20]


@pytest.mark.parametrize(("deadline", "starts"), [(900, [0, 900]), (2, [0, 5])])
async def test_a_deadline_wakes_a_pass_by_itself_but_not_too_soon(deadline, starts):
    assert await passes_for([0], deadline=deadline) == starts


async def test_writes_are_evenly_spaced_however_many_wait():
    limit, began = RateLimit(), monotonic()
    await asyncio.gather(*(limit.turn(50) for _ in range(101)))
    assert monotonic() - began == pytest.approx(2, abs=0.01)

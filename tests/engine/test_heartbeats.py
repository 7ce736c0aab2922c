"""When a Lease that is read every 11.2 seconds shows that its node was heard from."""

import pytest

from ipamgc.core.model import Heartbeat
from ipamgc.engine.heartbeats import Heartbeats
from ipamgc.timing import monotonic
from tests.simulation import loop


class Renewals:
    """By our clock, when the Lease is renewed. It bears the node's time, which `step` moves."""

    def __init__(self, times, step):
        self._times, self._step = times, step

    async def heartbeat(self, node):
        last = max(at for at in self._times if at <= monotonic())
        return Heartbeat(last + self._step * (last > 0), 40)


@pytest.mark.parametrize(
    ("times", "step", "ends_at", "is_silent"),
    [
        pytest.param(range(-5, 99, 10), 0, 22.4, False, id="healthy"),
        pytest.param([-9, 1], 0, 44.8, True, id="cut off just after one renewal"),
        pytest.param([-60, 11, 21], 0, 22.4, False, id="back, and renewing"),
        pytest.param([-60, 11], 0, 33.6, True, id="back for a moment"),
        pytest.param([-9, 1, 33, 43], 0, 44.8, False, id="a break between two renewals"),
        pytest.param(range(-1, 999, 25), 0, 33.6, True, id="always late"),
        pytest.param(range(-5, 99, 10), -3600, 22.4, False, id="clock set back"),
        pytest.param([-60], 0, 33.6, True, id="never renewed"),
    ],
)
def test_it_takes_two_renewals_in_a_row(times, step, ends_at, is_silent):
    async def listen():
        silent = {}
        await Heartbeats(Renewals(times, step), silent).settle({"n1": 0})
        return round(monotonic(), 1), "n1" in silent

    assert loop.run(0, listen) == (ends_at, is_silent)

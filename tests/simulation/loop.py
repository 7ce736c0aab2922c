"""An event loop whose clock jumps to the next timer, and on which a process can be frozen."""

import asyncio
import contextvars
import random
import time

from ipamgc import timing

# 2030-01-01
EPOCH = 1_893_456_000
PROCESS = contextvars.ContextVar("process", default=None)


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now, self._selector = 0.0, self
        # Above the rounding error of a day in seconds, so that a timer fires when it is reached.
        self._clock_resolution = 1e-7

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self._now += timeout
        return ()

    def _write_to_self(self):
        """There is no other thread to wake."""

    def _process_events(self, events):
        pass

    def call_soon(self, callback, *args, context=None):
        """Every step of every task comes through here."""
        process = context and context.get(PROCESS)
        if process and process.frozen:
            return process.parked.append((callback, args, context))
        return super().call_soon(callback, *args, context=context)

    def thaw(self, process):
        parked, process.parked, process.frozen = process.parked, [], False
        for callback, args, context in parked:
            self.call_soon(callback, *args, context=context)


class _Clocks:
    """Stands in for `time` in the product's one module that reads it."""

    def __init__(self, loop):
        self._loop, self._work = loop, 0.0

    def time(self):
        process = PROCESS.get()
        return EPOCH + self._loop.time() + (process.clock_error if process else 0)

    def monotonic(self):
        # Only time slices read this, so long work yields at points that the seed decides.
        self._work += timing.SLICE_SECONDS / 40
        return self._work


def run(seed, main):
    loop = VirtualLoop()
    timing.time = _Clocks(loop)
    random.seed(seed)  # For the product's jitter.
    try:
        return loop.run_until_complete(main())
    finally:
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
        loop.close()
        timing.time = time

import asyncio
from types import SimpleNamespace

import pytest

from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.engine.executor import Handled
from ipamgc.engine.queue import RetryQueue
from ipamgc.errors import GateShutError

pytestmark = pytest.mark.looptime


def finding(name, address=1, kind=Kind.LEAKED_ADDRESS):
    reason = "pod-gone" if kind is Kind.LEAKED_ADDRESS else "free-in-block"
    return Finding(kind=kind, reason=reason, name=name, address=address)


async def worked_off(findings, trouble):
    batches = []

    async def execute(batch):
        await trouble(batch)
        batches.append(batch)
        return Handled(written={each.key for each in batch})

    await RetryQueue(SimpleNamespace(execute=execute), lambda *_: None).work_off(findings)
    return batches


async def test_what_met_a_shut_gate_is_tried_again_whole():
    shut = [True]

    async def trouble(batch):
        if batch[0].name == "slow":
            await asyncio.sleep(5)
        elif shut and shut.pop():
            raise GateShutError("for a moment")

    slow, quick = finding("slow"), finding("quick")
    assert await worked_off([slow, quick], trouble) == [[slow], [quick]]


async def test_repairs_end_before_releases_begin_and_large_blocks_go_in_batches():
    async def trouble(batch):
        await asyncio.sleep(5 if batch[0].name == "repair" else 0)

    leaks = [finding("large", address) for address in range(600)]
    batches = await worked_off([*leaks, finding("repair", kind=Kind.UNALLOCATED_ADDRESS)], trouble)
    assert [len(batch) for batch in batches] == [1, 256, 256, 88]

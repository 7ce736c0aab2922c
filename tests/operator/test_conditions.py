"""Conditions, Events and the status, from a made-up state on virtual time."""

import asyncio
import math
from collections import Counter
from dataclasses import replace

import pytest
from ipamgc.telemetry.tally import Tally

from ipamgc.config import parse_spec
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.engine.state import EngineState
from ipamgc.errors import ApiError
from ipamgc.operator.conditions import conditions
from ipamgc.operator.events import ConfigEvents
from ipamgc.operator.status import Decisions, StatusWriter
from ipamgc.telemetry.metrics import PassResult
from ipamgc.timing import monotonic

pytestmark = pytest.mark.looptime


def finding(kind, pod="shop/a"):
    return Finding(kind=kind, reason="why", name="x", address=1, pod=pod, node="n1", pool="p")


def state_with(*findings, engine=(), **fields):
    tally = Tally()
    for each in findings:
        tally.add(each)
    result = PassResult(
        finished=0,
        seconds=0,
        full_scan=True,
        kinds=Counter(each.kind for each in findings),
        leaks=Counter(),
        first_leak_seen=math.inf,
        first_leak_due=math.inf,
        uses=[],
        tally=tally,
    )
    engine = EngineState(**{"view_problem": "", "result": result, **dict(engine)})
    return ControllerState(engine=engine, **{"resource": {"metadata": {"uid": "1"}}, **fields})


REFUSED = finding(Kind.CANNOT_ALLOCATE)


@pytest.mark.parametrize(
    ("state", "name", "status", "words"),
    [
        (state_with(REFUSED), "PodsCanAllocate", "False", "1 waiting pod(s), such as shop/a (why)"),
        (state_with(finding(Kind.CANNOT_ALLOCATE, "")), "PodsCanAllocate", "False", "such as n1"),
        (state_with(finding(Kind.UNALLOCATED_ADDRESS)), "AddressesBooked", "False", "repair"),
        (state_with(engine={"unknown_namespaces": ["shpo"]}), "ScopeFound", "False", "shpo"),
        (state_with(engine={"unknown_kept_namespaces": ["x"]}), "ScopeFound", "False", "keep."),
        (state_with(engine={"namespaces_denied": True}), "NamespacesReadable", "False", "allow"),
        (state_with(drift="dryRun is \x1b"), "ConfigDrift", "True", "dryRun is \\x1b"),
        (state_with(repairs_undone_by="It is X"), "RepairsUndone", "True", "It is X"),
        (state_with(pod_events_denial="no"), "PodEventsDenied", "True", "no"),
        (state_with(shutting_down=True), "Ready", "False", "shut down"),
    ],
)
def test_each_trouble_turns_its_own_condition_and_no_other(state, name, status, words):
    (wrong,) = (c for c in conditions(state) if c.reason != "AsExpected")
    assert (wrong.type, wrong.status, words in wrong.message) == (name, status, True)


@pytest.mark.parametrize("state", [ControllerState(), state_with(engine={"foreign_ipam": "x"})])
def test_what_was_not_judged_is_not_called_well(state):
    unknown = {c.type for c in conditions(state) if c.status == "Unknown"}
    assert unknown >= {"PodsCanAllocate", "AddressesBooked"}


async def test_events_sum_up_and_a_flapping_condition_gives_few():
    decisions, posted = Decisions(), []
    events = ConfigEvents(lambda: state, decisions, posted.append)
    for second in range(61):
        state = state_with(*[REFUSED][: second % 2])
        decisions.note(finding(Kind.LEAKED_ADDRESS), False)
        decisions.note(finding(Kind.MISSING_HANDLE), second == 0)
        events.post_what_is_due()
        await asyncio.sleep(1)
    reasons = Counter(event.reason for event in posted)
    assert reasons == {"Released": 3, "WouldRepair": 1, "Repaired": 2, "CannotAllocate": 2}
    assert any(e.message.startswith("Repaired 30 missing-handle (why)") for e in posted)


class Replica:
    """A StatusWriter, and the server that it writes to."""

    def __init__(self, stored=None):
        self.resource = {"metadata": {"uid": "1"}, "status": stored}
        self.state = state_with(resource=self.resource, spec=parse_spec({"dryRun": False}))
        self.decisions, self.times, self.lose_reply = Decisions(), [], False
        self.writer = StatusWriter(self, lambda: self.state, self.decisions, self.reread)

    async def reread(self):
        pass

    async def json(self, verb, path, body):
        self.resource["status"] = body["status"]
        self.times.append(monotonic())
        if self.lose_reply:
            raise ApiError("no answer")


async def test_a_quiet_leader_writes_only_its_heartbeat_and_a_standby_nothing():
    replica = Replica()
    task = asyncio.create_task(replica.writer.run(asyncio.Event()))
    await asyncio.sleep(100)
    replica.state = replace(replica.state, is_leader=False)
    await asyncio.sleep(100)
    task.cancel()
    assert [round(at - replica.times[0]) for at in replica.times] == [0, 30, 60, 90]


async def test_totals_carry_on_across_lost_replies_and_terms():
    replica = Replica({"counts": {"released": 7}, "recentReleases": [{"pod": "old/one"}]})
    replica.decisions.note(finding(Kind.LEAKED_ADDRESS), False)
    replica.decisions.note(finding(Kind.UNALLOCATED_ADDRESS), False)
    replica.lose_reply = True
    with pytest.raises(ApiError):
        await replica.writer.write()
    replica.lose_reply = False
    for is_leader in (True, False, True):
        replica.state = replace(replica.state, is_leader=is_leader)
        await replica.writer.write()
    status = replica.resource["status"]
    assert (status["counts"]["released"], status["counts"]["repaired"]) == (8, 1)
    assert [release["pod"] for release in status["recentReleases"]] == ["shop/a", "old/one"]
    assert [repair["kind"] for repair in status["recentRepairs"]] == ["unallocated-address"]

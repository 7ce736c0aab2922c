"""Conditions, Events and the status, from a made-up state on virtual time."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ipamgc.config import parse_spec
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.engine.state import PassResult, State
from ipamgc.errors import ApiError
from ipamgc.operator.conditions import conditions
from ipamgc.operator.events import ConfigEvents
from ipamgc.operator.status import Decisions, StatusWriter
from ipamgc.timing import monotonic

pytestmark = pytest.mark.looptime


def finding(kind, pod="shop/a"):
    return Finding(kind=kind, reason="why", name="x", address=1, pod=pod, node="n1", pool="p")


def state_with(*findings, **fields):
    result = PassResult()
    for each in findings:
        result.add(each)
    well = {"view_problem": None, "judged": True, "resource": {"metadata": {"uid": "1"}}}
    return State(**{**well, "result": result, **fields})


UNDONE = SimpleNamespace(undone=SimpleNamespace(sentence="It is X"))
REFUSED = finding(Kind.CANNOT_ALLOCATE)


@pytest.mark.parametrize(
    ("state", "name", "status", "words"),
    [
        (state_with(REFUSED), "PodsCanAllocate", "False", "1 waiting pod(s), such as shop/a (why)"),
        (state_with(finding(Kind.CANNOT_ALLOCATE, "")), "PodsCanAllocate", "False", "such as n1"),
        (state_with(finding(Kind.UNALLOCATED_ADDRESS)), "AddressesBooked", "False", "repair"),
        (state_with(unknown_names={"namespaces": ["shpo"]}), "ScopeFound", "False", "shpo"),
        (state_with(unknown_names={"keep.namespaces": ["x"]}), "ScopeFound", "False", "keep."),
        (state_with(namespaces_denied=True), "NamespacesReadable", "False", "allow"),
        (state_with(drift="dryRun is \x1b"), "ConfigDrift", "True", "dryRun is \\x1b"),
        (state_with(journal=UNDONE), "RepairsUndone", "True", "It is X"),
        (state_with(pod_events_denied=True), "PodEventsDenied", "True", "allow create"),
        (state_with(shutting_down=True), "Ready", "False", "shut down"),
    ],
)
def test_each_trouble_turns_its_own_condition_and_no_other(state, name, status, words):
    (wrong,) = (c for c in conditions(state) if c.reason != "AsExpected")
    assert (wrong.type, wrong.status, words in wrong.message) == (name, status, True)


@pytest.mark.parametrize("state", [State(), state_with(result=None)])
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
    task = asyncio.create_task(replica.writer.run())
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


async def test_a_decision_is_counted_once_across_restarts_and_terms():
    async def written(replica, decided, *, is_leader=True):
        replica.state.journal.outcomes["decided"] = replica.state.result.decided = decided
        replica.state = replace(replica.state, is_leader=is_leader)
        await replica.writer.write()
        outcomes = replica.resource["status"]["dryRunOutcomes"]
        return outcomes["decided"], outcomes["standing"]

    first = Replica()
    assert await written(first, 10) == (10, 10)
    # It dies when it has made only some of them again.
    second = Replica(first.resource["status"])
    assert await written(second, 4) == (10, 10)
    third = Replica(second.resource["status"])
    assert await written(third, 11) == (11, 11)
    await written(third, 11, is_leader=False)
    assert await written(third, 12) == (12, 12)

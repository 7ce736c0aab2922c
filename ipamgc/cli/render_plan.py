"""The plan and the outcome of a command that writes."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ipamgc.cli.render_check import show_findings
from ipamgc.cli.terminal import Screen
from ipamgc.commands.manual_run import Result
from ipamgc.commands.plan import Plan
from ipamgc.core.addresses import format_address
from ipamgc.core.findings import Finding
from ipamgc.core.words import counted
from ipamgc.engine.journal import decision_id

_SHOWN = 50


def tally(findings: Iterable[Finding]) -> str:
    kinds = Counter(finding.kind.replace("-", " ") for finding in findings)
    text = ", ".join(counted(number, kind) for kind, number in kinds.items())
    return text.replace("itys", "ities").replace("matchs", "matches")


def show_plan(plan: Plan, *, command: str, verb: str, show_all: bool) -> None:
    screen, most = Screen(), sys.maxsize if show_all else _SHOWN
    context = plan.connection.context or "(in-cluster)"
    screen.say(f"Context {context}, server {plan.connection.server}")
    for address, reason, why, _ in plan.refusals[:most]:
        screen.say(f"Refusing {format_address(address)}: {why} ({reason}).", "yellow")
    if (more := len(plan.refusals) - most) > 0:
        screen.say(f"and {more:,} more (--all lists them)", "dim")
    for left in plan.left:
        if left.findings:
            screen.say(f"Leaving {tally(left.findings)}. {left.why}", "yellow")
    due = list(plan.due.values())
    screen.say(f"Plan: {verb} {tally(due)}." if due else f"Nothing to {command}.", "bold")
    for note in plan.notes:
        screen.say(note)
    show_findings(screen, due, most=most)


def undone(plan: Plan, result: Result) -> list[Finding]:
    done = {finding.key for finding in result.done}
    return [finding for key, finding in plan.due.items() if key not in done]


def show_result(plan: Plan, result: Result, *, did: str) -> None:
    screen = Screen()
    screen.say()
    screen.say(f"{did} {tally(result.done) or 'nothing'}.", "bold green")
    for failure in result.failures:
        screen.say(f"Failed: {failure}", "red")
    if result.stopped:
        screen.say(f"{result.stopped}. IPAM is consistent; run this again for the rest.", "yellow")
    elif (left := undone(plan, result)) and not result.failures:
        screen.say(f"Left {tally(left)}: changed since the plan.", "yellow")


def document(plan: Plan, result: Result, *, dry_run: bool) -> dict[str, Any]:
    def listed(findings: Iterable[Finding]) -> list[dict[str, Any]]:
        return [{**finding.as_json(), "id": decision_id(finding)} for finding in findings]

    return {
        "context": plan.connection.context,
        "server": plan.connection.server,
        "dryRun": dry_run,
        "plan": listed(plan.due.values()),
        "refused": [refusal.as_json() for refusal in plan.refusals],
        "left": [{**f, "why": left.reason} for left in plan.left for f in listed(left.findings)],
        "notes": plan.notes,
        "done": listed(result.done),
        "failures": result.failures,
        "stopped": result.stopped,
    }

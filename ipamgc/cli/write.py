"""`ipamgc release` and `ipamgc repair`: show the plan, ask, carry it out, and say what was done."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from ipamgc import config
from ipamgc.cli.advice import Advisor, Cure
from ipamgc.cli.check import show_findings
from ipamgc.cli.exits import COULD_NOT, FINDINGS, INTERRUPTED, complain, describe
from ipamgc.cli.manual_run import ManualRun, Result
from ipamgc.cli.plan import Plan, ReleasePlan, RepairPlan, Selection, concerns_repair
from ipamgc.cli.snapshot import Matters, Snapshot, take_snapshot
from ipamgc.cli.terminal import Screen, print_json, progress
from ipamgc.core.addresses import format_address
from ipamgc.core.catalogue import Remedy
from ipamgc.core.disposition import Scope
from ipamgc.core.findings import Finding
from ipamgc.core.times import format_duration
from ipamgc.core.words import counted, named
from ipamgc.datastore.connect import open_datastore
from ipamgc.dumps.reports import Suspects, read_suspects
from ipamgc.engine.journal import decision_id
from ipamgc.errors import RequestError, SetupError
from ipamgc.kube.client import Client, read_config
from ipamgc.kube.resources import CONFIGS, EVENTS, Resource, event_about
from ipamgc.kube.target import Connection, Target
from ipamgc.telemetry import logs
from ipamgc.telemetry.logs import log

_SHOWN = 10
_WHO_AM_I = Resource("authentication.k8s.io", "v1", "selfsubjectreviews", "SelfSubjectReview")


def release(
    *, reports: tuple[str, ...], grace: float, ignore_breaker: bool, target: Target, **options: Any
) -> int:
    selection = _selection(options, read_suspects(reports) if reports else None)

    def matters(_: object, finding: Finding) -> bool:
        return (finding.is_garbage or bool(finding.held_on)) and selection.includes(finding)

    snapshot = _snapshot(target, "release", matters)
    plan = ReleasePlan(snapshot, selection, grace=grace, ignore_breaker=ignore_breaker)
    advisor = Advisor(snapshot)
    if (relief := advisor.relief(plan)).addresses and (relief.blocks or relief.waiting):
        plan.notes.append(relief.sentence)
    held = {finding: advisor.cure(finding) for finding in plan.held}
    del snapshot, advisor
    return _offer(plan, target, held, **options)


def repair(*, trust_status: bool, network_name: str, target: Target, **options: Any) -> int:
    selection = _selection(options, None)
    snapshot = _snapshot(target, "repair", lambda _, finding: concerns_repair(finding))
    plan = RepairPlan(snapshot, selection, network_name=network_name, trust_status=trust_status)
    del snapshot
    return _offer(plan, target, {}, **options)


def _selection(options: dict[str, Any], suspects: Suspects | None) -> Selection:
    addresses, nodes, pools, namespaces = (
        frozenset(options.pop(name)) for name in ("addresses", "nodes", "pools", "namespaces")
    )
    scope = Scope(pools=pools, namespaces=namespaces)
    return Selection(addresses=addresses, nodes=nodes, scope=scope, suspects=suspects)


def _snapshot(target: Target, command: str, matters: Matters) -> Snapshot:
    snapshot = take_snapshot((), target, matters, to_write=True)
    if error := snapshot.config_error:
        raise SetupError(
            "What the IPAMGCConfig's `keep` protects is unknown without get on "
            f"{CONFIGS.qualified}, so nothing is written. {describe(error, command)}"
        )
    return snapshot


def _offer(
    plan: Plan,
    target: Target,
    held: dict[Finding, Cure],
    *,
    show_all: bool,
    dry_run: bool,
    yes: bool,
    output: str,
) -> int:
    """Returns the exit code."""
    assert plan.connection
    result, code = Result(), FINDINGS if plan.falls_short else 0
    with redirect_stdout(sys.stderr if output == "json" else sys.stdout):
        _show_plan(plan, plan.connection, held, sys.maxsize if show_all else _SHOWN)
        if plan.due and not dry_run:
            if yes or _ask():
                with _record_of_writes(plan.command):
                    result = asyncio.run(_carry_out(plan, target.pinned_to(plan.connection)))
                _show_result(plan, result)
            code = FINDINGS if _not_done(plan, result) else code
    if output == "json":
        print_json(_document(plan, plan.connection, result, dry_run=dry_run))
    if result.interrupted:
        return INTERRUPTED
    return COULD_NOT if result.failures or result.stopped else code


def _tally(findings: Iterable[Finding]) -> str:
    kinds = Counter(finding.kind.replace("-", " ") for finding in findings)
    return ", ".join(counted(number, kind) for kind, number in kinds.items())


def _show_plan(plan: Plan, place: Connection, held: dict[Finding, Cure], most: int) -> None:
    with Screen() as screen:
        screen.say(f"Context {place.context or '(in-cluster)'}, server {place.server}")
        for address, reason, why, _ in plan.declined[:most]:
            screen.say(f"Refusing {format_address(address)}: {why} ({reason}).", "yellow")
        screen.more(len(plan.declined) - most)
        for left in (left for left in plan.left if left.findings):
            screen.say(f"Leaving {_tally(left.findings)}. {left.why}", "yellow")
        due = list(plan.due.values())
        title = f"Plan: {plan.verb} {_tally(due)}." if due else f"Nothing to {plan.command}."
        screen.say(title, "bold")
        for note in plan.notes:
            screen.say(note)
        show_findings(screen, due, most)
        show_findings(screen, [*held], most, held.__getitem__)


def _ask() -> bool:
    if not sys.stdin.isatty():
        click.echo("Nothing was written: there is no terminal to ask on. Pass --yes.", err=True)
        return False
    return click.confirm("\nGo ahead?", err=True)


@contextmanager
def _record_of_writes(command: str) -> Iterator[None]:
    """The log holds each former value, which undoing a write needs. It would flood a terminal."""
    if not sys.stderr.isatty():
        logs.configure("info", "console")
        yield
        return
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ipamgc"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}.log"
    with path.open("a", encoding="utf-8") as record:
        click.echo(f"Each write is recorded in {path}", err=True)
        logs.configure("info", "console", record)
        try:
            yield
        finally:
            logs.configure("warning", "console")


async def _carry_out(plan: Plan, target: Target) -> Result:
    async with Client.connect(target, compress=True) as client, open_datastore(client) as store:
        booked = [f for f in plan.due.values() if f.traits.remedy is Remedy.BOOK]
        handles = sum(finding.reason == "no-block" for finding in booked)
        with progress(len(plan.due) + handles) as show:
            run = ManualRun(store, plan, lambda: read_config(client), show)
            task = asyncio.create_task(run.run())

            def interrupt(*_: object) -> None:
                run.result.interrupted = True
                run.stop("Interrupted")
                if not run.writing:
                    task.get_loop().call_soon_threadsafe(task.cancel)

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, interrupt)
            if plan.grace:
                wait = format_duration(plan.grace)
                click.echo(f"Waiting {wait}, then looking again...", err=True)
            try:
                with suppress(asyncio.CancelledError):
                    await task
            finally:
                if done := run.result.done:
                    what = f"ran `ipamgc {plan.command}`: {plan.did.lower()} {_tally(done)}"
                    await _leave_event(client, f"{plan.did}ByHand", what)
        return run.result


async def _leave_event(client: Client, reason: str, what: str) -> None:
    """Says who wrote by hand, if the user may create Events. The writes stand either way."""
    subject = CONFIGS.body(name=config.NAME)
    with suppress(RequestError):
        if body := await read_config(client):
            subject["uid"] = body["metadata"]["uid"]
    # Before Kubernetes 1.28, only the kubeconfig has a name for the user.
    user = client.connection.user
    with suppress(RequestError, KeyError):
        answer = await client.json("create", _WHO_AM_I.collection(), body=_WHO_AM_I.body())
        user = answer["status"]["userInfo"]["username"]
    event = event_about(subject, "Normal", reason, f"{user} {what}", "ipamgc-cli")
    try:
        await client.json("create", EVENTS.collection("default"), body=event)
    except RequestError as error:
        log.info("no Event was left", error=str(error))


def _not_done(plan: Plan, result: Result) -> list[Finding]:
    done = {finding.key for finding in result.done}
    return [finding for key, finding in plan.due.items() if key not in done]


def _show_result(plan: Plan, result: Result) -> None:
    held = {finding.address for finding in result.held}
    with Screen() as screen:
        screen.paragraph(f"{plan.did} {_tally(result.done) or 'nothing'}.", "bold green")
        for failure in result.failures[:_SHOWN]:
            screen.say(f"Failed: {failure}", "red")
        screen.more(len(result.failures) - _SHOWN, "-o json lists them")
        if held:
            nodes = named("node", sorted({f.held_on for f in result.held}))
            holding = f"Holding {counted(len(held), 'address')} on {nodes}"
            screen.say(f"{holding}, not heard from: {result.held[0].detail}.", "yellow")
            screen.say(result.held[0].traits.advice)
        left = [finding for finding in _not_done(plan, result) if finding.address not in held]
        if why := result.stopped:
            screen.say(f"{why}. IPAM is consistent; run this again for the rest.", "yellow")
        elif left and not result.failures:
            screen.say(f"Left {_tally(left)}: changed since the plan.", "yellow")
    if result.denial:
        complain(describe(result.denial, plan.command))


def _document(plan: Plan, place: Connection, result: Result, *, dry_run: bool) -> dict[str, object]:
    def listed(findings: Iterable[Finding], **more: str) -> list[dict[str, str]]:
        return [{**finding.as_json(), "id": decision_id(finding), **more} for finding in findings]

    left = [f for left in plan.left for f in listed(left.findings, why=left.reason)]
    return {
        "context": place.context,
        "server": place.server,
        "dryRun": dry_run,
        "plan": listed(plan.due.values()),
        "refused": [
            {"ip": format_address(d.address), "reason": d.reason, "detail": d.why}
            for d in plan.declined
        ],
        "left": left + listed(result.held, why="node-unreachable"),
        "notes": plan.notes,
        "done": listed(result.done),
        "failures": result.failures,
        "stopped": result.stopped,
    }

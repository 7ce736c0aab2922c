"""What the commands that write have in common: options, the question, and the exit code."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, NamedTuple

import click

from ipamgc.cli.shared import COULD_NOT, FINDINGS, INTERRUPTED, F, cluster_options, parsed_by
from ipamgc.core.addresses import Address, parse_address
from ipamgc.core.times import format_duration
from ipamgc.kube.target import Target

if TYPE_CHECKING:
    from ipamgc.commands.manual_run import Result
    from ipamgc.commands.plan import Plan

_BY_USER = "Interrupted"


class Words(NamedTuple):
    command: str
    verb: str
    did: str


def _address(text: str) -> Address:
    try:
        return parse_address(text.strip())
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address") from None


def selection_options(command: F) -> F:
    options = [
        click.option(
            "--ip",
            "addresses",
            metavar="ADDRESS",
            multiple=True,
            callback=parsed_by(_address),
            help="Only this address. Repeatable, like the next three.",
        ),
        click.option("--node", "nodes", metavar="NAME", multiple=True, help="Only this node's."),
        click.option("--pool", "pools", metavar="NAME", multiple=True, help="Only in this IPPool."),
        click.option(
            "-n",
            "--namespace",
            "namespaces",
            metavar="NAME",
            multiple=True,
            help="Only for the pods of this namespace.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def plan_options(command: F) -> F:
    options = [
        click.option("--all", "show_all", is_flag=True, help="List the whole plan, however long."),
        click.option("--dry-run", is_flag=True, help="Show the plan, and write nothing."),
        click.option("-y", "--yes", is_flag=True, help="Do not ask."),
        click.option(
            "-o",
            "--output",
            type=click.Choice(["table", "json"]),
            default="table",
            show_default=True,
        ),
        cluster_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def offer(
    plan: "Plan",
    target: Target,
    words: Words,
    *,
    show_all: bool,
    dry_run: bool,
    yes: bool,
    output: str,
) -> int:
    """Show the plan, ask, and carry it out. Returns the exit code."""
    from ipamgc.cli import render_plan, terminal
    from ipamgc.commands.manual_run import Result

    result, code = Result(), FINDINGS if plan.falls_short else 0
    with redirect_stdout(sys.stderr if output == "json" else sys.stdout):
        render_plan.show_plan(plan, command=words.command, verb=words.verb, show_all=show_all)
        if plan.due and not dry_run:
            if yes or _ask():
                result = _carry_out(plan, target.pinned_to(plan.connection), words)
                render_plan.show_result(plan, result, did=words.did)
            code = FINDINGS if render_plan.undone(plan, result) else code
    if output == "json":
        terminal.print_json(render_plan.document(plan, result, dry_run=dry_run))
    if result.stopped == _BY_USER:
        return INTERRUPTED
    return COULD_NOT if result.failures or result.stopped else code


def _ask() -> bool:
    if not sys.stdin.isatty():
        click.echo("Nothing was written: there is no terminal to ask on. Pass --yes.", err=True)
        return False
    return click.confirm("\nGo ahead?", err=True)


def _carry_out(plan: "Plan", target: Target, words: Words) -> "Result":
    import asyncio
    import signal
    from contextlib import suppress

    from ipamgc.cli.render_plan import tally
    from ipamgc.cli.terminal import progress
    from ipamgc.commands.attribution import leave_event
    from ipamgc.commands.manual_run import ManualRun
    from ipamgc.datastore.connect import open_datastore
    from ipamgc.kube.client import Client, read_config
    from ipamgc.telemetry import logs

    # The log holds each former value, which is what undoing a write would need.
    logs.configure("info", "console")

    async def carry_out() -> "Result":
        async with Client.connect(target, compress=True) as client, open_datastore(client) as store:
            run = ManualRun(store, plan, lambda: read_config(client), show)
            task = asyncio.create_task(run.run())

            def interrupt(*_: object) -> None:
                run.stop(_BY_USER)
                if not run.writing:
                    task.get_loop().call_soon_threadsafe(task.cancel)

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, interrupt)
            if plan.grace:
                click.echo(
                    f"Waiting {format_duration(plan.grace)}, then looking again...", err=True
                )
            try:
                with suppress(asyncio.CancelledError):
                    await task
            finally:
                if done := run.result.done:
                    what = f"ran `ipamgc {words.command}`: {words.did.lower()} {tally(done)}"
                    await leave_event(client, f"{words.did}ByHand", what)
            return run.result

    with progress() as show:
        return asyncio.run(carry_out())

"""`ipamgc release`."""

import sys
from typing import Any

import click

from ipamgc.cli.shared import examples, parsed_by
from ipamgc.cli.writing import Words, offer, plan_options, selection_options
from ipamgc.core.addresses import Address
from ipamgc.core.times import parse_duration
from ipamgc.kube.target import Target


@click.command(
    help="Collect once, with no controller and no lock: look, show the plan, ask, wait, look again "
    "and write. Exit 0: done, or nothing to do. 1: something was refused, held or not confirmed. "
    "2: could not do it.",
    short_help="Free leaked addresses once, after asking.",
    epilog=examples(
        "ipamgc release",
        "ipamgc release --namespace batch --dry-run -o json",
        "ipamgc release --ip 10.0.3.17 --grace 0s",
        "ipamgc release --pool default-ipv4-ippool --grace 3m --yes",
        "ipamgc release --from-report report.json",
    ),
)
@selection_options
@click.option(
    "--from-report",
    "reports",
    metavar="FILE",
    multiple=True,
    help="Only the suspects of a calicoctl report or of check -o json, each judged again.",
)
@click.option(
    "--grace",
    metavar="DURATION",
    default="30s",
    show_default=True,
    callback=parsed_by(parse_duration),
    help="The wait between the two looks. Garbage with a longer floor is left.",
)
@click.option(
    "--ignore-breaker", is_flag=True, help="Release even if many living pods are accused."
)
@plan_options
def release(
    addresses: tuple[Address, ...],
    nodes: tuple[str, ...],
    pools: tuple[str, ...],
    namespaces: tuple[str, ...],
    reports: tuple[str, ...],
    grace: float,
    ignore_breaker: bool,
    target: Target,
    **presentation: Any,
) -> None:
    from ipamgc.cli import sources
    from ipamgc.commands.release import ReleasePlan, is_garbage
    from ipamgc.commands.selection import Selection
    from ipamgc.dumps.reports import read_suspects

    suspects = read_suspects(reports) if reports else None
    selection = Selection.of(addresses, nodes, pools, namespaces, suspects)
    snapshot = sources.take_snapshot(
        (), target, lambda _, f: is_garbage(f) and selection.includes(f)
    )
    plan = ReleasePlan(snapshot, selection, grace=grace, ignore_breaker=ignore_breaker)
    del snapshot
    sys.exit(offer(plan, target, Words("release", "collect", "Released"), **presentation))

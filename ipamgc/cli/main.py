"""The `ipamgc` command. Each subcommand imports its machinery when it runs, so --help is quick."""

import re
import sys
from functools import partial
from typing import Any

import click

from ipamgc import __version__
from ipamgc.cli.exits import plain_errors
from ipamgc.cli.options import (
    DEFAULT_GRACE_SECONDS,
    cluster_options,
    examples,
    parsed_by,
    plan_options,
    selection_options,
    source_options,
)
from ipamgc.cli.run import debug, run
from ipamgc.core.catalogue import REPORTED
from ipamgc.core.times import parse_duration
from ipamgc.kube.target import Target


class _Commands(click.Group):
    """Guards all that any command does, the parsing of its options included."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with plain_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with plain_errors(context=ctx):
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    help="Find and free the IP addresses that Calico's IPAM has leaked.",
    commands=[run, debug],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "ipamgc check                  # why is my pool full?",
        "ipamgc explain 10.0.3.17      # who has this address?",
        "ipamgc release --node work9   # free that node's leaks",
        "ipamgc repair                 # book what running pods hold",
    ),
)
@click.version_option(__version__, prog_name="ipamgc", message="%(prog)s %(version)s")
def main() -> None:
    # Here, since reading its options already imports libraries.
    if click.get_current_context().invoked_subcommand == "run":
        from ipamgc.telemetry import memstats

        memstats.measure_imports()


def kubectl_plugin() -> None:
    """`kubectl-ipamgc`, which users run as `kubectl ipamgc`."""
    for command in (main, *main.commands.values()):
        command.epilog = re.sub(r"(?<= )ipamgc(?= )", "kubectl ipamgc", command.epilog or "")
    main(prog_name="kubectl ipamgc")


def _kinds(text: str) -> frozenset[str]:
    asked = frozenset(kind.strip() for kind in text.split(","))
    if unknown := sorted(asked.difference(REPORTED)):
        raise ValueError(f"{unknown[0]!r} is no kind of finding: choose from {', '.join(REPORTED)}")
    return asked


@main.command(
    help="Check Calico's IPAM, with read access only. Exit 0: nothing to act on. 1: findings. "
    "2: could not check.",
    short_help="Check Calico's IPAM, with read access only.",
    epilog=examples(
        "ipamgc check",
        "ipamgc check -o json | jq -r '.findings[].ip'",
        "ipamgc check --from dump.json.gz",
        "ipamgc check --context staging --context prod",
        "ipamgc check --fail-on duplicate-address,pool-exhausted",
    ),
)
@partial(source_options, several=True)
@click.option("--all", "show_all", is_flag=True, help="List every finding and node, not a few.")
@click.option("--show-blocks", is_flag=True, help="List every block.")
@click.option("--show-borrowed", is_flag=True, help="List addresses borrowed from other nodes.")
@click.option(
    "--fail-on",
    metavar="KIND,...",
    multiple=True,
    callback=parsed_by(_kinds),
    help="Exit 1 only for findings of these kinds. All are still shown.",
)
def check(**options: Any) -> None:
    from ipamgc.cli import check

    sys.exit(check.run(**options))


@main.command(
    help="For an address, show who has it, the evidence and what happens next. For a pod or a "
    "node, also show which pool would serve it, or why none would. For a pool or a CIDR, show "
    "what remains, and what to restart before it can be deleted. pool/NAME and node/NAME settle "
    "a clash of names. Exit 1 if nothing is known of the subject.",
    short_help="Show who has an address, or why a pod cannot get one.",
    epilog=examples(
        "ipamgc explain 10.0.3.17",
        "ipamgc explain shop/web-0",
        "ipamgc explain work9 --from dump.json",
        "ipamgc explain pool/default-ipv4-ippool",
        "ipamgc explain 10.0.3.0/26",
    ),
)
@click.argument("subject", metavar="ADDRESS|NAMESPACE/POD|NODE|POOL|CIDR")
@source_options
def explain(**options: Any) -> None:
    from ipamgc.cli import explain

    sys.exit(explain.run(**options))


@main.command(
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
    default=f"{DEFAULT_GRACE_SECONDS}s",
    show_default=True,
    callback=parsed_by(parse_duration),
    help="The wait between the two looks. Findings that need a longer wait are left.",
)
@click.option(
    "--ignore-breaker",
    is_flag=True,
    help="Release even if many pods that still exist would lose an address.",
)
@plan_options
def release(**options: Any) -> None:
    from ipamgc.cli import write

    sys.exit(write.release(**options))


def _network_name(text: str) -> str:
    from ipamgc.config import NETWORK_NAME_PATTERN

    if len(text) > 128 or not re.fullmatch(NETWORK_NAME_PATTERN, text):
        raise ValueError(f"{text!r} cannot be the name of a CNI network")
    return text


@main.command(
    help="Book the addresses that running pods hold and IPAM has lost: look, show the plan, ask, "
    "look again and write. Exit 0: done, or nothing to do. 1: something was refused or not "
    "confirmed. 2: could not do it.",
    short_help="Book what running pods hold, after asking.",
    epilog=examples(
        "ipamgc repair",
        "ipamgc repair --node work9 --dry-run -o json",
        "ipamgc repair --trust-status    # after a restore of all etcd",
    ),
)
@selection_options
@click.option(
    "--trust-status",
    is_flag=True,
    help="Book on the kubelet's word where Calico's annotation is out of date.",
)
@click.option(
    "--network-name",
    metavar="NAME",
    default="",
    callback=parsed_by(_network_name),
    help="The name in the nodes' CNI configuration, if the bookings do not show it.",
)
@plan_options
def repair(**options: Any) -> None:
    from ipamgc.cli import write

    sys.exit(write.repair(**options))


@main.command(
    help="Save what --from reads as one JSON List on stdout, with read access only. It holds "
    "names, addresses, labels and failed sandboxes' Events, but no images, commands or "
    "environment values. Exit 0: it is complete. 2: it is not.",
    short_help="Save the cluster's IPAM, pods and nodes for --from.",
    epilog=examples("ipamgc dump | gzip > dump.json.gz", "ipamgc check --from dump.json.gz"),
)
@cluster_options
def dump(target: Target) -> None:
    from ipamgc.cli.snapshot import save_dump

    save_dump(target)


@main.command(
    help="Print the IPAMGCConfig CustomResourceDefinition.",
    epilog=examples("ipamgc crd | kubectl apply -f -"),
)
def crd() -> None:
    import yaml

    from ipamgc.crd import custom_resource_definition

    click.echo(yaml.safe_dump(custom_resource_definition(), sort_keys=False), nl=False)

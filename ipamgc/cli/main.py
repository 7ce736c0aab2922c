"""The `ipamgc` command."""

import re
from typing import Any

import click

from ipamgc import __version__
from ipamgc.cli.check import check
from ipamgc.cli.crd import crd
from ipamgc.cli.dump import dump
from ipamgc.cli.exits import plain_errors
from ipamgc.cli.explain import explain
from ipamgc.cli.release import release
from ipamgc.cli.repair import repair
from ipamgc.cli.run import debug, run
from ipamgc.cli.shared import examples


class _Commands(click.Group):
    """Guards all that any command does, the parsing of its options included."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with plain_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with plain_errors():
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    help="Find and free the IP addresses that Calico's IPAM has leaked.",
    commands=[check, explain, release, repair, dump, run, debug, crd],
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
    pass


def kubectl_plugin() -> None:
    """`kubectl-ipamgc`, which users run as `kubectl ipamgc`."""
    for command in (main, *main.commands.values()):
        command.epilog = re.sub(r"(?<= )ipamgc(?= )", "kubectl ipamgc", command.epilog or "")
    main(prog_name="kubectl ipamgc")

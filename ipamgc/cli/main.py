"""The `ipamgc` command."""

import click

from ipamgc import __version__
from ipamgc.cli.check import check
from ipamgc.cli.crd import crd
from ipamgc.cli.explain import explain
from ipamgc.cli.release import release
from ipamgc.cli.run import run
from ipamgc.cli.shared import examples


@click.group(
    help="Find and free the IP addresses that Calico's IPAM has leaked.",
    commands=[check, explain, release, run, crd],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "ipamgc check                  # why is my pool full?",
        "ipamgc explain 10.0.3.17      # who has this address?",
        "ipamgc release --node work9   # free that node's leaks",
    ),
)
@click.version_option(__version__, prog_name="ipamgc", message="%(prog)s %(version)s")
def main() -> None:
    pass

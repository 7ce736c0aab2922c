"""`ipamgc dump`."""

import sys

import click

from ipamgc.cli.exits import plain_errors
from ipamgc.cli.shared import cluster_options, examples
from ipamgc.kube.target import Target


@click.command(
    help="Save what --from reads as one JSON List on stdout, with read access only. It holds "
    "names, addresses and the labels of nodes and namespaces, but no images, commands or "
    "environment values. Exit 0: it is complete. 2: it is not.",
    short_help="Save the cluster's IPAM, pods and nodes for --from.",
    epilog=examples("ipamgc dump | gzip > dump.json.gz", "ipamgc check --from dump.json.gz"),
)
@cluster_options
def dump(target: Target) -> None:
    with plain_errors():
        import asyncio

        from ipamgc.cli.terminal import progress, warn
        from ipamgc.dumps.save import write_dump
        from ipamgc.kube.client import Client
        from ipamgc.telemetry import logs

        logs.configure("warning", "console")
        with progress() as show:

            async def save() -> list[str]:
                async with Client.connect(target, compress=True) as client:
                    return await write_dump(client, sys.stdout.buffer.write, show)

            warnings = asyncio.run(save())
        for warning in warnings:
            warn(warning)

"""Gets a snapshot from wherever the options point."""

import asyncio
from collections.abc import Callable, Sequence

from ipamgc.cache.cache import Cache
from ipamgc.cli.terminal import progress, warn
from ipamgc.commands.snapshot import Snapshot, snapshot_cluster, snapshot_dump
from ipamgc.core.findings import Finding
from ipamgc.dumps import loader
from ipamgc.kube.client import Client
from ipamgc.kube.target import Target
from ipamgc.telemetry import logs


def take_snapshot(
    dumps: Sequence[str],
    target: Target,
    recheck: Callable[[Cache, Finding], bool] = lambda cache, finding: True,
    *,
    label: str = "",
) -> Snapshot:
    """`label` goes before each warning."""
    logs.configure("warning", "console")
    with progress() as show:

        async def live() -> Snapshot:
            async with Client.connect(target, compress=True) as client:
                return await snapshot_cluster(client, show, recheck)

        snapshot = asyncio.run(snapshot_dump(loader.load(list(dumps), show)) if dumps else live())
    for warning in snapshot.warnings:
        warn(label + warning)
    return snapshot

"""Gets a scan from wherever the options point."""

import asyncio
from collections.abc import Callable, Sequence

from ipamgc.cli.terminal import progress, warn
from ipamgc.cluster.cache import Cache
from ipamgc.cluster.dump import loader
from ipamgc.collector.scan import Scan, scan_cluster, scan_dump
from ipamgc.core.findings import Finding
from ipamgc.kube.client import Client
from ipamgc.telemetry import logs


def take_scan(
    dumps: Sequence[str],
    kubeconfig: str | None,
    context: str | None,
    recheck: Callable[[Cache, Finding], bool] = lambda cache, finding: True,
) -> Scan:
    logs.configure("warning", "console")
    with progress() as show:

        async def live() -> Scan:
            async with Client.connect(kubeconfig, context, compress=True) as client:
                return await scan_cluster(client, show, recheck)

        scan = asyncio.run(scan_dump(loader.load(list(dumps), show)) if dumps else live())
    for warning in scan.warnings:
        warn(warning)
    return scan

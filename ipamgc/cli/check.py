"""`ipamgc check`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from ipamgc.cli.shared import FINDINGS, examples, plain_errors, source_options

if TYPE_CHECKING:
    from ipamgc.collector.scan import Scan


@click.command(
    help="Audit Calico's IPAM, with read access only. Exit 0: nothing to act on. 1: findings. "
    "2: could not check.",
    short_help="Audit Calico's IPAM, with read access only.",
    epilog=examples(
        "ipamgc check",
        "ipamgc check -o json | jq -r '.findings[].ip'",
        "ipamgc check --from dump.json.gz",
    ),
)
@source_options
@click.option("--all", "show_all", is_flag=True, help="List every finding and node, not a few.")
@click.option("--show-blocks", is_flag=True, help="List every block.")
@click.option("--show-borrowed", is_flag=True, help="List addresses borrowed from other nodes.")
def check(
    dumps: tuple[str, ...],
    output: str,
    kubeconfig: str | None,
    context: str | None,
    show_all: bool,
    show_blocks: bool,
    show_borrowed: bool,
) -> None:
    with plain_errors():
        from ipamgc.cli import render_check, sources, terminal
        from ipamgc.collector import report

        scan = sources.take_scan(dumps, kubeconfig, context)
        document = _document(scan, nodes=sys.maxsize if show_all else 5)
        if show_blocks:
            document["blocks"] = report.blocks(scan.cache)
        if show_borrowed:
            document["borrowed"] = report.borrowed(scan.cache)
        if output == "json":
            terminal.print_json(document)
        else:
            render_check.show(document, scan.findings, show_all=show_all)
    sys.exit(FINDINGS if document["findings"] else 0)


def _document(scan: "Scan", *, nodes: int) -> dict[str, Any]:
    from ipamgc.collector import report
    from ipamgc.core.diagnosis import diagnose
    from ipamgc.core.findings import REPORTED

    cache, uses = scan.cache, scan.surveyor.uses
    return {
        "diagnosis": diagnose(scan.findings, uses)._asdict(),
        "summary": report.summary(uses, scan.findings),
        "findings": [finding.as_json() for finding in scan.findings if finding.kind in REPORTED],
        "pools": report.pools(uses),
        "nodes": report.top_nodes(uses, nodes),
        "outsideEnabledPools": report.outside_enabled_pools(cache) if cache.pools() else 0,
        "configuration": report.configuration(cache),
        "clusterGUID": cache.info.guid if cache.info else "",
        "warnings": scan.warnings,
    }

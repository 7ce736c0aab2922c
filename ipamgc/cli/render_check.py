"""The tables of `ipamgc check`."""

import sys
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ipamgc.cli.render_sources import show_sources
from ipamgc.cli.terminal import Screen
from ipamgc.core import wording
from ipamgc.core.addresses import format_address
from ipamgc.core.findings import REPORTED, Finding, Kind
from ipamgc.core.words import counted

_BAR = 10
_SHOWN = 10
_FIRST = {Kind.DUPLICATE_ADDRESS: 0, Kind.CANNOT_ALLOCATE: 1, Kind.UNALLOCATED_ADDRESS: 2}


def _bar(pool: dict[str, Any]) -> str:
    if not pool["size"]:
        return ""
    share = 1 - pool["free"] / pool["size"]
    filled = int(share * _BAR + 0.5)
    full, empty = "█░" if "utf" in (sys.stdout.encoding or "").lower() else "#."
    return f"{full * filled}{empty * (_BAR - filled)} {int(share * 100):>3}%"


def _amount(number: int) -> str:
    """An IPv6 pool's figures would fill the line."""
    return f"{number:,}" if number < 10**7 else f"{number:.1e}".replace("e+", "e")


def show(document: dict[str, Any], findings: Sequence[Finding], *, show_all: bool) -> None:
    screen, summary = Screen(), document["summary"]
    healthy = document["diagnosis"]["text"].startswith("Healthy")
    screen.say(document["diagnosis"]["text"], "bold green" if healthy else "bold yellow")
    screen.say()
    cooling = summary["allocations"] - summary["inUse"] - summary["leaked"]
    screen.say(
        f"{counted(summary['blocks'], 'block')}, {counted(summary['allocations'], 'allocation')}: "
        f"{summary['inUse']:,} in use, {summary['leaked']:,} leaked"
        + (f", {cooling:,} cooling down" if cooling else "")
    )
    if document["kept"].keys() - {"in-use"}:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in document["kept"].items())
        screen.say(f"Kept, by reason: {reasons}")
    if outside := document["outsideEnabledPools"]:
        screen.say(f"{counted(outside, 'address')} in use outside every enabled pool")
    settings = " ".join(f"{k}={str(v).lower()}" for k, v in document["configuration"].items())
    screen.say(f"Calico: {settings}", "dim")
    screen.say()
    screen.table(
        ["POOL", "CIDR", "USAGE", "USED", "FREE", "FREE BLOCKS"],
        [
            (
                pool["name"] + " (disabled)" * pool["disabled"],
                pool["cidr"],
                _bar(pool),
                pool["allocated"],
                _amount(pool["free"]),
                _amount(pool["freeBlocks"]),
            )
            for pool in document["pools"]
        ],
    )
    for key, headings in (
        ("nodes", ["NODE", "ADDRESSES", "BLOCKS", "BORROWED"]),
        ("blocks", ["BLOCK", "AFFINITY", "SIZE", "USED"]),
        ("borrowed", ["BORROWED", "BY NODE", "POD", "FROM NODE"]),
    ):
        if document.get(key):
            screen.say()
            screen.table(headings, [list(row.values()) for row in document[key]])
    if document["leakSources"]:
        show_sources(screen, document["leakSources"])
    reported = [finding for finding in findings if finding.kind in REPORTED]
    # In the order of the headline, so that what it names is not below a page of leaks.
    reported.sort(key=lambda finding: _FIRST.get(finding.kind, len(_FIRST)))
    show_findings(screen, reported, most=len(reported) if show_all else _SHOWN, advise=True)
    for note in document["notes"]:
        screen.say()
        screen.say(note, "yellow")


def show_findings(
    screen: Screen, findings: Sequence[Finding], *, most: int, advise: bool = False
) -> None:
    for (kind, reason), members in groupby(findings, lambda f: (f.kind, f.reason)):
        group = list(members)
        screen.say()
        screen.say(f"{kind}, {reason}: {len(group):,}", "bold")
        if kind is Kind.CANNOT_ALLOCATE:
            _show_refusals(screen, group, most)
        else:
            screen.table(None, map(_row, group[:most]), indent=2)
            _say_more(screen, len(group) - most, indent=2)
        if advise:
            for advice in dict.fromkeys(map(wording.advice, group)):
                screen.say(advice, "cyan", indent=2)
            for fix in list(dict.fromkeys(finding.fix for finding in group if finding.fix))[:most]:
                screen.verbatim(fix, indent=4)


def _show_refusals(screen: Screen, refused: list[Finding], most: int) -> None:
    """Each cause once, above the pods and nodes that meet it."""
    by_cause: dict[str, list[Finding]] = {}
    for finding in sorted(refused, key=lambda finding: not finding.pod):
        by_cause.setdefault(finding.detail, []).append(finding)
    for cause, group in sorted(by_cause.items(), key=lambda item: -len(item[1]))[:most]:
        screen.say(f"{cause[:1].upper()}{cause[1:]}:", indent=2)
        screen.table(
            None, [(f.pod or "any new pod", f"on {f.node}") for f in group[:most]], indent=4
        )
        _say_more(screen, len(group) - most, indent=4)
    _say_more(screen, len(by_cause) - most, indent=2)


def _say_more(screen: Screen, left_out: int, *, indent: int) -> None:
    if left_out > 0:
        screen.say(f"and {left_out:,} more (--all lists them)", "dim", indent=indent)


def _row(finding: Finding) -> list[str]:
    if finding.address is not None:
        owner = finding.pod or finding.handle
        return [format_address(finding.address), owner, finding.node, finding.detail]
    if finding.kind is Kind.ORPHAN_HANDLE:
        return [finding.name]
    subject = finding.block or finding.pool or finding.node
    return [subject or finding.name, finding.node if finding.block else "", finding.detail]

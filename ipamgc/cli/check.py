"""`ipamgc check`: its report, and that report on one screen."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import click
from msgspec import field

from ipamgc import __version__
from ipamgc.cache.cache import Cache
from ipamgc.cli.advice import Advisor, Cure
from ipamgc.cli.exits import COULD_NOT, FINDINGS, complain, describe
from ipamgc.cli.snapshot import Snapshot, take_snapshot
from ipamgc.cli.terminal import Screen, amount, bar, print_json
from ipamgc.core import sources
from ipamgc.core.addresses import IPV6, LAST_ADDRESS, Span, SpanSet, format_address, span_of_cidr
from ipamgc.core.catalogue import REPORTED, Kind, Rule
from ipamgc.core.diagnosis import Diagnosis, diagnose
from ipamgc.core.findings import Finding
from ipamgc.core.report import Json, PoolRow, Summary
from ipamgc.core.times import format_rfc3339, parse_rfc3339
from ipamgc.core.verdicts import IN_USE
from ipamgc.core.view import bookings
from ipamgc.core.words import counted, named, shortened, tallied
from ipamgc.errors import SetupError
from ipamgc.kube.target import Target
from ipamgc.telemetry.logs import printable
from ipamgc.timing import wall_clock

SCREEN_LINES = 40
# Rows of each list, from the most that is shown by default to the least.
_ROWS = (10, 5, 3, 1)
_FEW = 5
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60))


class NodeRow(Json):
    name: str
    allocations: int
    blocks: int
    borrowed: int


class BlockRow(Json):
    cidr: str
    affinity: str
    size: int
    allocated: int


class BorrowedRow(Json):
    ip: str
    node: str
    pod: str
    lender: str


class LeakSources(Json):
    as_of: str
    oldest: str | None
    newest: str | None
    running: bool
    ages: dict[str, int]
    namespaces: list[sources.Source]
    workloads: list[sources.Source]
    nodes: list[sources.Source]


class Origin(Json):
    context: str | None
    server: str | None
    checked_at: str
    version: str


class Failure(Origin):
    error: str


class Report(Origin, kw_only=True):
    diagnosis: Diagnosis
    summary: Summary
    # The summary's `in_use` by the reason of each verdict, largest first.
    kept: dict[str, int]
    findings: list[dict[str, str]]
    # Pods that have long waited for a sandbox, with no sign of why.
    waiting: list[str]
    leak_sources: LeakSources | None
    pools: list[PoolRow]
    nodes: list[NodeRow]
    outside_enabled_pools: int
    configuration: dict[str, int]
    cluster_guid: str = field(name="clusterGUID")
    warnings: list[str]
    notes: list[str]
    dry_run_outcomes: dict[str, object] | None = None
    blocks: list[BlockRow] | None = None
    borrowed: list[BorrowedRow] | None = None


def run(
    *,
    dumps: tuple[str, ...],
    output: str,
    targets: tuple[Target, ...],
    fail_on: tuple[frozenset[str], ...],
    show_all: bool,
    show_blocks: bool,
    show_borrowed: bool,
) -> int:
    if dumps and len(targets) > 1:
        raise click.UsageError("--from reads no cluster, so it cannot check several contexts.")
    reports: list[Report | Failure] = []
    kinds: set[Kind] = set()

    def check(target: Target, label: str) -> Report:
        snapshot = take_snapshot(dumps, target, label=label)
        advisor = Advisor(snapshot)
        most = sys.maxsize if show_all else _FEW
        report = _report(snapshot, advisor, most, listed=output == "json" or bool(label))
        report.blocks = list(_blocks(snapshot.cache)) if show_blocks else None
        report.borrowed = list(_borrowed(snapshot.cache)) if show_borrowed else None
        kinds.update(finding.kind for finding in snapshot.findings if finding.kind in REPORTED)
        if output != "json" and not label:
            _show(report, snapshot, advisor, show_all=show_all)
        return report

    if len(targets) == 1:
        reports.append(check(targets[0], ""))
    # One after another: a plugin may prompt, and only one cluster is in memory at a time.
    for target in targets if len(targets) > 1 else ():
        try:
            reports.append(check(target, f"{target.context}: "))
        except Exception as error:  # The other clusters are still worth checking.
            complain(f"{target.context}: {(cause := describe(error, 'check'))}")
            now = format_rfc3339(wall_clock())
            reports.append(Failure(target.context, None, now, __version__, cause))
    if output == "json":
        print_json({"clusters": reports} if len(targets) > 1 else reports[0])
    elif len(targets) > 1:
        _show_contexts(reports)
    if any(isinstance(report, Failure) for report in reports):
        return COULD_NOT
    return FINDINGS if kinds & frozenset().union(*fail_on or [kinds]) else 0


def _report(snapshot: Snapshot, advisor: Advisor, most: int, *, listed: bool) -> Report:
    """`most` is for nodes, and for sources of each sort. Without `listed` it has no findings."""
    cache, connection = snapshot.cache, snapshot.connection
    uses, findings = snapshot.surveyor.uses, snapshot.findings
    for pool in cache.pools():
        if pool.span == Span(IPV6, LAST_ADDRESS):
            raise SetupError(
                f"IPPool {pool.name} has the CIDR {pool.cidr}, which is every IPv6 address and "
                "which Calico's own validation refuses: give the pool a real range, or delete it"
            )
    summary = Summary.of(uses, findings)
    settings = cache.ipam_config
    outcomes = snapshot.status.dry_run_outcomes
    kept = sum((use.kept for use in uses), Counter[str]())
    kept[IN_USE.reason] = summary.in_use - kept.total()
    enabled = [pool.span for pool in cache.pools() if pool.span and not pool.retired]
    outside = SpanSet(enabled).gaps(Span(0, LAST_ADDRESS)) if cache.pools() else ()
    diagnosis = diagnose(findings, uses, advisor.leak_relief, list(_doubts(snapshot, kept)))
    if cache.other_ipam:
        leftover = f"{cache.other_ipam}. The blocks are left over, and are no reason to repair."
        diagnosis = Diagnosis("other", leftover)
    return Report(
        context=(connection and connection.context) or None,
        server=connection.server if connection else None,
        checked_at=format_rfc3339(wall_clock()),
        version=__version__,
        diagnosis=diagnosis,
        summary=summary,
        kept=dict(sorted((+kept).items(), key=lambda item: (-item[1], item[0]))),
        findings=[advisor.as_json(f) for f in findings if listed and f.kind in REPORTED],
        waiting=sorted(snapshot.unexplained),
        leak_sources=_leak_sources(snapshot, most),
        pools=[*map(PoolRow.of, uses)],
        nodes=_fullest_nodes(snapshot, most),
        outside_enabled_pools=sum(len(cache.claims(gap)) for gap in outside),
        configuration={
            "strictAffinity": settings.strict_affinity,
            "autoAllocateBlocks": settings.auto_allocate_blocks,
            "maxBlocksPerHost": settings.block_limit,
            "ipCooldownSeconds": settings.cooldown_seconds,
        },
        cluster_guid=cache.info.guid if cache.info else "",
        warnings=snapshot.warnings,
        notes=list(_notes(snapshot)),
        dry_run_outcomes=outcomes.model_dump(by_alias=True) if outcomes else None,
    )


def _doubts(snapshot: Snapshot, kept: Counter[str]) -> Iterator[str]:
    unanswered = snapshot.surveyor.outlook.unanswered
    if maybe_refused := sum(count for why, count in unanswered.items() if why.likely):
        yield f"Calico may be refusing {counted(maybe_refused, 'waiting pod')}"
    if len(waiting := snapshot.unexplained) > maybe_refused:
        wait = f"{counted(len(waiting), 'pod')} {'waits' if len(waiting) == 1 else 'wait'}"
        yield f"{wait} for a sandbox with no sign of why, such as {min(waiting)}"
    told = snapshot.of_kind(Kind.POD_STUCK, Kind.NO_TUNNEL_ADDRESS, Kind.HELD_ADDRESS)
    unready = {node for node, pod in snapshot.calico_nodes.items() if pod.unready}
    if down := sorted(unready - {finding.node for finding in told}):
        yield f"calico-node is not ready on {named('node', down)}"
    if unjudged := kept["not-in-dump"]:
        yield f"{unjudged:,} of {kept.total():,} allocations were not judged"


def _notes(snapshot: Snapshot) -> Iterator[str]:
    cache = snapshot.cache
    for (unseen, likely), count in snapshot.surveyor.outlook.unanswered.most_common(_FEW):
        note = f"Cannot tell whether Calico would serve {counted(count, 'waiting pod')}"
        yield f"{note}: that rests on {unseen}." + f" As far as we see, {likely}." * bool(likely)
    nodes = cache.node_table.records.values()
    ranges = [*filter(None, map(span_of_cidr, {cidr for node in nodes for cidr in node.pod_cidrs}))]
    for_pods = [use.pool for use in snapshot.surveyor.uses if use.pool and use.serves_pods]
    for family in (4, 6):
        serving = [pool.name for pool in for_pods if pool.span and pool.span.family == family]
        ours = [span for span in ranges if span.family == family]
        if serving and ours and not any(cache.pools().overlapping(span) for span in ours):
            yield (
                f"No Node's podCIDR lies in {named('pool', serving)}. If kube-proxy's cluster CIDR "
                "leaves the pools out too, it masquerades pods' traffic."
            )
    yield from snapshot.notes
    if (outcomes := snapshot.status.dry_run_outcomes) and snapshot.spec.dry_run:
        yield outcomes.sentence


def _fullest_nodes(snapshot: Snapshot, most: int) -> list[NodeRow]:
    allocated, blocks, borrowed = Counter[str](), Counter[str](), Counter[str]()
    for use in snapshot.surveyor.uses:
        allocated.update(use.allocated_by_node)
        blocks.update(use.blocks_by_node)
        borrowed.update(use.borrowed_by_node)
    fullest = sorted(allocated.keys() - {""}, key=lambda node: (-allocated[node], node))
    return [NodeRow(node, allocated[node], blocks[node], borrowed[node]) for node in fullest[:most]]


def _blocks(cache: Cache) -> Iterator[BlockRow]:
    for block in cache.blocks():
        size = block.span.size if block.span else 0
        yield BlockRow(block.cidr, block.affinity, size, len(block.allocations))


def _borrowed(cache: Cache) -> Iterator[BorrowedRow]:
    for block in cache.blocks():
        for _, address, held in bookings(block):
            if held.node and held.node != block.host:
                yield BorrowedRow(format_address(address), held.node, held.pod, block.host)


def _leak_sources(snapshot: Snapshot, most: int) -> LeakSources | None:
    if not (leaks := snapshot.of_kind(Kind.LEAKED_ADDRESS)):
        return None
    now = snapshot.now
    if snapshot.connection is None:
        # A dump does not say when it was made, but it cannot be older than anything in it.
        newest = max(snapshot.cache.pod_table.newest_creation(), *(f.booked_at or 0 for f in leaks))
        now = min(now, newest) if newest > 0 else now
    everything = sources.source_of("", leaks, now)
    return LeakSources(
        format_rfc3339(now),
        everything.oldest,
        everything.newest,
        everything.running,
        sources.by_age(leaks, now),
        namespaces=sources.ranked(leaks, lambda leak: leak.namespace, now)[:most],
        workloads=sources.ranked(leaks, lambda leak: sources.workload_of(leak.pod), now)[:most],
        nodes=sources.ranked(leaks, lambda leak: leak.node, now)[:most],
    )


def _show(report: Report, snapshot: Snapshot, advisor: Advisor, *, show_all: bool) -> None:
    """With as much as fits one screen: first fewer rows, then no tables, then fewer findings."""
    findings = [finding for finding in snapshot.findings if finding.kind in REPORTED]
    groups = list(dict.fromkeys((finding.kind, finding.reason) for finding in findings))
    layouts = [(rows, True, len(groups)) for rows in _ROWS[:-1]]
    layouts += [(rows, False, len(groups)) for rows in _ROWS]
    layouts += [(1, False, shown) for shown in reversed(range(len(groups)))]
    for rows, tables, shown in [(sys.maxsize, True, len(groups))] if show_all else layouts:
        screen, listed = Screen(), set(groups[:shown])
        _show_opening(screen, report.diagnosis, findings, advisor)
        chosen = [f for f in findings if (f.kind, f.reason) in listed]
        show_findings(screen, chosen, rows, advisor.cure)
        screen.more(len(groups) - shown, "kinds of finding; --all lists them")
        for note in report.notes[:rows]:
            screen.paragraph(note, "yellow")
        _show_usage(screen, report, rows, tables=tables)
        if screen.height <= SCREEN_LINES:
            break
    with screen:
        screen.section(["BLOCK", "AFFINITY", "SIZE", "USED"], report.blocks or ())
        screen.section(["BORROWED", "BY NODE", "POD", "FROM NODE"], report.borrowed or ())


def _show_opening(screen: Screen, said: Diagnosis, found: list[Finding], advisor: Advisor) -> None:
    healthy = said.cause == "healthy" and not said.doubt
    screen.say(said.text, "bold green" if healthy else "bold yellow")
    # Repair comes first, lest a restarted pod be given an address that is in use.
    ours = sorted((f for f in found if f.traits.remedy), key=lambda f: not f.is_repair)
    for text, command in dict.fromkeys(map(advisor.cure, ours)):
        if command:
            screen.paragraph(text, "cyan")
            screen.verbatim(command, indent=4)


def show_findings(
    screen: Screen,
    findings: Sequence[Finding],
    most: int,
    cure: Callable[[Finding], Cure] | None = None,
) -> None:
    """With `cure`, each group has its advice. Our own commands are left for the caller to show."""
    for (kind, reason), members in groupby(findings, lambda f: (f.kind, f.reason)):
        group = list(members)
        screen.paragraph(f"{kind}, {reason}: {len(group):,}", "bold")
        if kind in (Kind.CANNOT_ALLOCATE, Kind.POD_STUCK):
            shown = _show_by_cause(screen, group, most)
        else:
            screen.table(None, map(_row, shown := group[:most]), indent=2)
            screen.more(len(group) - most, indent=2)
        if cure:
            screen.say(group[0].traits.advice, "cyan", indent=2)
            for text, command in dict.fromkeys(map(cure, shown)):
                if text and not (command and group[0].traits.remedy):
                    screen.say(text, "cyan", indent=2)
                if command and not group[0].traits.remedy:
                    screen.verbatim(command, indent=4)


def _show_by_cause(screen: Screen, findings: list[Finding], most: int) -> list[Finding]:
    """Each cause once, above the pods and nodes that meet it. Returns a finding of each."""
    by_cause: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: (not finding.pod, finding.node)):
        by_cause.setdefault(finding.detail, []).append(finding)
    causes = sorted(by_cause.values(), key=len, reverse=True)[:most]
    for group in causes:
        served = "IPAM would serve these, but " if group[0].kind is Kind.POD_STUCK else ""
        cause = served + group[0].detail
        screen.say(f"{cause[:1].upper()}{cause[1:]}:", indent=2)
        askers = [(f.pod or "any new pod", f"on {f.node}") for f in group[:most]]
        screen.table(None, askers, indent=4)
        screen.more(len(group) - most, indent=4)
        if event := next((finding.event for finding in group if finding.event), ""):
            screen.say(f"Event: {shortened(event, 150 * most)}", "dim", indent=4)
    screen.more(len(by_cause) - most, indent=2)
    return [group[0] for group in causes]


def _row(finding: Finding) -> list[str]:
    if finding.address is not None:
        owner = finding.pod or finding.handle
        return [format_address(finding.address), owner, finding.shown_node, finding.detail]
    if finding.traits.rule in (Rule.HANDLE, Rule.SYMPTOMS):
        return [finding.name, finding.detail]
    subject = finding.block or finding.node or finding.pool
    return [subject or finding.name, finding.node if finding.block else "", finding.detail]


def _show_usage(screen: Screen, report: Report, most: int, *, tables: bool) -> None:
    summary, found = report.summary, report.leak_sources
    totals = f"{counted(summary.blocks, 'block')}, {counted(summary.allocations, 'allocation')}"
    states = f"{summary.in_use:,} in use, {summary.leaked:,} leaked"
    if cooling := summary.allocations - summary.in_use - summary.leaked:
        states += f", {cooling:,} cooling down"
    screen.paragraph(f"{totals}: {states}")
    if report.kept.keys() - {IN_USE.reason}:
        screen.say(f"Kept, by reason: {tallied(report.kept)}")
    if outside := report.outside_enabled_pools:
        screen.say(f"{counted(outside, 'address')} in use outside every enabled pool")
    fullest = sorted(report.pools, key=lambda p: p.free / (p.size or 1))[:most]
    rows = map(_pool_cells, sorted(fullest, key=lambda pool: (not pool.size, pool.name)))
    screen.table(["POOL", "CIDR", "USAGE", "USED", "FREE", "FREE BLOCKS"], rows)
    screen.more(len(report.pools) - most)
    if found and found.newest:
        opening, age = "Still leaking: the" if found.running else "The", _age(found.newest, found)
        screen.say(f"{opening} newest leaked address was allocated {age} ago.")
    if not tables:
        return
    settings = (f"{name}={str(value).lower()}" for name, value in report.configuration.items())
    screen.say(f"Calico: {' '.join(settings)}", "dim")
    screen.section(["NODE", "ADDRESSES", "BLOCKS", "BORROWED"], report.nodes[:most])
    if found:
        screen.paragraph(f"Leaks by age: {tallied(found.ages)}")
        headings = ["SOURCE", "LEAKED", "PODS", "OLDEST", "NEWEST", "STATE"]
        screen.table(headings, _origins(found, most))


def _pool_cells(pool: PoolRow) -> Sequence[object]:
    name = pool.name + " (disabled)" * pool.disabled
    usage = bar(1 - pool.free / pool.size) if pool.size else ""
    return name, pool.cidr, usage, pool.allocated, amount(pool.free), amount(pool.free_blocks)


def _origins(found: LeakSources, most: int) -> Iterator[Sequence[object]]:
    ranked = {"namespace": found.namespaces, "workload": found.workloads, "node": found.nodes}
    for sort, rows in ranked.items():
        for row in rows[:most]:
            ages = _age(row.oldest, found), _age(row.newest, found)
            state = "running" if row.running else "old" if row.newest else "-"
            yield f"{sort} {row.name}", row.leaked, row.pods, *ages, state


def _age(moment: str | None, found: LeakSources) -> str:
    seconds = max(0, (parse_rfc3339(found.as_of) or 0) - (parse_rfc3339(moment or "") or 0))
    fits = (f"{seconds // size}{unit}" for unit, size in _UNITS if seconds >= 2 * size)
    return next(fits, f"{seconds}s") if moment else "-"


def _show_contexts(reports: Sequence[Report | Failure]) -> None:
    """One line each, however long its name: such a line is for grep as well."""
    rows: list[Sequence[str]] = [("CONTEXT", "DIAGNOSIS", "IN USE", "LEAKED", "FINDINGS")]
    for report in reports:
        name = printable(report.context or "")
        if isinstance(report, Failure):
            rows.append((name, "not-checked", "-", "-", "-"))
        else:
            cause = "in-doubt" if report.diagnosis.doubt else report.diagnosis.cause
            counts = report.summary.in_use, report.summary.leaked, len(report.findings)
            rows.append((name, cause, *(f"{count:,}" for count in counts)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<>>>", widths, strict=True)
        click.echo("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells))
    checked = [report for report in reports if isinstance(report, Report)]
    troubled = sum(bool(report.findings) for report in checked)
    click.echo(
        f"\n{len(reports)} clusters: {len(checked) - troubled} without findings, "
        f"{troubled} with findings, {len(reports) - len(checked)} not checked"
    )
    for report in (report for report in checked if report.diagnosis.doubt):
        click.echo(printable(f"{report.context}: {report.diagnosis.text}"))

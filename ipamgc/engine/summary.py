"""Sums up the ledger after a pass, for the metrics and the status."""

import math
from collections import Counter

from ipamgc.core.disposition import Policy
from ipamgc.core.findings import Kind
from ipamgc.engine.survey import Surveyor
from ipamgc.telemetry.metrics import PassResult
from ipamgc.telemetry.tally import Tally
from ipamgc.timing import TimeSlice, monotonic, wall_clock


async def sum_up(
    surveyor: Surveyor, policy: Policy, began: float, *, full_scan: bool
) -> PassResult:
    ledger, now, wall, time_slice = surveyor.ledger, monotonic(), wall_clock(), TimeSlice()
    kinds: Counter[Kind] = Counter()
    leaks: Counter[tuple[str, str, str]] = Counter()
    tally = Tally()
    first_seen = first_due = math.inf
    for entry in ledger:
        finding = entry.finding
        kinds[finding.kind] += 1
        tally.add(finding)
        if finding.kind is Kind.LEAKED_ADDRESS:
            leaks[finding.pool, finding.reason, finding.node] += 1
            first_seen = min(first_seen, entry.since)
            first_due = min(first_due, ledger.due_at(entry, policy, now=now, wall=wall))
        await time_slice.yield_if_spent()
    return PassResult(
        finished=wall,
        seconds=now - began,
        full_scan=full_scan,
        kinds=kinds,
        leaks=leaks,
        first_leak_seen=first_seen,
        first_leak_due=first_due,
        uses=surveyor.uses,
        tally=tally,
    )

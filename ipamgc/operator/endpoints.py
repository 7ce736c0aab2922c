"""What is served: the metrics and the probes, and the document of /debug/findings."""

import asyncio
import itertools
import math
from contextlib import suppress

import msgspec
from aiohttp import web

from ipamgc.core.catalogue import REPORTED
from ipamgc.core.findings import report_order
from ipamgc.core.report import PoolRow, Summary
from ipamgc.core.times import format_rfc3339
from ipamgc.operator import metrics
from ipamgc.operator.controller import Controller
from ipamgc.telemetry import memstats
from ipamgc.telemetry.metrics import render
from ipamgc.timing import TimeSlice, monotonic, wall_clock

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# A scrape holds its series until the client has read them.
_SCRAPES_AT_ONCE = 4
_FINDINGS_MEASURED = 200


def _probe(problem: str | None, failure: int) -> web.Response:
    return web.Response(text=f"{problem or 'ok'}\n", status=failure if problem else 200)


def memory_parts(controller: Controller) -> memstats.Parts:
    some = itertools.islice(controller.entries(), _FINDINGS_MEASURED)
    sizes = [memstats.size_of(entry) for entry, _ in some]
    findings = sum(sizes) / max(1, len(sizes)) * controller.state().findings
    return memstats.breakdown(controller.cache_bytes(), round(findings))


def public_routes(controller: Controller, *, calico_metrics: bool) -> list[web.RouteDef]:
    scrapes = asyncio.Semaphore(_SCRAPES_AT_ONCE)

    async def scrape(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": _METRICS_TYPE})
        async with scrapes:
            state, time_slice = controller.state(), TimeSlice()
            series = itertools.chain(
                controller.metrics.families(),
                metrics.families(state),
                [metrics.memory_family(memory_parts(controller))],
                metrics.calico_families(state) if calico_metrics else (),
            )
            with suppress(ConnectionError):  # The scraper has given up.
                await response.prepare(request)
                for text in render(series):
                    await response.write(text)
                    await time_slice.yield_if_spent()
        return response

    async def health(request: web.Request) -> web.Response:
        return _probe(controller.state().fault, 500)

    async def readiness(request: web.Request) -> web.Response:
        return _probe(controller.state().view_problem, 503)

    return [web.get("/metrics", scrape), web.get("/healthz", health), web.get("/readyz", readiness)]


async def findings_document(controller: Controller) -> web.Response:
    state = controller.state()
    if state.result is None:
        problem = state.datastore_problem or "there has been no pass yet"
        return web.json_response({"error": problem}, status=503)
    offset, time_slice, listed = wall_clock() - monotonic(), TimeSlice(), []
    entries = sorted(controller.entries(), key=lambda pair: report_order(pair[0].finding))
    for entry, due in entries:
        if entry.finding.kind in REPORTED:
            times = {
                "since": format_rfc3339(entry.since + offset),
                "due": None if due == math.inf else format_rfc3339(due + offset),
            }
            listed.append(msgspec.Raw(msgspec.json.encode(entry.finding.as_json() | times)))
        await time_slice.yield_if_spent()
    document = {
        "summary": Summary.of(state.result.uses, (entry.finding for entry, _ in entries)),
        "findings": listed,
        "pools": [*map(PoolRow.of, state.result.uses)],
        "warnings": [text for text in (state.view_problem, state.datastore_problem) if text],
    }
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")

"""What is served: the metrics and the probes, and on --debug-listen findings and profiles."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from ipamgc.commands import report
from ipamgc.core.findings import REPORTED, report_order
from ipamgc.core.times import format_rfc3339
from ipamgc.operator.controller import Controller
from ipamgc.telemetry import metrics, profiles
from ipamgc.telemetry.calico_metrics import calico_families
from ipamgc.telemetry.memstats import process_stats
from ipamgc.telemetry.profiles import Profile
from ipamgc.timing import TimeSlice, monotonic, wall_clock

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# A scrape holds its series until the client has read them.
_SCRAPES_AT_ONCE = 4


def _probe(problem: str, failure: int) -> web.Response:
    return web.Response(text=f"{problem or 'ok'}\n", status=failure if problem else 200)


def public_routes(controller: Controller, *, calico_metrics: bool) -> list[web.RouteDef]:
    scrapes = asyncio.Semaphore(_SCRAPES_AT_ONCE)

    async def scrape(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": _METRICS_TYPE})
        async with scrapes:
            readings, time_slice = controller.readings(), TimeSlice()
            families = itertools.chain(
                controller.accumulated_metrics(),
                metrics.controller_families(readings),
                calico_families(readings) if calico_metrics else (),
            )
            with suppress(ConnectionError):  # The scraper has given up.
                await response.prepare(request)
                for text in metrics.render(families):
                    await response.write(text)
                    await time_slice.yield_if_spent()
        return response

    async def health(request: web.Request) -> web.Response:
        return _probe(controller.state().fault, 500)

    async def readiness(request: web.Request) -> web.Response:
        return _probe(controller.state().view_problem, 503)

    return [web.get("/metrics", scrape), web.get("/healthz", health), web.get("/readyz", readiness)]


LONGEST_PROFILE_SECONDS = 60


def _memory_figures(controller: Controller) -> dict[str, Any]:
    engine, sizes = controller.state().engine, controller.cache_bytes()
    return {
        **process_stats(),
        "caches": {name: {"objects": n, "bytes": sizes[name]} for name, n in engine.cached.items()},
        "findings": engine.findings,
        "blocksJudged": engine.blocks_judged,
        "worstLoopLagSeconds": round(controller.worst_loop_lag, 4),
    }


async def _findings(controller: Controller) -> web.Response:
    state = controller.state()
    if state.result is None:
        problem = state.engine.foreign_ipam or "there has been no pass yet"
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
        "summary": report.summary(state.result.uses, (entry.finding for entry, _ in entries)),
        "findings": listed,
        "pools": report.pools(state.result.uses),
        "warnings": [text for text in (state.view_problem, state.engine.datastore_problem) if text],
    }
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")


def debug_routes(controller: Controller) -> list[web.RouteDef]:
    profiling, listing = asyncio.Lock(), asyncio.Lock()

    async def memstats(request: web.Request) -> web.Response:
        return web.json_response(_memory_figures(controller))

    async def findings(request: web.Request) -> web.Response:
        async with listing:
            return await _findings(controller)

    def profiler(
        take: Callable[[float], Awaitable[Profile]], default_seconds: float
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            try:
                seconds = float(request.query.get("seconds", default_seconds))
            except ValueError:
                seconds = math.nan
            if not 0 <= seconds <= LONGEST_PROFILE_SECONDS:
                text = f"seconds must be a number from 0 to {LONGEST_PROFILE_SECONDS}\n"
                return web.Response(status=400, text=text)
            if profiling.locked():
                return web.Response(status=429, text="another profile is being taken\n")
            async with profiling:
                profile = await take(seconds)
                if request.query.get("debug", "0") != "0":
                    return web.Response(text=await asyncio.to_thread(profile.as_text))
                return web.Response(body=await asyncio.to_thread(profile.as_pprof))

        return handle

    async def tasks(seconds: float) -> Profile:
        return profiles.task_profile()

    routes = [
        web.get("/debug/findings", findings),
        web.get("/debug/memstats", memstats),
        web.get("/debug/pprof/heap", profiler(profiles.heap_profile, 10)),
        web.get("/debug/pprof/profile", profiler(profiles.cpu_profile, 30)),
        web.get("/debug/pprof/tasks", profiler(tasks, 0)),
    ]
    index = "".join(f"{route.path}\n" for route in routes)

    async def show_index(request: web.Request) -> web.Response:
        return web.Response(text=index)

    return [*routes, web.get("/", show_index), web.get("/debug/pprof/", show_index)]

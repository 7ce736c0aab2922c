"""What is served: metrics and probes, and on --debug-listen findings, figures and profiles."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache, partial

import msgspec
from aiohttp import web

from ipamgc.core.catalogue import REPORTED
from ipamgc.core.findings import report_order
from ipamgc.core.report import PoolRow, Summary
from ipamgc.core.times import format_rfc3339
from ipamgc.operator import metrics
from ipamgc.operator.controller import Controller
from ipamgc.telemetry import memstats, profiles
from ipamgc.telemetry.logs import log
from ipamgc.telemetry.metrics import render
from ipamgc.telemetry.profiles import Profile
from ipamgc.timing import monotonic, paced, wall_clock

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# A scrape holds its series until the client has read them.
_SCRAPES_AT_ONCE = 4
_FINDINGS_MEASURED = 200
LONGEST_PROFILE_SECONDS = 60
_LIMIT_CHECK_SECONDS, _MEMORY_SECONDS = 0.5, 5


def _probe(problem: str | None, failure: int) -> web.Response:
    return web.Response(text=f"{problem or 'ok'}\n", status=failure if problem else 200)


def memory_parts(controller: Controller) -> memstats.Parts:
    some = itertools.islice(controller.entries(), _FINDINGS_MEASURED)
    sizes = [memstats.size_of(entry) for entry, _ in some]
    findings = sum(sizes) / max(1, len(sizes)) * controller.state().findings
    return memstats.breakdown(controller.cache_bytes(), round(findings))


def public_routes(controller: Controller, *, calico_metrics: bool) -> list[web.RouteDef]:
    scrapes = asyncio.Semaphore(_SCRAPES_AT_ONCE)
    # It is most of a scrape's CPU, so the scrapes of one period share it.
    memory = lru_cache(1)(lambda period: metrics.memory_family(memory_parts(controller)))

    async def scrape(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": _METRICS_TYPE})
        async with scrapes:
            state = controller.state()
            series = itertools.chain(
                controller.metrics.families(),
                metrics.families(state),
                [memory(monotonic() // _MEMORY_SECONDS)],
                metrics.calico_families(state) if calico_metrics else (),
            )
            with suppress(ConnectionError):  # The scraper has given up.
                await response.prepare(request)
                async for text in paced(render(series)):
                    await response.write(text)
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
    offset, listed = wall_clock() - monotonic(), []
    entries = sorted(controller.entries(), key=lambda pair: report_order(pair[0].finding))
    async for entry, due in paced(entries):
        if entry.finding.kind in REPORTED:
            times = {
                "since": format_rfc3339(entry.since + offset),
                "due": None if due == math.inf else format_rfc3339(due + offset),
            }
            listed.append(msgspec.Raw(msgspec.json.encode(entry.finding.as_json() | times)))
    document = {
        "summary": Summary.of(state.result.uses, (entry.finding for entry, _ in entries)),
        "findings": listed,
        "pools": [*map(PoolRow.of, state.result.uses)],
        "warnings": [text for text in (state.view_problem, state.datastore_problem) if text],
    }
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")


async def log_memory_near_limit(parts: Callable[[], memstats.Parts]) -> None:
    """Once, since an OOM kill leaves nothing to ask."""
    while not memstats.is_near_limit():  # noqa: ASYNC110
        await asyncio.sleep(_LIMIT_CHECK_SECONDS)
    sizes = {"/".join(path): size for path, size in parts().most_common()}
    log.warning("memory is near its limit", limit=memstats.memory_limit(), bytes=sizes)


async def _send(request: web.Request, profile: Profile) -> web.Response:
    if request.query.get("debug", "0") != "0":
        return web.Response(text=await asyncio.to_thread(profile.as_text))
    return web.Response(body=await asyncio.to_thread(profile.as_pprof))


def debug_routes(controller: Controller) -> list[web.RouteDef]:
    profiling, listing = asyncio.Lock(), asyncio.Lock()

    async def figures(request: web.Request) -> web.Response:
        state, sizes = controller.state(), controller.cache_bytes()
        caches = {name: {"objects": n, "bytes": sizes[name]} for name, n in state.cached.items()}
        ours = {
            "caches": caches,
            "findings": state.findings,
            "blocksJudged": state.blocks_judged,
            "worstLoopLagSeconds": round(controller.metrics.worst_loop_lag, 4),
        }
        return web.json_response(memstats.process_stats() | ours)

    async def findings(request: web.Request) -> web.Response:
        async with listing:
            return await findings_document(controller)

    async def window(
        take: Callable[[float], Awaitable[Profile]], request: web.Request
    ) -> web.Response:
        try:
            seconds = float(request.query.get("seconds", 30))
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds <= LONGEST_PROFILE_SECONDS:
            text = f"seconds must be a number from 0 to {LONGEST_PROFILE_SECONDS}\n"
            return web.Response(status=400, text=text)
        if profiling.locked():
            return web.Response(status=429, text="another profile is being taken\n")
        async with profiling:
            return await _send(request, await take(seconds))

    async def heap(request: web.Request) -> web.Response:
        if "seconds" in request.query:
            return await window(profiles.heap_profile, request)
        return await _send(request, profiles.memory_profile(memory_parts(controller)))

    async def tasks(request: web.Request) -> web.Response:
        return await _send(request, profiles.task_profile())

    routes = [
        web.get("/debug/findings", findings),
        web.get("/debug/memstats", figures),
        web.get("/debug/pprof/heap", heap),
        web.get("/debug/pprof/profile", partial(window, profiles.cpu_profile)),
        web.get("/debug/pprof/tasks", tasks),
    ]
    index = "".join(f"{route.path}\n" for route in routes)

    async def show_index(request: web.Request) -> web.Response:
        return web.Response(text=index)

    return [*routes, web.get("/", show_index), web.get("/debug/pprof/", show_index)]

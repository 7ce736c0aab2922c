"""What --debug-listen serves: findings, memory figures and profiles."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial

import structlog
from aiohttp import web

from ipamgc.operator.controller import Controller
from ipamgc.operator.endpoints import findings_document, memory_parts
from ipamgc.telemetry import memstats, profiles
from ipamgc.telemetry.profiles import Profile

log = structlog.get_logger()

LONGEST_PROFILE_SECONDS = 60
_LIMIT_CHECK_SECONDS = 0.5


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

"""What --debug-listen serves: findings, memory figures and profiles."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ipamgc.operator.controller import Controller
from ipamgc.operator.endpoints import findings_document
from ipamgc.telemetry import profiles
from ipamgc.telemetry.memstats import process_stats
from ipamgc.telemetry.profiles import Profile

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


def debug_routes(controller: Controller) -> list[web.RouteDef]:
    profiling, listing = asyncio.Lock(), asyncio.Lock()

    async def memstats(request: web.Request) -> web.Response:
        return web.json_response(_memory_figures(controller))

    async def findings(request: web.Request) -> web.Response:
        async with listing:
            return await findings_document(controller)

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

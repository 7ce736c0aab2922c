"""The controller's process: its signals, its listeners, and the checks before it starts."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack
from typing import Any

from ipamgc import __version__, config, footprint
from ipamgc.datastore.connect import open_datastore
from ipamgc.datastore.protocol import Datastore
from ipamgc.errors import RequestError, SetupError
from ipamgc.kube.client import Client
from ipamgc.kube.resources import ACCESS_REVIEWS, CONFIGS, LEASES, Resource
from ipamgc.operator.controller import Controller, Options
from ipamgc.operator.endpoints import (
    debug_routes,
    log_memory_near_limit,
    memory_parts,
    public_routes,
)
from ipamgc.operator.listener import serve
from ipamgc.operator.live_config import LEASE_NAME
from ipamgc.telemetry.logs import log
from ipamgc.timing import Backoff, for_each

# A refusal that lasts this many tries is no passing fault.
_REFUSALS = 4
_EXIT_SECONDS = 9.5


async def preflight(
    client: Client, stack: AsyncExitStack, *, lease_namespace: str | None
) -> Datastore:
    """Opens the datastore on the stack. Waits out an outage; raises what only the user can fix."""
    backoff, refusals = Backoff(), 0
    while True:
        try:
            async with AsyncExitStack() as attempt:
                store = await attempt.enter_async_context(open_datastore(client))
                await _check(client, store, lease_namespace)
                stack.push_async_exit(attempt.pop_all())
                return store
        except RequestError as error:
            refusals += not error.is_transient
            if refusals >= _REFUSALS:
                raise SetupError(error.with_advice) from None
            if error.is_transient:
                log.warning("waiting for the API server", error=str(error))
            await asyncio.sleep(backoff.next_delay())


async def _check(client: Client, store: Datastore, lease_namespace: str | None) -> None:
    if CONFIGS.plural not in await client.served(CONFIGS):
        raise SetupError(
            f"The IPAMGCConfig CRD ({CONFIGS.qualified}) is not installed: install the Helm "
            "chart, or run: ipamgc crd | kubectl apply -f -  (the same as deploy/crd.yaml)"
        )
    needs: list[tuple[str, Resource, dict[str, str]]] = [(*need, {}) for need in store.needs]
    named = {"name": config.NAME}
    needs += [(verb, CONFIGS, {}) for verb in ("list", "watch")]
    needs += [("get", CONFIGS, named), ("patch", CONFIGS, {**named, "subresource": "status"})]
    if lease_namespace:
        place = {"namespace": lease_namespace}
        needs += [(verb, LEASES, {**place, "name": LEASE_NAME}) for verb in ("get", "update")]
        needs.append(("create", LEASES, place))
    missing: dict[str, list[str]] = {}

    async def review(need: tuple[str, Resource, dict[str, str]]) -> None:
        verb, resource, more = need
        attributes = {"verb": verb, "group": resource.group, "resource": resource.plural, **more}
        body = ACCESS_REVIEWS.body(spec={"resourceAttributes": attributes})
        answer = await client.json("create", ACCESS_REVIEWS.collection(), body=body)
        if answer.get("status", {}).get("allowed") is False:
            what = "/".join(filter(None, (resource.qualified, more.get("subresource"))))
            where = f" in namespace {more['namespace']}" if "namespace" in more else ""
            missing.setdefault(what + where, []).append(verb)

    await for_each(needs, review)
    if missing:
        listed = "; ".join(f"{', '.join(sorted(missing[what]))} {what}" for what in sorted(missing))
        raise SetupError(
            f"Missing permission to {listed}: grant it with RBAC, as the Helm chart and "
            "deploy/rbac.yaml do"
        )


async def run(options: Options) -> None:
    footprint.imports_done()
    async with Client.connect(options.target) as client, AsyncExitStack() as stack:
        controller = Controller(client, options)
        stopping = _stop_on_signals(controller)
        await _listen(stack, controller, options)
        watching = asyncio.create_task(log_memory_near_limit(lambda: memory_parts(controller)))
        stack.callback(watching.cancel)
        lease_namespace = controller.namespace if options.leader_elect else None
        check = asyncio.create_task(preflight(client, stack, lease_namespace=lease_namespace))
        either: list[asyncio.Future[Any]] = [check, stopping]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if check.cancel():
            return
        store = check.result()
        log.info("starting", version=__version__, identity=controller.identity)
        controller.start(store)
        try:
            await stopping
        finally:
            await controller.stop()
    log.info("stopped")


def _stop_on_signals(controller: Controller) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    stopping: asyncio.Future[None] = loop.create_future()

    def stop() -> None:
        if not stopping.done():
            controller.begin_shutdown()
            stopping.set_result(None)
            loop.call_later(_EXIT_SECONDS, os._exit, 1)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    return stopping


async def _listen(stack: AsyncExitStack, controller: Controller, options: Options) -> None:
    routes = public_routes(controller, calico_metrics=options.calico_metrics)
    await stack.enter_async_context(serve(routes, options.listen, "--listen"))
    if options.debug_listen:
        try:
            serving = serve(debug_routes(controller), options.debug_listen, "--debug-listen")
            await stack.enter_async_context(serving)
        except SetupError as error:
            # On the host network a popular port may be taken, and profiles can wait.
            log.warning("running without the debug listener", error=str(error))

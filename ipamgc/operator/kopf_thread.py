"""kopf, embedded: it logs in, watches the IPAMGCConfig and posts the Events on it.

kopf takes every task on its event loop for its own, and the signals if it has the main thread. So
it has a thread, a loop and a client to itself, and all that crosses over is a message.
"""

import asyncio
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any, NamedTuple, cast

import kopf

from ipamgc import config
from ipamgc.kube.client import Body, Client
from ipamgc.kube.reflector import STALL_SECONDS, WATCH_SECONDS
from ipamgc.kube.target import Target
from ipamgc.telemetry.logs import log
from ipamgc.timing import Backoff, monotonic

_CALM_SECONDS = 60
_STOP_SECONDS = 0.5
_WAITING_EVENTS = 50


class ConfigEvent(NamedTuple):
    about: Body
    level: str
    reason: str
    message: str


class _EndlessBackoff:
    """kopf gives up when its delays run out, and an outage must not end it."""

    def __iter__(self) -> Iterator[float]:
        return iter(Backoff(1).next_delay, None)


class _Pause:
    """A delay for what recurs: none at first, and none again after a calm minute."""

    def __init__(self) -> None:
        self._backoff, self._last = Backoff(), float("-inf")

    async def wait(self) -> None:
        if monotonic() < self._last + _CALM_SECONDS:
            await asyncio.sleep(self._backoff.next_delay())
        else:
            self._backoff.reset()
        self._last = monotonic()


def _session(client: Client) -> Any:
    """kopf says that our resource is in its Events' namespace, so kubectl describe misses them."""
    session: Any = client.session()
    send = session.request

    def request(*, json: Body | None = None, **options: Any) -> Any:
        (json or {}).get("involvedObject", {}).pop("namespace", None)
        return send(json=json, **options)

    session.request = request
    return session


class KopfThread:
    def __init__(
        self, target: Target, *, identity: str, on_config: Callable[[Body | None], None]
    ) -> None:
        """`on_config` runs on the caller's loop, with what the watch saw. None is a deletion."""
        self._target, self._identity, self._on_config = target, identity, on_config
        self._callers_loop = asyncio.get_running_loop()
        self._loop = asyncio.new_event_loop()
        self._client: Client | None = None
        self._outbox: deque[ConfigEvent] = deque(maxlen=_WAITING_EVENTS)
        # kopf.event works only in the context of a resource's handler.
        self._handler_context: Context | None = None

    @property
    def requests(self) -> Counter[tuple[str, str]]:
        return self._client.requests.copy() if self._client else Counter()

    def post(self, event: ConfigEvent) -> None:
        self._outbox.append(event)
        self._loop.call_soon_threadsafe(self._hand_over_events)

    async def run(self) -> None:
        """Until cancelled."""
        # True, and intended.
        logging.getLogger("kopf._core.reactor.running").addFilter(
            lambda record: "OS signals are ignored" not in str(record.msg)
        )
        # A daemon, so that no request that hangs in it can hold up our exit.
        threading.Thread(target=self._loop.run_forever, name="kopf", daemon=True).start()
        ended = threading.Event()
        operating = asyncio.run_coroutine_threadsafe(self._operate(ended), self._loop)
        try:
            await asyncio.wrap_future(operating)
        finally:
            operating.cancel()
            await asyncio.to_thread(ended.wait, _STOP_SECONDS)

    async def _operate(self, ended: threading.Event) -> None:
        """kopf ends on a reply that it does not expect. Then it starts again."""
        pause = _Pause()
        try:
            while True:
                await pause.wait()
                try:
                    await self._operate_once()
                except Exception as error:
                    log.warning("the configuration watch failed; restarting it", error=repr(error))
        finally:
            ended.set()

    async def _operate_once(self) -> None:
        async with Client.connect(self._target) as client:
            client.requests.update(self.requests)
            self._client, sessions = client, list[Any]()
            try:
                await kopf.operator(
                    registry=self._handlers(client, sessions),
                    settings=self._kopf_settings(),
                    # Else kopf looks up the user's name, and a container's user may have none.
                    identity=cast(Any, self._identity),
                    standalone=True,
                    clusterwide=True,
                )
            finally:
                self._handler_context = None
                for session in sessions:
                    await session.close()

    def _kopf_settings(self) -> kopf.OperatorSettings:
        settings = kopf.OperatorSettings()
        settings.scanning.disabled = True
        settings.process.ultimate_exiting_timeout = None
        settings.networking.error_backoffs = _EndlessBackoff()
        settings.networking.request_timeout = 15
        settings.networking.connect_timeout = 10
        settings.watching.server_timeout = WATCH_SECONDS
        settings.watching.client_timeout = WATCH_SECONDS + STALL_SECONDS
        settings.watching.reconnect_backoff = 1
        settings.queueing.exit_timeout = 0.1
        settings.posting.reporting_component = "ipamgc"
        settings.posting.reporting_instance = self._identity[-128:]
        settings.posting.event_name_prefix = "ipamgc-"
        return settings

    def _handlers(self, client: Client, sessions: list[Any]) -> kopf.OperatorRegistry:
        """No timers, daemons or return values: they would leave finalizers and status behind."""
        registry, pause = kopf.OperatorRegistry(), _Pause()

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.AiohttpSession:
            await pause.wait()
            sessions[:] = [_session(client)]  # kopf has closed the one before.
            return kopf.AiohttpSession(server=client.connection.server, aiohttp_session=sessions[0])

        @kopf.on.event(config.GROUP, config.VERSION, config.PLURAL, registry=registry)
        async def config_changed(body: kopf.Body, type: str | None, **_: Any) -> None:
            self._handler_context = copy_context()
            self._hand_over_events()
            with suppress(RuntimeError):  # The caller's loop has closed.
                seen = None if type == "DELETED" else dict(body)
                self._callers_loop.call_soon_threadsafe(self._on_config, seen)

        return registry

    def _hand_over_events(self) -> None:
        while self._outbox and self._handler_context is not None:
            about, level, reason, message = self._outbox.popleft()
            self._handler_context.run(
                kopf.event, cast(Any, about), type=level, reason=reason, message=message
            )

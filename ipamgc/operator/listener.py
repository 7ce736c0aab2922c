"""An HTTP listener on which no client can take more than a little memory, for a little time."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ipamgc.errors import SetupError

# A host and a port, or the path of a Unix socket.
Address = tuple[str, int] | str

# Above the accept backlog, so that a burst cannot push out a probe before it has been read.
MAX_CONNECTIONS = 200
MAX_REQUEST_BYTES = 16 << 10
MAX_HEADERS = 48
MAX_LINE_BYTES = 8190
REQUEST_SECONDS = 5.0
# The longest profile takes a minute.
CONNECTION_SECONDS = 90.0

_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"Connection: close\r\nContent-Length: 0\r\n\r\n"
)

_log = logging.getLogger(__name__)
# A malformed request has had its 400. A traceback for each would let any client fill the log.
_log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))


class _BoundedConnection(asyncio.Protocol):
    """What aiohttp has no setting for: the number of connections, their bytes and their age."""

    def __init__(self, handler: asyncio.Protocol, oldest_first: dict[asyncio.Transport, None]):
        self._handler, self._oldest_first = handler, oldest_first
        self._received = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if len(self._oldest_first) >= MAX_CONNECTIONS:
            # Not the newest, which may be a probe.
            oldest = next(iter(self._oldest_first))
            del self._oldest_first[oldest]
            oldest.abort()
        self._transport = cast(asyncio.Transport, transport)
        self._oldest_first[self._transport] = None
        self._end = asyncio.get_running_loop().call_later(CONNECTION_SECONDS, self._transport.abort)
        self._handler.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        before, self._received = self._received, self._received + len(data)
        if self._received <= MAX_REQUEST_BYTES:
            self._handler.data_received(data)
        elif before <= MAX_REQUEST_BYTES:
            # The rest is dropped until its time is up. A reset could overtake this answer.
            self._transport.write(_TOO_LARGE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end.cancel()
        self._oldest_first.pop(self._transport, None)
        self._handler.connection_lost(exc)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()


async def _close_after(request: web.Request, response: web.StreamResponse) -> None:
    """One request a connection, so that the limits of the one are those of the other."""
    response.headers["Connection"] = "close"
    response.force_close()


async def _bind(new_connection: Callable[[], asyncio.Protocol], address: Address) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    if isinstance(address, tuple):
        return await loop.create_server(new_connection, address[0] or None, address[1])
    # asyncio replaces any socket that it finds, and only a stale one should be.
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(address) in (0, errno.EAGAIN):
            raise OSError("another process listens there")
    server = await loop.create_unix_server(new_connection, address, start_serving=False)
    os.chmod(address, 0o600)
    await server.start_serving()
    return server


@asynccontextmanager
async def serve(routes: list[web.RouteDef], address: Address, flag: str) -> AsyncIterator[None]:
    application = web.Application()
    application.add_routes(routes)
    application.on_response_prepare.append(_close_after)
    runner = web.AppRunner(
        application,
        access_log=None,
        logger=_log,
        shutdown_timeout=0.1,
        handler_cancellation=True,
        keepalive_timeout=REQUEST_SECONDS,
        lingering_time=0,
        auto_decompress=False,
        max_headers=MAX_HEADERS,
        max_line_size=MAX_LINE_BYTES,
        max_field_size=MAX_LINE_BYTES,
    )
    await runner.setup()
    new_handler, connections = cast(web.Server, runner.server), dict[asyncio.Transport, None]()
    try:
        server = await _bind(lambda: _BoundedConnection(new_handler(), connections), address)
    except OSError as error:
        await runner.cleanup()
        place = address if isinstance(address, str) else f"{address[0]}:{address[1]}"
        raise SetupError(
            f"Cannot listen on {place} ({error.strerror or error}): "
            f"choose another address with {flag}"
        ) from None
    try:
        yield
    finally:
        server.close()
        await runner.cleanup()

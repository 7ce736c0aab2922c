"""A client of etcd's JSON gateway. It stays with one endpoint until that fails."""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import aiohttp
import msgspec

from ipamgc.datastore.etcd import wire
from ipamgc.datastore.etcd.options import EtcdOptions
from ipamgc.datastore.etcd.wire import Entry, EtcdError, Fault, Range, RangeReply, TxnReply
from ipamgc.datastore.protocol import BeforeSend
from ipamgc.errors import ConflictError, GoneError, ReplyTooLargeError, SetupError
from ipamgc.kube.client import REQUEST_TIMEOUT_SECONDS, USER_AGENT
from ipamgc.kube.transport import describe
from ipamgc.kube.wire import MAX_REPLY_BYTES, Framer
from ipamgc.timing import CONCURRENCY

T = TypeVar("T")

_CONNECT_SECONDS = 5
# A member that is cut off from its leader then fails at once, and ends its watches.
_HEADERS = {"User-Agent": USER_AGENT, "Grpc-Metadata-Hasleader": "true"}
_OF_ONE_MEMBER = (Fault.UNREACHABLE, Fault.NO_ANSWER, Fault.TLS, Fault.NO_GATEWAY)


@contextmanager
def _as_etcd_errors(what: str, timeout: float) -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientSSLError as error:
        raise EtcdError(f"{what}: {error}", Fault.TLS) from None
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise EtcdError(f"{what}: {error}", Fault.UNREACHABLE) from None
    except aiohttp.ClientResponseError as error:
        raise EtcdError(f"{what}: {error.message}", Fault.NO_ANSWER) from None
    except (TimeoutError, aiohttp.ClientError, OSError) as error:
        raise EtcdError(f"{what}: {describe(error, timeout)}", Fault.NO_ANSWER) from None


async def _read(what: str, response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    async with response:
        async for chunk in response.content.iter_any():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise EtcdError(f"{what}: over {MAX_REPLY_BYTES >> 20} MiB", Fault.TOO_LARGE)
    return b"".join(chunks)


class Watch:
    def __init__(self, what: str, response: aiohttp.ClientResponse) -> None:
        self._what, self._response = what, response
        self._framer, self._lines = Framer(protobuf=False), deque[bytes]()

    async def receive(self) -> wire.WatchResult:
        """Whole revisions, in order. Nothing is lost if this is cancelled."""
        while not self._lines:
            with _as_etcd_errors(self._what, 0):
                chunk = await self._response.content.readany()
            if not chunk:
                raise EtcdError(f"{self._what}: it ended", Fault.NO_ANSWER)
            try:
                self._lines.extend(self._framer.feed(chunk))
            except ReplyTooLargeError as error:
                raise EtcdError(f"{self._what}: {error}", Fault.OUT_OF_STEP) from None
        return wire.watch_result(self._what, self._lines.popleft())

    def close(self) -> None:
        self._response.close()


class Gateway:
    def __init__(self, options: EtcdOptions, timeout: float | None = None) -> None:
        try:
            self._tls: ssl.SSLContext = options.tls()
        except (OSError, ValueError) as error:
            raise SetupError(f"etcd's CA, certificate or key does not load: {error}") from None
        self._options, self._timeout = options, timeout or REQUEST_TIMEOUT_SECONDS
        self._endpoints = deque(options.endpoints)
        self._tokens: dict[str, str] = {}
        self._slots, self._logging_in = asyncio.Semaphore(CONCURRENCY), asyncio.Lock()
        # Pages in memory. A relist holds them on top of a full cache.
        self.page_slot = asyncio.Lock()
        limits = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(headers=_HEADERS, timeout=limits)

    async def aclose(self) -> None:
        await self._session.close()

    async def range(self, keys: Range, **options: Any) -> RangeReply:
        """Linearizable, so it shows every write that was answered before it."""
        return await self._call("kv/range", keys.fields | options, RangeReply)

    async def get(self, key: str, **options: Any) -> Entry | None:
        reply = await self.range(Range(key.encode()), **options)
        if [entry.raw_key for entry in reply.kvs] != [key.encode()] * reply.count:
            raise EtcdError(f"etcd get {key}: the reply is something else", Fault.NO_ANSWER)
        return reply.kvs[0] if reply.kvs else None

    async def write(self, key: str, value: bytes | None, read: int, before_send: BeforeSend) -> int:
        """Put or delete, if the key is still at the revision `read`, which is 0 for absent."""
        target = {"key": key.encode()}
        put, delete = {"request_put": {**target, "value": value}}, {"request_delete_range": target}
        body = {
            "compare": [{**target, "target": "MOD", "result": "EQUAL", "mod_revision": str(read)}],
            "success": [delete if value is None else put],
            "failure": [{"request_range": {**target, "count_only": True}}],
        }
        reply = await self._call("kv/txn", body, TxnReply, before_send)
        if reply.succeeded:
            return reply.header.revision
        if any(r.response_range and r.response_range.count for r in reply.responses):
            raise ConflictError(f"{key} has changed" if read else f"{key} exists already")
        raise GoneError(f"{key} has been deleted")

    @asynccontextmanager
    async def watch(self, keys: Range, after: int) -> AsyncIterator[Watch]:
        body = {"create_request": keys.fields | {"start_revision": str(after + 1)}}

        async def begin(endpoint: str, what: str, token: str) -> Watch:
            watch = Watch(what, await self._post(endpoint, "watch", body, token))
            try:
                if not (await watch.receive()).created:
                    raise EtcdError(f"{what}: the reply is something else", Fault.NO_ANSWER)
            except BaseException:
                watch.close()
                raise
            return watch

        watch = await self._somewhere("watch", begin, repeatable=True)
        try:
            yield watch
        finally:
            watch.close()

    async def _call(
        self, method: str, body: Any, shape: type[T], before_send: BeforeSend | None = None
    ) -> T:
        async def send(endpoint: str, what: str, token: str) -> T:
            if before_send:
                before_send()
            response = await self._post(endpoint, method, body, token)
            return wire.decode(what, await _read(what, response), shape)

        async with self._slots:
            return await self._somewhere(method, send, repeatable=before_send is None)

    async def _somewhere(
        self, method: str, send: Callable[[str, str, str], Awaitable[T]], *, repeatable: bool
    ) -> T:
        """Tries each endpoint once. A write goes to another only if it cannot have been stored."""
        *others, last = self._endpoints
        for endpoint in others:
            try:
                return await self._at(endpoint, method, send)
            except EtcdError as error:
                if error.fault not in _OF_ONE_MEMBER or (
                    error.may_have_happened and not repeatable
                ):
                    raise
        return await self._at(last, method, send)

    async def _at(
        self, endpoint: str, method: str, send: Callable[[str, str, str], Awaitable[T]]
    ) -> T:
        what = f"etcd {method} at {endpoint}"

        async def attempt() -> T:
            with _as_etcd_errors(what, self._timeout):
                async with asyncio.timeout(self._timeout):
                    return await send(endpoint, what, await self._token(endpoint))

        try:
            token = self._tokens.get(endpoint)
            try:
                return await attempt()
            except EtcdError as error:
                # etcd tells a watch whose token has expired only that permission is denied.
                if not error.is_denied or token is None:
                    raise
            if self._tokens.get(endpoint) == token:
                del self._tokens[endpoint]
            return await attempt()
        except EtcdError as error:
            if error.fault in _OF_ONE_MEMBER and self._endpoints[0] == endpoint:
                self._endpoints.rotate(-1)
                # The Secret may have been renewed.
                with suppress(OSError, ValueError):
                    self._tls = self._options.tls() if any(self._options.files) else self._tls
            raise

    async def _token(self, endpoint: str) -> str:
        if not self._options.user:
            return ""
        async with self._logging_in:
            if endpoint not in self._tokens:
                self._tokens[endpoint] = await self._log_in(endpoint)
            return self._tokens[endpoint]

    async def _log_in(self, endpoint: str) -> str:
        what = f"etcd login at {endpoint}"
        body = {"name": self._options.user, "password": self._options.password}
        try:
            response = await self._post(endpoint, "auth/authenticate", body, "")
        except EtcdError as error:
            if "authentication is not enabled" in str(error):
                return ""
            raise
        return wire.decode(what, await _read(what, response), wire.TokenReply).token

    async def _post(
        self, endpoint: str, method: str, body: Any, token: str
    ) -> aiohttp.ClientResponse:
        response = await self._session.post(
            f"{endpoint}/v3/{method}",
            data=msgspec.json.encode(body),
            headers={"Authorization": token} if token else None,
            ssl=self._tls,
            allow_redirects=False,
        )
        if response.status != 200:
            what = f"etcd {method} at {endpoint}"
            raise wire.refusal(what, response.status, await _read(what, response))
        return response

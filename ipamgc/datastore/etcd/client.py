"""A gRPC client of etcd. It stays with one endpoint until that fails."""

import asyncio
import re
import ssl
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from grpclib.client import Channel, Stream
from grpclib.config import Configuration
from grpclib.const import Cardinality, Status
from grpclib.exceptions import GRPCError, StreamTerminatedError
from h2.exceptions import H2Error
from yarl import URL

from ipamgc.datastore.etcd.options import EtcdOptions
from ipamgc.datastore.etcd.wire import BY_MOD_REVISION, MESSAGES, Entry, EtcdError, Fault, Range
from ipamgc.datastore.protocol import BeforeSend
from ipamgc.errors import ConflictError, GoneError, SetupError
from ipamgc.kube.client import REQUEST_TIMEOUT_SECONDS
from ipamgc.kube.wire import MAX_REPLY_BYTES
from ipamgc.timing import CONCURRENCY

T = TypeVar("T")

_CONNECT_SECONDS = 5
# A watch that is not being read holds one stream's window, and must not hold up the others.
_WINDOWS = Configuration(http2_stream_window_size=512 << 10, http2_connection_window_size=32 << 20)
_SERVICES = {"Watch": "Watch", "Authenticate": "Auth", "Status": "Maintenance"}
_OF_ONE_MEMBER = (Fault.UNREACHABLE, Fault.NO_ANSWER, Fault.TLS)
_BY_STATUS = {
    Status.INVALID_ARGUMENT: Fault.REFUSED,
    Status.UNAUTHENTICATED: Fault.DENIED,
    Status.PERMISSION_DENIED: Fault.DENIED,
}


@contextmanager
def _as_etcd_errors(what: str) -> Iterator[None]:
    try:
        yield
    except GRPCError as error:
        fault = _BY_STATUS.get(error.status, Fault.NO_ANSWER)
        raise EtcdError.of_reply(what, error.message or error.status.name, fault) from None
    # grpclib asserts that a message is whole.
    except (StreamTerminatedError, H2Error, DecodeError, AssertionError, OSError) as error:
        raise EtcdError(f"{what}: {error}", Fault.NO_ANSWER) from None


async def _receive(what: str, stream: Stream[Any, Any]) -> Any:
    if (reply := await stream.recv_message()) is None:
        await stream.recv_trailing_metadata()
    # So that no other reply can pass for an empty range.
    if reply is None or not reply.HasField("header"):
        raise EtcdError(f"{what}: the reply is not etcd's", Fault.NO_ANSWER)
    return reply


class _Member(Channel):
    """The connection to one endpoint, made again when it is lost."""

    def __init__(self, endpoint: str, options: EtcdOptions, tls: ssl.SSLContext) -> None:
        url = URL(endpoint)
        super().__init__(url.host, url.port, ssl=url.scheme == "https" and tls, config=_WINDOWS)
        self.endpoint, self._options = endpoint, options
        self.token: str | None = None

    async def _create_connection(self) -> Any:
        # The Secret may have been renewed.
        with suppress(OSError, ValueError):
            self._ssl = self._ssl and self._options.tls()
        return await super()._create_connection()

    @asynccontextmanager
    async def open(self, method: str) -> AsyncIterator[Stream[Any, Any]]:
        what = f"etcd {method} at {self.endpoint}"
        try:
            await asyncio.wait_for(self.__connect__(), _CONNECT_SECONDS)
        except OSError as error:
            fault = Fault.TLS if isinstance(error, ssl.SSLError) else Fault.UNREACHABLE
            raise EtcdError(f"{what}: {str(error) or 'no connection'}", fault) from None
        # With hasleader, a member that is cut off from its leader fails, and ends its watches.
        metadata = {"hasleader": "true"} | ({"token": self.token} if self.token else {})
        path = f"/etcdserverpb.{_SERVICES.get(method, 'KV')}/{method}"
        shapes = MESSAGES[f"{method}Request"], MESSAGES[f"{method}Reply"]
        with _as_etcd_errors(what):
            request = self.request(path, Cardinality.STREAM_STREAM, *shapes, metadata=metadata)
            async with request as stream:
                await stream.send_request()
                _limit_replies(what, stream._stream)
                yield stream

    async def call(self, method: str, fields: Any, before_send: BeforeSend | None = None) -> Any:
        async with self.open(method) as stream:
            if before_send:
                before_send()
            await stream.send_message(MESSAGES[f"{method}Request"](**fields), end=True)
            return await _receive(f"etcd {method} at {self.endpoint}", stream)


def _limit_replies(what: str, stream: Any) -> None:
    """grpclib has no setting for this."""
    read = stream.buffer.read

    async def read_if_small(size: int) -> Any:
        if size > MAX_REPLY_BYTES:
            raise EtcdError(f"{what}: over {MAX_REPLY_BYTES >> 20} MiB", Fault.TOO_LARGE)
        return await read(size)

    stream.recv_data = read_if_small


class Watch:
    def __init__(self, member: _Member, stream: Stream[Any, Any], *, has_progress: bool) -> None:
        # Whether a reply with no events proves that all up to its revision have been sent.
        self.has_progress = has_progress
        self._what, self._stream = f"etcd Watch at {member.endpoint}", stream
        self._next: asyncio.Task[Any] | None = None

    async def send(self, **request: Any) -> None:
        await self._stream.send_message(MESSAGES["WatchRequest"](**request))

    async def wait(self, seconds: float | None = None) -> bool:
        """Whether there is a reply to take. Nothing is lost if this is cancelled."""
        self._next = self._next or asyncio.create_task(self._stream.recv_message())
        await asyncio.wait([self._next], timeout=seconds)
        return self._next.done()

    def take(self) -> Any:
        """Whole revisions, in order."""
        assert self._next
        reply, self._next = self._next.result(), None
        if reply is None:
            raise StreamTerminatedError("it ended")
        if reply.compact_revision:
            raise EtcdError(f"{self._what}: its revision has been compacted", Fault.OUT_OF_STEP)
        if reply.canceled:
            raise EtcdError.of_reply(self._what, reply.cancel_reason or "etcd ended it")
        return reply

    def close(self) -> None:
        if self._next and not self._next.cancel():
            self._next.exception()  # Or asyncio would log it.


def _reports_progress_safely(version: str) -> bool:
    """Before these releases, a progress report could overtake events."""
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    return release >= (3, 5, 13) or (3, 4, 31) <= release < (3, 5)


class EtcdClient:
    def __init__(self, options: EtcdOptions, timeout: float | None = None) -> None:
        try:
            tls = options.tls()
        except (OSError, ValueError) as error:
            raise SetupError(f"etcd's CA, certificate or key does not load: {error}") from None
        self._options, self._timeout = options, timeout or REQUEST_TIMEOUT_SECONDS
        self._members = deque(_Member(endpoint, options, tls) for endpoint in options.endpoints)
        self._slots, self._logging_in = asyncio.Semaphore(CONCURRENCY), asyncio.Lock()
        # Pages in memory. A relist holds them on top of a full cache.
        self.page_slots = asyncio.Semaphore(1)

    async def aclose(self) -> None:
        for member in self._members:
            member.close()

    async def range(self, keys: Range, **options: Any) -> Any:
        """Linearizable, so it shows every write that was answered before it."""
        async with self._slots:
            return await self._somewhere(lambda at: at.call("Range", keys._asdict() | options))

    async def entries(self, keys: Range, **options: Any) -> list[Entry]:
        reply = await self.range(keys, **options)
        if len(reply.kvs) != reply.count:
            raise EtcdError(f"etcd sent only part of {keys.key!r}", Fault.NO_ANSWER)
        return [*map(Entry.of, reply.kvs)]

    async def get(self, key: str, **options: Any) -> Entry | None:
        found = await self.entries(Range(key.encode()), **options)
        if any(entry.key != key for entry in found):
            raise EtcdError(f"etcd sent another key for {key}", Fault.NO_ANSWER)
        return found[0] if found else None

    async def write(self, key: str, value: bytes | None, read: int, before_send: BeforeSend) -> int:
        """Put or delete, if the key is still at the revision `read`, which is 0 for absent."""
        target = {"key": key.encode()}
        request = {
            "compare": {**target, "target": BY_MOD_REVISION, "mod_revision": read},
            "success": {"delete": target} if value is None else {"put": {**target, "value": value}},
            "failure": {"range": {**target, "count_only": True}},
        }
        async with self._slots:
            reply = await self._somewhere(
                lambda member: member.call("Txn", request, before_send), repeatable=False
            )
        if reply.succeeded:
            return int(reply.header.revision)
        if reply.outcome.range.count:
            raise ConflictError(f"{key} has changed" if read else f"{key} exists already")
        raise GoneError(f"{key} has been deleted")

    @asynccontextmanager
    async def watch(self, keys: Range, after: int) -> AsyncIterator[Watch]:
        async def begin(member: _Member) -> tuple[Watch, AsyncExitStack]:
            version = ""
            with suppress(EtcdError):  # Some releases tell it only to root.
                version = (await member.call("Status", {})).version
            async with AsyncExitStack() as opening:
                stream = await opening.enter_async_context(member.open("Watch"))
                watch = Watch(member, stream, has_progress=_reports_progress_safely(version))
                opening.callback(watch.close)
                await watch.send(create=keys._asdict() | {"start_revision": after + 1})
                if not (await watch.wait() and watch.take().created):
                    raise StreamTerminatedError("the reply is not etcd's")
                return watch, opening.pop_all()

        watch, opened = await self._somewhere(begin)
        async with opened:
            yield watch

    async def _somewhere(
        self, send: Callable[[_Member], Awaitable[T]], *, repeatable: bool = True
    ) -> T:
        """Tries each member once. A write goes to another only if it cannot have been stored."""
        members = [*self._members]
        while True:
            member = members.pop(0)
            try:
                return await self._logged_in(member, send)
            except EtcdError as error:
                if error.fault not in _OF_ONE_MEMBER:
                    raise
                if self._members[0] is member:
                    self._members.rotate(-1)
                if not members or (error.may_have_happened and not repeatable):
                    raise

    async def _logged_in(self, member: _Member, send: Callable[[_Member], Awaitable[T]]) -> T:
        try:
            async with asyncio.timeout(self._timeout):
                if (token := member.token) is not None:
                    try:
                        return await send(member)
                    except EtcdError as error:
                        # A watch whose token has expired is told only that permission is denied.
                        if not error.is_denied:
                            raise
                async with self._logging_in:
                    if member.token == token:
                        member.token = None
                        member.token = await self._log_in(member)
                return await send(member)
        except TimeoutError:
            member.close()  # The connection may be dead, and every request shares it.
            problem = f"etcd at {member.endpoint}: no answer within {self._timeout:g}s"
            raise EtcdError(problem, Fault.NO_ANSWER) from None

    async def _log_in(self, member: _Member) -> str:
        user = {"name": self._options.user, "password": self._options.password}
        try:
            return str((await member.call("Authenticate", user)).token) if user["name"] else ""
        except EtcdError as error:
            if "authentication is not enabled" in str(error):
                return ""
            raise

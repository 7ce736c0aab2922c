"""A loopback proxy in front of the lab's API server that records requests and injects faults.

It stands before Calico's etcd too, whose requests it names as if they were for the CRDs.
"""

import asyncio
import json
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import aiohttp
from aiohttp import web
from grpclib.client import Channel
from grpclib.const import Cardinality, Handler, Status
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError, StreamTerminatedError
from grpclib.server import Server

from ipamgc.datastore.etcd.wire import MESSAGES
from tests.lab import calico_etcd
from tests.lab.api import plural
from tests.lab.processes import free_port

IPAM = ("ipamblocks", "ipamhandles", "blockaffinities")
WRITES = ("create", "update", "patch", "delete")
_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


@dataclass
class Call:
    verb: str
    resource: str
    name: str
    query: dict
    body: bytes
    token: str
    request: web.Request = field(repr=False)
    at: float = field(default_factory=time.monotonic)
    muted: bool = False


@dataclass
class Rule:
    action: object
    verb: object
    resource: object
    when: object
    times: float
    skip: int
    hits: int = 0

    def takes(self, call):
        fits = all(
            wanted is None or value in ([wanted] if isinstance(wanted, str) else wanted)
            for wanted, value in ((self.verb, call.verb), (self.resource, call.resource))
        )
        if not fits or self.hits >= self.times or not self.when(call):
            return False
        self.skip -= 1
        self.hits += self.skip < 0
        return self.skip < 0

    def end(self):
        self.times = 0


_GRPC = ("KV/Range", "KV/Txn", "Watch/Watch", "Auth/Authenticate", "Maintenance/Status")
_GRPC_STATUS = {401: Status.UNAUTHENTICATED, 403: Status.PERMISSION_DENIED}


class _Bytes(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message, _):
        return message

    decode = encode


class _GrpcRequest:
    """Stands where an HTTP request does. Hanging up ends this one stream."""

    def __init__(self, path, stream):
        self.path, self.stream, self.transport = path, stream, self
        self._task = asyncio.current_task()

    def abort(self):
        if self.stream._stream.closable:
            self.stream._stream.reset_nowait()
        self._task.cancel()


class _EitherProtocol(asyncio.Protocol):
    """One port serves HTTP/1 for the API server and gRPC for etcd."""

    def __init__(self, http, grpc):
        self._http, self._grpc = http, grpc

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        protocol = self._grpc() if data.startswith(b"PRI ") else self._http()
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(data)


def _describe_for_etcd(request, body):
    method = request.path.rpartition("/")[2]
    asked, verb, key = MESSAGES[f"{method}Request"].FromString(body), "get", b""
    if method == "Watch":
        verb, key = "watch", asked.create.key
    elif method == "Txn":
        key, is_put = asked.compare.key, asked.success.HasField("put")
        verb = "delete" if not is_put else "update" if asked.compare.mod_revision else "create"
    elif method == "Range":
        verb, key = "list" if asked.range_end or asked.count_only else "get", asked.key
    key = key.decode()
    prefixes = calico_etcd.PREFIXES.items()
    kind = next((kind for kind, prefix in prefixes if key.startswith(prefix)), "BlockAffinity")
    resource = "caliconodes" if kind == "Node" else plural(kind) if key else ""
    name = key.rpartition("/")[2]
    name = name.translate(str.maketrans(".:", "--")) if kind == "IPAMBlock" else name
    return Call(verb, resource, name, {}, body, request.stream.metadata.get("token", ""), request)


def _describe(request, body):
    parts = request.path.strip("/").split("/")
    parts = parts[2 if parts[0] == "api" else 3 :]
    if parts[:1] == ["namespaces"] and len(parts) > 2:
        parts = parts[2:]
    resource, name = [*parts, "", ""][:2]
    reading = "watch" if "watch" in request.query else "get" if name or not resource else "list"
    token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    verb = _VERBS.get(request.method, reading)
    return Call(verb, resource, name, dict(request.query), body, token, request)


class Proxy:
    def __init__(self, lab):
        self.url = f"http://127.0.0.1:{free_port()}"
        name = f"proxy-{self.url[-5:]}"
        self.kubeconfig = lab.write_kubeconfig(name, server=self.url, etcd=self.url)
        self.calls, self.rules, self.watches = [], [], []
        self._lab, self._connections = lab, []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        context = ssl.create_default_context(cafile=self._lab.ca)
        connector = aiohttp.TCPConnector(ssl=context, limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        application = web.Application(client_max_size=8 << 20)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        etcd_port = int(self._lab.etcd.url.rpartition(":")[2])
        self._etcd = Channel("127.0.0.1", etcd_port, codec=_Bytes())
        self._grpc = Server([self], codec=_Bytes())
        either = partial(_EitherProtocol, self._runner.server, self._grpc_protocol)
        self._listener = await self._loop.create_server(either, "127.0.0.1", int(self.url[-5:]))

    def __mapping__(self):
        """The methods that grpclib serves."""
        return {
            path: Handler(partial(self._handle_grpc, path), Cardinality.STREAM_STREAM, bytes, bytes)
            for path in (f"/etcdserverpb.{method}" for method in _GRPC)
        }

    def _grpc_protocol(self):
        self._connections.append(protocol := self._grpc._protocol_factory())
        return protocol

    async def _stop(self):
        self._listener.close()
        for protocol in self._connections:
            protocol.processor.close()
        self._etcd.close()
        await asyncio.sleep(0)
        await self._runner.cleanup()
        await self._session.close()

    def on(self, verb, resource, action, *, times=float("inf"), skip=0, when=lambda call: True):
        """`action(proxy, call)` answers matching requests. None matches anything."""
        self.rules.append(rule := Rule(action, verb, resource, when, times, skip))
        return rule

    def seen(self, verbs, resources):
        return [call for call in self.calls if call.verb in verbs and call.resource in resources]

    @property
    def ipam_writes(self):
        return self.seen(WRITES, IPAM)

    def mute(self, resource):
        """Open watches go silent for good, and stay open."""
        for call in list(self.watches):
            call.muted |= call.resource == resource

    def break_watches(self, resource=None):
        for call in list(self.watches):
            if resource in (None, call.resource):
                self._loop.call_soon_threadsafe(hang_up, call)

    async def _handle(self, request):
        return await self._answer(_describe(request, await request.read()))

    async def _handle_grpc(self, path, stream):
        if (body := await stream.recv_message()) is None:
            return  # A write that was stopped as it was leaving.
        response = await self._answer(_describe_for_etcd(_GrpcRequest(path, stream), body))
        await asyncio.sleep(0)  # If the action hung up, this is the end.
        if response.status != 200:
            raise GRPCError(_GRPC_STATUS.get(response.status, Status.UNAVAILABLE), response.text)
        await stream.send_message(response.body or b"")

    async def _answer(self, call):
        self.calls.append(call)
        rule = next((rule for rule in self.rules if rule.takes(call)), None)
        try:
            return await (rule.action(self, call) if rule else self.forward(call))
        except (aiohttp.ClientError, ConnectionError, StreamTerminatedError):
            return hang_up(call)

    def upstream(self, call):
        request = call.request
        names = ("Authorization", "Accept", "Content-Type")
        headers = {name: request.headers[name] for name in names if name in request.headers}
        url = self._lab.url + request.raw_path
        headers["Accept-Encoding"] = "identity"
        return self._session.request(request.method, url, headers=headers, data=call.body or None)

    async def _forward_to_etcd(self, call):
        path, client = call.request.path, call.request.stream
        metadata = {"token": call.token} if call.token else {}
        shapes = (Cardinality.STREAM_STREAM, bytes, bytes)
        async with self._etcd.request(path, *shapes, metadata=metadata) as etcd:
            await etcd.send_message(call.body, end=call.verb != "watch")
            if call.verb != "watch":
                return web.Response(body=await etcd.recv_message())

            async def pass_on_requests():
                async for request in client:
                    await etcd.send_message(request)

            requests = asyncio.create_task(pass_on_requests())
            self.watches.append(call)
            try:
                async for reply in etcd:
                    if not call.muted:
                        await client.send_message(reply)
                raise ConnectionError
            finally:
                requests.cancel()
                self.watches[:] = [other for other in self.watches if other is not call]

    async def forward(self, call):
        if isinstance(call.request, _GrpcRequest):
            return await self._forward_to_etcd(call)
        async with self.upstream(call) as upstream:
            names = ("Content-Type", "Retry-After")
            headers = {name: upstream.headers[name] for name in names if name in upstream.headers}
            if call.verb != "watch":
                body = await upstream.read()
                return web.Response(status=upstream.status, body=body, headers=headers)
            response = web.StreamResponse(status=upstream.status, headers=headers)
            await response.prepare(call.request)
            self.watches.append(call)
            try:
                async for chunk in upstream.content.iter_any():
                    if not call.muted:
                        await response.write(chunk)
                if call.muted:
                    await asyncio.Event().wait()
            finally:
                self.watches[:] = [other for other in self.watches if other is not call]
            return response


def hang_up(call):
    with suppress(AttributeError):
        call.request.transport.abort()
    return web.Response()


def status(code, **more):
    return {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, **more}


def answer(code, body=None, **headers):
    async def action(proxy, call):
        text = (
            body if isinstance(body, str) else json.dumps(body or status(code, message="injected"))
        )
        return web.Response(
            status=code, text=text, content_type="application/json", headers=headers
        )

    return action


async def cut_off(proxy, call):
    """Half of the true reply, under a length that is honest about it."""
    whole = await proxy.forward(call)
    half = whole.body[: len(whole.body) // 2]
    return web.Response(status=whole.status, body=half, headers=whole.headers)


async def lose_reply(proxy, call):
    await proxy.forward(call)
    return web.json_response(status(504, message="the reply was lost"), status=504)


async def drop_connection(proxy, call):
    await proxy.forward(call)
    return hang_up(call)


async def first_event_only(proxy, call):
    """For a protobuf watch."""
    async with proxy.upstream(call) as upstream:
        response = web.StreamResponse(headers={"Content-Type": upstream.headers["Content-Type"]})
        await response.prepare(call.request)
        size = await upstream.content.readexactly(4)
        await response.write(size + await upstream.content.readexactly(int.from_bytes(size)))
        return response


async def never_answer(proxy, call):
    await asyncio.Event().wait()


def before(do):
    async def action(proxy, call):
        await asyncio.to_thread(do)
        return await proxy.forward(call)

    return action


def after(do):
    async def action(proxy, call):
        response = await proxy.forward(call)
        await asyncio.to_thread(do)
        return response

    return action


EXPIRED = answer(200, json.dumps({"type": "ERROR", "object": status(410, reason="Expired")}) + "\n")
READ_FAULTS = {
    "401": answer(401),
    "403": answer(403),
    "429": answer(429, **{"Retry-After": "0"}),
    "500": answer(500),
    "404-of-something-else": answer(404, status(404, reason="NotFound", details={})),
    "cut-off-body": cut_off,
    "error-body": answer(200, status(500, message="injected", metadata={})),
}

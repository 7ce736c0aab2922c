"""One API client, on kubernetes-asyncio's transport.

Every request has a timeout and a size limit, and every status but 2xx raises. Nothing is retried
here but a 401: callers know better whether to try again.
"""

import asyncio
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import Any, cast

import aiohttp
import msgspec
from multidict import CIMultiDict

from ipamgc import __version__, config
from ipamgc.errors import ApiError, ReplyTooLargeError, UntrustedServerError
from ipamgc.kube.credentials import Credentials
from ipamgc.kube.resources import CONFIGS, Resource
from ipamgc.kube.target import Target
from ipamgc.kube.transport import Transport, describe, http_proxy
from ipamgc.kube.wire import JSON, MAX_REPLY_BYTES, PROTOBUF, status_error
from ipamgc.timing import CONCURRENCY, Backoff, monotonic, retry

Body = dict[str, Any]

USER_AGENT = f"ipamgc/{__version__}"
REQUEST_TIMEOUT_SECONDS = 15.0
# Pages of lists in memory. A relist holds them on top of a full cache.
_PAGES_AT_ONCE = 2
_LONGEST_RETRY_AFTER_SECONDS = 300
_OVERLOADED = (429, 503, 504)
_METHODS = {"create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE"}


class Client:
    def __init__(self, target: Target, credentials: Credentials, *, compress: bool = False) -> None:
        """`compress` saves bandwidth far from the cluster, and costs CPU at both ends."""
        self.target, self.credentials = target, credentials
        self.connection, cluster = credentials.choice.connection, credentials.choice.cluster
        self._server_name = cluster.tls_server_name
        self.requests: Counter[tuple[str, str]] = Counter()
        compress &= not cluster.disable_compression
        self._encoding = "gzip" if compress else "identity"
        self._transports: dict[ssl.SSLContext, Transport] = {}
        self._slots = asyncio.Semaphore(CONCURRENCY)
        self.page_slots = asyncio.Semaphore(_PAGES_AT_ONCE)
        self._overload = Backoff(0.25, 15)
        self._quiet_until = 0.0

    @classmethod
    @asynccontextmanager
    async def connect(cls, target: Target, *, compress: bool = False) -> AsyncIterator["Client"]:
        credentials = Credentials(target)
        await credentials.load()
        client = cls(target, credentials, compress=compress)
        try:
            yield client
        finally:
            for transport in client._transports.values():
                await transport.close()

    def _transport(self) -> Transport:
        # A rotated client certificate needs new connections; open watches end on the old ones.
        if (tls := self.credentials.tls) not in self._transports:
            self._transports[tls] = Transport(tls, self._server_name, self.credentials.proxy)
        return self._transports[tls]

    def session(self) -> aiohttp.ClientSession:
        """For a library that makes its own requests: our connections, credentials and manners."""

        async def sign(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            await self._wait_out_overload()
            request.headers.update(await self.credentials.headers())
            request.server_hostname = self._server_name or None
            response = await send(request)
            reads = "watch" if "watch" in request.url.query else "get"
            verb = "create" if request.method == "POST" else reads
            self.requests[verb, str(response.status)] += 1
            if response.status == 401:
                self.credentials.rejected()
            return response

        return aiohttp.ClientSession(
            connector=self._transport().pool_manager.connector,
            connector_owner=False,
            headers={"User-Agent": USER_AGENT},
            proxy=http_proxy(self.credentials.proxy),
            middlewares=(sign,),
        )

    async def _wait_out_overload(self) -> None:
        while (pause := self._quiet_until - monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(pause)

    @asynccontextmanager
    async def open(
        self,
        verb: str,
        path: str,
        *,
        query: Mapping[str, str | int] | None = None,
        body: Body | None = None,
        protobuf: bool = False,
        timeout: float = REQUEST_TIMEOUT_SECONDS,
        urgent: bool = False,
        before_send: Callable[[], None] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A 2xx response, its body unread.

        An urgent request waits for no other. `before_send` runs after all waiting, and may raise.
        """
        what = f"{verb} {path}"
        if self.target.request_timeout and not urgent and verb != "watch":
            timeout = self.target.request_timeout
        headers = {
            "Accept": f"{PROTOBUF},{JSON}" if protobuf else JSON,
            "Accept-Encoding": self._encoding,
            "Content-Type": "application/merge-patch+json" if verb == "patch" else JSON,
            "User-Agent": USER_AGENT,
        }
        async with nullcontext() if urgent or verb == "watch" else self._slots:
            if not urgent:
                await self._wait_out_overload()
            response = None
            try:
                identity = await self.credentials.headers()
                async with asyncio.timeout(timeout):
                    for retried in (False, True):
                        if before_send:
                            before_send()
                        response = await self._transport().request(
                            _METHODS.get(verb, "GET"),
                            self.connection.server + path,
                            query_params=dict(query or {}),
                            # Impersonate-Group may repeat, which a dict would lose.
                            headers=cast(Any, CIMultiDict(identity, **headers)),
                            body=body,
                            _preload_content=False,
                        )
                        self.requests[verb, str(response.status)] += 1
                        if 200 <= response.status < 300:
                            break
                        error = await self._refusal(what, response)
                        if error.code != 401 or retried:
                            raise error
                        self.credentials.rejected()
                        refused, identity = identity, await self.credentials.headers()
                        if identity == refused:
                            raise error
                    assert response is not None
                    self._overload.reset()
                    yield response
            except (TimeoutError, aiohttp.ClientError, OSError) as error:
                if response is None:
                    self.requests[verb, "error"] += 1
                if isinstance(error.__cause__, ssl.SSLCertVerificationError):
                    raise UntrustedServerError(f"{what}: {error.__cause__}") from None
                raise ApiError(f"{what}: {describe(error, timeout)}") from None
            finally:
                if response is not None:
                    response.release()

    async def _refusal(self, what: str, response: aiohttp.ClientResponse) -> ApiError:
        asked = response.headers.get("Retry-After", "")
        retry_after = min(int(asked), _LONGEST_RETRY_AFTER_SECONDS) if asked.isdecimal() else 0
        if retry_after or response.status in _OVERLOADED:
            # Refusals of requests that left together count as one.
            own = self._overload.next_delay() if self._quiet_until <= monotonic() else 0
            self._quiet_until = max(self._quiet_until, monotonic() + max(retry_after, own))
        return status_error(what, response.status, await read_body(response), retry_after)

    async def json(self, verb: str, path: str, **options: Any) -> Body:
        try:
            async with self.open(verb, path, **options) as response:
                body = msgspec.json.decode(await read_body(response), type=Body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ApiError(f"{verb} {path}: unreadable reply: {error}") from None
        if body.get("kind") == "Status" and body.get("status") != "Success":
            raise ApiError(f"{verb} {path}: the reply is an error: {body.get('message')}")
        return body

    async def get(self, resource: Resource, key: str, **options: Any) -> Body | None:
        """A fresh read. None only for a 404 whose Status names this very object."""
        name = key.rpartition("/")[2]
        try:
            body = await self.json("get", resource.path(key), **options)
        except ApiError as error:
            details = error.status.get("details")
            if (
                error.code == 404
                and error.status.get("reason") == "NotFound"
                and isinstance(details, dict)
                and (details.get("name"), details.get("kind")) == (name, resource.plural)
            ):
                return None
            raise
        metadata = body.get("metadata")
        found = metadata.get("name") if isinstance(metadata, dict) else None
        if (body.get("kind"), found) != (resource.kind, name):
            raise ApiError(f"get {resource.path(key)}: the reply is not that {resource.kind}")
        return body

    async def get_if_served(self, resource: Resource, key: str) -> Body | None:
        """None also where the resource's CRD is not installed."""
        try:
            return await self.get(resource, key)
        except ApiError as error:
            # RBAC refuses before the server looks for the resource.
            if error.code in (403, 404) and resource.plural not in await self.served(resource):
                return None
            raise

    async def served(self, resource: Resource, **options: Any) -> set[str]:
        """The plurals that the resource's group and version serve."""
        try:
            body = await self.json("get", resource.root, **options)
        except ApiError as error:
            if error.code == 404:
                return set()
            raise
        if body.get("kind") != "APIResourceList":
            raise ApiError(f"get {resource.root}: the reply is not an APIResourceList")
        return {entry["name"] for entry in body.get("resources") or ()}


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    async for chunk in response.content.iter_any():
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            response.close()
            raise ReplyTooLargeError(f"a reply is over {MAX_REPLY_BYTES >> 20} MiB")
    return b"".join(chunks)


async def read_config(client: Client) -> Body | None:
    """The IPAMGCConfig. None where there is none, or its CRD is not installed."""
    return await retry(lambda: client.get_if_served(CONFIGS, config.NAME))

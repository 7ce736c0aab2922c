"""Lists, decoded straight into a sink. Each holds one page at most.

Before Kubernetes 1.34 every page but the first is read from etcd, and since then each costs the
server a walk over all that follows it. So a long list is asked for in one reply from the server's
watch cache, and read as it arrives. Pages serve where that fails.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aiohttp import ClientResponse

from ipamgc.errors import ApiError, RequestError
from ipamgc.kube.client import Client, read_body
from ipamgc.kube.resources import Resource
from ipamgc.kube.wire import PROTOBUF, JsonListStream, Page, ProtobufListStream, Raw, read_page
from ipamgc.tables import R, Table
from ipamgc.telemetry.logs import log
from ipamgc.timing import Backoff, paced

T = TypeVar("T")

LIST_TIMEOUT_SECONDS = 60.0
# Pages are sized by bytes: a pod may be 2 KB or 200, and a block 1 KB or 1,000.
_PAGE_BYTES = 768 << 10
# Decoded and stored together, which is quicker, between two turns of the event loop.
_BATCH_BYTES = 256 << 10
_FIRST_PAGE_ITEMS = 50
_MOST_PAGE_ITEMS = 2000
_TRIES_A_PAGE = 3
LONG_LIST_ITEMS = 2000
LONG_LIST_BYTES = 8 << 20


@dataclass(frozen=True)
class Listing(Generic[T]):
    """A resource and how to decode it. A decoder raises ValueError to give up."""

    resource: Resource
    from_json: Callable[[Raw], T]
    from_protobuf: Callable[[Raw], T] | None = None

    def decode(self, raw: Raw, *, protobuf: bool) -> T:
        try:
            return (self.from_protobuf if protobuf and self.from_protobuf else self.from_json)(raw)
        except ValueError as error:
            raise ApiError(f"one of the {self.resource.plural} has no name: {error}") from None

    def batches(self, page: Page) -> Iterator[list[T]]:
        batch, size = [], 0
        for raw in page.items:
            batch.append(self.decode(raw, protobuf=page.protobuf))
            if (size := size + len(raw)) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    async def page(self, client: Client, **query: str | int) -> Page:
        async with self._open(client, query) as response:
            body, protobuf = await read_body(response), response.content_type == PROTOBUF
        try:
            return read_page(body, protobuf=protobuf, kind=self.resource.kind)
        except ApiError as error:
            raise ApiError(f"list {self.resource.collection()}: {error}") from None

    def _open(self, client: Client, query: Any) -> AbstractAsyncContextManager[ClientResponse]:
        options: Any = {"protobuf": bool(self.from_protobuf), "timeout": LIST_TIMEOUT_SECONDS}
        return client.open("list", self.resource.collection(), query=query, **options)

    async def stream(
        self, client: Client, not_older_than: str, take: Callable[[Page], Awaitable[None]]
    ) -> None:
        stream = (ProtobufListStream if self.from_protobuf else JsonListStream)(self.resource)
        query = {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"}
        async with self._open(client, query) as response:
            async for chunk in response.content.iter_any():
                await take(stream.feed(chunk))
        await take(stream.finish())

    def is_better_streamed(self, first: Page) -> bool:
        """Not if a built-in kind came as JSON, whose items cannot be told apart as they arrive."""
        remaining_bytes = first.remaining * first.size // max(1, len(first.items))
        is_long = first.remaining >= LONG_LIST_ITEMS or remaining_bytes >= LONG_LIST_BYTES
        return is_long and (first.protobuf or not self.from_protobuf)


async def read_pages(
    read: Callable[[int, Any], Awaitable[Page]],
    slots: asyncio.Semaphore,
    start_again: Callable[[], None] | None = None,
) -> AsyncGenerator[Page, None]:
    """`read` gets a limit and the last page's `next`. Let go of each page in turn.

    Without `start_again`, a list that has expired is an error.
    """
    backoff, position, limit, failures = Backoff(), None, _FIRST_PAGE_ITEMS, 0
    while True:
        try:
            async with slots:
                page = await read(limit, position)
                yield page
        except RequestError as error:
            if error.is_too_large and limit > 1:
                limit = max(1, limit // 8)
                continue
            failures += 1
            if failures >= _TRIES_A_PAGE:
                raise
            if error.is_expired and position and start_again:
                position = None
                start_again()
            elif not error.is_transient:
                raise
            log.info("retrying a list", error=str(error))
            await asyncio.sleep(backoff.next_delay())
            continue
        # A first page does not clear the count, or a list that expires could loop for ever.
        failures = 0 if position else failures
        limit = max(1, min(_MOST_PAGE_ITEMS, _PAGE_BYTES * len(page.items) // page.size))
        position = page.next
        del page
        if not position:
            return


def pages(
    client: Client, listing: Listing[T], start_again: Callable[[], None] | None = None
) -> AsyncGenerator[Page, None]:
    async def read(limit: int, token: str | None) -> Page:
        return await listing.page(client, limit=limit, **{"continue": token} if token else {})

    return read_pages(read, client.page_slots, start_again)


class Filler(Generic[R]):
    """Makes a sink equal to a list. It does so in place, so the sink is incomplete till `sweep`."""

    def __init__(self, sink: Table[R], decode: Callable[[Page], Iterable[list[R]]]) -> None:
        self._sink, self._decode = sink, decode
        self.version = ""
        self.begin()

    def begin(self) -> None:
        self._sink.begin_generation()
        self.count = 0

    async def take(self, page: Page) -> None:
        async for batch in paced(self._decode(page)):
            self._sink.put_all(batch)
        self.version, self.count = page.version, self.count + len(page.items)

    async def take_all(
        self,
        listed: AsyncGenerator[Page, None],
        stop_at: Callable[[Page], bool] = lambda page: False,
    ) -> str:
        """Returns the version of the page that it stopped at, if it did."""
        async with aclosing(listed):
            async for page in listed:
                if stop_at(page):
                    return page.version
                await self.take(page)
                del page
        return ""

    async def sweep(self) -> None:
        async for _ in paced(self._sink.sweep()):
            pass


async def list_all(
    client: Client, listing: Listing[R], sink: Table[R], *, from_cache: bool = True
) -> str:
    """Make the sink equal to the cluster, and return the version that it then shows."""
    filler = Filler(sink, listing.batches)
    if present := await filler.take_all(
        pages(client, listing, filler.begin),
        stop_at=lambda page: from_cache and listing.is_better_streamed(page),
    ):
        try:
            filler.begin()
            await listing.stream(client, present, filler.take)
        except ApiError as error:
            # On etcd before 3.4.31 or 3.5.13, the cache of a quiet resource never gets that far.
            log.info("listing by pages", resource=listing.resource.plural, error=str(error))
            filler.begin()
            await filler.take_all(pages(client, listing, filler.begin))
    await filler.sweep()
    return filler.version

"""Saves a cluster as one JSON List, with only the fields that `--from` reads."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec

from ipamgc import __version__
from ipamgc.cache import usability
from ipamgc.core.model import ObjectKind
from ipamgc.core.times import format_rfc3339
from ipamgc.datastore.connect import open_datastore
from ipamgc.datastore.protocol import OPTIONAL_KINDS, Datastore
from ipamgc.dumps.coverage import RECEIPT
from ipamgc.dumps.objects import FIELDS, Fields, only
from ipamgc.errors import RequestError, SetupError
from ipamgc.kube.client import Client, read_config
from ipamgc.timing import Progress, wall_clock

_CONFIG_FIELDS: Fields = {"metadata": {"name": None}, "spec": None, "status": None}


async def write_dump(
    client: Client, write: Callable[[bytes], object], progress: Progress
) -> list[str]:
    """Returns warnings. The List is closed last, so output that stops early is never valid JSON."""
    counts: dict[ObjectKind, int] = {}
    warnings: list[str] = []
    saved_at = format_rfc3339(wall_clock())
    async with open_datastore(client) as store:
        if problem := store.problem or (usability.HOST_LOCAL if store.host_local else ""):
            raise SetupError(problem)
        write(b'{"apiVersion":"v1","kind":"List","items":[')
        separator = b"\n"
        async for item in _items(client, store, counts, warnings, progress):
            write(separator + msgspec.json.encode(item))
            separator = b",\n"
    receipt = {RECEIPT: {"version": __version__, "savedAt": saved_at, "objects": counts}}
    write(b"\n]," + msgspec.json.encode(receipt).removeprefix(b"{") + b"\n")
    return warnings


async def _items(
    client: Client,
    store: Datastore,
    counts: dict[ObjectKind, int],
    warnings: list[str],
    progress: Progress,
) -> AsyncIterator[dict[str, Any]]:
    for kind in store.kinds:
        count = 0
        try:
            async for body in store.bodies(kind):
                count += 1
                progress(kind.value, count)
                yield _item(FIELDS[kind], body)
        except RequestError as error:
            if count or not (kind in OPTIONAL_KINDS and error.is_denied):
                raise
            warnings.append(f"The dump has no {kind.value}, since you may not list them")
        else:
            counts[kind] = count
    try:
        if config := await read_config(client):
            yield _item(_CONFIG_FIELDS, config)
    except RequestError as error:
        warnings.append(f"The dump has no IPAMGCConfig, which could not be read: {error}")


def _item(fields: Fields, body: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": body["apiVersion"], "kind": body["kind"], **only(fields, body)}

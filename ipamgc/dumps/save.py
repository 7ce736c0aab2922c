"""Saves a cluster as one JSON List, with only the fields that `--from` reads."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import msgspec

from ipamgc import __version__
from ipamgc.cache import usability
from ipamgc.core.model import ObjectKind
from ipamgc.core.symptoms import SANDBOX_FAILED
from ipamgc.core.times import format_rfc3339
from ipamgc.datastore.connect import open_datastore
from ipamgc.datastore.kubernetes import V1
from ipamgc.datastore.protocol import OPTIONAL_KINDS, Datastore
from ipamgc.dumps.coverage import RECEIPT
from ipamgc.dumps.objects import FIELDS, SYMPTOM_FIELDS, Fields, only
from ipamgc.errors import RequestError, SetupError
from ipamgc.kube.client import Client, read_config
from ipamgc.kube.resources import EVENTS, Resource
from ipamgc.timing import Progress, wall_clock

_CONFIG_FIELDS: Fields = {"metadata": {"name": None}, "spec": None, "status": None}
_SERVICES = Resource("", "v1", "services", "Service", namespaced=True)
# Anyone who can create a pod can cause Events, so only this many are read.
_PAGES, _PAGE_ITEMS = 10, 500


async def write_dump(
    client: Client, write: Callable[[bytes], object], progress: Progress
) -> list[str]:
    """Returns warnings. The List is closed last, so output that stops early is never valid JSON."""
    counts: dict[ObjectKind, int] = {}
    warnings: list[str] = []
    saved_at = format_rfc3339(wall_clock())
    async with open_datastore(client) as store:
        if problem := store.problem or usability.HOST_LOCAL * store.installation.host_local:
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
    async for body in symptom_bodies(client, store, warnings, events=True):
        yield _item(SYMPTOM_FIELDS[body["kind"]], body)
    try:
        if config := await read_config(client):
            yield _item(_CONFIG_FIELDS, config)
    except RequestError as error:
        warnings.append(f"The dump has no IPAMGCConfig, which could not be read: {error}")


async def symptom_bodies(
    client: Client, store: Datastore, notes: list[str], *, events: bool
) -> AsyncIterator[dict[str, Any]]:
    """What `Symptoms` takes in. What cannot be read is left out, with a note."""
    lists = [
        (_SERVICES, "spec.type=LoadBalancer"),
        (_SERVICES, "metadata.namespace=default,metadata.name=kubernetes"),
    ]
    for resource, selector in [*lists, *[(EVENTS, f"reason={SANDBOX_FAILED}")] * events]:
        query: dict[str, str | int] = {"fieldSelector": selector, "limit": _PAGE_ITEMS}
        note = f"Only the first {_PAGES * _PAGE_ITEMS:,} {resource.kind}s were read."
        try:
            for _ in range(_PAGES):
                page = await client.json("list", resource.collection(), query=query)
                for item in page.get("items") or ():
                    yield {**item, "apiVersion": "v1", "kind": resource.kind}
                if not (token := page["metadata"].get("continue")):
                    note = ""
                    break
                query["continue"] = token
        except RequestError as error:
            why = f"you may not list {resource.plural}" if error.is_denied else error
            note = f"{resource.kind}s were not read: {why}."
        notes += [note] if note and note not in notes else []
    named = {"metadata": {"name": "default"}}
    if cidrs := store.installation.service_cidrs:
        yield {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "ServiceCIDR",
            **named,
            "spec": {"cidrs": cidrs},
        }
    with suppress(RequestError):
        # calico-kube-controllers creates it as it starts, so with none, none of them runs.
        controllers = {"controllers": (await store.controllers_config() or {}).get("controllers")}
        yield {
            "apiVersion": V1.resources[ObjectKind.POOL].api_version,
            "kind": "KubeControllersConfiguration",
            **named,
            "spec": controllers,
        }


def _item(fields: Fields, body: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": body["apiVersion"], "kind": body["kind"], **only(fields, body)}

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
from ipamgc.kube.client import Body, Client, read_config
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
    saved_at, separator = format_rfc3339(wall_clock()), b"\n"

    def save(fields: Fields, body: Body) -> None:
        nonlocal separator
        item = {"apiVersion": body["apiVersion"], "kind": body["kind"], **only(fields, body)}
        write(separator + msgspec.json.encode(item))
        separator = b",\n"

    async with open_datastore(client) as store:
        if problem := store.problem or usability.HOST_LOCAL * store.installation.host_local:
            raise SetupError(problem)
        write(b'{"apiVersion":"v1","kind":"List","items":[')
        for kind in store.kinds:
            counts[kind] = 0
            try:
                async for body in store.bodies(kind):
                    counts[kind] += 1
                    progress(kind.value, counts[kind])
                    save(FIELDS[kind], body)
            except RequestError as error:
                if counts.pop(kind) or not (kind in OPTIONAL_KINDS and error.is_denied):
                    raise
                warnings.append(f"The dump has no {kind.value}, since you may not list them")
        async for body in symptom_bodies(client, store, warnings, events=True):
            save(SYMPTOM_FIELDS[body["kind"]], body)
    try:
        if config := await read_config(client):
            save(_CONFIG_FIELDS, config)
    except RequestError as error:
        warnings.append(f"The dump has no IPAMGCConfig, which could not be read: {error}")
    receipt = {RECEIPT: {"version": __version__, "savedAt": saved_at, "objects": counts}}
    write(b"\n]," + msgspec.json.encode(receipt).removeprefix(b"{") + b"\n")
    return warnings


async def symptom_bodies(
    client: Client, store: Datastore, notes: list[str], *, events: bool
) -> AsyncIterator[Body]:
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
    if cidrs := store.installation.service_cidrs:
        yield _default("networking.k8s.io/v1", "ServiceCIDR", cidrs=cidrs)
    with suppress(RequestError):
        # calico-kube-controllers creates it as it starts, so with none, none of them runs.
        controllers = (await store.controllers_config() or {}).get("controllers")
        resource = V1.controllers_config
        yield _default(resource.api_version, resource.kind, controllers=controllers)


def _default(version: str, kind: str, **spec: Any) -> Body:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "default"}, "spec": spec}

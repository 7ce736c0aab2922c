"""One decoder for each kind. An object that will not decode is marked unreadable."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
from google.protobuf.message import DecodeError

from ipamgc.core import model
from ipamgc.core.model import ObjectKind
from ipamgc.datastore.decoders import ipam, nodes, pods
from ipamgc.datastore.decoders.ipam import Object
from ipamgc.datastore.decoders.metadata import required, salvage_addresses
from ipamgc.kube.wire import Raw
from ipamgc.protobuf import declare, message_like

R = TypeVar("R", bound=model.Record)

READ_ANNOTATIONS = pods.ANNOTATIONS | nodes.ANNOTATIONS
_PB = declare(
    "names",
    Name={"name": (1, "string"), "namespace": (3, "string")},
    Named={"metadata": (1, "Name")},
)


@dataclass
class Codec(Generic[R]):
    """Raises ValueError only for an object that has no name."""

    shape: Any
    build: Callable[[Any], R]
    unreadable: Callable[[str, str, dict[str, Any]], R]
    has_protobuf: bool = False

    def __post_init__(self) -> None:
        self._decode = msgspec.json.Decoder(self.shape).decode
        self._message: Any = self.has_protobuf and message_like(self.shape)

    def from_json(self, raw: Raw) -> R:
        try:
            return self.build(self._decode(raw))
        except (ValueError, RecursionError):
            text = bytes(raw).decode(errors="replace")
        try:
            return self.from_body(msgspec.json.decode(text))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def from_body(self, body: Any) -> R:
        try:
            return self.build(msgspec.convert(body, self.shape))
        except (ValueError, OverflowError) as error:
            metadata = body.get("metadata") if isinstance(body, dict) else None
            name = metadata.get("name") if isinstance(metadata, dict) else None
            return self.unreadable(required(name), str(error), body)

    def from_protobuf(self, raw: Raw) -> R:
        try:
            return self.build(self._message.FromString(raw))
        except DecodeError as error:
            why = str(error)
        try:
            meta = _PB["Named"].FromString(raw).metadata
        except DecodeError:
            raise ValueError(why) from None
        legible = re.sub(rb"[^ -~]", b" ", bytes(raw)).decode()
        metadata = {"namespace": meta.namespace, "rest": legible}
        return self.unreadable(required(meta.name), why, {"metadata": metadata})


def _unreadable_pod(name: str, why: str, body: dict[str, Any]) -> model.Pod:
    key = f"{body['metadata'].get('namespace') or 'default'}/{name}"
    # Apart, so that too many addresses in the annotations do not void those of the status.
    claims = {a for part in body.values() for a in salvage_addresses(repr(part))}
    return model.Pod(key, why, claims=tuple(sorted(claims)))


def _unreadable_node(name: str, why: str, body: dict[str, Any]) -> model.Node:
    return model.Node(name, why, claims=salvage_addresses(repr(body["metadata"])))


def _unreadable_block(name: str, why: str, body: dict[str, Any]) -> model.Block:
    cidr, handles = "", []
    with suppress(TypeError, KeyError):
        cidr = str(body["spec"]["cidr"])
        attributes = [entry for entry in body["spec"]["attributes"] if isinstance(entry, dict)]
        handles = [str(entry.get("handle_id", "")).partition("\r")[0] for entry in attributes]
        if not body["spec"].get("exactHandles"):
            handles = [handle.lower() for handle in handles]
    problem = f"it will not decode: {why}"
    return model.Block(name, why, cidr=cidr, problem=problem, loose_handles=tuple(handles))


def _plain(record: Callable[[str, str], R]) -> Callable[[str, str, dict[str, Any]], R]:
    return lambda name, why, body: record(name, why)


CODECS: dict[ObjectKind, Codec[Any]] = {
    ObjectKind.INFO: Codec(Object[ipam.InfoSpec], ipam.info, _plain(model.ClusterInfo)),
    ObjectKind.IPAM_CONFIG: Codec(Object[ipam.ConfigSpec], ipam.config, _plain(model.IpamConfig)),
    ObjectKind.POOL: Codec(ipam.PoolObject, ipam.pool, _plain(model.Pool)),
    ObjectKind.RESERVATION: Codec(
        Object[ipam.ReservationSpec], ipam.reservation, _plain(model.Reservation)
    ),
    ObjectKind.AFFINITY: Codec(Object[ipam.AffinitySpec], ipam.affinity, _plain(model.Affinity)),
    ObjectKind.HANDLE: Codec(Object[ipam.HandleSpec], ipam.handle, _plain(model.Handle)),
    ObjectKind.BLOCK: Codec(Object[ipam.BlockSpec], ipam.block, _unreadable_block),
    ObjectKind.NAMESPACE: Codec(
        nodes.NamespaceObject, nodes.namespace, _plain(model.Namespace), has_protobuf=True
    ),
    ObjectKind.NODE: Codec(nodes.NodeObject, nodes.node, _unreadable_node, has_protobuf=True),
    ObjectKind.POD: Codec(pods.PodObject, pods.pod, _unreadable_pod, has_protobuf=True),
}
POD_WITHOUT_ENDPOINT: Codec[model.Pod] = replace(
    CODECS[ObjectKind.POD], build=partial(pods.pod, endpoint_in_etcd=True)
)

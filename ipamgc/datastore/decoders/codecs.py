"""One decoder for each kind. An object that will not decode is marked unreadable."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from ipamgc.core import model
from ipamgc.core.model import ObjectKind
from ipamgc.datastore.decoders import ipam, nodes, pods
from ipamgc.datastore.decoders.metadata import salvage_addresses
from ipamgc.datastore.decoders.pods import PodJson
from ipamgc.kube.wire import Raw

R = TypeVar("R", bound=model.Record)

READ_ANNOTATIONS = pods.ANNOTATIONS | nodes.ANNOTATIONS


class Codec(Generic[R]):
    """Raises ValueError only for an object that has no name."""

    def __init__(
        self,
        shape: Any,
        build: Callable[[Any], R],
        unreadable: Callable[[str, str, dict[str, Any]], R],
        from_protobuf: Callable[[Raw], R] | None = None,
    ) -> None:
        self.from_protobuf = from_protobuf
        self.shape, self._build, self._unreadable = shape, build, unreadable
        self._decode = msgspec.json.Decoder(shape).decode

    def from_json(self, raw: Raw) -> R:
        try:
            return self._build(self._decode(raw))
        except (ValueError, RecursionError):
            text = bytes(raw).decode(errors="replace")
        try:
            return self.from_body(msgspec.json.decode(text))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def from_body(self, body: Any) -> R:
        try:
            return self._build(msgspec.convert(body, self.shape))
        except (ValueError, OverflowError) as error:
            metadata = body.get("metadata") if isinstance(body, dict) else None
            name = metadata.get("name") if isinstance(metadata, dict) else None
            if not name or not isinstance(name, str):
                raise ValueError("metadata.name is missing") from None
            return self._unreadable(name, str(error), body)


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


POD = Codec(PodJson, pods.pod_from_json, _unreadable_pod, pods.pod_from_protobuf)
POD_WITHOUT_ENDPOINT = Codec(
    PodJson,
    partial(pods.pod_from_json, endpoint_in_etcd=True),
    _unreadable_pod,
    partial(pods.pod_from_protobuf, endpoint_in_etcd=True),
)
NODE = Codec(nodes.NodeJson, nodes.node_from_json, _unreadable_node, nodes.node_from_protobuf)
NAMESPACE = Codec(
    nodes.NamespaceJson,
    nodes.namespace_from_json,
    _plain(model.Namespace),
    nodes.namespace_from_protobuf,
)
BLOCK = Codec(ipam.Object[ipam.BlockSpec], ipam.block, _unreadable_block)
HANDLE = Codec(ipam.Object[ipam.HandleSpec], ipam.handle, _plain(model.Handle))
AFFINITY = Codec(ipam.Object[ipam.AffinitySpec], ipam.affinity, _plain(model.Affinity))
POOL = Codec(ipam.PoolObject, ipam.pool, _plain(model.Pool))
RESERVATION = Codec(ipam.Object[ipam.ReservationSpec], ipam.reservation, _plain(model.Reservation))
IPAM_CONFIG = Codec(ipam.Object[ipam.IpamConfigSpec], ipam.ipam_config, _plain(model.IpamConfig))
INFO = Codec(ipam.Object[ipam.InfoSpec], ipam.info, _plain(model.ClusterInfo))

CODECS: dict[ObjectKind, Codec[Any]] = {
    ObjectKind.INFO: INFO,
    ObjectKind.IPAM_CONFIG: IPAM_CONFIG,
    ObjectKind.POOL: POOL,
    ObjectKind.RESERVATION: RESERVATION,
    ObjectKind.AFFINITY: AFFINITY,
    ObjectKind.HANDLE: HANDLE,
    ObjectKind.BLOCK: BLOCK,
    ObjectKind.NAMESPACE: NAMESPACE,
    ObjectKind.NODE: NODE,
    ObjectKind.POD: POD,
}

"""Calico's own Nodes, here called hosts, merged with the Kubernetes Nodes that they refer to."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ipamgc.core.model import Labels, Node
from ipamgc.datastore.decoders.nodes import (
    CALICO_LABELS,
    FOREIGN,
    UNREGISTERED,
    with_calico_annotations,
)
from ipamgc.datastore.etcd import keys
from ipamgc.datastore.etcd.wire import Entry, EtcdError, Fault
from ipamgc.kube.lists import Sink
from ipamgc.telemetry.logs import log

# Where a Calico Node's spec has what the Kubernetes datastore keeps in each annotation.
_FIELDS = {
    "projectcalico.org/IPv4Address": ("bgp", "ipv4Address"),
    "projectcalico.org/IPv6Address": ("bgp", "ipv6Address"),
    "projectcalico.org/IPv4IPIPTunnelAddr": ("bgp", "ipv4IPIPTunnelAddr"),
    "projectcalico.org/IPv4VXLANTunnelAddr": ("", "ipv4VXLANTunnelAddr"),
    "projectcalico.org/IPv6VXLANTunnelAddr": ("", "ipv6VXLANTunnelAddr"),
    "projectcalico.org/IPv4WireguardInterfaceAddr": ("wireguard", "interfaceIPv4Address"),
    "projectcalico.org/IPv6WireguardInterfaceAddr": ("wireguard", "interfaceIPv6Address"),
}


class Host(Struct, frozen=True, gc=False):
    name: str
    # The Kubernetes Node that it refers to, if it does.
    ref: str = ""
    annotations: tuple[tuple[str, str], ...] = ()
    labels: Labels = Labels()
    unreadable: str = ""

    @property
    def node(self) -> str:
        return self.ref or self.name


def decode_host(entry: Entry) -> Host:
    name = sys.intern(entry.key.removeprefix(keys.NODES))
    try:
        body = msgspec.json.decode(entry.value)
        spec, annotations = body.get("spec", {}), []
        for annotation, (section, field) in _FIELDS.items():
            if text := ((spec.get(section) or {}) if section else spec).get(field):
                annotations.append((annotation, msgspec.convert(text, str)))
        refs = msgspec.convert(spec.get("orchRefs") or [], list[dict[str, str]])
        labels = msgspec.convert(body["metadata"].get("labels") or {}, dict[str, str])
    except (ValueError, RecursionError, AttributeError, KeyError) as error:
        return Host(name, unreadable=str(error))
    ref = next((ref.get("nodeName", "") for ref in refs if ref.get("orchestrator") == "k8s"), "")
    return Host(name, ref, tuple(annotations), Labels.of(labels))


# Told of a host's name, and of the node that it went by before and goes by now.
Listener = Callable[[str, str, str], None]


class Hosts:
    """A sink for Calico's Nodes. A list takes effect only once it is whole."""

    def __init__(self) -> None:
        self.by_name: dict[str, Host] = {}
        self.by_node: dict[str, tuple[Host, ...]] = {}
        self.listeners: list[Listener] = []
        self._listed: dict[str, Host] = {}

    def node_of(self, name: str) -> str:
        """A host with no Calico Node keeps its name: it is gone unless a Node has that name."""
        host = self.by_name.get(name)
        return host.node if host else name

    def names_of(self, node: str) -> list[str]:
        """Every name of Calico's that `node_of` turns into this one."""
        own = [] if node in self.by_name else [node]
        return [*(host.name for host in self.by_node.get(node, ())), *own]

    def name_of(self, node: str) -> str:
        """The name to write for a node."""
        hosts = self.by_node.get(node, ())
        if len(hosts) > 1 or (not hosts and node in self.by_name):
            raise EtcdError(f"cannot tell which Calico Node is node {node}", Fault.REFUSED)
        return hosts[0].name if hosts else node

    def refer_to_any(self, nodes: Iterable[str]) -> bool:
        return any(host.ref for node in nodes for host in self.by_node.get(node, ()))

    def begin_generation(self) -> None:
        self._listed = {}

    def put_all(self, records: Sequence[Entry]) -> None:
        self._listed.update((host.name, host) for host in map(decode_host, records))

    def sweep(self) -> Iterable[object]:
        listed, self._listed = self._listed, {}
        for name in self.by_name.keys() | listed.keys():
            self._set(name, listed.get(name))
        return ()

    def put(self, record: Entry) -> None:
        host = decode_host(record)
        self._set(host.name, host)

    def discard(self, record: Entry) -> None:
        self._set(record.key.removeprefix(keys.NODES), None)

    def _set(self, name: str, new: Host | None) -> None:
        old, before = self.by_name.get(name), self.node_of(name)
        if old == new:
            return
        if old:
            del self.by_name[name]
            if others := tuple(host for host in self.by_node.pop(old.node) if host is not old):
                self.by_node[old.node] = others
        if new:
            self.by_name[name] = new
            self.by_node[new.node] = (*self.by_node.get(new.node, ()), new)
        for listener in self.listeners:
            listener(name, before, self.node_of(name))


OUTSIDE = "its Calico Node refers to no Kubernetes Node"
ABSENT = "its Calico Node refers to a Node that was deleted, or is another cluster's"
SHARED = "several Calico Nodes go by its name"
CHANGED = "its Calico Node has just changed"
_MOST_NAMED = 5
# The rules read these two from the Kubernetes Node. Pools select by the Calico Node's labels.
_OWN_LABELS = ("kubernetes.io/os", "projectcalico.org/node-network-during-migration")


def _why_foreign(hosts: Sequence[Host], *, exists: bool) -> str:
    if unreadable := next((host.unreadable for host in hosts if host.unreadable), ""):
        return f"its Calico Node will not decode: {unreadable}"
    if len(hosts) > 1:
        return SHARED
    if hosts and not hosts[0].ref:
        return OUTSIDE
    return "" if exists else ABSENT


def _annotations(hosts: Sequence[Host], *, exists: bool) -> dict[str, str]:
    """What the Node would carry on the Kubernetes datastore, and our own two."""
    annotations: dict[str, str] = {} if hosts else {UNREGISTERED: "true"}
    for key, text in (pair for host in hosts for pair in host.annotations):
        annotations[key] = f"{annotations[key]},{text}" if key in annotations else text
    if foreign := _why_foreign(hosts, exists=exists):
        annotations[FOREIGN] = foreign
    return annotations


def merged(name: str, node: Node | None, hosts: Sequence[Host]) -> Node | None:
    """A node is gone only when neither Kubernetes nor Calico has it."""
    if node is None and not hosts:
        return None
    node = with_calico_annotations(node or Node(name), _annotations(hosts, exists=bool(node)))
    return replace(node, labels=hosts[0].labels) if hosts else node


def merged_body(name: str, body: dict[str, Any] | None, hosts: Sequence[Host]) -> dict[str, Any]:
    """A Node that decodes as `merged` would have it."""
    calicos = _annotations(hosts, exists=body is not None)
    body = body or {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}
    metadata, replaced = body["metadata"], (*_FIELDS, FOREIGN, UNREGISTERED)
    kept = {k: v for k, v in (metadata.get("annotations") or {}).items() if k not in replaced}
    metadata["annotations"] = kept | calicos
    if hosts:
        metadata["annotations"].pop(CALICO_LABELS, None)
        own = {k: v for k, v in (metadata.get("labels") or {}).items() if k in _OWN_LABELS}
        metadata["labels"] = hosts[0].labels.as_dict() | own
    return body


class NodeJoin:
    """A sink for Kubernetes' Nodes, which passes them on merged."""

    def __init__(self, hosts: Hosts, sink: Sink[Node]) -> None:
        self._hosts, self._sink = hosts, sink
        # None until a list is whole: before that, every host's Node would look absent.
        self.nodes: dict[str, Node] | None = None
        self._listed: dict[str, Node] = {}

    def begin_generation(self) -> None:
        self._listed = {}

    def put_all(self, records: Sequence[Node]) -> None:
        self._listed.update((node.name, node) for node in records)

    def sweep(self) -> Iterator[object]:
        is_first, self.nodes, self._listed = self.nodes is None, self._listed, {}
        self._sink.begin_generation()
        all_nodes = map(self._pass_on, sorted(self.nodes.keys() | self._hosts.by_node.keys()))
        odd = [node.name for node in all_nodes if node and node.foreign not in ("", OUTSIDE)]
        if odd and is_first:
            log.warning(
                "leaving alone what belongs to Calico Nodes with no Kubernetes Node of their own",
                count=len(odd),
                nodes=odd[:_MOST_NAMED],
            )
        yield from self._sink.sweep()

    def put(self, record: Node) -> None:
        assert self.nodes is not None
        self.nodes[record.name] = record
        self._pass_on(record.name)

    def discard(self, record: Node) -> None:
        assert self.nodes is not None
        self.nodes.pop(record.name, None)
        self._pass_on(record.name)

    def host_changed(self, name: str, before: str, after: str) -> None:
        if self.nodes is not None:
            for node in {before, after}:
                self._pass_on(node)

    def _pass_on(self, name: str) -> Node | None:
        assert self.nodes is not None
        node = merged(name, self.nodes.get(name), self._hosts.by_node.get(name, ()))
        self._sink.put(node) if node else self._sink.discard(Node(name))
        return node

"""Calico's own Nodes, here called hosts, merged with the Kubernetes Nodes that they refer to."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from ipamgc.core.model import Labels, Node, ObjectKind, Record
from ipamgc.datastore.decoders.nodes import (
    CALICO_LABELS,
    FOREIGN,
    UNREGISTERED,
    with_calico_annotations,
)
from ipamgc.datastore.etcd import keys
from ipamgc.datastore.etcd.wire import Entry, EtcdError, Fault
from ipamgc.tables import PlainTable, Table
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


class Host(Record, frozen=True):
    # The Kubernetes Node that it refers to, if it does.
    ref: str = ""
    annotations: tuple[tuple[str, str], ...] = ()
    labels: Labels = Labels()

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
    return Host(name, "", ref, tuple(annotations), Labels.of(labels))


# Told of a host's name, and of the node that it went by before and goes by now.
Listener = Callable[[str, str, str], None]


class Hosts(PlainTable[Host]):
    """By Calico's name for each, and with `find` by the node that it goes by."""

    def __init__(self) -> None:
        super().__init__("Calico Nodes", self._tell, lambda host: [host.node])
        self.listeners: list[Listener] = []

    def _tell(self, old: Host | None, new: Host | None) -> None:
        host = new or old
        assert host
        for listener in self.listeners:
            listener(host.name, old.node if old else host.name, self.node_of(host.name))

    @property
    def nodes(self) -> set[str]:
        return {host.node for host in self.records.values()}

    def node_of(self, name: str) -> str:
        """A host with no Calico Node keeps its name: it is gone unless a Node has that name."""
        host = self.get(name)
        return host.node if host else name

    def names_of(self, node: str) -> list[str]:
        """Every name of Calico's that `node_of` turns into this one."""
        own = [] if node in self.records else [node]
        return [*(host.name for host in self.find(node)), *own]

    def name_of(self, node: str) -> str:
        """The name to write for a node."""
        hosts = self.find(node)
        if len(hosts) > 1 or (not hosts and node in self.records):
            raise EtcdError(f"cannot tell which Calico Node is node {node}", Fault.REFUSED)
        return hosts[0].name if hosts else node

    def refer_to_any(self, nodes: Iterable[str]) -> bool:
        return any(host.ref for node in nodes for host in self.find(node))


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


class NodeJoin(PlainTable[Node]):
    """Kubernetes' Nodes, which it passes on merged."""

    def __init__(self, hosts: Hosts, sink: Table[Node]) -> None:
        super().__init__(ObjectKind.NODE, lambda *both: self._pass_on(n.name for n in both if n))
        self._hosts, self._sink = hosts, sink
        # Until a list is whole, every host's Node would look absent.
        self.is_whole = False

    def sweep(self) -> Iterator[str]:
        yield from super().sweep()
        is_first, self.is_whole = not self.is_whole, True
        self._sink.begin_generation()
        nodes = [*filter(None, map(self._merged, sorted(self.records.keys() | self._hosts.nodes)))]
        self._sink.put_all(nodes)
        odd = [node.name for node in nodes if node.foreign not in ("", OUTSIDE)]
        if odd and is_first:
            event = (
                "leaving alone what belongs to Calico Nodes with no Kubernetes Node of their own"
            )
            log.warning(event, count=len(odd), nodes=odd[:_MOST_NAMED])
        yield from self._sink.sweep()

    def host_changed(self, name: str, before: str, after: str) -> None:
        self._pass_on({before, after})

    def _merged(self, name: str) -> Node | None:
        return merged(name, self.get(name), self._hosts.find(name))

    def _pass_on(self, names: Iterable[str]) -> None:
        for name in names if self.is_whole else ():
            self._sink.put_or_remove(name, self._merged(name))

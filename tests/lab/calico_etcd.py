"""Calico's etcd datastore in the lab, behind the same `Api` as the Kubernetes one.

A test goes on speaking of CRDs and annotations. Here they become what Calico would have written:
keys in etcd, a WorkloadEndpoint for a pod, and for a Node a Calico Node of another name.
"""

import copy
import json
import re

from tests.lab import world
from tests.lab.api import CALICO_KINDS, V1, Api, ApiFailure, key_of, plural

IPAM, RESOURCES = "/calico/ipam/v2/", "/calico/resources/v3/projectcalico.org/"
PREFIXES = {
    **{kind: f"{RESOURCES}{plural(kind)}/" for kind in (*CALICO_KINDS, "Node", "WorkloadEndpoint")},
    "IPAMBlock": f"{IPAM}assignment/",
    "IPAMHandle": f"{IPAM}handle/",
    "BlockAffinity": f"{IPAM}host/",
    "IPAMConfig": f"{IPAM}config",
}
_DOMAIN = ".lab-host"
_CNI = [world.ANNOTATION + name for name in ("podIP", "podIPs", "containerID")]
_NODE_FIELDS = {
    "projectcalico.org/IPv4Address": ("bgp", "ipv4Address"),
    "projectcalico.org/IPv6Address": ("bgp", "ipv6Address"),
    "projectcalico.org/IPv4IPIPTunnelAddr": ("bgp", "ipv4IPIPTunnelAddr"),
    "projectcalico.org/IPv4VXLANTunnelAddr": ("ipv4VXLANTunnelAddr",),
    "projectcalico.org/IPv6VXLANTunnelAddr": ("ipv6VXLANTunnelAddr",),
    "projectcalico.org/IPv4WireguardInterfaceAddr": ("wireguard", "interfaceIPv4Address"),
    "projectcalico.org/IPv6WireguardInterfaceAddr": ("wireguard", "interfaceIPv6Address"),
}
_SNAKE_CASE = {
    "strictAffinity": "strict_affinity",
    "autoAllocateBlocks": "auto_allocate_blocks",
    "affinityClaimTime": "affinity_claim_time",
}
_CAMEL_CASE = {snake: camel for camel, snake in _SNAKE_CASE.items()}


def host_of(node):
    return node + _DOMAIN


def node_of(host):
    """A Kubernetes name that was written untranslated does not come back as itself."""
    return host.removesuffix(_DOMAIN) if host.endswith(_DOMAIN) else f"{host}.untranslated"


def _handle(handle_id, rename):
    return re.sub("(?<=-tunnel-addr-).+", lambda found: rename(found[0]), handle_id)


def _renamed_block(spec, rename):
    spec = copy.deepcopy(spec)
    if (spec.get("affinity") or "").startswith("host:"):
        spec["affinity"] = "host:" + rename(spec["affinity"][5:])
    for attribute in spec.get("attributes") or ():
        if attribute.get("handle_id"):
            attribute["handle_id"] = _handle(attribute["handle_id"], rename)
        if (attribute.get("secondary") or {}).get("node"):
            attribute["secondary"]["node"] = rename(attribute["secondary"]["node"])
    return spec


def _place(cidr):
    return f"ipv{6 if ':' in cidr else 4}/block/{cidr.replace('/', '-')}"


def _resource(kind, metadata, spec):
    name = metadata["name"]
    uid = re.sub("(.{8})(.{4})(.{4})(.{4})(.{12}).*", r"\1-\2-\3-\4-\5", world.sandbox(name))
    stamps = {"uid": uid, "creationTimestamp": world.rfc3339()}
    value = {"kind": kind, "apiVersion": "projectcalico.org/v3", "metadata": stamps | metadata}
    return PREFIXES[kind] + key_of(value), value | {"spec": spec}


def entry(body):
    """The key and value of an object that was written as a CRD."""
    kind, spec = body["kind"], body["spec"]
    if kind == "IPAMBlock":
        value = {_SNAKE_CASE.get(k, k): v for k, v in _renamed_block(spec, host_of).items()}
        value.pop("strict_affinity", None)
        return PREFIXES[kind] + _place(spec["cidr"]), {"affinity": None} | value
    if kind == "IPAMHandle":
        value = {key: value for key, value in spec.items() if key != "handleID"}
        return PREFIXES[kind] + _handle(spec["handleID"], host_of), value
    if kind == "BlockAffinity":
        virtual = spec.get("type") == "virtual"
        owner = f"virtual/{spec['node']}" if virtual else f"host/{host_of(spec['node'])}"
        value = {"state": spec["state"], "deleted": spec["deleted"] in (True, "true")}
        return f"{IPAM}{owner}/{_place(spec['cidr'])}", value
    if kind == "IPAMConfig":
        return PREFIXES[kind], {_SNAKE_CASE.get(k, k): v for k, v in spec.items() if v}
    if "clusterType" in spec:
        spec = spec | {"clusterType": spec["clusterType"].replace(",kdd", "")}
    return _resource(kind, {"name": body["metadata"]["name"]}, spec)


def _body(kind, key, text, revision):
    value, name = json.loads(text or "{}"), key.removeprefix(PREFIXES[kind])
    if kind == "IPAMBlock":
        spec = {_CAMEL_CASE.get(k, k): v for k, v in _renamed_block(value, node_of).items()}
        name, spec["attributes"] = world.name_of(spec["cidr"]), spec.get("attributes") or []
    elif kind == "IPAMHandle":
        spec = value | {"handleID": _handle(name, node_of)}
        name = spec["handleID"].lower()
    elif kind == "BlockAffinity":
        kind_of_owner, owner, _, _, place = key.removeprefix(IPAM).split("/")
        node = node_of(owner) if kind_of_owner == "host" else owner
        spec = value | {"type": kind_of_owner, "node": node, "cidr": place.replace("-", "/")}
        name = f"{node}-{world.name_of(place)}"
    elif kind == "IPAMConfig":
        name, spec = "default", {_CAMEL_CASE.get(k, k): v for k, v in value.items()}
    else:
        spec = value["spec"]
    metadata = {"name": name, "uid": key, "resourceVersion": revision}
    return {"apiVersion": V1, "kind": kind, "metadata": metadata, "spec": spec}


def calico_node(name, ref=None, labels=None, **spec):
    refs = {"orchRefs": [{"nodeName": ref, "orchestrator": "k8s"}]} if ref else {}
    return _resource("Node", {"name": name, "labels": labels or {}}, refs | spec)


def endpoint(key, host, cidrs, container_id, **metadata):
    namespace, pod = key.split("/")
    name = "-".join(part.replace("-", "--") for part in (host, "k8s", pod, "eth0"))
    spec = {
        "orchestrator": "k8s",
        "node": host,
        "containerID": container_id,
        "pod": pod,
        "endpoint": "eth0",
        "ipNetworks": cidrs,
        "profiles": [f"kns.{namespace}", f"ksa.{namespace}.default"],
        "interfaceName": "cali" + world.sandbox(key)[:11],
    }
    labels = {"projectcalico.org/namespace": namespace, "projectcalico.org/orchestrator": "k8s"}
    metadata = {"name": name, "namespace": namespace, "labels": labels, **metadata}
    return _resource("WorkloadEndpoint", metadata, spec)


def _endpoint_of(key, node, annotations):
    cidrs = annotations.get(_CNI[1]) or annotations.get(_CNI[0]) or ""
    place, value = endpoint(key, host_of(node), cidrs.split(","), annotations.get(_CNI[2], ""))
    return place, value if cidrs else None


def _calico_node_of(body):
    metadata, spec = body["metadata"], {}
    for annotation, (*parents, field) in _NODE_FIELDS.items():
        if address := (metadata.get("annotations") or {}).get(annotation):
            (spec.setdefault(parents[0], {}) if parents else spec)[field] = address
    return calico_node(host_of(metadata["name"]), metadata["name"], metadata.get("labels"), **spec)


def _without(body, keys):
    annotations = (body["metadata"].get("annotations") or {}).items()
    kept = {key: value for key, value in annotations if key not in keys}
    return body | {"metadata": body["metadata"] | {"annotations": kept}}


def split(body):
    """What of an object goes to the API server, if anything, and its entries in Calico's etcd."""
    kind, annotations = body["kind"], body["metadata"].get("annotations") or {}
    if kind in CALICO_KINDS:
        return None, [entry(body)]
    if kind == "Node":
        return _without(body, _NODE_FIELDS), [_calico_node_of(body)]
    if kind == "Pod" and annotations.keys() & _CNI and body["spec"].get("nodeName"):
        found = _endpoint_of(key_of(body), body["spec"]["nodeName"], annotations)
        return _without(body, _CNI), [found]
    return body, []


def as_text(entries):
    """For `Etcd.write`."""
    compact = json.JSONEncoder(separators=(",", ":")).encode
    return [(key, compact(value) if isinstance(value, dict) else value) for key, value in entries]


class EtcdApi(Api):
    """A deleted Node's Calico Node goes with it. A deleted pod's endpoint stays until its DEL."""

    def __init__(self, url, ca, token, etcd):
        super().__init__(url, ca, token)
        self._etcd = etcd

    def list(self, kind, **query):
        if kind not in CALICO_KINDS:
            return super().list(kind, **query)
        prefixes = [PREFIXES[kind], *[f"{IPAM}virtual/"] * (kind == "BlockAffinity")]
        return [_body(kind, *found) for prefix in prefixes for found in self._etcd.under(prefix)]

    def get(self, kind, key):
        if kind == "IPAMHandle" and (found := self._etcd.under(PREFIXES[kind] + key, only=True)):
            return _body(kind, *found[0])
        if kind in CALICO_KINDS:
            return next((body for body in self.list(kind) if key_of(body) == key), None)
        body = super().get(kind, key)
        if kind == "Pod" and body and (node := body["spec"].get("nodeName")):
            for _, text, _ in self._etcd.under(_endpoint_of(key, node, {})[0], only=True):
                spec = json.loads(text)["spec"]
                ips = [cidr.partition("/")[0] for cidr in spec.get("ipNetworks", ())]
                annotations = body["metadata"].setdefault("annotations", {})
                annotations |= world.cni_annotations(ips, spec["containerID"])
        return body

    def _store(self, body, revision):
        ((key, text),) = as_text([entry(body)])
        if not (written := self._etcd.swap(key, text, revision)):
            raise ApiFailure(409, key)
        return _body(body["kind"], key, text, written)

    def create(self, body, **query):
        if body["kind"] in CALICO_KINDS:
            return self._store(body, 0)
        rest, entries = split(body)
        created = super().create(rest, **query)
        self._etcd.write(as_text(entries))
        return created

    def update(self, body):
        if body["kind"] in CALICO_KINDS:
            return self._store(body, body["metadata"]["resourceVersion"])
        rest, entries = split(body)
        self._etcd.write(as_text(entries))
        return super().update(rest)

    def patch(self, kind, key, patch, subresource=""):
        if kind in CALICO_KINDS:
            body = self.get(kind, key)
            return self.update(body | {"spec": body["spec"] | patch["spec"]})
        annotations = patch.get("metadata", {}).get("annotations") or {}
        if kind == "Pod" and annotations.keys() & _CNI:
            pod = super().patch(kind, key, _without(patch, _CNI), subresource)
            self._etcd.write(as_text([_endpoint_of(key, pod["spec"]["nodeName"], annotations)]))
            return pod
        patched = super().patch(kind, key, patch, subresource)
        if kind == "Node" and "metadata" in patch:
            self._etcd.write(as_text([_calico_node_of(patched)]))
        return patched

    def delete(self, kind, key, **options):
        if kind in CALICO_KINDS:
            body = self.get(kind, key)
            # A tombstone's deletion must spare an object that has been made anew since.
            if body and ("preconditions" not in options or body["spec"].get("deleted")):
                self._etcd.swap(body["metadata"]["uid"], None, body["metadata"]["resourceVersion"])
            return
        super().delete(kind, key, **options)
        if kind == "Node":
            self._etcd.write([(PREFIXES[kind] + host_of(key), None)])

"""Builds a cluster's objects in memory, for a dump, a cache or the lab."""

import hashlib
import ipaddress
import json
import time
from datetime import UTC, datetime
from functools import lru_cache

from tests.lab.api import V1

ANNOTATION = "cni.projectcalico.org/"
# Calico seeds sequence numbers from Unix nanoseconds, well above 2^53.
SEQUENCE = 1_767_268_800_123_456_789

_network = lru_cache(1024)(ipaddress.ip_network)


def _prefix(address, length):
    host_bits = address.max_prefixlen - length
    return type(address)(int(address) >> host_bits << host_bits), length


def sandbox(seed):
    return hashlib.sha256(seed.encode()).hexdigest()


def pod_handle(seed):
    return f"k8s-pod-network.{sandbox(seed)}"


def name_of(cidr):
    return cidr.translate(str.maketrans(".:/", "---"))


def go_time(age=0.0):
    return datetime.fromtimestamp(time.time() - age, UTC).strftime("%Y-%m-%d %H:%M:%S.%f +0000 UTC")


def rfc3339(age=0.0):
    return datetime.fromtimestamp(time.time() - age, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def calico(kind, name, **spec):
    return {"apiVersion": V1, "kind": kind, "metadata": {"name": name}, "spec": spec}


def node(name, annotations=None, labels=None, *, ready=None):
    metadata = {"name": name, "annotations": annotations or {}, "labels": labels or {}}
    body = {"apiVersion": "v1", "kind": "Node", "metadata": metadata}
    if ready is not None:
        body["status"] = {"conditions": [{"type": "Ready", "status": str(ready)}]}
    return body


def namespace(name, annotations=None, labels=None):
    return node(name, annotations, labels) | {"kind": "Namespace"}


def cni_annotations(ips, container_id):
    cidrs = [f"{ip}/{128 if ':' in ip else 32}" for ip in ips]
    values = {"podIP": cidrs[0], "podIPs": ",".join(cidrs), "containerID": container_id}
    return {ANNOTATION + key: value for key, value in values.items()}


def pod_status(ips, phase="Running"):
    return {
        "phase": phase,
        **({"podIP": ips[0], "podIPs": [{"ip": ip} for ip in ips]} if ips else {}),
    }


def pod(key, on="n1", ips=(), *, phase=None, annotations=None, age=0, **spec):
    namespace, name = key.split("/")
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "annotations": annotations or {},
            "creationTimestamp": rfc3339(age),
        },
        "spec": {
            "containers": [{"name": "app", "image": "registry.example/app:1"}],
            **({"nodeName": on} if on else {}),
            **spec,
        },
        "status": pod_status(ips, phase or ("Running" if ips else "Pending")),
    }


def _status_write(manager, age, fields):
    entry = {"manager": manager, "operation": "Update", "apiVersion": "v1", "subresource": "status"}
    return entry | {"time": rfc3339(age), "fieldsType": "FieldsV1", "fieldsV1": fields}


def sandbox_down(body, age, *, has_run=True, added=None):
    """Makes the pod's status what the kubelet reports of a sandbox that is not up.

    `added` is how long ago, by the API server's clock, Calico last annotated the pod.
    """
    owned = {'k:{"type":"PodReadyToStartContainers"}': {}}
    writes = [_status_write("kubelet", age, {"f:status": {"f:conditions": owned}})]
    if added is not None:
        owned = {"f:metadata": {"f:annotations": {f"f:{ANNOTATION}containerID": {}}}}
        writes.append(_status_write("calico", added, owned))
    body["metadata"]["managedFields"] = writes
    condition = {"type": "PodReadyToStartContainers", "status": "False"}
    container = {"name": "app", "state": {"waiting": {"reason": "ContainerCreating"}}}
    if has_run:
        container |= {"restartCount": 1, "lastState": {"terminated": {"exitCode": 137}}}
    body["status"]["conditions"] = [condition | {"lastTransitionTime": rfc3339(age)}]
    body["status"]["containerStatuses"] = [container]
    return body


def empty_block(cidr, affinity):
    size = _network(cidr).num_addresses
    block = calico(
        "IPAMBlock",
        name_of(cidr),
        cidr=cidr,
        allocations=[None] * size,
        unallocated=list(range(size)),
        attributes=[],
        strictAffinity=False,
        deleted=False,
        sequenceNumber=SEQUENCE,
        sequenceNumberForAllocation={},
    )
    if affinity:
        block["spec"]["affinity"] = affinity
    return block


def affinity(cidr, owner, state="confirmed", deleted="false"):
    name = f"{owner}-{name_of(cidr)}"
    return calico(
        "BlockAffinity", name, cidr=cidr, node=owner, state=state, deleted=deleted, type="host"
    )


def book(spec, ordinal, attribute):
    spec["unallocated"].remove(ordinal)
    spec["allocations"][ordinal] = len(spec["attributes"])
    spec["attributes"].append(attribute)
    spec.setdefault("sequenceNumberForAllocation", {})[str(ordinal)] = spec["sequenceNumber"]
    spec["sequenceNumber"] += 1


class World:
    """By default: pool 10.0.0.0/16, node n1 with block 10.0.0.0/26, and a pod on 10.0.0.0."""

    def __init__(self, *, bare=False):
        self.objects = {}
        self._blocks = {}
        self.info = self.add(
            calico("ClusterInformation", "default", clusterType="k8s,kdd", datastoreReady=True)
        )
        self.info["spec"].update(clusterGUID="0" * 31 + "1", calicoVersion="v3.32.1")
        if not bare:
            self.pool("pool", "10.0.0.0/16")
            self.node("n1")
            self.block("10.0.0.0/26", "n1")
            self.running("shop/web", "10.0.0.0")
            self.pod("kube-system/proxy", ips=["192.0.2.1"], hostNetwork=True)

    def __iter__(self):
        return iter(self.objects.values())

    def add(self, body):
        self.objects[body["kind"], body["metadata"].get("namespace"), body["metadata"]["name"]] = (
            body
        )
        return body

    def of_kind(self, *kinds):
        return [body for body in self if body["kind"] in kinds]

    def remove(self, kind, name, namespace=None):
        return self.objects.pop((kind, namespace, name))

    def pool(self, name, cidr, **spec):
        size = {"blockSize": 122 if ":" in cidr else 26, "nodeSelector": "all()"}
        return self.add(calico("IPPool", name, cidr=cidr, **size | spec))

    def settings(self, **spec):
        defaults = {"strictAffinity": False, "autoAllocateBlocks": True}
        return self.add(calico("IPAMConfig", "default", **defaults | spec))

    def node(self, name, **options):
        return self.add(node(name, **options))

    def namespace(self, name, **options):
        return self.add(namespace(name, **options))

    def pod(self, key, *arguments, **options):
        return self.add(pod(key, *arguments, **options))

    def block(self, cidr, owner):
        if owner:
            self.add(affinity(cidr, owner))
        block = self.add(empty_block(cidr, owner and f"host:{owner}"))
        network = _network(cidr)
        self._blocks.setdefault((network.version, network.prefixlen), {})[network] = block
        return block

    def allocate(self, ip, handle=None, secondary=None, *, handle_object=True, **attribute):
        address = ipaddress.ip_address(ip)
        network, block = next(
            (network, blocks[network])
            for (version, length), blocks in self._blocks.items()
            if version == address.version
            and (network := _network(_prefix(address, length))) in blocks
        )
        given = {
            key: value for key, value in (("handle_id", handle), ("secondary", secondary)) if value
        }
        book(block["spec"], int(address) - int(network[0]), given | attribute)
        if handle and handle_object:
            counts = self.handle(handle)["spec"]["block"]
            counts[str(network)] = counts.get(str(network), 0) + 1

    def handle(self, handle, **spec):
        spec = {"handleID": handle, "block": {}, "deleted": False} | spec
        known = self.objects.get(("IPAMHandle", None, handle.lower()))
        return known or self.add(calico("IPAMHandle", handle.lower(), **spec))

    def booked(self, key, ip, on="n1", *, box=None, age=0, **options):
        """An allocation for the pod, in the sandbox `box`. With no such pod, that is a leak."""
        namespace, name = key.split("/")
        secondary = {"namespace": namespace, "pod": name, "node": on, "timestamp": go_time(age)}
        self.allocate(ip, pod_handle(box or key), secondary, **options)

    def running(self, key, ip, on="n1", *, box=None):
        self.booked(key, ip, on, box=box)
        return self.pod(key, on, [ip], annotations=cni_annotations([ip], sandbox(box or key)))

    def tunnel(self, ip, on, kind="vxlan"):
        handle = f"{kind.replace('V6', '-v6')}-tunnel-addr-{on}"
        self.allocate(ip, handle, {"node": on, "type": f"{kind}TunnelAddress"})

    def vm(self, key, ip, on="n1"):
        namespace, name = key.split("/")
        secondary = {
            "namespace": namespace,
            "pod": f"launcher-{name}",
            "node": on,
            "vmi-name": name,
        }
        self.allocate(ip, f"k8s-pod-network.vmi.{namespace}.{name}", secondary)

    def as_list(self):
        return {"apiVersion": "v1", "items": list(self), "kind": "List"}

    def save(self, path):
        path.write_text(json.dumps(self.as_list(), indent=2))
        return str(path)

"""Realistic pods and nodes, and their IPAM, as etcd stores them."""

import json
import uuid

from ipamgc.protobuf import declare
from tests.lab import world
from tests.lab.api import V1, key_of
from tests.lab.calico import labelled
from tests.lab.etcd import storage_key, storage_prefix

_PB = declare(
    "bench",
    Unknown={"type": (1, "bytes"), "raw": (2, "bytes")},
    Meta={
        "name": (1, "string"),
        "namespace": (3, "string"),
        "uid": (5, "string"),
        "annotations": (12, "map"),
    },
    Spec={"node": (10, "string")},
    Ip={"ip": (1, "string")},
    Status={"phase": (1, "string"), "ip": (6, "string"), "ips": (12, "[]Ip")},
    Object={"metadata": (1, "Meta"), "spec": (2, "Spec"), "status": (3, "Status")},
)
_WHEN = "2026-01-01T12:00:00Z"


def _container(name):
    probe = {"httpGet": {"path": "/healthz", "port": 8080}, "periodSeconds": 10}
    return {
        "name": name,
        "image": f"registry.example/team/{name}:1.42.0",
        "args": ["--config=/etc/app/config.yaml", "--log-format=json"],
        "env": [{"name": f"APP_SETTING_{n}", "value": f"value-of-setting-{n}"} for n in range(7)],
        "ports": [{"name": name, "containerPort": 8080 + len(name)}],
        "resources": {
            "requests": {"cpu": "100m", "memory": "128Mi"},
            "limits": {"memory": "256Mi"},
        },
        "livenessProbe": probe,
        "readinessProbe": probe,
        "volumeMounts": [{"name": "config", "mountPath": "/etc/app"}],
    }


def _sample_pod():
    names = ("app", "sidecar")
    pod = world.pod("default/sample", None, containers=[_container(name) for name in names])
    pod["spec"]["volumes"] = [{"name": "config", "configMap": {"name": "app-config"}}]
    owner = {
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "name": "app-7d9f8b6c5d",
        "uid": str(uuid.uuid4()),
    }
    pod["metadata"].update(
        labels={
            "app.kubernetes.io/name": "app",
            "pod-template-hash": "7d9f8b6c5d",
            "tier": "backend",
        },
        annotations={"prometheus.io/scrape": "true", "checksum/config": world.sandbox("config")},
        ownerReferences=[owner],
    )
    kinds = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    pod["status"].update(
        hostIP="192.0.2.1",
        startTime=_WHEN,
        conditions=[
            {"type": kind, "status": "True", "lastTransitionTime": _WHEN} for kind in kinds
        ],
        containerStatuses=[
            {
                "name": name,
                "image": f"registry.example/team/{name}:1.42.0",
                "imageID": f"registry.example/team/{name}@sha256:{world.sandbox(name)}",
                "containerID": f"containerd://{world.sandbox(name)}",
                "ready": True,
                "restartCount": 0,
                "state": {"running": {"startedAt": _WHEN}},
            }
            for name in names
        ],
    )
    return pod


def _sample_node():
    labels = {f"topology.example/key-{n}": f"value-{n}" for n in range(10)}
    images = [
        {"names": [f"registry.example/i{n}@sha256:{world.sandbox(str(n))}"], "sizeBytes": 10**8}
        for n in range(25)
    ]
    node = world.node("sample", labels=labels, ready=True)
    node["status"]["images"] = images
    return node


class Encoder:
    """Has the API server store one pod and one node, and stamps copies of them."""

    def __init__(self, lab):
        self._samples, self._fields = {}, {}
        for body in (_sample_pod(), _sample_node()):
            lab.api.add(body)
            self._samples[body["kind"]] = _PB["Unknown"].FromString(
                lab.etcd.read(storage_key(body))[4:]
            )
            lab.api.delete(body["kind"], key_of(body))
        sample = world.World()
        for body in sample.of_kind("IPAMBlock", "IPAMHandle", "BlockAffinity"):
            self._fields[body["kind"]] = lab.api.create(body)["metadata"]["managedFields"]
            lab.api.delete(body["kind"], key_of(body))

    def __call__(self, body):
        """The etcd key and value."""
        kind, metadata = body["kind"], body["metadata"]
        uid = metadata.setdefault("uid", str(uuid.uuid4()))
        if kind not in self._samples:
            if kind == "BlockAffinity":
                labelled(body)
            more = {
                "creationTimestamp": _WHEN,
                "generation": 1,
                "managedFields": self._fields.get(kind),
            }
            if body["apiVersion"] == V1:
                more["annotations"] = {"projectcalico.org/metadata": '{"creationTimestamp":null}'}
            return storage_key(body), json.dumps(
                {**body, "metadata": metadata | more}, separators=(",", ":")
            )
        names = {key: metadata[key] for key in ("name", "namespace") if key in metadata}
        annotations = {key: text.encode() for key, text in metadata.get("annotations", {}).items()}
        parts = {"metadata": {**names, "uid": uid, "annotations": annotations}}
        if kind == "Pod":
            status = body["status"]
            parts["spec"] = {"node": body["spec"]["nodeName"]}
            parts["status"] = {
                "phase": status["phase"],
                "ip": status.get("podIP"),
                "ips": status.get("podIPs"),
            }
        # Protobuf merges a message with whatever follows it.
        sample = self._samples[kind]
        raw = sample.raw + _PB["Object"](**parts).SerializeToString()
        return storage_key(body), b"k8s\0" + _PB["Unknown"](
            type=sample.type, raw=raw
        ).SerializeToString()


def count(lab, kind):
    prefix = storage_prefix(kind, lab.api.version_of(kind))
    return lab.etcd.count(prefix)

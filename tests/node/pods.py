"""The scenarios' pods, and a record of all that is written to them."""

import json
import threading
import time
from collections import defaultdict
from contextlib import suppress
from itertools import cycle, groupby
from typing import NamedTuple

import urllib3

from tests.lab.api import ApiFailure, key_of
from tests.lab.kubelet import SANDBOX_READY
from tests.lab.processes import eventually
from tests.lab.world import ANNOTATION
from tests.node import traffic
from tests.node.calico_node import ROOM
from tests.node.cluster import condition, nothing_left
from tests.node.images import PAUSE

ABSENT_POOL = {ANNOTATION + "ipv4pools": '["absent"]'}
# How the plugin words those two refusals.
NO_SUCH_POOL, POOL_FULL = "absent", "failed to request IPv4 addresses"


def asking_for(*addresses):
    return {ANNOTATION + "ipAddrs": json.dumps(addresses)}


def _spec(container=None, **spec):
    fields = {"POD": "metadata.name", "NODE": "spec.nodeName"}
    server = {
        "name": "app",
        "image": PAUSE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", traffic.SERVE],
        "env": [
            {"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in fields.items()
        ],
    }
    return {
        "terminationGracePeriodSeconds": 2,
        "automountServiceAccountToken": False,
        "containers": [server | (container or {})],
    } | spec


class State(NamedTuple):
    """What a Pod says of its IPv4 address. An absent annotation is None, and a blank one ""."""

    phase: str
    status_ip: str | None
    annotation_ip: str | None
    container_id: str | None
    sandbox_ready: str | None

    @classmethod
    def of(cls, pod):
        annotations = pod["metadata"].get("annotations", {})
        cidr = annotations.get(ANNOTATION + "podIP")
        return cls(
            pod["status"]["phase"],
            pod["status"].get("podIP"),
            cidr and cidr.partition("/")[0],
            annotations.get(ANNOTATION + "containerID"),
            condition(pod, SANDBOX_READY),
        )

    def __str__(self):
        return " ".join(f"{name}={value!r:.16}" for name, value in self._asdict().items())


class Pods:
    """They are in the namespace `default`, and on node2 unless a scenario says otherwise."""

    def __init__(self, cluster):
        self._cluster, self._api = cluster, cluster.api

    def create(self, name, *, on=None, annotations=None, **spec):
        metadata = {"namespace": "default", "name": name, "labels": {"app": name}}
        metadata["annotations"] = annotations or {}
        spec = _spec(nodeName=(on or self._cluster.node2).name, **spec)
        return key_of(self._api.create({"kind": "Pod", "metadata": metadata, "spec": spec}))

    def start(self, *names, **options):
        keys = [self.create(name, **options) for name in names]
        self.running(*keys)
        return keys

    def witnesses(self):
        """One pod on each node, to ask from. Their sandboxes."""
        # A name that ends in its node's could be a static pod's, whose address is always kept.
        keys = [self.create(f"{node.name}-witness", on=node) for node in self._cluster.nodes]
        self.running(*keys)
        return [self._cluster.sandbox_of(key) for key in keys]

    def room(self):
        return ROOM - len(self._cluster.addresses())

    def fill_the_pool(self, prefix="filler", *, but=0, on=None):
        """On each node in turn, from node2, unless one is given."""
        nodes = cycle([on] if on else [*self._cluster.nodes[1:], self._cluster.node1])
        keys = [self.create(f"{prefix}-{n}", on=next(nodes)) for n in range(self.room() - but)]
        self.running(*keys)
        assert len(set(self._cluster.addresses().values())) == ROOM - but
        return keys

    def deploy(self, name, replicas, *, kind="Deployment", on=None, annotations=None):
        """A workload, whose pods come back when they are evicted."""
        labels, pinned = {"app": name}, {"kubernetes.io/hostname": on.name} if on else {}
        metadata = {"labels": labels, "annotations": annotations or {}}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}}
        spec["template"] = {"metadata": metadata, "spec": _spec(nodeSelector=pinned)}
        body = {"apiVersion": "apps/v1", "kind": kind, "spec": spec}
        self._cluster.create(body | {"metadata": {"namespace": "default", "name": name}})

    def of(self, name, replicas):
        """Waits until this workload has just so many pods."""

        def keys():
            found = [*map(key_of, self._api.list("Pod", labelSelector=f"app={name}"))]
            return len(found) == replicas and found

        return eventually(keys, f"{replicas} pods of {name}", 120, interval=0.5)

    def not_running(self, *keys):
        """Those that are not Ready with the address that is really on their interface."""
        real, pods = self._cluster.addresses(), {key_of(pod): pod for pod in self._api.list("Pod")}
        return [
            key
            for key in keys
            if key not in pods
            or condition(pods[key], "Ready") != "True"
            or pods[key]["status"].get("podIP") != real.get(key, "none")
        ]

    def running(self, *keys, timeout=180):
        nothing_left(lambda: self.not_running(*keys), timeout)

    def state(self, key):
        return State.of(self._api.get("Pod", key))

    def reaches(self, key, timeout=120, **fields):
        def reached():
            state = self.state(key)
            return fields.items() <= state._asdict().items() and state

        try:
            return eventually(reached, timeout=timeout, interval=0.5)
        except AssertionError:
            raise AssertionError(f"{key} is {self.state(key)}, and not {fields}") from None

    def refused(self, key, text):
        """Waits for the kubelet to say that an ADD of this pod failed so."""
        selector = f"involvedObject.uid={self._api.get('Pod', key)['metadata']['uid']}"

        def said():
            events = self._api.list("Event", fieldSelector=selector)
            return any(text in e["message"] for e in events if "SandBox" in e["reason"])

        eventually(said, f"an ADD of {key} to fail with {text!r}", 120, interval=0.5)

    def spoil_next_add(self, key):
        """From now on its ADD fails, and its DEL still works."""
        self._api.patch("Pod", key, {"metadata": {"annotations": ABSENT_POOL}})

    def delete(self, *keys):
        for key in keys:
            self._api.delete("Pod", key, gracePeriodSeconds=2)
        eventually(lambda: not any(self._api.get("Pod", key) for key in keys), "pods to go", 120)

    def leak(self, *keys):
        """Loses these pods' sandboxes and deletes them. The addresses that this leaks."""
        leaked = self._cluster.held_by(*keys)
        with self._cluster.losing_sandboxes(*keys):
            for key in keys:
                self._api.delete("Pod", key)
        return leaked


class History:
    """Every version of every Pod, from a watch. The hub's pods.jsonl gets them too."""

    def __init__(self, cluster):
        self._cluster, self._versions = cluster, defaultdict(list)
        threading.Thread(target=self._follow, daemon=True).start()

    def clear(self):
        self._versions.clear()

    def of(self, key):
        """The states that this pod has gone through, up to the present one."""
        if now := self._cluster.api.get("Pod", key):
            eventually(lambda: State.of(now) in self._versions[key], "the watch to catch up")
        return [state for state, _ in groupby(self._versions[key])]

    def _follow(self):
        http = urllib3.PoolManager(ca_certs=self._cluster.ca, retries=False)
        headers = {"Authorization": f"Bearer {self._cluster.token}"}
        url = f"{self._cluster.url}/api/v1/pods?watch=1"
        with open("/var/log/pods.jsonl", "ab", buffering=0) as log:
            while True:
                with suppress(urllib3.exceptions.HTTPError, ApiFailure, KeyError):
                    for line in http.request("GET", url, headers=headers, preload_content=False):
                        log.write(line)
                        pod = json.loads(line)["object"]
                        self._versions[key_of(pod)].append(State.of(pod))
                time.sleep(0.5)

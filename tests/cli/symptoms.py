"""A cluster whose faults show only in Events, Services and the controllers' settings."""

import json

from tests.lab import world

SYMPTOMS = {("pod-stuck", "cni-credentials"), ("service-pending", "controller-off")}


def sandbox_event(key, message):
    namespace, name = key.split("/")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{name}.1", "namespace": namespace},
        "involvedObject": {"kind": "Pod", "namespace": namespace, "name": name},
        "reason": "FailedCreatePodSandBox",
        "message": message,
        "lastTimestamp": world.rfc3339(),
    }


def add_symptoms(state):
    state.pod("shop/refused", age=600)
    state.add(sandbox_event("shop/refused", "connection is unauthorized: Unauthorized"))
    state.pool("balancers", "10.9.0.0/24", allowedUses=["LoadBalancer"])
    state.add(world.calico("KubeControllersConfiguration", "default", controllers={"node": {}}))
    metadata = {"name": "front", "namespace": "shop", "creationTimestamp": world.rfc3339(600)}
    spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
    state.add({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    return state


def reasons(done):
    return {(f["kind"], f["reason"]) for f in json.loads(done.stdout)["findings"]}

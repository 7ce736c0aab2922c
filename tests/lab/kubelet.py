"""A simulated kubelet. It writes to a Pod what a real one and Calico's CNI do, in their order.

docs/dev/testing.md lists those writes, and `make node-test` compares the two.
"""

import secrets
import time
from datetime import UTC, datetime

from tests.lab import world
from tests.lab.api import ApiFailure

SANDBOX_READY = "PodReadyToStartContainers"
_BLANK = {world.ANNOTATION + "podIP": "", world.ANNOTATION + "podIPs": ""}
_CREATING = {"waiting": {"reason": "ContainerCreating"}}
_VANISHED = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}


def _container(pod):
    return (pod.get("status", {}).get("containerStatuses") or [{}])[0]


def _has_run(pod):
    container = _container(pod)
    return bool(container.get("lastState")) or container.get("state", _CREATING) != _CREATING


def _status(pod, now, phase, ips, state, *, last=None, restarted=False):
    """A merge patch. A condition's time moves only when its value does."""
    running = "running" in state
    values = {
        SANDBOX_READY: running,
        "Initialized": True,
        "Ready": running,
        "ContainersReady": running,
        "PodScheduled": True,
    }
    before = pod.get("status", {})
    since = {
        (c["type"], c["status"]): c["lastTransitionTime"] for c in before.get("conditions", ())
    }
    # A kubelet keeps one dead container, so the one before is forgotten when this one ends.
    last = {} if "terminated" in state else last
    container = {
        "name": pod["spec"]["containers"][0]["name"],
        "image": pod["spec"]["containers"][0]["image"],
        "imageID": "",
        "ready": running,
        "started": running,
        "restartCount": _container(pod).get("restartCount", 0) + restarted,
        "state": state,
        "lastState": _container(pod).get("lastState", {}) if last is None else last,
    }
    return {
        "phase": phase,
        "podIP": ips[0] if ips else None,
        "podIPs": [{"ip": ip} for ip in ips] or None,
        "startTime": before.get("startTime", now),
        "containerStatuses": [container],
        "conditions": [
            {"type": kind, "status": str(value), "lastTransitionTime": when}
            for kind, value in values.items()
            for when in [since.get((kind, str(value)), now)]
        ],
    }


def _reported_ips(pod):
    return [entry["ip"] for entry in pod.get("status", {}).get("podIPs") or ()]


class Kubelet:
    """Runs pods through any CNI with `add` and `delete`. It keeps no state but the Pod's.

    `start`, `new_sandbox`, `end_sandbox`, `finish` and `stop` are whole events. The other methods
    are their steps, for a caller that wants something to happen in between.
    """

    def __init__(self, api, cni, clock=time.time):
        self._api, self.cni, self._clock = api, cni, clock

    def start(self, key, node):
        """The pod's address and container ID."""
        self._api.create(world.pod(key, node))
        return self.new_sandbox(key, node)

    def new_sandbox(self, key, node, on_address=lambda ip, container_id: None):
        ip, container_id = self.add_network(key, node, on_address)
        self.report_running(key, ip)
        return ip, container_id

    def end_sandbox(self, key, node, container_id):
        """The sandbox dies and gets its DEL. The status keeps its address until an ADD works."""
        self.report_down(key)
        self.delete_network(key, node, container_id)

    def lose_sandbox(self, key):
        """The runtime forgets it, so no DEL comes: the status is cleared, the annotations stay."""
        pod = self._api.get("Pod", key)
        if _has_run(pod):
            restarted = _container(pod).get("state") != _CREATING
            self._report(key, pod, "Running", [], _CREATING, last=_VANISHED, restarted=restarted)
        else:
            self._report(key, pod, "Pending", [], _CREATING)

    def finish(self, key, node, container_id, phase="Succeeded", *, leak=False):
        """Completion, eviction or a deadline: the DEL comes first, and the address stays listed."""
        if not leak:
            self.delete_network(key, node, container_id)
        pod = self._api.get("Pod", key)
        self._report(key, pod, phase, _reported_ips(pod), self._exited(int(phase == "Failed")))

    def stop(self, key, node, container_id, *, leak=False):
        if not leak:
            self.delete_network(key, node, container_id)
        self._api.delete("Pod", key)

    def add_network(self, key, node, on_address=lambda ip, container_id: None):
        """The ADD. Until `report_running`, as in an image pull, only annotations name it."""
        self.report_down(key)
        container_id = secrets.token_hex(32)
        try:
            ip = self.cni.add(node, key, container_id)
        except Exception:
            # The runtime follows a failed ADD with a DEL.
            self.delete_network(key, node, container_id)
            raise
        on_address(ip, container_id)
        self._annotate(key, world.cni_annotations([ip], container_id))
        return ip, container_id

    def delete_network(self, key, node, container_id):
        """The DEL: it blanks the annotations, unless they are another sandbox's, and then frees."""
        if pod := self._api.get("Pod", key):
            annotations = pod["metadata"].get("annotations") or {}
            if annotations.get(world.ANNOTATION + "containerID", container_id) == container_id:
                try:
                    self._annotate(key, _BLANK)
                except ApiFailure as failure:
                    if failure.code != 404:
                        raise
        self.cni.delete(node, key, container_id)

    def report_down(self, key):
        """There is no sandbox yet, or it has died. An address in the status stays there."""
        pod = self._api.get("Pod", key)
        state = _container(pod).get("state")
        if state is None and not _reported_ips(pod):
            self._report(key, pod, "Pending", [], _CREATING)
        elif state is None or "running" in state:
            self._report(key, pod, "Running", _reported_ips(pod), self._exited(143))

    def report_running(self, key, ip):
        pod = self._api.get("Pod", key)
        state = _container(pod).get("state", {})
        died = state if "terminated" in state else {}
        running = {"running": {"startedAt": self._now()}}
        self._report(key, pod, "Running", [ip], running, last=died, restarted=bool(died))

    def _now(self):
        return datetime.fromtimestamp(self._clock(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def _exited(self, code):
        reason = "Error" if code else "Completed"
        return {"terminated": {"exitCode": code, "reason": reason, "finishedAt": self._now()}}

    def _annotate(self, key, annotations):
        self._api.patch("Pod", key, {"metadata": {"annotations": annotations}}, "status")

    def _report(self, key, pod, *status, **options):
        self._api.patch(
            "Pod", key, {"status": _status(pod, self._now(), *status, **options)}, "status"
        )

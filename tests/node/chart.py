"""The chart, installed with Helm, and its Pods seen from outside."""

import json
import time
from contextlib import suppress
from datetime import datetime

import urllib3

from tests.lab.api import key_of
from tests.lab.processes import ROOT, eventually
from tests.node import isolation
from tests.node.cluster import condition, nothing_left, together
from tests.node.images import IPAMGC

# Longer than any ADD here, which is what the 3-minute floor ensures in a real cluster.
GRACE = 8
# After the grace, it waits this long to see the node's Lease renewed twice.
HEARING = 23
ENFORCING = {
    "dryRun": False,
    "leakGracePeriod": f"{GRACE}s",
    "deletedNodeGracePeriod": f"{GRACE}s",
    "orphanGracePeriod": f"{GRACE}s",
    "unsafeShortGrace": True,
    "sync": {"minInterval": "1s", "fullScanInterval": "3s"},
}
REPAIRING = {"enabled": True, "gracePeriod": "2s"}
SOURCE = ROOT / "charts/ipamgc"
_RELEASE = ("ipamgc", "--namespace=kube-system")


class Chart:
    def __init__(self, cluster):
        self._cluster, self._logs, self._since = cluster, {}, time.time()

    def install(self, *, config=None, on=None, source=SOURCE, image=IPAMGC, **values):
        """On node1, unless other nodes are given."""
        nodes = on or [self._cluster.node1]
        if len(nodes) == 1:
            values["nodeSelector"] = {"kubernetes.io/hostname": nodes[0].name}
        together(lambda node: node.load(image), nodes)
        self._helm("install", source, image, {"config": ENFORCING | (config or {})} | values)
        self._cluster.condition("Ready", "True")
        return self

    def upgrade(self, *, source=SOURCE, **values):
        self._helm("upgrade", source, IPAMGC, values, "--reset-then-reuse-values")

    def _helm(self, verb, source, image, values, *flags):
        repository, tag = image.split(":")
        image = {"repository": repository, "tag": tag, "pullPolicy": "Never"}
        values = {"image": image, "readinessProbe": {"periodSeconds": 1}} | values
        flags += ("--values=-", "--wait", "--timeout=3m")
        self._cluster.run("helm", verb, *_RELEASE, source, *flags, input=json.dumps(values))

    def uninstall(self):
        self._cluster.run("helm", "uninstall", *_RELEASE, "--ignore-not-found")
        eventually(lambda: not self._pods(), "the chart's Pod to go", 120)
        self._cluster.api.delete("IPAMGCConfig", "default")
        self._cluster.api.delete("Lease", "kube-system/ipamgc")

    def configure(self, **spec):
        """Makes ENFORCING, with these changes, the whole spec, and waits for it to be in force."""
        api = self._cluster.api
        change = [{"op": "replace", "path": "/spec", "value": ENFORCING | spec}]
        path = api.path("IPAMGCConfig", "default")
        changed = api.request("PATCH", path, change, "application/json-patch+json")
        generation = changed["metadata"]["generation"]
        eventually(lambda: self._cluster.status().get("observedGeneration") == generation, spec)

    def _pods(self):
        return self._cluster.api.list("Pod", labelSelector="app.kubernetes.io/name=ipamgc")

    def _staying(self):
        return [pod for pod in self._pods() if "deletionTimestamp" not in pod["metadata"]]

    def ready_pods(self):
        return [pod for pod in self._staying() if condition(pod, "Ready") == "True"]

    def images(self):
        """That of each Pod that is ready."""
        return [pod["spec"]["containers"][0]["image"] for pod in self.ready_pods()]

    def pod(self):
        (pod,) = eventually(self._staying, "the chart's Pod")
        return key_of(pod)

    def log(self):
        """Of all its containers in this scenario, though the kubelet removes a Pod's with it."""
        for node in self._cluster.nodes:
            for file in node.logs.glob("pods/kube-system_ipamgc-*/*/*.log"):
                with suppress(FileNotFoundError):
                    self._logs[file] = file.read_text()
        rows = (row.split(" ", 3) for text in self._logs.values() for row in text.split("\n")[:-1])
        # Each row is a time, a stream, P for a part or F for the end of a line, and the text.
        return "".join(
            text + "\n" * (tag == "F")
            for moment, _, tag, text in rows
            if datetime.fromisoformat(moment).timestamp() > self._since
        )

    def logged(self, event):
        """Fails on any line that is not JSON."""
        lines = map(json.loads, self.log().split("\n")[:-1])
        return [line for line in lines if line["event"] == event]

    def released(self):
        """The reason for each address that it has freed."""
        return {line["ip"]: line["reason"] for line in self.logged("released address")}

    def releases(self, reasons, timeout=120):
        """Waits until it has freed exactly these addresses, for these reasons."""
        nothing_left(lambda: reasons.keys() - self.released().keys(), timeout)
        assert self.released() == reasons

    def metric(self, name):
        """The sum of the series that begin so. Only a node has a route to its Pod."""
        pod = self._cluster.api.get("Pod", self.pod())

        def scrape():
            isolation.enter_network(self._cluster.node(pod["spec"]["nodeName"]).network)
            with urllib3.PoolManager(timeout=30) as http:
                return http.request("GET", f"http://{pod['status']['podIP']}:9095/metrics").data

        lines = isolation.in_a_thread(scrape).decode().splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def outlasts_grace(self):
        """Returns once whatever it wanted to free, it would have freed."""
        time.sleep(GRACE + HEARING)
        passes = self.metric("ipamgc_sync_passes_total")
        eventually(
            lambda: self.metric("ipamgc_sync_passes_total") >= passes + 2, "passes", interval=1
        )

    def execute(self, *arguments, pod="deployment/ipamgc"):
        """The CLI inside its Pod, with the chart's permissions."""
        command = ("exec", "--namespace=kube-system", pod, "--", "ipamgc")
        return self._cluster.run("kubectl", *command, *arguments, check=False)

"""Renews a Lease for every Node in the lab, as its kubelet would."""

import json
import math
import threading
from contextlib import suppress
from datetime import UTC, datetime

import urllib3

_NODES, _LEASES = "/registry/minions/", "/registry/leases/kube-node-lease/"
# A kubelet takes 10 seconds. The lab is quicker, as far as its number of nodes allows.
_SHORTEST_SECONDS, _RENEWALS_A_SECOND = 0.3, 500


class Leases:
    def __init__(self, etcd):
        # A test adds the nodes that it cuts off.
        self.cut_off = set()
        self._etcd, self._stopping = etcd, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self):
        self._thread.start()

    def stop(self):
        self._stopping.set()

    def renew(self):
        """Returns how long to wait."""
        nodes = {key.removeprefix(_NODES) for key in self._etcd.keys(_NODES)}
        interval = max(_SHORTEST_SECONDS, len(nodes) / _RENEWALS_A_SECOND)
        spec = {
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "leaseDurationSeconds": max(3, math.ceil(4 * interval)),
        }

        def lease(node):
            metadata = {"name": node, "namespace": "kube-node-lease", "uid": node}
            head = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
            return _LEASES + node, json.dumps(head | {"metadata": metadata, "spec": spec})

        self._etcd.write(map(lease, nodes - self.cut_off))
        return interval

    def _run(self):
        interval = _SHORTEST_SECONDS
        while not self._stopping.wait(interval):
            # Some tests stop etcd.
            with suppress(AssertionError, urllib3.exceptions.HTTPError):
                interval = self.renew()

"""The controller's engine in a thread of the test, on a real cluster. It starts in no time."""

import asyncio
import json
import threading
from concurrent.futures import Future
from contextlib import suppress

from ipamgc.config import parse_spec
from ipamgc.datastore.connect import open_datastore
from ipamgc.engine.engine import Engine
from ipamgc.engine.journal import Journal
from ipamgc.kube.client import Client
from ipamgc.kube.target import Target
from ipamgc.telemetry.metrics import SyncMetrics
from tests.lab.cluster import ETCD


class InProcess:
    problem, resource = "", None

    def __init__(self, lab, proxy, spec):
        self.spec, self._started = parse_spec(spec), Future()
        etcd = {"datastoreType": "etcdv3", "etcdEndpoints": proxy.url}
        where = etcd if lab.schema == ETCD else {"datastoreType": "kubernetes"}
        file = lab.folder / "in-process.cfg"
        file.write_text(json.dumps({"kind": "CalicoAPIConfig", "spec": where}))
        target = Target(proxy.kubeconfig, calico_config=str(file))
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(target)], daemon=True)
        self._thread.start()

    async def _run(self, target):
        self._started.set_result(asyncio.current_task())
        with suppress(asyncio.CancelledError):
            async with Client.connect(target) as client, open_datastore(client) as store:
                reports = {"journal": Journal(), "metrics": SyncMetrics()}
                await Engine(store, self, **reports).run()

    async def reread(self):
        pass

    def kill(self):
        """It stops where it is. As after SIGKILL, nothing is finished or undone."""
        self.problem = "killed"
        task = self._started.result()
        with suppress(RuntimeError):  # Its loop has ended.
            task.get_loop().call_soon_threadsafe(task.cancel)
        self.wait()

    def wait(self):
        self._thread.join()

"""Runs ipamgc itself, as a process, and reads it from outside."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.processes import ROOT, eventually, fork, free_port, kill, spawn

IPAMGC = (sys.executable, "-m", "ipamgc")
QUICK = {
    "leakGracePeriod": "500ms",
    "deletedNodeGracePeriod": "500ms",
    "orphanGracePeriod": "500ms",
    "unsafeShortGrace": True,
    "sync": {"minInterval": "100ms", "fullScanInterval": "1s"},
    "limits": {"writesPerSecond": 1000},
}

_http = urllib3.PoolManager(retries=False, timeout=240, maxsize=4)


def environment(**more):
    """Nothing in it may lead to a real cluster."""
    leading = ("KUBE", "ETCD_", "DATASTORE_", "CALICO_API", "CALICO_ETCD_", "CALICO_DATASTORE_")
    clean = {k: v for k, v in os.environ.items() if not k.startswith(leading)}
    etcd = _etcd_beside(more.get("KUBECONFIG"))
    return {**clean, "KUBECONFIG": "/nonexistent/kubeconfig", **etcd, **more}


def _etcd_beside(kubeconfig):
    with suppress(OSError):
        if url := Path(f"{kubeconfig}.etcd").read_text():
            return {"ETCD_ENDPOINTS": url}
    return {}


def ipamgc(*arguments, env=None, program=IPAMGC, **options):
    """Unless it needs options of subprocess.run, or another program, it is forked."""
    command = [*program, *map(str, arguments)]
    if "--kubeconfig" in command[:-1]:
        env = _etcd_beside(command[command.index("--kubeconfig") + 1]) | (env or {})
    if program == IPAMGC and not options:
        return _forked(command, environment(**env or {}))
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options = {"capture_output": True, "text": True, "timeout": 200, **options}
    return subprocess.run(command, env=environment(**env or {}), **options)


def _forked(command, env):
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = fork(command, out, error_log=err, env=env, cwd=os.getcwd())
        try:
            code = process.wait(200)
        finally:
            kill(process)
        return subprocess.CompletedProcess(command, code, out.read_text(), err.read_text())


def altered(*names):
    """The program with some of the changes in altered.py."""
    return (sys.executable, "-m", "tests.lab.altered", ",".join(names))


class Controller:
    def __init__(
        self,
        folder,
        kubeconfig,
        *flags,
        program=IPAMGC,
        env=None,
        command=("run",),
        cwd=ROOT,
        forked=False,
    ):
        """A `forked` one starts sooner, and shows nothing true of its memory or its imports."""
        self.port, self.debug_port = free_port(), free_port()
        self.log = folder / f"ipamgc-{self.port}.log"
        listen = [f"--listen=127.0.0.1:{self.port}", f"--debug-listen=127.0.0.1:{self.debug_port}"]
        self.process = (fork if forked else spawn)(
            [*program, *command, *listen, *flags],
            self.log,
            env=environment(KUBECONFIG=kubeconfig, **env or {}),
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill(self.process)

    def get(self, path):
        port = self.debug_port if path.startswith("/debug") else self.port
        return _http.request("GET", f"http://127.0.0.1:{port}{path}")

    def status_of(self, path):
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        with suppress(urllib3.exceptions.HTTPError):
            return self.get(path).status

    def ready(self, timeout=90):
        eventually(lambda: self.status_of("/readyz") == 200, "/readyz", timeout)
        return self

    def samples(self, prefix=""):
        lines = self.get("/metrics").data.decode().splitlines(keepends=True)
        families = text_string_to_metric_families("".join(x for x in lines if x.startswith(prefix)))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        matching = (
            s for s in self.samples(name) if s.name == name and labels.items() <= s.labels.items()
        )
        return sum(sample.value for sample in matching)

    def wait_for(self, name, value, **labels):
        eventually(lambda: self.metric(name, **labels) == value, f"{name}{labels} = {value}")

    def passes(self, count=3):
        """Wait for this many more passes."""
        target = self.metric("ipamgc_sync_passes_total") + count
        eventually(lambda: self.metric("ipamgc_sync_passes_total") >= target, "more passes")

    def logged(self, event=None):
        """Fails on any line that is not JSON."""
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
        return [line for line in lines if event in (None, line["event"])]

"""Starts each collector as a process of its own, and measures it from outside."""

import os
import re
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.lab import calico, crds
from tests.lab.processes import ROOT, eventually, kill, spawn
from tests.lab.product import IPAMGC, Controller
from tests.lab.tools import tool

PEER, OLD_PEER, INFORMER = (
    "calico v3.32.1",
    "calico v3.25.0",
    "kube-controller-manager pod informer",
)
_PROGRAMS = {PEER: "kube-controllers", OLD_PEER: "kube-controllers-v3.25"}
IDLE_SECONDS = 1
_WRITES = ("POST", "PUT", "PATCH", "DELETE")


def peers():
    found = [name for name, program in _PROGRAMS.items() if calico.program(program)]
    return found if found and crds.FOLDER else [INFORMER]


def _cpu(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def _api_samples(lab, name):
    lines = [
        line
        for line in lab.api.request("GET", "/metrics").splitlines()
        if line.startswith(name + "{")
    ]
    return [
        s
        for family in text_string_to_metric_families("\n".join(lines) + "\n")
        for s in family.samples
    ]


def _is_a_collectors(labels):
    """Leaves out the requests of the API server's own loops."""
    return labels["group"].endswith(("projectcalico.org", "ipamgc.io")) or labels["resource"] in (
        "pods",
        "nodes",
    )


def all_watches(lab):
    samples = _api_samples(lab, "apiserver_longrunning_requests")
    return int(sum(s.value for s in samples if _is_a_collectors(s.labels)))


def open_watches(lab):
    """Less those that the API server keeps on itself."""
    return all_watches(lab) - lab.own_watches


class Meter:
    """CPU and requests, from when it is made. A watch counts as a request when it ends."""

    def __init__(self, lab, pid=None):
        self._lab, self._requests = lab, self._count(lab)
        self._cpu, self._server_cpu = _cpu(pid) if pid else 0, _cpu(lab.apiserver.pid)
        self._began, self._versions = time.monotonic(), lab.versions

    @staticmethod
    def _count(lab):
        counts = Counter()
        for sample in _api_samples(lab, "apiserver_request_total"):
            if _is_a_collectors(sample.labels):
                counts[sample.labels["verb"], sample.labels["resource"]] += int(sample.value)
        return counts

    def read(self, pid, *, idle=0):
        """`idle` is how long ago the work ended."""
        status = Path(f"/proc/{pid}/status").read_text()
        figures = {
            "peak MiB": int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024,
            "RSS MiB": int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024,
            # The rest is mapped files, whose pages the kernel drops and reads back at will.
            "anonymous MiB": int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024,
            "CPU s": _cpu(pid) - self._cpu,
            "server CPU s": _cpu(self._lab.apiserver.pid) - self._server_cpu,
            "wall s": time.monotonic() - self._began - idle,
        }
        requests = self._count(self._lab) - self._requests
        ipam = ("ipamblocks", "ipamhandles", "blockaffinities")
        return figures | {
            "control plane": self._versions,
            "requests": requests.total(),
            "pod reads": requests["GET", "pods"] + requests["LIST", "pods"],
            "IPAM writes": sum(requests[verb, resource] for verb in _WRITES for resource in ipam),
        }


def until_idle(process):
    last = -1
    while (now := _cpu(process.pid)) - last > 0.1:
        last = now
        time.sleep(IDLE_SECONDS)


def timed(lab, command, env, says="1 leaked|found 1 problems"):
    """A command that ends by itself. By default it must find the reference cluster's leak."""
    began = time.monotonic()
    with open(lab.folder / "command.log", "w+") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        assert re.search(says, said := output.read()), said
    seconds = {"wall s": time.monotonic() - began, "CPU s": usage.ru_utime + usage.ru_stime}
    return seconds | {"control plane": lab.versions}


@contextmanager
def ours(lab, kubeconfig=None, *flags, cwd=ROOT, through=(), **spec):
    """Enforcing and repairing, and otherwise as installed. Yields after its first pass.

    `through` is a command that confines it and then becomes it.
    """
    lab.api.delete("IPAMGCConfig", "default")
    lab.api.delete("Lease", "default/ipamgc")
    lab.configure(**{"dryRun": False, "repair": {"enabled": True}, **spec})
    place = {"cwd": cwd, "program": (*through, *IPAMGC)}
    with Controller(lab.folder, kubeconfig or lab.kubeconfig, *flags, **place) as controller:
        yield controller.ready(timeout=1800)


def worst_lag(controller):
    return {
        "worst loop lag ms": controller.get("/debug/memstats").json()["worstLoopLagSeconds"] * 1000
    }


@contextmanager
def peer(lab, name):
    """Yields once it has synced and its first pass has run, which it shows by falling idle."""
    if name == INFORMER:
        flags = [
            "--controllers=podgc",
            "--leader-elect=false",
            "--secure-port=0",
            f"--kubeconfig={lab.kubeconfig}",
        ]
        log, synced = lab.folder / "informer.log", "Caches are synced"
        log.unlink(missing_ok=True)
        process = spawn([tool("kube-controller-manager"), *flags], log)
    else:
        process, log = calico.kube_controllers(lab, name=_PROGRAMS[name])
        synced = "Syncer is InSync, kicking"

    def has_synced():
        assert process.poll() is None, (
            f"{name} ended with {process.returncode}: {log.read_text()[-500:]}"
        )
        return synced in log.read_text()

    try:
        eventually(has_synced, name, timeout=900, interval=0.2)
        until_idle(process)
        yield process
    finally:
        kill(process)

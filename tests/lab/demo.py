"""`make demo` and `make lab`."""

import json
import shlex
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.lab.checker import Ipam
from tests.lab.cluster import Lab
from tests.lab.cni import Cni, Kubelet
from tests.lab.processes import eventually
from tests.lab.product import Controller, ipamgc
from tests.lab.reference import FACTS, LEAK, reference_world
from tests.lab.tools import tool

_CHURNED_PODS, _LEAK_EVERY = 400, 4


def step(text):
    print(f"\n=== {text}", flush=True)


def show(lab, program, *arguments):
    print(f"$ {program} {shlex.join(arguments)}", flush=True)
    if program == "kubectl":
        done = lab.run(program, *arguments)
    else:
        done = ipamgc(*arguments, env={"KUBECONFIG": lab.kubeconfig})
        assert done.returncode in (0, 1), done.stderr
    print(done.stdout, flush=True)


def churn(lab):
    """The handle of each address that is still in use, and the number of leaks."""
    kubelet, nodes = Kubelet(lab.api, Cni(lab.api, FACTS["pool"])), list(FACTS["nodes"])

    def lifecycle(number):
        key, node = f"team-0/burst-{number}", nodes[number % len(nodes)]
        ip, container_id = kubelet.start(key, node)
        if number % _LEAK_EVERY == 1:
            return ip, f"k8s-pod-network.{container_id}"
        kubelet.stop(key, node, container_id, leak=number % _LEAK_EVERY == 0)
        return None

    with ThreadPoolExecutor(4) as pool:
        survivors = dict(filter(None, pool.map(lifecycle, range(_CHURNED_PODS))))
    return survivors, _CHURNED_PODS // _LEAK_EVERY


def demo(lab):
    step("Why is my pool full? Nothing is installed yet")
    show(lab, "ipamgc", "check")
    step("The controller starts in dry-run (grace 3s here; the default is 15m)")
    before = Ipam(lab.api)
    initial = json.dumps({"leakGracePeriod": "3s"})
    with Controller(lab.folder, lab.kubeconfig, "--initial-config", initial) as controller:
        decision = eventually(lambda: controller.logged("would release address"))[0]
        print(json.dumps(decision), end="\n\n")
        eventually(lambda: lab.status().get("counts"))
        show(lab, "kubectl", "get", "ipamgcconfig")
        show(lab, "ipamgc", "explain", LEAK)
        assert Ipam(lab.api).objects == before.objects, "dry-run wrote to IPAM"

        step("Dry-run off")
        patch = '{"spec":{"dryRun":false}}'
        show(lab, "kubectl", "patch", "ipamgcconfig", "default", "--type", "merge", "-p", patch)
        eventually(lambda: lab.status().get("recentReleases"))
        show(lab, "kubectl", "get", "ipamgcconfig")
        show(lab, "ipamgc", "explain", LEAK)

        step(f"{_CHURNED_PODS} pods come and go, and the CNI loses one delete in {_LEAK_EVERY}")
        names = ("sync_triggers", "sync_passes", "released_addresses")
        start = [controller.metric(f"ipamgc_{name}_total") for name in names]
        began = time.monotonic()
        survivors, leaks = churn(lab)
        controller.wait_for("ipamgc_released_addresses_total", start[2] + leaks)
        eventually(lambda: not Ipam(lab.api).problems(), "blocks and handles to agree")
        triggers, passes, freed = (
            controller.metric(f"ipamgc_{name}_total") - first
            for name, first in zip(names, start, strict=True)
        )
        peak = controller.get("/debug/memstats").json()["peakRssBytes"]
    live = {ip: before.handle_at(ip) for ip in before.allocations if ip != LEAK} | survivors
    after = Ipam(lab.api)
    lost = [ip for ip, handle in live.items() if after.handle_at(ip) != handle]
    print(f"triggers             {triggers:,.0f} in {time.monotonic() - began:.0f}s")
    print(f"passes               {passes:,.0f}")
    print(f"addresses freed      {freed:,.0f} of {leaks} leaked")
    print(f"live addresses lost  {len(lost)} of {len(live):,} checked")
    print(f"peak memory          {peak / 2**20:.0f} MiB")
    assert not lost, lost

    step("With no controller: release by hand")
    kubelet = Kubelet(lab.api, Cni(lab.api, FACTS["pool"]))
    leaked, container_id = kubelet.start("team-0/last", "work9")
    kubelet.stop("team-0/last", "work9", container_id, leak=True)
    show(lab, "ipamgc", "release", "--ip", leaked, "--ip", "172.18.87.1", "--grace", "0s", "--yes")


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    step("Starting etcd and kube-apiserver on loopback, with the reference cluster")
    with Lab() as lab:
        lab.plant(reference_world())
        if "--stay" not in sys.argv:
            return demo(lab)
        print(f"export KUBECONFIG={lab.kubeconfig}\nalias kubectl={tool('kubectl')}")
        print("Try: .venv/bin/ipamgc check    Ctrl-C stops the lab.", flush=True)
        return signal.pause()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)

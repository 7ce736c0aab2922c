"""Asks Calico's real CNI plugin and the model about the same random states.

    CALICO_BIN=DIR python -m tests.allocator.differential [--states N] [--first SEED] [--record]

The `calico` plugin makes interfaces and routes, so the whole run, control plane and all, moves
into network and mount namespaces of its own. That needs root.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.allocator import comparison
from tests.allocator.states import NODE, POD, State, is_native
from tests.lab import calico, crds
from tests.lab.cluster import Lab
from tests.lab.tools import tool

RECORDED = Path(__file__).with_name("recorded.jsonl")
UNSHARE = ["unshare", "--net", "--mount", "--propagation", "private"]


def _namespaces():
    return [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")]


def _furnish(outside):
    assert not set(outside) & set(_namespaces()), "not in namespaces of our own"
    # The plugin keeps a lock and a marker under /run.
    for command in ("mount -t tmpfs tmpfs /run", "ip link set lo up", "ip netns add pod"):
        subprocess.run(command.split(), check=True)


def ask_plugin(lab, state, seed):
    """The pod's addresses, or the error."""
    for prefix in ("crd.projectcalico.org", "projectcalico.org", "minions", "pods"):
        lab.etcd.delete_prefix(f"/registry/{prefix}/")
    lab.etcd.plant(lab.api.adapt(body) for body in state.world if body["kind"] != "IPAMHandle")
    assign = {f"assign_ipv{f}": str(f in state.families).lower() for f in (4, 6)}
    network = {
        "cniVersion": "0.3.1",
        "name": "k8s-pod-network",
        "type": "calico",
        "datastore_type": "kubernetes",
        "nodename": NODE,
        "nodename_file_optional": True,
        "log_level": "error",
        "policy": {"type": "k8s"},
        "kubernetes": {"kubeconfig": lab.kubeconfig},
        "ipam": {"type": "calico-ipam", **assign},
    }
    namespace, name = POD.split("/")
    environment = {
        "PATH": os.environ["PATH"],
        "GOGC": "off",
        "CNI_COMMAND": "ADD",
        "CNI_CONTAINERID": f"{seed:064x}",
        "CNI_NETNS": "/run/netns/pod",
        "CNI_IFNAME": "eth0",
        "CNI_PATH": str(calico.FOLDER),
        "CNI_ARGS": f"IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}",
    }
    done = subprocess.run(
        [calico.program("calico")],
        input=json.dumps(network),
        env=environment,
        capture_output=True,
        text=True,
    )
    result = json.loads(done.stdout)
    if done.returncode:
        return result["msg"]
    return [entry["address"].partition("/")[0] for entry in result["ips"]]


def compare(seeds, record):
    tally, lines = Counter(), []
    with Lab() as lab:
        for seed in sorted(seeds, key=is_native):
            state = State(seed)
            if state.native and lab.schema != crds.NATIVE:
                lab.reset(crds.NATIVE)
            answer = comparison.ask_model(state.world)
            real = ask_plugin(lab, state, seed)
            if problem := comparison.disagreement(state.world, answer, real, state.families):
                print(f"seed {seed}: {problem}", flush=True)
            tally["disagree" if problem else "agree"] += 1
            tally["dual-stack"] += len(state.families) == 2
            tally["rest on the CNI file"] += comparison.needs_the_cni_file(answer)
            tally[f"refused: {answer.reason}" if isinstance(real, str) else "served"] += 1
            for word in ("takes", "borrowed"):
                tally[f"served: {word}"] += not answer.reason and any(
                    word in part.detail for part in answer.families
                )
            brief = comparison.piece_of(real) if isinstance(real, str) else real
            lines.append((seed, state.digest(), brief))
    if record:
        old = map(json.loads, RECORDED.read_text().splitlines())
        lines += [tuple(line) for line in old if line[0] not in seeds]
        RECORDED.write_text("".join(json.dumps(line) + "\n" for line in sorted(lines)))
    print(json.dumps(dict(sorted(tally.items())), indent=2))
    return tally["disagree"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--record", action="store_true", help=f"keep them in {RECORDED.name}")
    parser.add_argument("--outside", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (calico.program("calico") and calico.program("calico-ipam")):
        parser.error("CALICO_BIN must name a folder that holds calico and calico-ipam")
    if not options.outside:
        # Inside there is no way out to fetch them.
        tool("etcd"), tool("kube-apiserver")
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--outside", *_namespaces()]
        os.execvp(UNSHARE[0], [*UNSHARE, *again])
    # So that the control plane is stopped too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    _furnish(options.outside)
    seeds = range(options.first, options.first + options.states)
    sys.exit(1 if compare(seeds, options.record) else 0)


if __name__ == "__main__":
    main()

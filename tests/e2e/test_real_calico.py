"""Against Calico's own programs (v3.32.1), and against objects that they once wrote."""

import json
import os
import re

import pytest

from tests.lab import calico, cases, crds, world
from tests.lab.checker import Ipam
from tests.lab.cni import Cni, Kubelet
from tests.lab.processes import ROOT, eventually, kill
from tests.lab.product import QUICK, ipamgc
from tests.lab.world import World
from tests.support import settles, verdicts

# Written by Calico's IPAM plugin. To make it anew, run with CALICO_BIN and REWRITE_FIXTURE=1.
FIXTURE = ROOT / "tests/data/written-by-calico.json"


def small_cluster(lab, pool="10.0.0.0/29", size=29):
    state = World(bare=True)
    state.pool("four", pool, blockSize=size)
    state.node("n1")
    state.node("n2")
    state.add(world.calico("KubeControllersConfiguration", "default", controllers={}))
    state.add({"kind": "Namespace", "metadata": {"name": "shop"}})
    for body in state:
        lab.api.ensure(body)


def calicoctl_check(lab, *flags):
    output = calico.calicoctl(lab, "ipam", "check", *flags)
    return int(re.search(r"found (\d+) problems", output)[1]), output


@calico.needs("calico-ipam", "calicoctl")
@pytest.mark.parametrize("schema", [crds.DEFAULT, crds.NATIVE])
def test_the_plugin_allocates_what_we_free_and_deletes_cleanly(lab, start):
    small_cluster(lab)
    kubelet = Kubelet(lab.api, calico.RealCni(lab))
    pods = {f"shop/p{number}": kubelet.start(f"shop/p{number}", "n1") for number in range(8)}
    leaked = set()
    for key in list(pods)[1::2]:
        ip, container_id = pods.pop(key)
        kubelet.stop(key, "n1", container_id, leak=True)
        leaked.add(ip)
    assert calicoctl_check(lab)[0] == 4
    lab.configure(**QUICK | {"orphanGracePeriod": "1m"}, dryRun=False)
    start()
    settles(lab, [ip for ip, _ in pods.values()])
    assert calicoctl_check(lab)[0] == 0

    again = {f"shop/q{number}": kubelet.start(f"shop/q{number}", "n1") for number in range(4)}
    assert {ip for ip, _ in again.values()} == leaked
    for key, (_, container_id) in (pods | again).items():
        kubelet.stop(key, "n1", container_id)
    settles(lab, [])
    assert calicoctl_check(lab)[0] == 0


@calico.needs("calico-ipam", "calicoctl")
def test_check_agrees_with_calicoctl_and_releases_from_its_report(lab, tmp_path):
    small_cluster(lab, "10.0.0.0/24", 30)
    kubelet, live = Kubelet(lab.api, calico.RealCni(lab)), []
    for number in range(12):
        key, node = f"shop/p{number}", f"n{number % 2 + 1}"
        ip, container_id = kubelet.start(key, node)
        live.append(ip) if number % 4 else kubelet.stop(key, node, container_id, leak=True)
    lab.api.create(World().handle("orphan", block={"10.0.0.0/30": 1}))
    _, output = calicoctl_check(lab, "-o", tmp_path / "report.json")
    ours = json.loads(ipamgc("check", "--kubeconfig", lab.kubeconfig, "-o", "json").stdout)
    theirs = {
        name: int(re.search(pattern, output)[1])
        for name, pattern in {
            "blocks": r"Found (\d+) IPAM blocks",
            "allocations": r"record (\d+) allocations",
            "inUse": r"Workloads and nodes are using (\d+) IPs",
            "leaked": r"Found (\d+) IPs that are allocated in IPAM but not actually in use",
            "orphans": r"Found (\d+) handles with no matching IPs",
        }.items()
    }
    orphans = sum(finding["kind"] == "orphan-handle" for finding in ours["findings"])
    assert {**ours["summary"], "orphans": orphans} == theirs
    assert (theirs["leaked"], theirs["orphans"]) == (3, 1)
    lab.configure(unsafeShortGrace=True)
    flags = ["--from-report", tmp_path / "report.json", "--grace=0s", "--yes"]
    assert ipamgc("release", "--kubeconfig", lab.kubeconfig, *flags).returncode == 0
    settles(lab, live)


def removed(before, after):
    gone = {kind: objects.keys() - after.objects[kind] for kind, objects in before.objects.items()}
    return {"addresses": before.allocations.keys() - after.allocations, **gone}


def run_peer(lab):
    """Until IPAM has not changed for several of its scans."""
    peer, log = calico.kube_controllers(lab, grace="2s")
    try:
        eventually(
            lambda: "Successfully garbage collected" in log.read_text(), "the peer to collect"
        )
        last = None
        while last != (last := Ipam(lab.api).objects):
            scans = log.read_text().count("Performing a full scan")
            eventually(
                lambda scans=scans: log.read_text().count("Performing a full scan") > scans + 5
            )
    finally:
        kill(peer)


# The cases that docs/rules.md lists as differences, with the addresses that only one of us frees.
DIFFERENT = {
    "finished-pods": ({"10.101.0.2"}, set()),
    "pending-namesake": ({"10.113.0.0"}, set()),
    "sandbox-retry-storm": ({f"10.109.0.{last}" for last in range(1, 12)}, set()),
    "orphan-handles": (set(), set()),
    "stale-affinities": (set(), set()),
    "secondary-network": (set(), {"10.110.0.1"}),
    "status-and-annotation-disagree": (set(), {"10.106.0.2"}),
    "wrong-node": (set(), {"10.105.0.1"}),
}


@calico.needs("kube-controllers")
def test_from_the_same_start_calicos_collector_ends_as_we_do_but_for_the_documented_cases(lab):
    names = [name for name in cases.CASES if name != "invalid-block"]
    cases.load(lab.api, names)
    for affinity in lab.api.list("BlockAffinity"):
        lab.api.update(calico.labelled(affinity))
    before = Ipam(lab.api)
    run_peer(lab)
    theirs, different = removed(before, Ipam(lab.api)), {}
    # test_cases.py shows that we end exactly as each case expects.
    for name in names:
        case = cases.CASES[name]
        own = Ipam(bodies=case["items"])
        mine = {
            "addresses": set(case["expect"]["released"]),
            **{k: set(v) for k, v in case["expect"]["deleted"].items()},
        }
        universe = {"addresses": own.allocations, **own.objects}
        peers = {kind: theirs[kind] & universe[kind].keys() for kind in mine}
        if peers != mine:
            different[name] = (
                mine["addresses"] - peers["addresses"],
                peers["addresses"] - mine["addresses"],
            )
    assert different == DIFFERENT


@calico.needs("calico-ipam", "calicoctl", "kube-controllers")
def test_run_together_they_corrupt_nothing(lab, start):
    small_cluster(lab, "10.0.0.0/24", 29)
    lab.api.create(world.node("n3"))
    lab.configure(**QUICK | {"leakGracePeriod": "3s", "orphanGracePeriod": "5s"}, dryRun=False)
    kubelet, live = Kubelet(lab.api, calico.RealCni(lab)), []
    peer, log = calico.kube_controllers(lab, grace="3s")
    try:
        controller = start()
        for number in range(60):
            key, node = f"shop/p{number}", f"n{number % 3 + 1}"
            ip, container_id = kubelet.start(key, node)
            live.append(ip) if node != "n3" and number % 2 else kubelet.stop(
                key, node, container_id, leak=True
            )
        lab.api.delete("Node", "n3")
        settles(lab, live)
    finally:
        kill(peer)
    assert calicoctl_check(lab)[0] == 0
    theirs = log.read_text().count("Successfully garbage collected")
    ours = len(controller.logged("released address"))
    print(f"ipamgc freed {ours}, and kube-controllers {theirs}")
    assert ours + theirs >= 40


def play(lab, cni):
    """Three adds and a delete, and what they leave."""
    small_cluster(lab)
    for name in ("kept", "deleted", "leaked"):
        lab.api.create(world.pod(f"shop/{name}"))
        cni.add("n1", f"shop/{name}", world.sandbox(name))
    cni.delete("n1", "shop/deleted", world.sandbox("deleted"))
    bodies = [body for objects in Ipam(lab.api).objects.values() for body in objects.values()]
    for body in bodies:
        del body["metadata"]["managedFields"]
    return bodies


def essence(bodies):
    """Without what differs from one run to the next."""
    specs = {body["metadata"]["name"]: json.loads(json.dumps(body["spec"])) for body in bodies}
    block = specs["10-0-0-0-29"]
    first = min(block["sequenceNumberForAllocation"].values())
    block["sequenceNumber"] -= first
    block["sequenceNumberForAllocation"] = {
        k: v - first for k, v in block["sequenceNumberForAllocation"].items()
    }
    block.pop("affinityClaimTime", None)
    for attribute in block["attributes"]:
        attribute["secondary"]["timestamp"] = bool(attribute["secondary"]["timestamp"])
    return specs


@calico.needs("calico-ipam")
def test_the_fixture_is_what_the_plugin_writes(lab):
    written = play(lab, calico.RealCni(lab))
    if os.environ.get("REWRITE_FIXTURE"):
        FIXTURE.write_text(json.dumps(written, indent=1) + "\n")
    assert essence(written) == essence(json.loads(FIXTURE.read_text()))


def test_the_simulated_cni_writes_what_the_plugin_wrote(lab):
    assert essence(play(lab, Cni(lab.api, "10.0.0.0/29", 29))) == essence(
        json.loads(FIXTURE.read_text())
    )


def test_we_read_and_collect_what_the_plugin_wrote(lab, start):
    state = World(bare=True)
    state.node("n1")
    for body in json.loads(FIXTURE.read_text()):
        del body["metadata"]["resourceVersion"]
        state.add(body)
    state.pod("shop/kept", annotations={"cni.projectcalico.org/containerID": world.sandbox("kept")})
    assert verdicts(state) == {
        "10.0.0.0": ("keep", "in-use", 9),
        "10.0.0.2": ("leak", "pod-gone", 8),
    }
    lab.plant(state)
    start()
    settles(lab, ["10.0.0.0"])

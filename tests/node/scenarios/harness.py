"""The cluster is sealed, and its judges see what they are there to see."""

import json
import os
from pathlib import Path

import psutil

from tests.lab.api import key_of
from tests.lab.processes import eventually
from tests.node import calico_node, cgroups, isolation, traffic
from tests.node.cluster import condition
from tests.node.host import run

# SYS_MODULE, SYS_ADMIN, SYS_RESOURCE and BPF.
MACHINE_WIDE_CAPABILITIES = sum(1 << bit for bit in (16, 21, 24, 39))


def links(shown):
    return {link["ifname"]: link for link in json.loads(shown) if link}


def cannot_change_the_kernel(root):
    for folder in (root / "sys", *(root / "proc/sys").iterdir()):
        assert os.statvfs(folder).f_flag & os.ST_RDONLY or folder.name == "net", folder
    for name in isolation.KUBELET_SYSCTLS:
        assert (root / "proc/sys" / name).stat().st_dev != (root / "proc/sys").stat().st_dev, name


def test_it_has_no_link_out_and_cannot_change_the_kernel(cluster, pods):
    pods.witnesses()
    show = ("ip", "-json", "link", "show", "up")
    hub = links(run(*show))
    assert hub.keys() == {"lo", isolation.BRIDGE, "node1", "node2", "node3"}
    for family in ("-4", "-6"):
        assert not run("ip", family, "route", "show", "default")
    assert Path("/proc/sys/net/ipv4/ip_forward").read_text() == "0\n"
    cannot_change_the_kernel(Path("/"))
    for node in cluster.nodes:
        own = links(node.run(*show))
        assert sorted(name[:4] for name in own) == ["cali", "eth0", "lo", "vxla", "vxla"]
        assert own["eth0"]["link_index"] == hub[node.name]["ifindex"]
        assert not set(isolation.namespaces(node.pid)) & set(isolation.namespaces())
        cannot_change_the_kernel(node.file("/"))
    cap = "memory.max" if cgroups.version() == 2 else "memory/memory.limit_in_bytes"
    assert int((cgroups.MOUNT / cap).read_text()) == cgroups.MEMORY_CAP

    programs = psutil.process_iter(["name", "cmdline"])
    felixes = [p for p in programs if p.info["name"] == "calico-node" and "-felix" in p.cmdline()]
    assert len(felixes) == 3
    for felix in felixes:
        cannot_change_the_kernel(Path(f"/proc/{felix.pid}/root"))
        rows = Path(f"/proc/{felix.pid}/status").read_text().splitlines()
        (bound,) = (row.split()[1] for row in rows if row.startswith("CapBnd:"))
        assert not int(bound, 16) & MACHINE_WIDE_CAPABILITIES
        assert felix.environ()["FELIX_USAGEREPORTINGENABLED"] == "false"


def test_the_judges_notice_a_wrong_release(cluster, pods, watchdog):
    witnesses = pods.witnesses()
    traffic.flows(cluster)
    cluster.erase_ipam()
    traffic.answered_by(traffic.NOBODY, witnesses[:1], witnesses[1].addresses)
    assert traffic.faults(cluster)
    unbooked = {f"{ip} was in use and not booked" for box in witnesses for ip in box.addresses}
    eventually(lambda: watchdog.violations == unbooked, "the watchdog")
    pods.delete(*(box.pod for box in witnesses))
    watchdog.violations.clear()


def test_an_eviction_restarts_calico_node_and_its_pod_is_ready_only_while_it_runs(cluster):
    node = cluster.node3
    old = key_of(cluster.calico_pod(node))
    node.file(calico_node.HOLD).touch()
    named = {"name": old.partition("/")[2]}
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": named}
    cluster.api.request("POST", cluster.api.path("Pod", old) + "/eviction", eviction)
    eventually(lambda: not cluster.api.get("Pod", old), "it to end")
    eventually(lambda: (p := cluster.calico_pod(node)) and p["status"]["phase"] == "Running")
    assert condition(cluster.calico_pod(node), "Ready") == "False"
    programs = psutil.Process(node.pid).children(recursive=True)
    assert "calico-node" not in [program.name() for program in programs]
    node.file(calico_node.HOLD).unlink()
    cluster.healthy()

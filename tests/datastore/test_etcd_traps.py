"""What differs on Calico's etcd datastore. In the lab every Calico Node has a name of its own."""

import json
import sys

import pytest

from tests.lab import cases, world
from tests.lab.calico_etcd import IPAM, as_text, calico_node, endpoint, host_of
from tests.lab.checker import Ipam
from tests.lab.cluster import ETCD
from tests.lab.processes import eventually
from tests.lab.product import QUICK, ipamgc
from tests.lab.world import World
from tests.support import LEAK, LIVE, leaky_world, settles

TUNNEL = "projectcalico.org/IPv4VXLANTunnelAddr"


@pytest.fixture
def schema():
    return ETCD


@pytest.fixture
def check(command):
    def findings(*flags):
        done = command("check", "-o", "json", *flags)
        assert done.exit_code in (0, 1), done.stderr
        found = json.loads(done.stdout)["findings"]
        return sorted((f.get("ip") or f["name"], f["kind"], f["reason"]) for f in found)

    return findings


def put(lab, *entries):
    lab.etcd.write(as_text(entries))


def values(lab, prefix):
    return {key.removeprefix(prefix): json.loads(text) for key, text, _ in lab.etcd.under(prefix)}


def test_calicos_node_names_are_translated_both_ways(lab, command, check):
    state = leaky_world()
    state.pod("shop/starting")
    state.booked("shop/starting", "10.0.0.2")
    state.booked("kube-system/static-n1", "10.0.0.3")
    state.node("n2", annotations={TUNNEL: "10.0.1.0"})
    held = world.cni_annotations(["10.0.1.1"], world.sandbox("db"))
    state.pod("shop/db", "n2", ["10.0.1.1"], annotations=held)
    lab.plant(state)
    assert [found[:2] for found in check()] == [
        (LEAK, "leaked-address"),
        ("10.0.1.0", "unallocated-address"),
        ("10.0.1.1", "unallocated-address"),
    ]
    assert "n1" in command("explain", "10.0.0.2").stdout.replace(",", " ").split()
    assert ipamgc("repair", "--kubeconfig", lab.kubeconfig, "--yes").returncode == 0

    host, block = host_of("n2"), values(lab, f"{IPAM}assignment/ipv4/block/")["10.0.1.0-26"]
    assert block["affinity"] == f"host:{host}"
    assert {a["secondary"]["node"] for a in block["attributes"]} == {host}
    assert {"affinity_claim_time"} == block.keys() & {
        "affinity_claim_time",
        "affinityClaimTime",
        "strictAffinity",
        "exactHandles",
    }
    assert f"vxlan-tunnel-addr-{host}" in [a["handle_id"] for a in block["attributes"]]
    assert values(lab, f"{IPAM}handle/vxlan-tunnel-addr-") == {
        host: {"block": {"10.0.1.0/26": 1}, "deleted": False}
    }
    assert values(lab, f"{IPAM}host/{host}/") == {
        "ipv4/block/10.0.1.0-26": {"state": "confirmed", "deleted": False}
    }
    assert check() == [(LEAK, "leaked-address", "pod-gone")]


def test_handles_keep_their_case_and_a_write_changes_nothing_else(lab, start, check):
    state = World()
    secondary = {"namespace": "shop", "node": "n1"}
    state.allocate(LEAK, "Net.AB", secondary | {"pod": "gone"}, handle_object=False)
    state.allocate("10.0.0.2", "net.ab", secondary | {"pod": "upper"}, handle_object=False)
    state.allocate("10.0.0.3", "NET.AB", {"node": "n1"}, handle_object=False, future=None)
    state.pod("shop/upper")
    state.of_kind("IPAMBlock")[0]["spec"]["future"] = {"big": 2**64 - 1}
    lab.plant(state)
    counts = {"block": {"10.0.0.0/26": 1}, "deleted": False}
    put(lab, *((f"{IPAM}handle/{name}", counts) for name in ("Net.AB", "net.ab", "NET.AB")))
    assert check() == [(LEAK, "leaked-address", "pod-gone")]
    (before,) = values(lab, f"{IPAM}assignment/").values()
    start()
    eventually(lambda: "Net.AB" not in values(lab, f"{IPAM}handle/"))
    assert values(lab, f"{IPAM}handle/").keys() >= {"net.ab", "NET.AB"}
    (after,) = values(lab, f"{IPAM}assignment/").values()
    assert after["attributes"] == [a for a in before["attributes"] if a["handle_id"] != "Net.AB"]
    assert (after.keys(), after["future"]) == (before.keys(), before["future"])


def test_an_endpoint_is_a_claim_only_for_its_own_living_pod(lab, check):
    state, long_ago = World(), {"creationTimestamp": world.rfc3339(3600)}
    state.node("n2")
    state.pod("shop/pulling")
    state.pod("shop/done", phase="Succeeded")
    state.pod("shop/moved", "n2")
    # Its endpoint and its allocation look older than it is, and no clock alone decides.
    state.pod("shop/slow-clock")
    state.pod("shop/overwritten")
    forged = world.cni_annotations(["10.0.0.7"], world.sandbox("shop/deleted"))
    entries = []
    for last, (name, age, stamp) in enumerate(
        [
            ("pulling", 3600, {}),
            ("done", 0, {}),
            ("moved", 0, {}),
            ("slow-clock", 3600, long_ago),
            ("overwritten", 0, long_ago),
            ("gone", 0, {}),
        ],
        1,
    ):
        key, ip = f"shop/{name}", f"10.0.0.{last}"
        state.booked(key, ip, age=age)
        entries.append(endpoint(key, host_of("n1"), [f"{ip}/32"], world.sandbox(key), **stamp))
    state.booked("shop/deleted", "10.0.0.7")
    lab.plant(state)
    lab.etcd.plant([world.pod("shop/forger", annotations=forged)])
    put(lab, *entries)
    assert [(ip, reason) for ip, _, reason in check()] == [
        ("10.0.0.2", "pod-finished"),
        ("10.0.0.3", "pod-recreated"),
        ("10.0.0.6", "pod-gone"),
        ("10.0.0.7", "pod-gone"),
    ]


def with_strangers(lab):
    """Each of these hosts has all that would be garbage on a deleted node."""
    state = leaky_world()
    state.node("renamed")
    for third, name in enumerate(("outside", "elsewhere", "unreadable", "renamed"), 1):
        state.block(f"10.0.{third}.0/26", name)
        state.tunnel(f"10.0.{third}.0", name)
        state.booked(f"theirs/{name}", f"10.0.{third}.1", name)
        state.block(f"10.0.{third}.64/26", name)
        state.add(world.affinity(f"10.0.{third}.128/26", name))
    lab.plant(state)
    put(
        lab,
        calico_node(host_of("outside"), ipv4VXLANTunnelAddr="10.0.1.0"),
        calico_node(host_of("elsewhere"), "elsewhere", ipv4VXLANTunnelAddr="10.0.2.0"),
        (calico_node(host_of("unreadable"))[0], "{"),
        calico_node("second-name", "renamed"),
    )


def test_hosts_that_the_cluster_cannot_vouch_for_are_left_alone(lab, proxy, start, check):
    with_strangers(lab)
    put(lab, calico_node("unbooked", bgp={"ipv4IPIPTunnelAddr": "10.0.8.0"}))
    assert [found[:2] for found in check()] == [
        (LEAK, "leaked-address"),
        ("10.0.8.0", "unallocated-address"),
    ]
    held = Ipam(lab.api).allocations.keys() - {LEAK}
    lab.configure(**QUICK, repair={"enabled": True, "gracePeriod": "100ms"}, dryRun=False)
    controller = start()
    eventually(lambda: Ipam(lab.api).allocations.keys() == held)
    controller.passes()
    assert [call.resource for call in proxy.ipam_writes] == ["ipamblocks", "ipamhandles"]

    put(lab, (calico_node(host_of("elsewhere"))[0], None))
    eventually(lambda: not [n for n in Ipam(lab.api).affinities if n.startswith("elsewhere")])
    assert Ipam(lab.api).allocations.keys() == held - {"10.0.2.0", "10.0.2.1"}


def test_a_node_is_gone_only_once_its_calico_node_is_too(lab, proxy, start):
    state = World()
    state.node("n2", annotations={TUNNEL: "10.0.1.0"})
    state.block("10.0.1.0/26", "n2")
    state.tunnel("10.0.1.0", "n2")
    lab.plant(state)
    controller = start()
    lab.api.request("DELETE", lab.api.path("Node", "n2"))
    controller.passes()
    assert proxy.ipam_writes == []
    lab.api.delete("Node", "n2")
    settles(lab, [LIVE])
    eventually(lambda: lab.api.names("IPAMBlock") == {"10-0-0-0-26"})
    assert controller.metric("ipamgc_relists_total") == 0


def other_nodes(lab):
    put(lab, calico_node(host_of("n1"), "their-node"))


def same_nodes_but_other_pods(lab):
    lab.api.delete("Pod", "shop/web")
    lab.plant([world.pod("shop/web", ips=["10.0.0.9"])])


def same_nodes_and_no_pods(lab):
    lab.api.delete("Pod", "shop/web")


def no_calico(lab):
    lab.etcd.delete_prefix("/calico/")


@pytest.mark.parametrize(
    "change", [other_nodes, same_nodes_but_other_pods, same_nodes_and_no_pods, no_calico]
)
def test_another_clusters_etcd_is_refused_by_every_command(lab, proxy, command, change):
    lab.plant(leaky_world())
    change(lab)
    for words in ("check", f"explain {LEAK}", "release --yes", "repair --yes", "dump"):
        done = command(*words.split())
        assert (done.exit_code, "are of one cluster" in done.stderr) == (2, True), done.stderr
    with pytest.raises(json.JSONDecodeError):
        json.loads(done.stdout)
    assert proxy.ipam_writes == []


def test_the_controller_writes_only_while_the_two_belong_together(lab, proxy, start):
    lab.plant(leaky_world())
    same_nodes_but_other_pods(lab)
    start()
    assert "are of one cluster" in lab.condition("DatastoreUsable", "False")
    assert ("counts" in lab.status(), proxy.ipam_writes) == (False, [])
    lab.plant(World().of_kind("Pod"))
    settles(lab, [LIVE])


def test_old_and_odd_values_are_read_as_calico_reads_them(lab, command, check):
    lab.plant(World())
    host, blocks = host_of("n1"), f"{IPAM}assignment/ipv4/block/"
    old = world.empty_block("10.0.1.0/30", None)["spec"] | {"hostAffinity": host, "affinity": None}
    world.book(old, 0, {"handle_id": None, "secondary": None})
    put(
        lab,
        (f"{IPAM}host/{host}", "{}"),
        (f"{IPAM}host/{host}/ipv4/block/10.0.1.0-30", ""),
        (f"{blocks}10.0.1.0-30", old | {"sequenceNumberForAllocation": None}),
        (f"{blocks}10.0.2.0-26", "not JSON"),
        (f"{IPAM}config", {"strict_affinity": True}),
    )
    assert [found[:2] for found in check()] == [
        ("10-0-1-0-30", "block-size-mismatch"),
        ("10-0-2-0-26", "invalid-block"),
    ]
    items = json.loads(command("dump").stdout)["items"]
    (config,) = (item["spec"] for item in items if item["kind"] == "IPAMConfig")
    assert (config["strictAffinity"], config["autoAllocateBlocks"]) == (True, False)


def test_a_dump_gives_the_verdicts_of_the_live_cluster(lab, command, check, tmp_path):
    cases.load(lab.api)
    with_strangers(lab)
    put(lab, (f"{IPAM}handle/Orphan", {"block": {}}))
    live = check()
    (tmp_path / "dump.json").write_text(command("dump").stdout)
    # A dump holds endpoints only as a part of their pods.
    assert check("--from", tmp_path / "dump.json") == [f for f in live if f[1] != "stale-endpoint"]
    assert ("Orphan", "orphan-handle", "unused") in live
    assert len(live) > len(cases.expected("released"))


def test_release_works_by_hand(lab):
    lab.plant(leaky_world())
    lab.configure(**QUICK)
    done = ipamgc("release", "--kubeconfig", lab.kubeconfig, "--yes", "--grace=1s")
    assert done.returncode == 0, done.stderr
    settles(lab, [LIVE])


@pytest.mark.parametrize("schema", ["minimal"])
def test_the_kubernetes_datastore_loads_none_of_it(lab):
    lab.plant(World())
    program = (sys.executable, "-X", "importtime", "-m", "ipamgc")
    done = ipamgc("check", "--kubeconfig", lab.kubeconfig, program=program)
    assert "ipamgc.datastore.connect" in done.stderr
    assert (done.returncode, "datastore.etcd" in done.stderr) == (0, False)

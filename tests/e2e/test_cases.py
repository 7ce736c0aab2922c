"""The real controller against the real API server."""

import pytest

from tests.lab import cases, crds, world
from tests.lab.checker import Ipam
from tests.lab.cluster import DATASTORES, ETCD
from tests.lab.cni import Cni, Kubelet
from tests.lab.processes import eventually
from tests.lab.product import QUICK, altered, ipamgc
from tests.lab.proxy import answer
from tests.lab.world import World
from tests.support import LEAK, LIVE, RELEASED, leaky_world, settles

on_both = pytest.mark.parametrize("schema", DATASTORES)
KUBEVIRT = [
    crds.minimal("kubevirt.io/v1", kind, "Namespaced")
    for kind in ("VirtualMachine", "VirtualMachineInstance")
]


@pytest.mark.parametrize(
    ("schema", "source"),
    [*((s, "watch") for s in (*crds.SCHEMAS, ETCD)), *((s, "poll") for s in DATASTORES)],
)
def test_every_case_passes_dry_run_first(lab, proxy, start, source):
    cases.load(lab.api)
    before, leaks = Ipam(lab.api), cases.expected("released")
    lab.configure(**QUICK, podSource=source)
    controller = start()

    def decided(event):
        return sorted(line["ip"] for line in controller.logged(event))

    eventually(lambda: len(decided("would release address")) >= len(leaks), "dry-run's decisions")
    controller.passes(2)
    assert decided("would release address") == sorted(leaks)
    assert controller.metric("ipamgc_leaked_addresses") == len(leaks)
    assert controller.metric("ipamgc_dry_run_decisions_total", kind="leaked-address") == len(leaks)
    assert all(
        controller.metric("ipamgc_findings", kind=kind) for kind in cases.expected("findings")
    )
    assert (proxy.ipam_writes, controller.metric(RELEASED)) == ([], 0)

    lab.run(
        "kubectl",
        "patch",
        "ipamgcconfig",
        "default",
        "--type=merge",
        '-p={"spec":{"dryRun":false}}',
    )
    eventually(
        lambda: not cases.shortfall(before, Ipam(lab.api)), "the cases' outcomes", interval=0.5
    )
    controller.passes(2)
    assert cases.shortfall(before, Ipam(lab.api)) == {}
    assert decided("released address") == sorted(leaks)
    assert controller.metric(RELEASED) == len(leaks)
    assert bool(proxy.seen(["watch"], ["pods"])) == (source == "watch")
    line = next(
        line for line in controller.logged("released address") if line["ip"] == "10.100.0.1"
    )
    former, sequence = before.allocations["10.100.0.1"]
    assert line["allocation"] == {**former, "ordinal": 1, "sequenceNumber": str(sequence)}

    settled = ["default", "Enforcing", "0", str(len(leaks))]
    eventually(lambda: lab.columns()[1][:4] == settled, f"the row {settled}", interval=0.5)
    assert lab.columns()[0][:7] == ["NAME", "MODE", "LEAKS", "RELEASES", "LAST", "PASS", "AGE"]


def test_one_write_frees_a_blocks_leaks_and_a_deadline_needs_no_trigger(lab, proxy, start):
    state = World()
    for last in range(1, 9):
        state.booked(f"shop/gone-{last}", f"10.0.0.{last}")
    lab.plant(state)
    lab.configure(
        dryRun=False, leakGracePeriod="3s", sync={"minInterval": "1s", "fullScanInterval": "1h"}
    )
    start()
    settles(lab, [LIVE])
    assert [call.verb for call in proxy.ipam_writes] == ["update", *["delete"] * 8]
    assert proxy.ipam_writes[0].at - proxy.seen(["list"], ["ipamblocks"])[0].at >= 3
    pods_read = {call.name for call in proxy.seen(["get"], ["pods"])}
    assert pods_read == {"ipamgc-probe", *(f"gone-{n}" for n in range(1, 9))}


@on_both
def test_blocks_of_every_size_are_collected(lab, start):
    state = World()
    state.pool("six", "fd00::/64")
    for cidr, ip in {
        "10.0.16.0/20": "10.0.31.255",
        "10.0.1.0/31": "10.0.1.1",
        "10.0.2.7/32": "10.0.2.7",
        "fd00::1000/116": "fd00::1fff",
        "fd00::7/128": "fd00::7",
    }.items():
        state.block(cidr, "gone")
        state.booked(f"shop/{world.name_of(cidr)}", ip, "gone")
    for body in state:
        lab.api.add(body)
    start()
    settles(lab, [LIVE])
    eventually(lambda: lab.api.names("IPAMBlock") == {"10-0-0-0-26"}, "the blocks to go")


@pytest.mark.parametrize("schema", ["minimal"])
def test_fields_that_we_do_not_know_survive_a_write(lab, start):
    state = leaky_world()
    block = state.of_kind("IPAMBlock")[0]
    block["spec"]["future"] = block["spec"]["attributes"][0]["future"] = {"big": 2**62 + 1}
    block["metadata"]["annotations"] = {"projectcalico.org/metadata": '{"creationTimestamp":null}'}
    lab.plant(state)
    start()
    settles(lab, [LIVE])
    after = lab.api.get("IPAMBlock", "10-0-0-0-26")
    assert after["spec"]["future"] == after["spec"]["attributes"][0]["future"] == {"big": 2**62 + 1}
    assert after["metadata"]["annotations"] == block["metadata"]["annotations"]
    assert after["spec"]["sequenceNumber"] == block["spec"]["sequenceNumber"] + 1


@on_both
def test_tombstones_windows_blocks_and_ownerless_blocks_go(lab, start):
    state = World()
    state.block("10.0.1.0/26", "n1")["spec"]["deleted"] = True
    state.handle("half-deleted", deleted=True)
    state.add(world.affinity("10.0.9.0/26", "n1", deleted="true"))
    state.block("10.0.2.0/26", None)
    state.block("10.0.3.0/26", None)
    state.booked("shop/gone", "10.0.3.1")
    for third, node in ((4, "gone"), (5, "n1")):
        state.block(f"10.0.{third}.0/26", node)
        state.allocate(f"10.0.{third}.0", "windows-reserved-ipam-handle", handle_object=False)
    lab.plant(state)
    start()
    settles(lab, [LIVE, "10.0.5.0"])
    eventually(lambda: lab.api.names("IPAMBlock") == {"10-0-0-0-26", "10-0-5-0-26"}, "blocks to go")
    eventually(lambda: len(lab.api.names("IPAMHandle")) == 1, "the tombstone to go")


def test_only_the_named_pools_are_written(lab, proxy, start):
    state = leaky_world()
    state.pool("other", "10.1.0.0/16")
    state.block("10.1.0.0/26", "n1")
    state.booked("shop/elsewhere", "10.1.0.1")
    lab.plant(state)
    lab.configure(**QUICK, dryRun=False, pools=["pool", "misspelt"])
    controller = start()
    settles(lab, [LIVE, "10.1.0.1"])
    controller.passes()
    assert controller.metric("ipamgc_leaked_addresses", pool="other") == 1
    assert "misspelt" in lab.condition("PoolsFound", "False")
    assert len(proxy.ipam_writes) == 2


def test_the_floor_holds_unless_it_is_lifted(lab, start):
    state = leaky_world()
    state.booked("shop/web", "10.0.0.2", box="old")
    state.handle("orphan")
    lab.plant(state)
    lab.configure(**QUICK | {"unsafeShortGrace": False}, dryRun=False)
    controller = start()
    controller.wait_for(RELEASED, 1)
    controller.passes()
    assert {f["reason"] for f in controller.get("/debug/findings").json()["findings"]} == {
        "address-replaced",
        "unused",
    }
    lab.configure(unsafeShortGrace=True)
    settles(lab, [LIVE])
    assert "test clusters only" in lab.condition("UnsafeShortGrace", "True")


@pytest.mark.parametrize("schema", [crds.NEWEST, ETCD])
def test_a_cooldown_is_written_when_calico_wants_one_and_freed_when_it_ends(lab, start):
    state = leaky_world()
    state.settings(ipCooldownSeconds=600)
    state.allocate("10.0.0.2", releasedAt=world.rfc3339(601))
    state.allocate("10.0.0.3", releasedAt=world.rfc3339(10))
    for body in state:
        lab.api.add(body)
    controller = start()
    controller.wait_for(RELEASED, 1)
    settles(lab, [LIVE, LEAK, "10.0.0.3"])
    assert list(Ipam(lab.api).allocations[LEAK][0]) == ["releasedAt"]
    lab.api.patch("IPAMConfig", "default", {"spec": {"ipCooldownSeconds": 1}})
    settles(lab, [LIVE])
    assert controller.metric(RELEASED) == 1


def test_a_vms_address_goes_only_when_vm_and_vmi_are_proven_gone(lab, proxy, start):
    state = World()
    for last, name in enumerate(["gone", "stopped", "bare-vmi", "owned-vmi"], 1):
        state.vm(f"shop/{name}", f"10.0.0.{last}")
    lab.plant(state)
    controller = start(program=altered("short-vm-floor"))
    controller.passes()
    forbidden = proxy.on("get", "virtualmachines", answer(403))
    lab.install(KUBEVIRT)
    owner = {
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachine",
        "name": "owned-vmi",
        "uid": "1",
    }
    for kind, name, owners in (
        ("VirtualMachine", "stopped", []),
        ("VirtualMachineInstance", "bare-vmi", []),
        ("VirtualMachineInstance", "owned-vmi", [owner]),
    ):
        lab.api.create(
            {
                "kind": kind,
                "metadata": {"namespace": "shop", "name": name, "ownerReferences": owners},
            }
        )
    eventually(lambda: forbidden.hits >= 8, "two refused look-ups of each VM")
    assert (proxy.ipam_writes, controller.metric("ipamgc_leaked_addresses")) == ([], 0)
    forbidden.end()
    settles(lab, [LIVE, "10.0.0.2", "10.0.0.3", "10.0.0.4"])
    controller.wait_for(RELEASED, 1, reason="vm-gone")


def test_a_migration_to_the_v3_group_is_followed(lab, proxy, start):
    state = leaky_world()
    state.info["spec"]["datastoreReady"] = False
    lab.plant(state)
    controller = start()
    assert "locked" in lab.condition("DatastoreUsable", "False")
    lab.install(crds.definitions(crds.NATIVE))
    lab.api.calico = crds.api_version(crds.NATIVE)
    lab.plant(leaky_world())
    settles(lab, [LIVE])
    assert {call.request.path.split("/")[2] for call in proxy.ipam_writes} == {"projectcalico.org"}
    assert controller.status_of("/healthz") == 200


def etcd_datastore(state):
    state.info["spec"]["clusterType"] = "k8s,bgp"


def host_local(state):
    state.node("n1")["spec"] = {"podCIDR": "10.0.0.0/24"}
    for body in state.of_kind("IPAMBlock", "IPAMHandle", "BlockAffinity"):
        state.remove(body["kind"], body["metadata"]["name"])


def declared_host_local(state):
    container = {
        "name": "calico-node",
        "image": "x",
        "env": [{"name": "USE_POD_CIDR", "value": "true"}],
    }
    metadata = {"namespace": "kube-system", "name": "calico-node"}
    state.add(
        {
            "kind": "DaemonSet",
            "metadata": metadata,
            "spec": {"template": {"spec": {"containers": [container]}}},
        }
    )


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (etcd_datastore, "etcd"),
        (lambda state: state.remove("ClusterInformation", "default"), "etcd"),
        (host_local, "host-local"),
        (declared_host_local, "host-local"),
    ],
)
def test_a_cluster_whose_ipam_we_cannot_see_is_never_called_clean(lab, proxy, start, change, word):
    state = leaky_world()
    change(state)
    lab.plant(state)
    controller = start()
    assert word in lab.condition("DatastoreUsable", "False")
    done = ipamgc("check", "--kubeconfig", lab.kubeconfig)
    assert (done.returncode, done.stdout, word in done.stderr) == (2, "", True)
    assert "counts" not in lab.status()
    assert "ipamgc_leaked_addresses" not in {sample.name for sample in controller.samples()}
    assert proxy.ipam_writes == []


def test_counts_are_withdrawn_when_ipam_goes_out_of_sight(lab, start):
    lab.plant(leaky_world())
    lab.configure(**QUICK, dryRun=False)
    start()
    eventually(lambda: lab.counts().get("released") == 1, "the release")
    lab.api.patch("ClusterInformation", "default", {"spec": {"clusterType": "k8s,bgp"}})
    assert "etcd" in lab.condition("DatastoreUsable", "False")
    status = lab.status()
    assert status["counts"] == {"released": 1}
    assert status.keys().isdisjoint({"findings", "lastPass"})


def test_in_poll_mode_a_deleted_nodes_pods_are_asked_for_directly(lab, proxy, start):
    state = World()
    state.node("n2")
    state.block("10.0.1.0/26", "n2")
    state.running("shop/doomed", "10.0.1.1", "n2")
    lab.plant(state)
    lab.configure(
        **QUICK | {"sync": {"minInterval": "100ms", "fullScanInterval": "1h"}},
        dryRun=False,
        podSource="poll",
    )
    controller = start()
    newcomer, _ = Kubelet(lab.api, Cni(lab.api)).start("shop/newcomer", "n1")
    eventually(lambda: controller.metric("ipamgc_pool_allocated_addresses") == 3, "the new address")
    assert controller.metric("ipamgc_leaked_addresses") == 0
    lab.api.delete("Pod", "shop/doomed")
    lab.api.delete("Node", "n2")
    settles(lab, [LIVE, newcomer])
    selectors = [call.query.get("fieldSelector") for call in proxy.seen(["list"], ["pods"])]
    assert selectors == [None, "spec.nodeName=n2", None]
    lab.configure(podSource="watch")
    eventually(lambda: proxy.seen(["watch"], ["pods"]), "a pod watch")

"""`check` accounts for every pod that waits, and raises no false alarm."""

import json

import pytest

from tests.lab import proxy as faults
from tests.lab.product import ipamgc
from tests.lab.world import (
    ANNOTATION,
    World,
    calico,
    cni_annotations,
    rfc3339,
    sandbox,
    sandbox_down,
)

MULTUS = "k8s.v1.cni.cncf.io/network-status"
ADD = 'plugin type="calico" failed (add): '


def cluster():
    world = World()
    world.namespace("shop")
    world.node("n1", annotations={"projectcalico.org/IPv4Address": "192.0.2.11/24"}, ready=True)
    return world


def waiting(world, name="stuck", message=None, *, age=1800, **options):
    pod = sandbox_down(world.pod(f"shop/{name}", age=age, **options), age, has_run=False)
    pod["metadata"]["uid"] = f"uid-{name}"
    if message:
        preamble = "Failed to create pod sandbox: rpc error: code = Unknown desc = "
        world.add(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"name": f"{name}.1", "namespace": "shop"},
                "involvedObject": {"kind": "Pod", "namespace": "shop", "name": name}
                | {"uid": f"uid-{name}"},
                "reason": "FailedCreatePodSandBox",
                "message": f'{preamble}failed to setup network for sandbox "ab12": {message}',
                "lastTimestamp": rfc3339(10),
            }
        )
    return pod


def kinds(report):
    return {f"{finding['kind']}/{finding['reason']}" for finding in report["findings"]}


@pytest.mark.parametrize(
    ("message", "found", "said"),
    [
        (
            ADD + "error getting ClusterInformation: connection is unauthorized: Unauthorized",
            "pod-stuck/cni-credentials",
            "refuses the credentials",
        ),
        (
            ADD + "stat /var/lib/calico/nodename: no such file or directory",
            "pod-stuck/no-nodename",
            "nodename",
        ),
        (
            ADD + 'error getting ClusterInformation: Get "https://x": dial tcp: i/o timeout',
            "pod-stuck/api-unreachable",
            "unreachable",
        ),
        (
            ADD + "the given pool (10.9.0.0/16) does not exist, or is not enabled",
            "pod-stuck/cni-file-pool",
            "names pool old, which is disabled",
        ),
        (
            'plugin type="portmap" failed (add): failed to find plugin "portmap" in path [/opt]',
            "pod-stuck/plugin-missing",
            "portmap is missing",
        ),
        (
            'plugin type="multus" failed (add): error adding container to network "storage": x',
            "pod-stuck/other-plugin",
            "network storage fails",
        ),
        (
            ADD + "no IP addresses available in range set: 10.0.0.1-10.0.0.254",
            "pod-stuck/host-local-full",
            "host-local",
        ),
        (
            ADD + "failed to request IPv4 addresses: Assigned 0 out of 1 requested IPv4 addresses",
            "cannot-allocate/plugin-refuses",
            "no address to give",
        ),
        ("[red]something\x1b[2J new", "pod-stuck/other", "the sandbox fails"),
    ],
)
def test_an_event_gives_the_cause_in_the_first_sentence(check, message, found, said):
    world = cluster()
    world.pool("old", "10.9.0.0/16", disabled=True)
    waiting(world, message=message)
    report, text = check(world)
    assert (kinds(report), report["diagnosis"]["cause"]) == ({found}, found.partition("/")[0])
    assert said in report["diagnosis"]["text"]
    assert message in report["findings"][0]["event"]
    assert ("shop/stuck" in text, "\x1b" in text) == (True, False)


def test_with_no_evidence_waiting_pods_are_counted_and_nothing_is_called_healthy(check):
    world = cluster()
    for number in range(30):
        waiting(world, f"new-{number}")
    waiting(world, "just-made", ADD + "dial tcp", age=30)
    waiting(world, "namesake", ADD + "dial tcp")["metadata"]["uid"] = "a later pod's"
    report, text = check(world)
    assert (report["findings"], len(report["waiting"])) == ([], 31)
    assert text.startswith("No findings, but 31 pods wait")
    assert (report["diagnosis"]["doubt"], "healthy" in text.lower()) == (True, False)


@pytest.mark.parametrize(("booked_ago", "stuck"), [(11, True), (2, False)])
def test_a_pod_with_an_address_is_stuck_if_its_sandbox_failed_afterwards(check, booked_ago, stuck):
    world = cluster()
    annotations = cni_annotations(["10.0.0.1"], sandbox("shop/stuck"))
    world.booked("shop/stuck", "10.0.0.1", age=booked_ago)
    waiting(world, message='failed to find plugin "portmap"', annotations=annotations)
    report, text = check(world)
    assert kinds(report) == ({"pod-stuck/plugin-missing"} if stuck else set())
    assert (report["waiting"], "Healthy" in text) == ([] if stuck else ["shop/stuck"], False)


def test_a_calico_node_that_is_not_ready_is_evidence_too(check):
    world = cluster()
    agent = world.pod("kube-system/calico-node-x", ips=["192.0.2.11"], hostNetwork=True)
    agent["status"]["conditions"] = [{"type": "Ready", "status": "False"}]
    assert "calico-node is not ready on node n1" in check(world)[0]["diagnosis"]["text"]
    waiting(world)
    assert kinds(check(world)[0]) == {"pod-stuck/calico-node-not-ready"}


def pool_holds_a_node(world):
    world.pool("lan", "192.0.2.0/24")


def pool_holds_the_services(world):
    meta = {"name": "kubernetes", "namespace": "default"}
    spec = {"clusterIP": "10.0.200.1"}
    world.add({"apiVersion": "v1", "kind": "Service", "metadata": meta, "spec": spec})


def no_pool_for_a_tunnel(world):
    world.pool("test", "10.11.0.0/16", vxlanMode="Always", nodeSelector="!all()")
    world.block("10.11.0.0/26", "n1")
    world.running("shop/named-it", "10.11.0.1")


def started_before_calico(world):
    world.pod("shop/csi", ips=["10.88.0.2"])


def load_balancer(world, controllers=None):
    world.pool("lb", "198.51.100.160/27", blockSize=27, allowedUses=["LoadBalancer"])
    controllers = {"node": {}} | (controllers or {})
    world.add(calico("KubeControllersConfiguration", "default", controllers=controllers))
    meta = {"name": "front", "namespace": "shop", "creationTimestamp": rfc3339(3600)}
    spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
    return world.add({"apiVersion": "v1", "kind": "Service", "metadata": meta, "spec": spec})


def load_balancer_of_another_family(world):
    load_balancer(world, {"loadBalancer": {}})["spec"]["ipFamilies"] = ["IPv6"]


def reservation_as_a_range(world):
    world.add(calico("IPReservation", "printers", reservedCIDRs=["10.0.9.1-10.0.9.9"]))


def restored_pod(world):
    copied = cni_annotations(["10.0.0.0"], sandbox("shop/web"))
    waiting(world, annotations=copied | {ANNOTATION + "ipv4pools": '["old-pool"]'})


def full_pool_of_fixed_addresses(world):
    world.pool("fixed", "10.7.0.0/32", blockSize=32, assignmentMode="Manual")
    world.block("10.7.0.0/32", "n1")
    world.running("shop/router", "10.7.0.0")


@pytest.mark.parametrize(
    ("change", "found", "cause", "said"),
    [
        (pool_holds_a_node, "pool-overlap/node-address", "network", "192.0.2.0/24"),
        (pool_holds_the_services, "pool-overlap/service-range", "network", "10.0.200.1"),
        (no_pool_for_a_tunnel, "no-tunnel-address/no-matching-pool", "network", "node n1"),
        (started_before_calico, "outside-pools/other-ipam", "network", "shop/csi"),
        (load_balancer, "service-pending/controller-off", "other", "shop/front"),
        (load_balancer_of_another_family, "service-pending/no-pool", "other", "IPv6"),
        (
            reservation_as_a_range,
            "cannot-allocate/invalid-reservation",
            "cannot-allocate",
            "printers",
        ),
        (restored_pod, "cannot-allocate/requested-pool-unusable", "cannot-allocate", "old-pool"),
    ],
)
def test_what_the_addresses_show_takes_the_headline_from_a_pool_that_is_meant_to_be_full(
    check, change, found, cause, said
):
    world = cluster()
    full_pool_of_fixed_addresses(world)
    change(world)
    report, _ = check(world)
    assert kinds(report) - {"pool-exhausted/no-free-address"} == {found}
    assert (report["diagnosis"]["cause"], said in report["diagnosis"]["text"]) == (cause, True)


def second_network_in_a_no_nat_pool(world):
    world.pool("no-nat", "172.16.0.0/12", disabled=True)
    for last in (1, 2):
        pod = world.running(f"shop/p{last}", f"10.0.0.{last}")
        pod["metadata"]["annotations"][MULTUS] = json.dumps([{"ips": ["172.16.0.9"]}])


def no_ipam_under_a_reservation(world):
    world.add(calico("IPReservation", "own", reservedCIDRs=["10.0.0.9/32"]))
    asked = {ANNOTATION + "ipAddrsNoIpam": '["10.0.0.9"]'}
    world.pod("shop/own", ips=["10.0.0.9"], annotations=cni_annotations(["10.0.0.9"], "x") | asked)


def on_another_network(labels):
    def add(world):
        world.node("other", labels=labels, ready=True)
        world.pod("shop/far", "other", ["10.0.7.1"])
        world.pod("shop/farther", "other", ["10.88.0.1"])

    return add


def multus_after_a_del(world):
    left = {ANNOTATION + "podIPs": "", MULTUS: json.dumps([{"ips": ["10.0.0.0", "10.0.0.9"]}])}
    waiting(world, age=30, annotations=left)


def load_balancer_of_another_class(world):
    load_balancer(world)["spec"]["loadBalancerClass"] = "example.org/metal"


@pytest.mark.parametrize(
    "change",
    [
        second_network_in_a_no_nat_pool,
        no_ipam_under_a_reservation,
        on_another_network({"type": "virtual-kubelet"}),
        on_another_network({"projectcalico.org/node-network-during-migration": "flannel"}),
        multus_after_a_del,
        load_balancer_of_another_class,
    ],
)
def test_no_false_alarm(check, change):
    world = cluster()
    change(world)
    report, text = check(world)
    assert (report["findings"], text.split(":")[0]) == ([], "Healthy")


def test_pods_that_another_ipam_gave_one_address_are_each_named(check):
    world = cluster()
    world.node("n2", annotations={"projectcalico.org/IPv4Address": "192.0.2.12/24"}, ready=True)
    for node in ("n1", "n2"):
        world.pod(f"shop/csi-{node}", node, ["10.88.0.2"])
    found = [(finding["kind"], finding["pod"]) for finding in check(world)[0]["findings"]]
    assert found == [("outside-pools", "shop/csi-n1"), ("outside-pools", "shop/csi-n2")]


def test_a_pool_outside_the_nodes_ranges_is_only_a_note(check):
    world = cluster()
    world.of_kind("Node")[0]["spec"] = {"podCIDR": "10.244.0.0/24"}
    report, _ = check(world)
    assert (report["findings"], "kube-proxy" in report["notes"][0]) == ([], True)


def test_when_pools_and_blocks_are_gone_the_pool_comes_first(check):
    world = cluster()
    for body in world.of_kind("IPPool", "IPAMBlock", "IPAMHandle", "BlockAffinity"):
        world.remove(body["kind"], body["metadata"]["name"])
    world.pod("shop/far", ips=["10.0.9.1"], annotations=cni_annotations(["10.0.9.1"], "x"))
    text = check(world)[0]["diagnosis"]["text"]
    assert text.index("lost") < text.index("10.0.0.0/20") < text.index("IPPool")
    assert text.index("IPPool") < text.index("repair")


def test_a_live_check_reads_events_only_once_a_pod_waits_and_goes_on_without_them(lab, proxy):
    def report(*command):
        done = ipamgc(*command, "-o", "json", "--kubeconfig", proxy.kubeconfig)
        return json.loads(done.stdout)

    world = cluster()
    lab.plant(world)
    assert (kinds(report("check")), proxy.seen(["list"], ["events"])) == (set(), [])
    waiting(world, message=ADD + "connection is unauthorized: Unauthorized")
    lab.plant(world)
    assert kinds(report("check")) == {"pod-stuck/cni-credentials"}
    assert kinds(report("explain", "shop/stuck")) == {"pod-stuck/cni-credentials"}
    proxy.on("list", "events", faults.answer(403))
    blind = report("check")
    assert (blind["waiting"], "may not list events" in blind["notes"][0]) == (["shop/stuck"], True)

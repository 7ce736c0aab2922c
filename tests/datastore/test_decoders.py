import json
import random

import pytest
from structlog.testing import capture_logs

from ipamgc.core.addresses import parse_address
from ipamgc.core.model import ObjectKind
from ipamgc.datastore import kubernetes
from ipamgc.datastore.decoders import codecs
from ipamgc.datastore.kubernetes import KubernetesDatastore
from ipamgc.kube.client import Client
from ipamgc.kube.target import Target
from tests.lab import world
from tests.lab.world import ANNOTATION, World
from tests.support import LEAK, cache_of, leaky_world, verdicts

TEXTS = [
    "",
    "10.0.0.1/32",
    "10.0.0.2/32,fd00::2/128",
    "junk 10.0.0.3",
    "ü\n\x1b",
    world.sandbox("a"),
]
NETWORKS = ['[{"ips":["10.1.0.1","fd00::9"]},{"name":"x"}]', "[]", "null", "{", '[{"ips":7}]', ""]


def some(chance, choices):
    return {key: chance.choice(values) for key, values in choices.items() if chance.random() < 0.5}


def random_pod(chance, number):
    keys = ("podIP", "podIPs", "containerID", "ipAddrs", "ipAddrsNoIpam")
    annotations = {ANNOTATION + key: ["", *TEXTS] for key in keys}
    annotations |= {
        "k8s.v1.cni.cncf.io/network-status": NETWORKS,
        "kubernetes.io/config.mirror": TEXTS,
    }
    body = world.pod(
        f"ns{number % 3}/p{number}",
        chance.choice([None, "n1", "n1"]),
        chance.choice([[], ["10.0.0.5"], ["fd00::5", "10.0.0.6"]]),
        phase=chance.choice(["Pending", "Running", "Succeeded", "Failed"]),
        annotations=some(chance, annotations),
        age=chance.randrange(10**8),
        hostNetwork=chance.random() < 0.2,
    )
    body["metadata"].update(some(chance, {"deletionTimestamp": [world.rfc3339()]}))
    if chance.random() < 0.7:
        status = world.sandbox_down(
            body, number, has_run=chance.random() < 0.7, added=chance.choice([0, 900])
        )["status"]
        status["conditions"][0]["status"] = chance.choice(["False", "False", "True"])
        states = [[{"name": "init", "state": {state: {}}}] for state in ("running", "terminated")]
        status.update(some(chance, {"initContainerStatuses": states}))
        status["conditions"].append({"type": "Ready", "status": chance.choice(["True", "False"])})
    owner = {"apiVersion": "v1", "name": "o", "uid": "1", "controller": chance.random() < 0.8}
    owners = [[owner | {"kind": kind}] for kind in ("ReplicaSet", "StatefulSet", "Job")]
    body["metadata"].update(some(chance, {"ownerReferences": owners}))
    return body


def random_node(chance, number):
    tunnels = {f"projectcalico.org/{t}Addr": TEXTS for t in ("IPv4IPIPTunnel", "IPv6VXLANTunnel")}
    labels = {"projectcalico.org/node-network-during-migration": ["calico", "flannel", ""]}
    labels["kubernetes.io/os"] = ["linux", "windows"]
    tunnels["projectcalico.org/labels"] = ['{"rack":"7"}', "junk"]
    tunnels["ipamgc.io/foreign"] = ["why"]
    tunnels["ipamgc.io/no-calico-node"] = tunnels["flannel.alpha.coreos.com/backend-type"] = ["x"]
    tunnels["projectcalico.org/IPv4Address"] = ["192.0.2.1/24", ""]
    ready = chance.choice([None, True, False])
    body = world.node(f"n{number}", some(chance, tunnels), some(chance, labels), ready=ready)
    body["metadata"]["creationTimestamp"] = world.rfc3339(number)
    addresses = [[{"type": kind, "address": "192.0.2.2"}] for kind in ("InternalIP", "Hostname")]
    body["status"] = body.get("status", {}) | some(chance, {"addresses": addresses})
    keys = ("node.kubernetes.io/out-of-service", "virtual-kubelet.io/provider", "other")
    taints = [[{"key": key, "effect": "NoExecute"}] for key in keys]
    spec = {"unschedulable": [True], "podCIDRs": [["10.0.0.0/24"]], "taints": taints}
    return body | {"spec": some(chance, spec)}


def random_namespace(chance, number):
    annotations = some(chance, {ANNOTATION + key: TEXTS for key in ("ipv4pools", "ipFamilies")})
    return world.namespace(f"t{number}", annotations, some(chance, {"team": ["a", ""]}))


@pytest.mark.parametrize(
    ("kind", "make", "count"),
    [
        (ObjectKind.POD, random_pod, 400),
        (ObjectKind.NODE, random_node, 200),
        (ObjectKind.NAMESPACE, random_namespace, 20),
    ],
)
async def test_protobuf_and_json_give_the_same_records(lab, kind, make, count):
    chance = random.Random(kind)
    bodies = [make(chance, number) for number in range(count)]
    lab.plant(bodies)
    async with Client.connect(Target(lab.kubeconfig)) as client:
        page = await KubernetesDatastore(client, kubernetes.V1).listing(kind).page(client)
    stored = lab.api.list(bodies[0]["kind"])
    from_json = [codecs.CODECS[kind].from_json(json.dumps(body).encode()) for body in stored]
    assert page.protobuf
    assert [codecs.CODECS[kind].from_protobuf(raw) for raw in page.items] == from_json
    for field in set(from_json[0].__struct_fields__) - {"unreadable"}:
        assert len({getattr(record, field) for record in from_json}) > 1, field


def test_a_pod_that_will_not_decode_keeps_its_allocations_and_any_address_in_it():
    state = leaky_world()
    state.booked("shop/other", "10.0.0.2")
    state.pod("shop/gone")["status"] = {"podIPs": "10.0.0.2"}
    found = verdicts(state)
    assert (found[LEAK][:2], found["10.0.0.2"][:2]) == (("keep", "unconfirmed"), ("keep", "in-use"))


def test_a_protobuf_pod_that_will_not_decode_is_a_doubt():
    named, broken_status = b"\x0a\x07\x0a\x01p\x1a\x02ns", b"\x1a\x0a\x32\x7f10.0.0.7"
    pod = codecs.CODECS[ObjectKind.POD].from_protobuf(named + broken_status)
    assert (pod.name, bool(pod.unreadable), pod.claims) == (
        "ns/p",
        True,
        (parse_address("10.0.0.7"),),
    )


def test_an_undecodable_object_is_counted_and_logged_once():
    cache = cache_of(World())
    with capture_logs() as lines:
        for junk in ("a", ["b"]):
            cache.handle_table.put(
                codecs.CODECS[ObjectKind.HANDLE].from_body(
                    world.calico("IPAMHandle", "h", block=junk)
                )
            )
    assert (cache.handle_table.unreadable, len(lines)) == (1, 1)
    cache.handle_table.remove("h")
    assert cache.handle_table.unreadable == 0


@pytest.mark.parametrize("raw", [b"[]", b"{}", b'{"metadata": {"name": 7}}', b"{", b"[" * 5000])
def test_an_object_with_no_name_is_an_error(raw):
    with pytest.raises(ValueError):  # noqa: PT011
        codecs.CODECS[ObjectKind.POD].from_json(raw)


def test_sequence_numbers_above_2_to_the_53_are_exact():
    raw = json.dumps(leaky_world().of_kind("IPAMBlock")[0]).encode()
    sequences = [
        allocation.sequence
        for allocation in codecs.CODECS[ObjectKind.BLOCK].from_json(raw).allocations
    ]
    assert sequences == [world.SEQUENCE, world.SEQUENCE + 1]


@pytest.mark.parametrize(
    ("spec", "locked"),
    [({}, False), ({"datastoreReady": True}, False), ({"datastoreReady": False}, True)],
)
def test_only_a_false_datastore_ready_is_a_lock(spec, locked):
    assert (
        codecs.CODECS[ObjectKind.INFO]
        .from_body(world.calico("ClusterInformation", "default", **spec))
        .locked
        == locked
    )

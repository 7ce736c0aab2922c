"""Pods whose status or annotations outlive their sandbox."""

import json

import pytest

from ipamgc.core.model import ObjectKind
from ipamgc.datastore.decoders import codecs
from tests.lab.world import (
    ANNOTATION,
    World,
    cni_annotations,
    pod_status,
    sandbox,
    sandbox_down,
)
from tests.support import findings, surveyed, verdicts

IP, OTHER, POD = "10.0.0.1", "10.0.0.2", "shop/app"
LOST, IN_USE = ("leak", "sandbox-lost", 16), ("keep", "in-use", 2)
IN_DOUBT = ("keep", "loss-unconfirmed", 16)
HOUR = 3600


def rebooted(booked_ago=HOUR, down_for=600, **down):
    world = World()
    world.node("n1", ready=True)
    world.booked(POD, IP, age=booked_ago)
    annotations = cni_annotations([IP], sandbox(POD))
    pod = world.pod(POD, phase="Running", annotations=annotations, age=2 * HOUR)
    return world, sandbox_down(pod, down_for, **down)


@pytest.mark.parametrize(
    ("booked_ago", "verdict"),
    [(HOUR, LOST), (665, LOST), (655, IN_USE), (595, IN_USE), (0, IN_USE)],
)
def test_a_sandbox_is_lost_only_if_it_went_down_well_after_the_booking(booked_ago, verdict):
    assert verdicts(rebooted(booked_ago)[0])[IP] == verdict


@pytest.mark.parametrize(("added", "verdict"), [(HOUR, LOST), (655, IN_DOUBT), (595, IN_DOUBT)])
def test_a_step_of_the_node_s_clock_condemns_nothing_without_the_api_server_s(added, verdict):
    assert verdicts(rebooted(added=added)[0])[IP] == verdict


def test_without_managed_fields_there_is_no_second_witness():
    world, pod = rebooted()
    del pod["metadata"]["managedFields"]
    assert verdicts(world)[IP] == IN_DOUBT


def test_a_lost_sandbox_is_held_on_a_node_that_is_not_ready():
    world, _ = rebooted()
    world.node("n1", ready=False)
    assert verdicts(world)[IP] == ("keep", "node-unreachable", 17)


def test_it_is_still_lost_once_its_annotation_is_blanked():
    world, pod = rebooted()
    pod["metadata"]["annotations"] |= {ANNOTATION + "podIP": "", ANNOTATION + "podIPs": ""}
    assert verdicts(world)[IP] == LOST


@pytest.mark.parametrize(("node", "reason"), [("n1", "in-use"), (None, "pod-gone")])
def test_a_scheduled_pod_protects_what_it_asks_for_without_ipam(node, reason):
    world = World()
    world.booked("shop/gone", IP)
    world.pod(POD, node, annotations={ANNOTATION + "ipAddrsNoIpam": f'["{IP}"]'})
    assert verdicts(world)[IP][1] == reason


@pytest.mark.parametrize("behind", [0, 360, 86_400])
def test_a_slow_clock_does_not_make_a_starting_pod_s_address_an_earlier_pod_s(behind):
    world = World()
    world.booked(POD, IP, age=behind)
    sandbox_down(world.pod(POD), behind, has_run=False)
    assert verdicts(world)[IP] == ("keep", "awaiting-address", 14)


def test_a_pod_that_has_never_run_a_container_keeps_its_address():
    assert verdicts(rebooted(has_run=False)[0])[IP] == IN_USE


def attributes(world):
    return world.of_kind("IPAMBlock")[0]["spec"]["attributes"][-1]["secondary"]


DOUBTS = {
    "node gone": lambda world, pod: world.remove("Node", "n1"),
    "status has it": lambda world, pod: pod["status"].update(pod_status([IP])),
    "sandbox up": lambda world, pod: pod["status"]["conditions"][0].update(status="True"),
    "no condition": lambda world, pod: pod["status"].pop("conditions"),
    "no transition": lambda world, pod: pod["status"]["conditions"][0].pop("lastTransitionTime"),
    "a container runs": lambda world, pod: pod["status"].update(
        initContainerStatuses=[{"state": {"running": {}}}]
    ),
    "mirror": lambda world, pod: pod["metadata"]["annotations"].update(
        {"kubernetes.io/config.mirror": "x"}
    ),
    "it takes it without IPAM": lambda world, pod: pod["metadata"]["annotations"].update(
        {ANNOTATION + "ipAddrsNoIpam": f'["{IP}"]'}
    ),
    "no timestamp": lambda world, pod: attributes(world).pop("timestamp"),
    "another node's clock": lambda world, pod: attributes(world).update(node="n2"),
    "booked to another pod": lambda world, pod: attributes(world).update(pod="other"),
    "another claimant": lambda world, pod: world.pod("a/twin", ips=[IP]),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_any_doubt_keeps_the_address(doubt):
    world, pod = rebooted()
    DOUBTS[doubt](world, pod)
    assert verdicts(world)[IP] == IN_USE


def test_every_address_of_a_lost_sandbox_goes_and_the_next_sandbox_stays():
    world, pod = rebooted()
    world.booked(POD, OTHER, age=HOUR)
    world.booked(POD, "10.0.0.3", box="next", age=590)
    found = verdicts(world)
    assert [found[ip][0] for ip in (IP, OTHER, "10.0.0.3")] == ["leak", "leak", "keep"]
    pod["metadata"]["annotations"] = cni_annotations(["10.0.0.3"], sandbox("next"))
    found = verdicts(world)
    assert [found[ip] for ip in (IP, OTHER, "10.0.0.3")] == [LOST, LOST, IN_USE]


async def test_a_pod_that_pulls_an_image_in_its_next_sandbox_is_not_refused():
    world, _ = rebooted(booked_ago=590)
    world.namespace("shop")
    world.pool("pool", "10.0.0.0/16", disabled=True)
    assert set(await findings(world, "cannot-allocate")) == {"n1"}


def down_with(status, annotated):
    def add(world, ip):
        values = {"podIP": annotated or "", "podIPs": annotated or "", "containerID": "x"}
        if annotated is None:
            values = {"podIPs": ip}
        annotations = {ANNOTATION + key: value for key, value in values.items()}
        pod = world.pod(f"a/{ip}", ips=[ip] * status, phase="Running", annotations=annotations)
        sandbox_down(pod, 0)

    return add


def rolled_back(world, ip):
    world.pod(f"a/{ip}", ips=["172.16.0." + ip[7:]], annotations=cni_annotations([ip], "x"))


@pytest.mark.parametrize(
    "add",
    [down_with(True, ""), down_with(True, "172.16.0.1"), down_with(False, None), rolled_back],
    ids=["stale status", "next sandbox starting", "stale annotation", "restored annotation"],
)
async def test_a_left_over_claim_protects_an_address_but_does_not_hold_it(add):
    world = World()
    world.booked("shop/gone", IP)
    for ip in ("10.0.0.0", IP, "10.0.0.9", "10.0.7.77"):
        add(world, ip)
    assert verdicts(world)[IP] == IN_USE
    assert [entry.finding for entry in (await surveyed(world)).ledger] == []


def listing(count):
    return [f"10.0.{n >> 8}.{n & 255}" for n in range(3, count + 3)]


@pytest.mark.parametrize(
    "annotate",
    [
        lambda ips: {ANNOTATION + "podIPs": ",".join(ips)},
        lambda ips: {ANNOTATION + "podIP": " ".join(ips)},
        lambda ips: {"k8s.v1.cni.cncf.io/network-status": json.dumps([{"ips": ips}])},
        lambda ips: {"k8s.v1.cni.cncf.io/network-status": json.dumps([{"ips": ips}])[:-1]},
        lambda ips: {
            ANNOTATION + "podIPs": ",".join(ips[::2]),
            "k8s.v1.cni.cncf.io/networks-status": json.dumps([{"ips": ips[1::2]}]),
        },
    ],
)
@pytest.mark.parametrize(("count", "stranger"), [(256, "keep"), (257, "leak")])
def test_annotations_claim_up_to_a_limit_and_past_it_nothing(annotate, count, stranger):
    world = World()
    world.booked("shop/other", IP)
    world.booked(POD, OTHER, box="an earlier one")
    world.booked("shop/gone", "10.0.0.3")
    world.pod(POD, ips=[IP], annotations=annotate(listing(count)))
    found = verdicts(world)
    assert [found[ip][0] for ip in (IP, OTHER, "10.0.0.3")] == ["keep", "keep", stranger]


def test_an_unscheduled_pod_s_annotations_claim_nothing():
    world = World()
    world.booked("shop/gone", IP)
    world.pod(POD, None, annotations=cni_annotations([IP], sandbox("shop/gone")))
    assert verdicts(world)[IP][1] == "pod-gone"


@pytest.mark.parametrize("separator", [",", " "])
def test_a_flood_of_words_that_are_no_addresses_is_past_the_limit_too(separator):
    junk = separator.join(f"999.0.{n >> 8}.{n & 255}" for n in range(2000))
    pod = codecs.CODECS[ObjectKind.POD].from_body(
        World().pod(POD, annotations={ANNOTATION + "podIPs": f"{IP},{junk}"})
    )
    assert (pod.claims, "more than 256" in pod.unreadable) == ((), True)

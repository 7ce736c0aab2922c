import random

import pytest

from ipamgc.core import edits
from ipamgc.core.addresses import parse_address, parse_cidr
from ipamgc.core.repairs import REPAIRABLE, RefusedError, Repairer, RepairOptions
from ipamgc.core.verdicts import Judge
from tests.lab import world
from tests.lab.checker import allocations_of, block_problems
from tests.lab.world import ANNOTATION, World
from tests.support import surveyed

IP, BOX = "10.0.0.9", world.sandbox("shop/db")
HANDLE = f"k8s-pod-network.{BOX}"


def with_unbooked_pod():
    state = World()
    return state, state.pod("shop/db", ips=[IP], annotations=world.cni_annotations([IP], BOX))


async def answer(state, ip=IP, **options):
    """The handle that the address would be booked under, or why it would not be."""
    surveyor = await surveyed(state)
    repairer = Repairer(Judge(surveyor.cache), RepairOptions(**options), str.lower)
    answers = set()
    for finding in (entry.finding for entry in surveyor.ledger):
        if finding.kind in REPAIRABLE and finding.address == parse_address(ip):
            try:
                answers.add(repairer.repair(finding).handle)
            except RefusedError as refused:
                answers.add(str(refused))
    return " ".join(sorted(answers)) or None


def annotate(**values):
    named = {ANNOTATION + key: value for key, value in values.items()}
    return lambda state, pod: pod["metadata"]["annotations"].update(named)


def in_network(name, ip):
    def book(state, pod):
        secondary = {"namespace": "shop", "pod": name, "node": "n1"}
        state.allocate(ip, f"{name}.{world.sandbox(name)}", secondary)

    return book


def starting_pod_has_it(state, pod):
    state.pod("shop/starting")
    state.booked("shop/starting", IP)


def sandbox_of_a_leak(state, pod):
    state.booked("shop/gone", "10.0.0.2", box="shop/db")


def block_spec(state):
    return state.of_kind("IPAMBlock")[0]["spec"]


CHANGES = {
    "plain": (lambda state, pod: None, HANDLE),
    "cooling down": (lambda state, pod: state.allocate(IP, releasedAt=world.rfc3339()), HANDLE),
    "booked to a pod that is gone": (lambda state, pod: state.booked("shop/gone", IP), HANDLE),
    "booked to another node": (lambda state, pod: state.booked("shop/db", IP, "n2"), HANDLE),
    "no handle": (lambda state, pod: state.booked("shop/db", IP, handle_object=False), HANDLE),
    "another pod only says so": (
        lambda state, pod: state.running("shop/liar", "10.0.0.2")["metadata"]["annotations"].update(
            world.cni_annotations([IP], world.sandbox("shop/liar"))
        ),
        HANDLE,
    ),
    "booked to a starting pod": (starting_pod_has_it, "taken"),
    "booked to a VM": (lambda state, pod: state.vm("vms/one", IP, "n2"), None),
    "a VM's launcher": (
        lambda state, pod: pod["metadata"].update(
            ownerReferences=[{"kind": "VirtualMachineInstance", "controller": True}]
        ),
        "vm",
    ),
    "duplicate": (lambda state, pod: state.pod("shop/twin", ips=[IP]), "duplicate"),
    "no status": (lambda state, pod: pod.update(status={"phase": "Running"}), "annotation-only"),
    "pending": (lambda state, pod: pod["status"].update(phase="Pending"), "not-running"),
    "finished": (lambda state, pod: pod["status"].update(phase="Failed"), None),
    "terminating": (
        lambda state, pod: pod["metadata"].update(deletionTimestamp=world.rfc3339()),
        None,
    ),
    "sandbox down": (lambda state, pod: world.sandbox_down(pod, 5), "not-running"),
    "no IPAM": (annotate(ipAddrsNoIpam=f'["{IP}"]'), "no-ipam"),
    "blank annotation": (annotate(podIP="", podIPs=""), "unconfirmed"),
    "no sandbox": (annotate(containerID=""), "bad-sandbox"),
    "odd sandbox": (annotate(containerID="../shop.web"), "bad-sandbox"),
    "another pod's sandbox": (annotate(containerID=world.sandbox("shop/web")), "bad-sandbox"),
    "a leak's sandbox": (sandbox_of_a_leak, "bad-sandbox"),
    "no Node": (lambda state, pod: pod["spec"].update(nodeName="n9"), "node-gone"),
    "Flannel": (
        lambda state, pod: state.node(
            "n1", labels={"projectcalico.org/node-network-during-migration": "flannel"}
        ),
        "flannel-node",
    ),
    "two networks": (in_network("other", "10.0.0.2"), "network-unclear"),
    "tombstone": (lambda state, pod: block_spec(state).update(deleted=True), "block-being-deleted"),
    "invalid block": (lambda state, pod: block_spec(state).update(unallocated=[]), None),
    "no pool": (lambda state, pod: state.remove("IPPool", "pool"), "outside-pools"),
}


@pytest.mark.parametrize("name", CHANGES)
async def test_what_is_repaired_and_what_is_refused(name):
    state, pod = with_unbooked_pod()
    change, expected = CHANGES[name]
    change(state, pod)
    assert await answer(state) == expected


@pytest.mark.parametrize("name", CHANGES)
async def test_trusting_the_status_lifts_two_refusals_and_never_uses_the_annotation(name):
    state, pod = with_unbooked_pod()
    change, expected = CHANGES[name]
    change(state, pod)
    found = await answer(state, trust_status=True)
    if expected in ("unconfirmed", "bad-sandbox"):
        assert found.startswith("k8s-pod-network.")
        assert found not in (HANDLE, world.pod_handle("shop/web"))
    else:
        assert found == expected


async def test_the_network_comes_from_the_nodes_other_pods_then_the_option_then_the_default():
    state, pod = with_unbooked_pod()
    in_network("cni0", "10.0.0.2")(state, pod)
    assert await answer(state, network_name="cni0") == f"cni0.{BOX}"
    assert await answer(state, network_name="third") == "network-unclear"
    state.block("10.0.0.0/26", "n1")
    assert await answer(state, network_name="chosen") == f"chosen.{BOX}"
    state.node("n1", labels={"kubernetes.io/os": "windows"})
    assert await answer(state) == f"Calico.{BOX}"
    state.node("n1")
    in_network("cni0", "10.0.0.2")(state, pod)
    assert await answer(state, network_name="chosen") == f"cni0.{BOX}"


@pytest.mark.parametrize("annotated", [False, True])
async def test_a_block_in_a_disabled_pool_needs_a_sign_that_ipam_gave_the_address(annotated):
    state, ip = World(), "172.16.0.9"
    state.pool("no-nat", "172.16.0.0/12", disabled=True)
    state.pod(
        "shop/db", ips=[ip], annotations=world.cni_annotations([ip], BOX) if annotated else {}
    )
    assert await answer(state, ip, trust_status=True) == (HANDLE if annotated else "not-ipams")


async def test_a_new_block_never_overlaps_one_of_an_earlier_size():
    state = World()
    state.block("10.0.1.0/28", "n1")
    state.pod("shop/db", ips=["10.0.1.40"], annotations=world.cni_annotations(["10.0.1.40"], BOX))
    assert await answer(state, "10.0.1.40") == "block-would-overlap"


@pytest.mark.parametrize(
    ("annotation", "ip", "prefix"),
    [
        ("IPv4IPIPTunnel", IP, "ipip"),
        ("IPv4WireguardInterface", IP, "wireguard"),
        ("IPv6VXLANTunnel", "fd00::9", "vxlan-v6"),
    ],
)
async def test_a_tunnel_gets_calicos_handle(annotation, ip, prefix):
    state = World()
    state.pool("six", "fd00::/64")
    state.node("n1", annotations={f"projectcalico.org/{annotation}Addr": ip})
    assert await answer(state, ip) == f"{prefix}-tunnel-addr-n1"


@pytest.mark.parametrize("seed", range(20))
async def test_no_annotation_books_an_address_or_joins_another_pods_handle(seed):
    chance, (state, _) = random.Random(seed), with_unbooked_pod()
    ips, boxes = [IP, "10.0.0.0", "10.0.0.20", "10.0.0.21"], [BOX, world.sandbox("shop/web"), "x"]
    forged = world.cni_annotations(chance.sample(ips, 2), chance.choice(boxes))
    state.pod("tenant/forger", ips=chance.choice([[], ["10.0.0.20"]]), annotations=forged)
    trust = chance.random() < 0.5
    assert "." not in (await answer(state, "10.0.0.21", trust_status=trust) or "")
    assert await answer(state, "10.0.0.20", trust_status=trust) not in (
        HANDLE,
        world.pod_handle("shop/web"),
    )


@pytest.mark.parametrize("seed", range(20))
def test_booking_keeps_the_block_consistent_and_other_allocations_unchanged(seed):
    chance, span = random.Random(seed), parse_cidr("10.0.0.0/28")
    block = edits.new_block(span, "n1", now=1.8e9, last={0, 1}) | {"future": 1}
    assert block["unallocated"][-2:] == [0, 1]
    for step in range(10):
        bookings = {n: {"handle_id": f"h{step}-{n}"} for n in chance.sample(range(16), 3)}
        after = edits.book_ordinals(block, bookings)
        added = {f"10.0.0.{n}": (held, block["sequenceNumber"]) for n, held in bookings.items()}
        assert allocations_of(after) == allocations_of(block) | added
        assert after["unallocated"] == [n for n in block["unallocated"] if n not in bookings]
        assert list(block_problems(after)) == []
        assert len(after["attributes"]) == len(allocations_of(after))
        assert (after["sequenceNumber"], after["future"]) == (block["sequenceNumber"] + 1, 1)
        block = after

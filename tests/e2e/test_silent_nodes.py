"""Nothing is freed on a node that has not been heard from, and all of it once that ends."""

import json

import pytest

from tests.lab import proxy as faults
from tests.lab import world
from tests.lab.cluster import DATASTORES
from tests.lab.processes import eventually
from tests.lab.product import QUICK, ipamgc
from tests.lab.world import World
from tests.support import LEAK, LIVE, RELEASED, leaky_world, settles

HELD, WANTED = "ipamgc_held_addresses", "ipamgc_held_addresses_wanted"
ADDRESS = "10.0.1.1"
on_both = pytest.mark.parametrize("schema", DATASTORES)


def leaks_on_two_nodes(*, ready=True):
    state = leaky_world()
    state.node("n1", ready=True)
    state.node("n2", ready=ready)
    state.block("10.0.1.0/26", "n2")
    state.booked("shop/forced", ADDRESS, "n2")
    return state


def holds(lab, controller):
    """The leak on n1 goes meanwhile. Returns why the one on n2 is held."""
    controller.wait_for(HELD, 1, node="n2")
    controller.wait_for(RELEASED, 1)
    controller.passes()
    settles(lab, [LIVE, ADDRESS])
    assert (controller.metric("ipamgc_leaked_addresses"), controller.metric(RELEASED)) == (0, 1)
    (held,) = controller.get("/debug/findings").json()["findings"]
    assert (held["kind"], held["reason"], held["ip"], held["due"]) == (
        "held-address",
        "node-unreachable",
        ADDRESS,
        None,
    )
    return held["detail"]


def frees(lab, controller):
    settles(lab, [LIVE])
    controller.wait_for(RELEASED, 2)
    controller.wait_for(HELD, 0)


def set_ready(lab, ready):
    lab.api.patch("Node", "n2", {"status": world.node("n2", ready=ready)["status"]}, "status")


def taint(lab, key="node.kubernetes.io/out-of-service"):
    lab.api.patch("Node", "n2", {"spec": {"taints": [{"key": key, "effect": "NoExecute"}]}})


def comes_back(lab):
    set_ready(lab, True)
    lab.leases.cut_off.clear()


def is_shut_down(lab):
    taint(lab, "node.cloudprovider.kubernetes.io/shutdown")


def is_deleted(lab):
    lab.api.delete("Node", "n2")


@pytest.mark.parametrize(
    ("schema", "end"),
    [
        *((schema, end) for schema in DATASTORES for end in (taint, is_deleted)),
        *((DATASTORES[0], end) for end in (comes_back, is_shut_down)),
    ],
)
def test_a_leak_on_a_node_that_is_not_ready_is_held_until_it_is_back_or_dead(lab, start, end):
    lab.leases.cut_off.add("n2")
    lab.plant(leaks_on_two_nodes(ready="Unknown"))
    controller = start()
    assert "not Ready" in holds(lab, controller)
    end(lab)
    frees(lab, controller)


@on_both
def test_a_ready_node_with_a_silent_lease_is_held_even_if_tainted(lab, start):
    lab.plant(leaks_on_two_nodes())
    lab.leases.cut_off.add("n2")
    taint(lab)
    lab.configure(**QUICK | {"leakGracePeriod": "1s"}, dryRun=False)
    controller = start()
    assert "not being renewed" in holds(lab, controller)
    eventually(lambda: lab.status().get("findings", {}).get("held-address") == 1, "the status")
    lab.leases.cut_off.clear()
    frees(lab, controller)


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (faults.answer(403), "grant get on leases"),
        (faults.answer(500), "cannot be read"),
        (None, "no Lease"),
    ],
    ids=["forbidden", "failing", "missing"],
)
def test_a_lease_that_cannot_be_read_holds(lab, proxy, start, answer, why):
    if answer:
        proxy.on("get", "leases", answer, when=lambda call: call.name == "n2")
    else:
        lab.leases.cut_off.add("n2")
    lab.plant(leaks_on_two_nodes())
    controller = start()
    assert why in holds(lab, controller)
    proxy.rules.clear()
    lab.leases.cut_off.clear()
    frees(lab, controller)


def test_a_lease_is_read_only_for_a_node_with_a_leak_that_is_due(lab, proxy, start):
    def leases_read():
        return [call.name for call in proxy.calls if call.resource == "leases"]

    state = leaky_world()
    state.node("n2", ready=True)
    state.running("shop/borrower", "10.0.0.2", "n2")
    lab.plant(state)
    lab.configure(**QUICK | {"leakGracePeriod": "1h"}, dryRun=False)
    controller = start()
    controller.passes(2)
    assert leases_read() == []
    lab.configure(**QUICK)
    settles(lab, [LIVE, "10.0.0.2"])
    read = leases_read()
    controller.passes(2)
    assert (set(read), len(read) >= 2, leases_read()) == ({"n1"}, True, read)


@on_both
def test_a_held_address_that_a_refused_pod_needs_is_counted_as_wanted(lab, start):
    state = World()
    state.node("n1", ready=True)
    state.node("n2", ready="Unknown")
    state.block("10.0.1.0/26", "n2")
    state.booked("bank/db-0", ADDRESS, "n2")
    state.booked("bank/other", "10.0.1.2", "n2")
    lab.plant(state)
    controller = start()
    controller.wait_for(HELD, 2, node="n2")
    assert controller.metric(WANTED) == 0
    fixed = {world.ANNOTATION + "ipAddrs": json.dumps([ADDRESS])}
    lab.plant([world.pod("bank/db-1", annotations=fixed, age=600)])
    controller.wait_for(WANTED, 1, node="n2")
    refused = controller.samples("ipamgc_cannot_allocate_pods_by_namespace")
    assert [(s.labels, s.value) for s in refused] == [
        ({"reason": "address-taken", "pod_namespace": "bank"}, 1)
    ]
    taint(lab)
    settles(lab, [LIVE])
    controller.wait_for(WANTED, 0)
    controller.wait_for("ipamgc_cannot_allocate_pods_by_namespace", 0)


def test_an_address_that_a_forced_pod_had_on_another_node_waits_for_that_node_too(lab, start):
    state = leaky_world()
    state.node("n2", ready=True)
    state.booked("shop/earlier", "10.0.0.7")
    state.pod("shop/forced", "n2", ["10.0.0.7"])
    lab.plant(state)
    lab.leases.cut_off.add("n2")
    controller = start()
    controller.wait_for(RELEASED, 1)
    lab.api.delete("Pod", "shop/forced")
    controller.wait_for(HELD, 1)
    controller.passes()
    settles(lab, [LIVE, "10.0.0.7"])
    lab.leases.cut_off.clear()
    frees(lab, controller)


@on_both
def test_the_commands_and_the_next_controller_know_where_the_forced_pod_was(lab, start):
    def noted():
        return lab.status().get("usedElsewhere")

    state = leaky_world()
    state.node("n2", ready="Unknown")
    state.pod("shop/forced", "n2", [LEAK])
    lab.plant(state)
    with start():
        eventually(lambda: noted() == [{"ip": LEAK, "node": "n2"}], "the note")
    lab.api.delete("Pod", "shop/forced")

    done = ipamgc("release", "--kubeconfig", lab.kubeconfig, "--grace=0s", "--yes", "-o", "json")
    left = [(f["ip"], f["node"], f["why"]) for f in json.loads(done.stdout)["left"]]
    assert (done.returncode, left) == (1, [(LEAK, "n2", "node-unreachable")])
    # The allocation names n1, which is healthy. Nothing may send a person to fence that.
    for command in (["check"], ["explain", LEAK], ["explain", "n2"]):
        said = ipamgc(*command, "--kubeconfig", lab.kubeconfig).stdout
        assert ("taint node n2" in said, "n2  it is not Ready" in said) == (True, True), said
    controller = start()
    controller.wait_for(HELD, 1, node="n2")
    controller.passes()
    settles(lab, [LIVE, LEAK])
    taint(lab)
    settles(lab, [LIVE])
    eventually(lambda: noted() == [], "the note to go")


def test_a_note_that_comes_during_a_release_stops_it(lab, proxy):
    state = leaky_world()
    state.node("n2", ready="Unknown")
    lab.plant(state)
    lab.configure()

    def note():
        status = {"usedElsewhere": [{"ip": LEAK, "node": "n2"}]}
        lab.api.patch("IPAMGCConfig", "default", {"status": status}, "status")

    is_writing = lambda call: proxy.seen(["watch"], ["pods"])  # noqa: E731
    rule = proxy.on("get", "ipamblocks", faults.before(note), times=1, when=is_writing)
    done = ipamgc("release", "--kubeconfig", proxy.kubeconfig, "--grace=0s", "--yes")
    assert (rule.hits, done.returncode, proxy.ipam_writes) == (1, 1, [])

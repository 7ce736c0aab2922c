"""Many things at once."""

import pytest

from tests.lab.processes import eventually
from tests.lab.product import QUICK
from tests.lab.soak import soak
from tests.lab.world import World
from tests.support import LIVE, RELEASED, leaky_world, settles


def events(lab, reason):
    return [event for event in lab.api.list("Event") if event["reason"] == reason]


@pytest.mark.long
def test_250_nodes_with_3000_pods_vanish(lab, start):
    state, doomed = World(), []
    for third in range(1, 251):
        node = f"spot-{third}"
        doomed.append(state.node(node))
        state.block(f"10.0.{third}.0/26", node)
        state.tunnel(f"10.0.{third}.0", node)
        doomed += [
            state.running(f"shop/p-{third}-{n}", f"10.0.{third}.{n}", node) for n in range(1, 13)
        ]
    lab.plant(state)
    lab.configure(**QUICK | {"leakGracePeriod": "15m", "sync": {}}, dryRun=False)
    controller = start(kubeconfig=lab.kubeconfig)
    lab.etcd.uproot(doomed)
    eventually(lambda: len(lab.api.list("BlockAffinity", limit=2)) == 1, timeout=450, interval=1)
    settles(lab, [LIVE])
    assert controller.metric(RELEASED) == 3250
    assert controller.logged("breaker open") == []
    eventually(lambda: events(lab, "Released"))
    assert len(events(lab, "Released")) < 10
    eventually(lambda: lab.counts().get("released") == 3250, "the status")
    assert len(lab.status()["recentReleases"]) == 50


def test_a_mass_accusation_of_living_pods_opens_the_breaker(lab, start):
    state = leaky_world()
    for last in range(1, 26):
        state.booked(f"shop/p{last}", f"10.0.0.{last + 1}", box=f"old-{last}")
        state.running(f"shop/p{last}", f"10.0.0.{last + 30}")
    lab.plant(state)
    controller = start()
    live = [LIVE, *(f"10.0.0.{last + 30}" for last in range(1, 26))]
    assert "run what ipamgc check prints" in lab.condition("BreakerOpen", "True")
    controller.passes()
    settles(lab, [*live, *(f"10.0.0.{last + 1}" for last in range(1, 26))])
    assert controller.metric("ipamgc_breaker_open") == 1
    (event,) = eventually(lambda: events(lab, "BreakerOpen"))
    assert (event["type"], "maxSuspectPodsPercent" in event["message"]) == ("Warning", True)
    lab.configure(limits={"maxSuspectPodsPercent": 100})
    settles(lab, live)
    controller.wait_for("ipamgc_breaker_open", 0)


@pytest.mark.long
def test_a_short_soak(lab):
    truth = soak(lab, lifecycles=300, seed=7)
    assert truth.violations == []
    assert (truth.counts["lifecycles"], truth.counts["dropped deletes"] > 10) == (300, True)


def test_the_breaker_weighs_against_the_pods_in_scope(lab, start):
    state = World()
    for last in range(1, 26):
        state.booked(f"shop/p{last}", f"10.0.0.{last}", box=f"old-{last}")
        state.running(f"shop/p{last}", f"10.0.0.{last + 30}")
    for number in range(300):
        state.pod(f"other/p{number}", hostNetwork=True)
    state.booked("other/gone", "10.0.0.60")
    lab.plant(state)
    lab.configure(**QUICK, dryRun=False, namespaces=["shop"])
    controller = start()
    assert "25 of 26 pods" in lab.condition("BreakerOpen", "True")
    (line,) = eventually(lambda: controller.logged("would release address"))
    assert (line["ip"], line["out_of_scope"]) == ("10.0.0.60", "namespaces")
    assert controller.metric(RELEASED) == 0
    lab.configure(namespaces=[])
    controller.wait_for(RELEASED, 26)

"""Claims on an address that a plain list of pods and their statuses does not show."""

import json

import pytest

from tests.lab import proxy as faults
from tests.lab import world
from tests.lab.cluster import DATASTORES
from tests.lab.processes import eventually
from tests.lab.product import ipamgc
from tests.support import LEAK, LIVE, leaky_world, settles

pytestmark = pytest.mark.parametrize("schema", DATASTORES)
HIDDEN = "10.0.1.1"


def hide_namespace(proxy, name):
    """As a proxy that filters by user does, in lists and watches alike."""

    async def filtered(proxy, call):
        call.request = call.request.clone(
            rel_url=call.request.rel_url.update_query(fieldSelector=f"metadata.namespace!={name}")
        )
        return await proxy.forward(call)

    return proxy.on(("list", "watch"), "pods", filtered)


@pytest.mark.parametrize("get", ["forbidden", "allowed"])
def test_a_sign_of_hidden_pods_stops_every_write(lab, proxy, start, get):
    state = leaky_world()
    state.block("10.0.1.0/26", "n1")
    state.running("bank/vault", HIDDEN)
    # No allocation names it, so only the other pod gives it away.
    state.pod("bank/claimant", ips=[LEAK])
    state.booked("shop/also-gone", "10.0.0.2")
    state.handle("orphan")
    lab.plant(state)
    hide_namespace(proxy, "bank")
    if get == "forbidden":
        proxy.on("get", "pods", faults.answer(403), when=lambda call: call.name == "vault")
    controller = start()
    assert "pods are hidden" in lab.condition("WritesFailing", "True")
    eventually(lambda: len(controller.logged("cannot collect")) >= 4, "more tries")
    assert (proxy.ipam_writes, controller.metric("ipamgc_gates_open")) == ([], 0)

    proxy.rules.clear()
    proxy.on("watch", "pods", faults.EXPIRED, times=1)
    proxy.break_watches("pods")
    settles(lab, [LIVE, LEAK, HIDDEN])
    lab.condition("WritesFailing", "False")
    controller.wait_for("ipamgc_gates_open", 1)


@pytest.mark.parametrize("proxy_has", ["a list of what it hides", "a list of what it shows"])
def test_a_proxy_gives_itself_away_though_no_allocation_names_a_hidden_pod(lab, proxy, proxy_has):
    state = leaky_world()
    state.pod("bank/claimant", ips=[LEAK])
    lab.plant(state)
    hide_namespace(proxy, "bank")

    def is_closed(call):
        namespace = call.request.path.split("/")[4]
        return namespace == "bank" if "hides" in proxy_has else namespace not in ("shop", "bank")

    proxy.on("get", "pods", faults.answer(403), when=is_closed)
    done = ipamgc("release", "--kubeconfig", proxy.kubeconfig, "--ip", LEAK, "--grace=0s", "--yes")
    assert (done.returncode, proxy.ipam_writes) == (2, [])
    assert "pods are hidden" in done.stderr


def test_a_scheduled_pod_that_bypasses_ipam_protects_the_address_it_asks_for(lab, start):
    state = leaky_world()
    state.booked("shop/also-gone", "10.0.0.2")
    for key, node, ip in (("shop/scheduled", "n1", LEAK), ("shop/unscheduled", None, "10.0.0.2")):
        state.pod(key, node, annotations={world.ANNOTATION + "ipAddrsNoIpam": json.dumps([ip])})
    lab.plant(state)
    controller = start()
    settles(lab, [LIVE, LEAK])
    controller.passes()
    assert controller.metric("ipamgc_leaked_addresses") == 0
    lab.api.delete("Pod", "shop/scheduled")
    settles(lab, [LIVE])

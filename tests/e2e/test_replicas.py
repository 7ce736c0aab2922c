import signal
import time

from tests.lab import proxy as faults
from tests.lab import world
from tests.lab.checker import Ipam
from tests.lab.processes import eventually
from tests.lab.product import QUICK
from tests.lab.proxy import Proxy
from tests.lab.world import World
from tests.support import LEAK, LIVE, RELEASED, leaky_world, settles

LEASE = "--lease-duration=6s"


def holder(lab):
    return (lab.api.get("Lease", "default/ipamgc") or {"spec": {}})["spec"].get("holderIdentity")


def test_a_leader_frozen_past_its_lease_writes_nothing_when_it_wakes(lab, proxy, start):
    state = leaky_world()
    state.booked("shop/also-gone", "10.0.0.2")
    lab.plant(state)
    lab.configure(**QUICK | {"leakGracePeriod": "1h"}, dryRun=False)
    first = start(LEASE, elect=True)
    first.wait_for("ipamgc_leader", 1)
    with Proxy(lab) as other:
        second = start(LEASE, elect=True, kubeconfig=other.kubeconfig)
        second.passes(1)
        assert (second.metric("ipamgc_leader"), second.metric("ipamgc_leaked_addresses")) == (0, 2)
        assert {c.resource for c in other.calls if c.verb in faults.WRITES} == {
            "selfsubjectaccessreviews"
        }

        # Frozen between its fresh reads and its write. Then the pod comes back.
        freeze = faults.after(lambda: first.process.send_signal(signal.SIGSTOP))
        frozen = proxy.on("get", "clusterinformations", freeze, times=1)
        lab.configure(leakGracePeriod="100ms")
        eventually(lambda: frozen.hits)
        lab.plant([world.pod("shop/gone", ips=[LEAK])])
        settles(lab, [LIVE, LEAK])
        first.process.send_signal(signal.SIGCONT)
        eventually(lambda: first.logged("standing by"))
        first.ready().passes(1)
        assert (proxy.ipam_writes, second.metric(RELEASED)) == ([], 1)
        settles(lab, [LIVE, LEAK])


def test_a_leader_that_cannot_renew_stops_before_its_lease_runs_out(lab, proxy, start):
    state = World()
    for last in range(1, 41):
        state.booked(f"shop/gone-{last}", f"10.0.0.{last}")
    lab.plant(state)
    lab.configure(**QUICK | {"limits": {"writesPerSecond": 4}}, dryRun=False)
    controller = start(LEASE, elect=True)
    eventually(lambda: proxy.ipam_writes)
    renewed = proxy.seen(["create", "update"], ["leases"])[-1].at
    rule = proxy.on(None, "leases", faults.never_answer)
    controller.wait_for("ipamgc_leader", 0)
    time.sleep(max(0, renewed + 8 - time.monotonic()))
    assert proxy.ipam_writes[-1].at < renewed + 6
    assert len(proxy.ipam_writes) < 41
    assert controller.status_of("/healthz") == 200
    rule.end()
    lab.configure(limits={"writesPerSecond": 1000})
    settles(lab, [LIVE])


def test_sigterm_finishes_the_block_in_hand_and_gives_up_the_lease(lab, proxy, start):
    state = World()
    for third in range(1, 13):
        state.block(f"10.0.{third}.0/26", "n1")
        state.running(f"shop/live-{third}", f"10.0.{third}.0")
        for last in range(1, 6):
            state.booked(f"shop/gone-{third}-{last}", f"10.0.{third}.{last}")
    lab.plant(state)
    lab.configure(**QUICK | {"limits": {"writesPerSecond": 20}}, dryRun=False)
    controller = start(elect=True, wait=False)
    proxy.on("update", "ipamblocks", faults.before(controller.process.terminate), times=1)
    eventually(lambda: proxy.ipam_writes)
    assert controller.process.wait(10) == 0
    ipam = Ipam(lab.api)
    assert ipam.problems() == []
    assert 13 < len(ipam.allocations) < 73
    assert holder(lab) == ""
    assert lab.status()["counts"]["released"] == 73 - len(ipam.allocations)
    start(elect=True)
    settles(lab, [f"10.0.{third}.0" for third in range(13)])
    eventually(lambda: lab.status()["counts"]["released"] == 60, "the count to carry on")


def test_sigterm_ends_it_even_when_the_api_server_hangs(lab, proxy, start):
    lab.plant(leaky_world())
    proxy.on("get", "pods", faults.never_answer)
    controller = start(elect=True)
    eventually(lambda: proxy.seen(["get"], ["pods"]))
    proxy.on(None, None, faults.never_answer)
    controller.process.terminate()
    assert controller.process.wait(10) == 0

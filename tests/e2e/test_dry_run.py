"""What became of dry-run's decisions: the evidence for going live."""

import pytest

from tests.lab import world
from tests.lab.cluster import DATASTORES
from tests.lab.cni import Cni
from tests.lab.processes import eventually, kill
from tests.lab.product import QUICK
from tests.lab.world import World

OUTCOMES = ("decided", "contradicted", "freedElsewhere")


def stored(lab, *wanted):
    def counts():
        return tuple(map(lab.status().get("dryRunOutcomes", {}).get, OUTCOMES))

    eventually(lambda: counts() == wanted, f"the outcomes {wanted}")
    return lab.status()["dryRunOutcomes"]["since"]


def counted(controller):
    return [controller.metric("ipamgc_dry_run_outcomes_total", outcome=name) for name in OUTCOMES]


def late_del(lab, key):
    Cni(lab.api).delete("n1", key, world.sandbox(key))


@pytest.mark.parametrize("schema", DATASTORES)
def test_outcomes_are_counted_once_and_outlast_restarts(lab, proxy, start):
    state = World()
    for last in range(1, 5):
        state.booked(f"shop/gone-{last}", f"10.0.0.{last}")
    state.running("shop/doomed", "10.0.0.5")
    lab.plant(state)
    lab.configure(**QUICK)
    first = start()
    since = stored(lab, 4, 0, 0)

    late_del(lab, "shop/gone-1")
    lab.plant([world.pod("other/stranger", ips=["10.0.0.2"])])
    stored(lab, 4, 1, 1)
    assert counted(first) == [4, 1, 1]
    ids = {line["ip"]: line["id"] for line in first.logged("would release address")}
    for event, ip in (("freed by someone else", "10.0.0.1"), ("decision withdrawn", "10.0.0.2")):
        assert [(line["ip"], line["id"]) for line in first.logged(event)] == [(ip, ids[ip])]
    eventually(lambda: lab.status()["dryRunOutcomes"]["standing"] == 2)

    kill(first.process)
    second = start()
    eventually(lambda: len(second.logged("would release address")) == 2, "the same decisions")
    second.process.terminate()
    assert (second.process.wait(10), stored(lab, 4, 1, 1)) == (0, since)

    third = start()
    lab.api.delete("Pod", "shop/doomed")
    eventually(lambda: len(third.logged("would release address")) == 3, "one more decision")
    late_del(lab, "shop/gone-3")
    assert (stored(lab, 5, 1, 2), proxy.ipam_writes) == (since, [])

    # Its own releases are nobody else's.
    lab.configure(dryRun=False)
    eventually(lambda: lab.counts().get("released") == 2, "the releases")
    third.passes(2)
    assert (counted(third), stored(lab, 5, 1, 2)) == ([3, 0, 1], since)


def test_a_leak_that_another_collector_frees_within_its_grace_is_counted(lab, start):
    state = World()
    state.booked("shop/gone", "10.0.0.1")
    lab.plant(state)
    lab.configure(**QUICK | {"leakGracePeriod": "1h"})
    controller = start()
    controller.wait_for("ipamgc_leaked_addresses", 1)
    late_del(lab, "shop/gone")
    stored(lab, 0, 0, 1)
    assert counted(controller) == [0, 0, 1]

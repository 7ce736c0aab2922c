import json

import pytest

from tests.lab import world
from tests.support import LEAK, LIVE, leaky_world


@pytest.fixture
def explain(invoke, tmp_path):
    state = leaky_world()
    state.add(world.calico("IPReservation", "routers", reservedCIDRs=["10.0.0.60/30"]))
    state.booked("shop/web", "10.0.0.2", box="old")
    state.pod("shop/squatter", ips=["10.0.0.3"])
    release = {
        "time": "2026-01-01T12:00:00Z",
        "ip": "10.0.0.9",
        "reason": "pod-finished",
        "pod": "shop/job",
    }
    state.add(
        {
            "apiVersion": "ipamgc.io/v1alpha1",
            "kind": "IPAMGCConfig",
            "metadata": {"name": "default"},
            "spec": {"dryRun": False, "leakGracePeriod": "1m"},
            "status": {"recentReleases": [release]},
        }
    )
    dump = state.save(tmp_path / "dump.json")
    return lambda *arguments: invoke("explain", *arguments, "--from", dump)


@pytest.mark.parametrize(
    ("subject", "phrases"),
    [
        (
            LEAK,
            [
                "is leaked",
                "10.0.0.0/26",
                "shop/gone does not exist",
                "pod-gone (rule 8)",
                "grace period of 1m",
                world.pod_handle("shop/gone"),
            ],
        ),
        (f"{LIVE}/32", ["Pod shop/web claims it", "in-use (rule 2)", "keeps it"]),
        ("10.0.0.2", ["address-replaced (rule 10)", "grace period of 3m", "--grace 3m"]),
        ("10.0.0.3", ["in use but not allocated", "unallocated-address"]),
        ("10.0.0.9", ["is free", "Recently released", "pod-finished", "shop/job"]),
        ("10.0.9.9", ["is free"]),
        ("10.0.0.61", ["is reserved", "routers"]),
        ("fd00::1", ["outside every pool"]),
        ("shop/web", ["exists: on node n1", f"{LIVE} is allocated", "10.0.0.2 is leaked"]),
        ("shop/gone", ["does not exist", f"{LEAK} is leaked"]),
        ("n1", ["Node n1 exists", "10.0.0.0/26", f"{LEAK} is leaked"]),
    ],
)
def test_what_is_said(explain, subject, phrases):
    done = explain(subject)
    text = " ".join(done.stdout.split())
    assert (done.exit_code, [phrase for phrase in phrases if phrase not in text]) == (0, [])


def test_json(explain):
    (address,) = json.loads(explain(LEAK, "-o", "json").stdout)["addresses"]
    assert (address["verdict"], address["rule"], address["pool"]) == ("leak", 8, "pool")


@pytest.mark.parametrize(
    ("subject", "code"),
    [
        ("shop/typo", 1),
        ("n9", 1),
        ("10.0.0.999", 2),
        ("10.0.0.0/26", 2),
        ("a/b/c", 2),
        ("shop/", 2),
    ],
)
def test_an_unknown_or_malformed_subject(explain, subject, code):
    done = explain(subject)
    assert (done.exit_code, subject in done.output) == (code, True)

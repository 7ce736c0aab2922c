"""What `check` says of small clusters. The states in tests/data/diagnoses are model-written."""

import json

import pytest

from tests.lab.api import V1
from tests.lab.world import ANNOTATION, World, cni_annotations, sandbox
from tests.support import DIAGNOSIS_STATES

DAY = 86_400


@pytest.mark.parametrize("file", DIAGNOSIS_STATES, ids=lambda file: file.stem)
def test_each_state_gets_its_diagnosis(invoke, file):
    expect = json.loads(file.read_text())["expect"]
    done = invoke("check", "--from", file, "-o", "json")
    report = json.loads(done.stdout)
    found, cause = report["findings"], report["diagnosis"]["cause"]
    named = {f["kind"] for f in found} | {f"{f['kind']}/{f['reason']}" for f in found}
    assert (done.exit_code, cause) == (expect["exit"], expect.get("cause", cause))
    assert (set(expect["has"]) - named, set(expect["lacks"]) & named) == (set(), set())
    assert [f["ip"] for f in found if f["kind"] == "leaked-address"] == expect["leaked"]
    assert (cause == "healthy") == (done.exit_code == 0)
    text = invoke("check", "--from", file).stdout
    assert " ".join(text.split()).startswith(report["diagnosis"]["text"])


def small_pool():
    """Four addresses, one of them in use, and a pod that waits."""
    world = World(bare=True)
    world.node("n1", ready=True)
    world.namespace("shop")
    world.pool("small", "10.0.0.0/30", blockSize=30)
    world.block("10.0.0.0/30", "n1")
    world.running("shop/web", "10.0.0.0")
    world.pod("shop/stuck")
    return world


def fill(world, book):
    for last in (1, 2, 3):
        book(world, f"shop/p{last}", f"10.0.0.{last}")
    return world


def used(world):
    fill(world, World.running)


def leaked(world):
    fill(world, World.booked)


def unknown_owners(world):
    fill(world, lambda world, pod, ip: world.allocate(ip, f"manual-{ip}"))


def disabled(world):
    world.pool("small", "10.0.0.0/30", blockSize=30, disabled=True)


def one_leak(world):
    world.booked("shop/gone", "10.0.0.1")


def unbooked(world):
    world.pod("shop/old", ips=["10.0.0.2"])


def twin(world):
    world.pod("shop/twin", ips=["10.0.0.0"])


def at_limit(world):
    world.settings(maxBlocksPerHost=1, strictAffinity=True)
    world.pool("small", "10.0.0.0/28", blockSize=30)


def no_block_left(world):
    world.settings(strictAffinity=True)
    world.node("n2", ready=True)
    world.pod("shop/stuck", "n2")


def wants_the_leak(world):
    world.pod("shop/stuck", annotations={ANNOTATION + "ipAddrs": '["10.0.0.1"]'})


@pytest.mark.parametrize(
    ("changes", "cause", "reason"),
    [
        ([used], "capacity", "no-free-address"),
        ([leaked], "leaks", "no-free-address"),
        ([unknown_owners], "cannot-allocate", "no-free-address"),
        ([used, at_limit], "block-limit", "block-limit"),
        ([no_block_left], "no-free-blocks", "no-free-block"),
        ([one_leak, wants_the_leak], "leaks", "address-taken"),
        ([one_leak, unbooked], "unbooked", None),
        ([one_leak, unbooked, disabled], "cannot-allocate", "no-enabled-pool"),
        ([one_leak, unbooked, disabled, twin], "duplicates", "no-enabled-pool"),
    ],
)
def test_the_worst_takes_the_headline(check, changes, cause, reason):
    world = small_pool()
    for change in changes:
        change(world)
    report, text = check(world)
    refused = {f.get("pod"): f["reason"] for f in report["findings"] if "cannot" in f["kind"]}
    assert (report["diagnosis"]["cause"], refused.get("shop/stuck")) == (cause, reason)
    assert ("shop/stuck" in text) == bool(reason)


def test_a_pool_full_of_unknown_owners_says_so(check):
    world = small_pool()
    unknown_owners(world)
    report, text = check(world)
    assert report["kept"] == {"unknown-owner": 3, "in-use": 1}
    assert ("3 unknown-owner" in text, "Real capacity" in text) == (True, False)


def test_a_refusal_that_rests_on_unseen_namespaces_is_no_finding_and_not_called_healthy(check):
    world = World()
    world.pool("pool", "10.0.0.0/16", namespaceSelector="team == 'a'")
    world.pod("shop/stuck")
    report, text = check(world)
    assert (report["findings"], "Healthy" in text) == ([], False)
    assert "Namespaces" in report["notes"][0]


def test_a_cluster_that_has_lost_its_blocks_is_told_so(invoke, tmp_path):
    world = World(bare=True)
    world.pool("pool", "10.0.0.0/16")
    world.node("n1")
    world.pod("a/web", ips=["10.0.0.1"], annotations=cni_annotations(["10.0.0.1"], sandbox("a")))
    blocks = {"apiVersion": V1, "kind": "IPAMBlockList", "items": []}
    (tmp_path / "blocks.json").write_text(json.dumps(blocks))
    world.save(tmp_path / "rest.json")
    done = invoke("check", "--from", tmp_path)
    assert (done.exit_code, "blocks are lost" in done.stdout) == (1, True)
    assert "host-local" not in done.output


def test_leaks_are_grouped_by_source_and_old_debris_is_told_from_a_running_leak(check):
    world = World()
    world.node("n2")
    for last, suffix in enumerate(["x7k2p", "b9zzq", "4mnvc"], 1):
        world.booked(f"ci/build-29387460-{suffix}", f"10.0.0.{last}", age=last * 600)
    for last in (4, 5):
        world.booked(f"shop/db-{last}", f"10.0.0.{last}", "n2", age=40 * DAY)
    world.allocate("10.0.0.6", "old.sandbox", {"namespace": "shop", "pod": "undated"})
    report, text = check(world)
    sources = report["leakSources"]

    def rows(key):
        return [(row["name"], row["leaked"], row["running"]) for row in sources[key]]

    assert rows("namespaces") == [("ci", 3, True), ("shop", 3, False)]
    assert rows("workloads") == [
        ("ci/build", 3, True),
        ("shop/db", 2, False),
        ("shop/undated", 1, False),
    ]
    assert rows("nodes") == [("n1", 3, True), ("n2", 2, False)]
    assert {k: n for k, n in sources["ages"].items() if n} == {
        "under 1h": 3,
        "older": 2,
        "undated": 1,
    }
    assert report["findings"][0]["bookedAt"] == sources["newest"]
    assert "Still leaking: the newest leaked address was allocated 10m ago" in text.replace(
        "9m", "10m"
    )
    assert "shop/db 2 2 40d 40d old" in " ".join(text.split()).replace("39d", "40d")


def test_a_storm_across_replicas_is_one_storm_and_many_finished_jobs_are_none(check):
    storm, jobs = World(), World()
    for last in range(1, 13):
        pod = f"shop/api-7d9f8b6c5d-x7k2{'bcdf'[last % 4]}"
        storm.pod(pod, age=100)
        storm.booked(pod, f"10.0.0.{last}", box=str(last), age=50 - last)
        jobs.booked(f"ci/build-2938{last}-x7k2p", f"10.0.0.{last}")
    assert check(storm)[0]["diagnosis"] == {
        "cause": "retry-storm",
        "text": "Retry storm: 4 pods of shop/api have leaked 8 addresses.",
    }
    assert check(jobs)[0]["diagnosis"]["cause"] == "leaks"

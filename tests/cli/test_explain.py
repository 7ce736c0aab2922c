import json
import re

import pytest

from tests.allocator.states import namespace
from tests.lab import world
from tests.lab.product import ipamgc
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
                world.pod_handle("shop/gone")[:60],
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
        ("10.0.0.5/26", 2),
        ("10.0.0.0/33", 2),
        ("192.168.0.0/24", 1),
        ("pool/", 2),
        ("a/b/c", 2),
        ("shop/", 2),
    ],
)
def test_an_unknown_or_malformed_subject(explain, subject, code):
    done = explain(subject)
    assert (done.exit_code, subject in done.output) == (code, True)


@pytest.fixture
def state():
    built = leaky_world()
    built.add(namespace("shop"))
    return built


@pytest.fixture
def ask(invoke, tmp_path, state):
    """Explains `state` as it is by then: its JSON, with the text under "text"."""

    def asking(subject):
        dump = state.save(tmp_path / "state.json")
        done = invoke("explain", subject, "--from", dump)
        explanation = json.loads(invoke("explain", subject, "--from", dump, "-o", "json").stdout)
        extra = {"text": " ".join(done.stdout.split()), "lines": done.stdout.splitlines()}
        return explanation | extra | {"code": done.exit_code}

    return asking


def configure(state, heartbeat_age=0, **spec):
    state.add(
        {
            "apiVersion": "ipamgc.io/v1alpha1",
            "kind": "IPAMGCConfig",
            "metadata": {"name": "default"},
            "spec": {"dryRun": False} | spec,
            "status": {"heartbeat": world.rfc3339(heartbeat_age)},
        }
    )


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({}, "The controller frees it after a grace period of 15m"),
        ({"heartbeat_age": 7200}, "Nothing will free it by itself: the controller has not"),
        ({"dryRun": True}, "it only logs it"),
        ({"dryRun": True, "heartbeat_age": 7200}, "dry-run is on, and the controller has not"),
        ({"namespaces": ["other"]}, "outside the configuration's namespaces"),
        ({"pools": ["other"]}, "outside the configuration's pools"),
        ({"keep": {"cidrs": ["10.0.0.0/24"]}}, "keep.cidrs covers it"),
    ],
)
def test_next_promises_only_what_will_happen(ask, state, options, phrase):
    configure(state, **options)
    told = ask(LEAK)
    following = told["addresses"][0]["next"]
    assert phrase in following
    assert ("controller frees" in following) == (not options)
    assert ("ipamgc release" in told["addresses"][0].get("fix", "")) == ("keep" not in options)
    if "heartbeat_age" in options:
        assert "controller" not in told["findings"][0]["advice"]


def test_no_release_is_promised_while_the_breaker_is_open(ask, state):
    configure(state)
    for last in range(2, 27):
        state.booked(f"shop/p{last}", f"10.0.0.{last}", box=f"old-{last}")
        state.running(f"shop/p{last}", f"10.0.0.{last + 30}")
    (accused,), (gone,) = ask("10.0.0.2")["addresses"], ask(LEAK)["addresses"]
    assert accused["next"].startswith("No controller will free it. Releases are paused: 25 of")
    assert gone["next"].startswith("The controller frees it")


def test_a_locked_datastore_stops_a_living_controller(ask, state):
    configure(state)
    state.info["spec"]["datastoreReady"] = False
    assert "Nothing will free it by itself: Calico's datastore is locked" in ask(LEAK)["text"]


@pytest.mark.parametrize("enabled", [False, True])
def test_an_unbooked_address_points_to_repair(ask, state, enabled):
    configure(state, repair={"enabled": enabled})
    annotations = world.cni_annotations(["10.0.0.3"], world.sandbox("lost"))
    state.pod("shop/unbooked", ips=["10.0.0.3"], annotations=annotations)
    state.pod("shop/squatter", ips=["10.0.0.4"])
    assert "repair would refuse it: Calico's annotation" in ask("10.0.0.4")["text"]
    (address,) = ask("10.0.0.3")["addresses"]
    assert address["fix"] == "ipamgc repair --ip 10.0.0.3"
    assert ("The controller repairs it" in address["next"]) == enabled


def test_an_address_is_not_said_to_be_on_offer_or_idle_when_it_is_not(ask, state):
    state.pool("old", "10.9.0.0/24", disabled=True)
    state.block("10.8.0.0/26", "n1")
    state.add(world.calico("IPReservation", "routers", reservedCIDRs=["10.0.0.60/30"]))
    state.pod("shop/router", ips=["10.0.0.61"])
    state.pod("shop/twin", ips=[LIVE])
    assert "to no new pod: pool old is disabled" in ask("10.9.0.1")["text"]
    assert "its block is in no pool" in ask("10.8.0.1")["text"]
    assert ask("10.0.0.61")["addresses"][0]["state"] == "in use but not allocated"
    assert "more than one holder" in ask(LIVE)["addresses"][0]["next"]


def test_of_overlapping_blocks_the_one_with_the_booking_is_named(ask, state):
    state.block("10.0.1.0/24", "n1")
    narrow = state.block("10.0.1.64/26", "n1")
    world.book(narrow["spec"], 1, {"handle_id": "by-hand"})
    (address,) = ask("10.0.1.65")["addresses"]
    assert (address["block"], address["handle"]) == ("10.0.1.64/26", "by-hand")


def test_a_service_a_not_ready_node_and_borrowing_are_shown(ask, state):
    state.allocate("10.0.0.7", "lb-x", {"type": "LoadBalancer", "namespace": "a", "service": "b"})
    state.node("n2")["status"] = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
    state.running("shop/far", "10.0.0.8", "n2")
    assert "load-balancer Service a/b" in ask("10.0.0.7")["text"]
    told = ask("10.0.0.8")["text"]
    assert "Node n2 exists, and is NotReady Node n2 borrowed it from node n1's block" in told


def test_the_handle_lines_up_with_the_other_fields(ask):
    lines = ask(LIVE)["lines"]
    rows = [m for line in lines if (m := re.match(r"  (Pool|Block|Next|Handle) +", line))]
    assert (len(rows), len({row.end() for row in rows})) == (4, 1)
    assert world.pod_handle("shop/web") in "".join(map(str.strip, lines))


@pytest.mark.parametrize("subject", ["shop/new", "n2"])
def test_a_waiting_pod_and_its_node_get_each_pools_verdict(ask, state, subject):
    state.pool("pool", "10.0.0.0/16", nodeSelector="zone == 'a'")
    state.pool("lb", "10.5.0.0/24", allowedUses=["LoadBalancer"])
    state.node("n2")
    state.pod("shop/new", "n2")
    told = ask(subject)
    allocation = told["allocation"]
    assert (allocation["outcome"], allocation["reason"]) == ("refused", "no-matching-pool")
    verdicts = {p["pool"]: p["verdict"] for p in allocation["families"][0]["pools"]}
    assert verdicts == {"lb": "wrong-use", "pool": "node-selector"}
    assert "kubectl label" not in told["text"]
    assert "the node has no label zone" in told["text"]

    state.node("n2", labels={"zone": "a"})
    assert "pool serves would give one from a new block" in ask(subject)["text"]


def test_what_rests_on_namespaces_is_not_guessed(ask, state):
    state.remove("Namespace", "shop")
    state.pool("pool", "10.0.0.0/16", namespaceSelector="has(team)")
    state.pod("shop/new")
    assert "Cannot tell whether this pod gets an address" in ask("shop/new")["text"]


def test_a_pool_is_retired_step_by_step(ask, state):
    state.tunnel("10.0.0.5", "n1")
    state.pod("shop/unbooked", ips=["10.0.7.7"])
    state.add(namespace("picky", annotations={"ipv4pools": '["10.0.0.0/16"]'}))
    told = ask("pool")
    assert (told["safeToDelete"], told["restart"]) == (False, ["shop/unbooked", "shop/web"])
    assert told["remaining"] == {"pod": 2, "leaked": 1, "tunnel": 1}
    assert [step["text"].split()[0] for step in told["steps"]] == [
        *("Take", "Give", "Disable", "Have", "calico-node", "Free", "Run")
    ]
    assert "no pod could start on node n1; 2 of its pods would get no new address" in told["text"]
    commands = [command for step in told["steps"] for command in step["commands"]]
    assert commands == ["ipamgc release --pool=pool"]

    state.pool("next", "10.1.0.0/32", blockSize=32)
    assert "room for only 1 of its 2 pods" in ask("10.0.0.0/16")["text"]
    state.pool("next", "10.1.0.0/16")
    assert "somewhere else" not in ask("pool/pool")["text"]


@pytest.mark.parametrize(
    ("disabled", "holder", "safe"),
    [(True, None, True), (False, None, False), (True, "by-hand", False)],
)
def test_a_pool_is_safe_to_delete_once_disabled_and_unused(ask, state, disabled, holder, safe):
    state.pool("old", "10.9.0.0/24", disabled=disabled)
    state.block("10.9.0.0/26", "n1")
    state.booked("shop/long-gone", "10.9.0.1")
    if holder:
        state.allocate("10.9.0.2", holder)
    told = ask("old")
    assert (told["safeToDelete"], told["code"]) == (safe, 0)
    assert ("Not safe to delete" in told["text"]) != safe


def test_a_cidr_counts_only_what_lies_in_it(ask, state):
    state.running("shop/beyond", "10.0.0.40")
    told = ask("10.0.0.0/27")
    assert (told["kind"], told["restart"], told["pools"]) == ("cidr", ["shop/web"], ["pool"])
    assert told["steps"][-1]["commands"] == [f"ipamgc release --ip={LEAK}"]


def test_a_clash_of_names_keeps_the_older_meaning(ask, state):
    state.pool("n1", "10.1.0.0/16")
    state.pod("node/exporter", hostNetwork=True)
    subjects = ("n1", "node/n1", "pool/n1", "node/exporter", "pool/typo", "node/pool")
    assert [(told["kind"], told["code"]) for told in map(ask, subjects)] == [
        *(("node", 0), ("node", 0), ("pool", 0), ("pod", 0), ("pool", 1), ("node", 1))
    ]
    assert "ask for pool/n1" in ask("n1")["text"]


def test_a_live_cluster_gives_the_namespaces_request_and_the_nodes_labels(lab):
    state = leaky_world()
    state.pool("edge", "10.1.0.0/24", nodeSelector="has(edge)", disabled=True)
    state.namespace("picky", annotations={world.ANNOTATION + "ipv4pools": '["edge"]'})
    state.pod("picky/new")
    lab.plant(state)

    def allocation(subject):
        done = ipamgc("explain", subject, "-o", "json", "--kubeconfig", lab.kubeconfig)
        return json.loads(done.stdout)["allocation"]

    assert allocation("picky/new")["detail"] == (
        "the namespace's ipv4pools annotation names pool edge, which is disabled"
    )
    lab.api.patch("IPPool", "edge", {"spec": {"disabled": False}})
    lab.api.patch("Node", "n1", {"metadata": {"labels": {"edge": ""}}})
    verdicts = {p["pool"]: p["verdict"] for p in allocation("n1")["families"][0]["pools"]}
    assert verdicts == {"edge": "spare", "pool": "serves"}

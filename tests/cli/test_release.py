import json
import signal
import subprocess
import time

import pytest

from tests.lab import cases, world
from tests.lab import proxy as faults
from tests.lab.checker import Ipam
from tests.lab.product import IPAMGC, altered, environment, ipamgc
from tests.lab.world import World
from tests.support import LEAK, LIVE, leaky_world, settles

NOW = ("--grace=0s", "--yes")


@pytest.fixture
def release(proxy):
    return lambda *flags: ipamgc("release", "--kubeconfig", proxy.kubeconfig, *flags)


def test_the_cases_with_no_controller(lab, release):
    cases.load(lab.api)
    before = Ipam(lab.api)
    first = release(*NOW)
    assert (first.returncode, "--grace 3m" in " ".join(first.stdout.split())) == (1, True)
    assert {"10.102.0.1", "10.109.0.1"} <= set(cases.shortfall(before, Ipam(lab.api))["released"])
    lab.configure(unsafeShortGrace=True)
    assert release(*NOW).returncode == 0
    assert cases.shortfall(before, Ipam(lab.api)) == {}
    assert "Nothing to release" in release(*NOW).stdout


def test_it_is_narrowed_by_address_node_and_pool(lab, release):
    lab.uninstall(["ipamgcconfigs.ipamgc.io"])
    state = leaky_world()
    state.pool("other", "10.1.0.0/16")
    state.block("10.1.0.0/26", "n1")
    left = {LEAK, "10.0.0.2", "10.0.0.3", "10.1.0.1"}
    for ip, node in (("10.0.0.2", "n1"), ("10.0.0.3", "n2"), ("10.1.0.1", "n1")):
        state.booked(f"shop/{ip}", ip, node)
    lab.plant(state)
    for flag, freed in (
        (f"--ip={LEAK}", LEAK),
        ("--node=n2", "10.0.0.3"),
        ("--pool=other", "10.1.0.1"),
    ):
        done = release(flag, *NOW)
        left.remove(freed)
        assert (done.returncode, set(Ipam(lab.api).allocations)) == (0, {LIVE, *left})
        assert "sequenceNumber" in done.stderr
    for flag in ("--pool=typo", "--node=typo", "--ip=typo", "--grace=typo"):
        done = release(flag, "--yes")
        assert (done.returncode, "typo" in done.stderr) == (2, True)


def test_what_is_refused_writes_nothing(lab, proxy, release):
    lab.plant(leaky_world())
    live = release(f"--ip={LIVE}", *NOW)
    assert (live.returncode, "in use by pod shop/web" in live.stdout) == (1, True)
    unasked = release("--grace=0s")
    assert (unasked.returncode, LEAK in unasked.stdout, "--yes" in unasked.stderr) == (
        1,
        True,
        True,
    )
    lab.api.patch("ClusterInformation", "default", {"spec": {"datastoreReady": False}})
    locked = release(*NOW)
    assert (locked.returncode, "locked" in locked.stderr) == (2, True)
    assert proxy.ipam_writes == []


@pytest.mark.parametrize(
    ("answer", "code", "left"),
    [("y", 0, [LIVE]), ("n", 1, [LIVE, LEAK]), (None, 130, [LIVE, LEAK])],
)
def test_it_asks_on_a_terminal_and_records_its_writes_in_a_file(
    lab, on_terminal, tmp_path, answer, code, left
):
    lab.plant(leaky_world())
    ended, output = on_terminal(
        "release", "--kubeconfig", lab.kubeconfig, "--grace=0s", answer=answer
    )
    assert (ended, set(Ipam(lab.api).allocations)) == (code, set(left))
    records = [path for path in (tmp_path / "ipamgc").glob("*") if str(path) in output]
    assert ["sequenceNumber" in path.read_text() for path in records] == [True] * (code == 0)
    assert "sequenceNumber" not in output


def test_nothing_is_freed_on_a_node_until_it_is_heard_from_or_fenced(lab, release):
    state = leaky_world()
    state.node("n2", ready=True)
    state.booked("shop/cut-off", "10.0.0.2", "n2")
    lab.plant(state)
    lab.leases.cut_off.add("n2")
    silent = release(*NOW)
    assert (silent.returncode, set(Ipam(lab.api).allocations)) == (1, {LIVE, "10.0.0.2"})
    assert "out-of-service" in silent.stdout
    lab.api.patch("Node", "n2", {"status": world.node("n2", ready="Unknown")["status"]}, "status")
    held = release("--ip=10.0.0.2", *NOW)
    (fence,) = (line.split() for line in held.stdout.splitlines() if "kubectl taint" in line)
    assert (held.returncode, len(Ipam(lab.api).allocations)) == (1, 2)
    lab.run(*fence[:-1])  # Without the proxy, to which kubectl sends no token.
    assert release(*NOW).returncode == 0
    settles(lab, [LIVE])


@pytest.mark.parametrize(
    ("resource", "name", "code", "said"),
    [
        ("pods", "gone", 2, "hidden"),
        ("ipamgcconfigs", "default", 2, "without get on ipamgcconfigs"),
        ("leases", "n1", 1, "kube-node-lease"),
    ],
)
def test_a_user_who_may_not_see_everything_writes_nothing(
    lab, proxy, release, resource, name, code, said
):
    state = leaky_world()
    state.booked("shop/also-gone", "10.0.0.2")
    lab.plant(state)
    proxy.on("get", resource, faults.answer(403), when=lambda call: call.name == name)
    done = release("--ip=10.0.0.2", *NOW)
    assert (done.returncode, proxy.ipam_writes) == (code, [])
    assert said in " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize("command", ["release", "repair"])
@pytest.mark.parametrize("option", ["--namespace", "--node", "--pool", "--ip"])
def test_an_empty_option_widens_nothing(invoke, command, option):
    done = invoke(command, option, "", "--yes")
    assert (done.exit_code, f"'{option}'" in done.stderr) == (2, True)


def test_a_block_outside_the_scope_stays_when_its_last_address_goes(lab, release):
    state = World()
    state.block("10.0.1.0/26", None)
    state.booked("shop/gone", "10.0.1.1")
    lab.plant(state)
    assert release("--namespace=shop", *NOW).returncode == 0
    ipam = Ipam(lab.api)
    assert (set(ipam.allocations), "10-0-1-0-26" in ipam.blocks) == ({LIVE}, True)


def test_only_what_was_shown_and_is_still_a_leak_after_the_grace_goes(lab, proxy, release):
    state = leaky_world()
    state.booked("shop/really-gone", "10.0.0.2")
    state.running("shop/ending", "10.0.0.3")
    lab.plant(state)

    def change():
        lab.plant([world.pod("shop/gone")])
        lab.api.delete("Pod", "shop/ending")

    proxy.on("list", "pods", faults.before(change), skip=1, times=1)
    assert release("--grace=2s", "--yes").returncode == 1
    assert set(Ipam(lab.api).allocations) == {LIVE, LEAK, "10.0.0.3"}
    first, second = proxy.seen(["list"], ["pods"])
    assert second.at - first.at >= 2


def test_ctrl_c_leaves_ipam_consistent(lab, proxy):
    state = World()
    for third in range(1, 21):
        state.block(f"10.0.{third}.0/26", "n1")
        for last in range(4):
            state.booked(f"shop/gone-{third}-{last}", f"10.0.{third}.{last}")
    lab.plant(state)
    proxy.on(
        "update", "ipamblocks", faults.after(lambda: process.send_signal(signal.SIGINT)), times=2
    )
    process = subprocess.Popen(
        [*IPAMGC, "release", *NOW], env=environment(KUBECONFIG=proxy.kubeconfig)
    )
    assert process.wait(60) == 130
    ipam = Ipam(lab.api)
    assert (ipam.problems(), 1 < len(ipam.allocations) < 81) == ([], True)


def test_the_breaker_holds_until_it_is_ignored(lab, release):
    state = World()
    for last in range(1, 26):
        state.booked(f"shop/p{last}", f"10.0.0.{last}", box=f"old-{last}")
        state.running(f"shop/p{last}", f"10.0.0.{last + 30}")
    lab.plant(state)
    lab.configure(unsafeShortGrace=True)
    held = release(*NOW)
    assert (held.returncode, "--ignore-breaker" in held.stdout, len(Ipam(lab.api).allocations)) == (
        1,
        True,
        51,
    )
    assert release(*NOW, "--ignore-breaker").returncode == 0
    settles(lab, [LIVE, *(f"10.0.0.{last + 30}" for last in range(1, 26))])


def test_a_report_is_only_a_list_of_suspects(lab, release, tmp_path):
    state = leaky_world()
    state.booked("shop/unreported", "10.0.0.2")
    lab.plant(state)
    report = tmp_path / "report.json"
    allocations = {ip: [{"ip": ip, "inUse": ip == "10.0.0.2"}] for ip in (LIVE, LEAK, "10.0.0.2")}
    for content, message in (
        ("{", "report.json:1:2"),
        ("[]", "not a report"),
        (json.dumps({"clusterGUID": "other", "allocations": allocations}), "another cluster"),
    ):
        report.write_text(content)
        done = release("--from-report", report, *NOW)
        assert (done.returncode, message in done.stderr) == (2, True)
    report.write_text(json.dumps({"allocations": allocations}), encoding="utf-16")
    assert f"Refusing {LIVE}" in release("--from-report", report, *NOW).stdout
    assert set(Ipam(lab.api).allocations) == {LIVE, "10.0.0.2"}
    report.write_text(ipamgc("check", "--kubeconfig", lab.kubeconfig, "-o", "json").stdout)
    assert release("--from-report", report, *NOW).returncode == 0
    settles(lab, [LIVE])


def test_another_pod_claims_the_address(lab, proxy, release):
    lab.plant(leaky_world())

    def claim():
        lab.plant([world.pod("other/stranger", ips=[LEAK])])
        time.sleep(2)

    # Between the fresh reads and the write, as in the controller's test of this name.
    is_writing = lambda call: proxy.seen(["watch"], ["pods"])  # noqa: E731
    rule = proxy.on("get", "clusterinformations", faults.before(claim), times=1, when=is_writing)
    done = release(*NOW)
    assert (rule.hits, done.returncode, proxy.ipam_writes) == (1, 1, [])
    assert "a fresh read disagrees" in done.stderr


@pytest.mark.parametrize("watch", ["silent", "forbidden"])
def test_a_claim_that_no_watch_shows_is_seen_by_the_next_proof(lab, proxy, watch):
    state = World()
    for third in range(1, 9):
        state.block(f"10.0.{third}.0/26", "n1")
        state.booked(f"shop/gone-{third}", f"10.0.{third}.1")
    lab.plant(state)
    lab.configure(limits={"writesPerSecond": 4})
    claimed = []

    def claim():
        proxy.mute("pods")
        late = {f"10.0.{third}.1" for third in range(1, 9)}
        late -= {f"10.0.{c.name.split('-')[2]}.1" for c in proxy.seen(["get"], ["ipamblocks"])[8:]}
        lab.plant([world.pod(f"other/stranger-{ip}", ips=[ip]) for ip in late])
        claimed.extend(late)

    if watch == "forbidden":
        proxy.on("watch", None, faults.answer(403))
    proxy.on("update", "ipamblocks", faults.before(claim), times=1)
    done = ipamgc(
        "release", "--kubeconfig", proxy.kubeconfig, *NOW, program=altered("brief-proofs")
    )
    assert (done.returncode, len(claimed) >= 4) == (1, True), done.stderr
    assert set(claimed) <= Ipam(lab.api).allocations.keys()


def test_dry_run_json_namespaces_and_what_the_configuration_keeps(lab, proxy, release):
    state = leaky_world()
    for key, ip in (("bank/gone", "10.0.0.2"), ("batch/gone", "10.0.0.3"), ("shop/x", "10.0.0.4")):
        state.booked(key, ip)
    lab.plant(state)
    lab.configure(keep={"namespaces": ["bank"], "cidrs": ["10.0.0.4/32"]}, namespaces=["batch"])
    shown = release("--dry-run", "-o", "json")
    plan = json.loads(shown.stdout)
    assert (shown.returncode, plan["context"], plan["server"]) == (0, "lab", proxy.url)
    assert [finding["ip"] for finding in plan["plan"]] == [LEAK, "10.0.0.3"]
    assert [(f["ip"], f["why"]) for f in plan["left"]] == [
        ("10.0.0.2", "kept"),
        ("10.0.0.4", "kept"),
    ]
    kept = release("--ip=10.0.0.2", *NOW)
    assert (kept.returncode, "(kept)" in kept.stdout, proxy.ipam_writes) == (1, True, [])
    assert f"Context lab, server {proxy.url}" in kept.stdout
    assert release("--namespace=typo", *NOW).returncode == 2

    done = json.loads(release("--namespace=shop", "-o", "json", *NOW).stdout)
    assert done["done"] == plan["plan"][:1]
    settles(lab, [LIVE, "10.0.0.2", "10.0.0.3", "10.0.0.4"])
    (event,) = lab.api.list("Event", fieldSelector="reason=ReleasedByHand")
    assert event["message"] == "admin ran `ipamgc release`: released 1 leaked address"

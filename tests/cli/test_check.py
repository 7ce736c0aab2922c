import json
import subprocess
import sys

import pytest

from tests.lab import cases, crds, world
from tests.lab import proxy as faults
from tests.lab.cni import Cni, Kubelet
from tests.lab.product import ipamgc
from tests.lab.reference import LEAK as REFERENCE_LEAK
from tests.lab.reference import reference_world
from tests.lab.world import World
from tests.support import LEAK, leaky_world


def leaked(report):
    return {finding["ip"] for finding in report["findings"] if finding["kind"] == "leaked-address"}


def undated(report):
    """Loading a case moves its timestamps to the present, and a live fix names its cluster."""
    return [finding | {"bookedAt": None, "fix": None} for finding in report["findings"]]


@pytest.mark.parametrize("name", cases.CASES)
def test_each_case_from_its_file(invoke, name):
    done = invoke("check", "--from", cases.FOLDER / f"{name}.json", "-o", "json")
    report = json.loads(done.stdout)
    assert leaked(report) == cases.expected("released", [name])
    assert cases.expected("findings", [name]) <= {finding["kind"] for finding in report["findings"]}
    assert done.exit_code == bool(report["findings"])


@pytest.mark.parametrize("schema", [crds.DEFAULT, crds.NATIVE])
def test_a_live_check_gives_what_the_files_give_and_what_kubectl_saves(
    lab, proxy, invoke, tmp_path
):
    cases.load(lab.api)
    from_files = json.loads(invoke("check", "--from", cases.FOLDER, "-o", "json").stdout)
    live = json.loads(ipamgc("check", "--kubeconfig", proxy.kubeconfig, "-o", "json").stdout)
    assert leaked(live) == cases.expected("released")
    assert (undated(live), live["summary"]) == (undated(from_files), from_files["summary"])
    assert {call.verb for call in proxy.calls} == {"get", "list"}

    kinds = ["Pod", "Node", "IPAMBlock", "IPAMHandle", "BlockAffinity", "IPPool"]
    (tmp_path / "raw").mkdir()
    for kind in kinds:
        (tmp_path / "raw" / kind).write_text(
            lab.run("kubectl", "get", "--raw", lab.api.path(kind)).stdout
        )
    for form in ("json", "yaml"):
        (tmp_path / form).write_text(
            lab.run("kubectl", "get", ",".join(kinds), "-A", "-o", form).stdout
        )
    for saved in ("raw", "json", "yaml"):
        found = json.loads(invoke("check", "--from", tmp_path / saved, "-o", "json").stdout)
        assert [f | {"fix": ""} for f in found["findings"]] == [
            f | {"fix": ""} for f in live["findings"]
        ]


def test_the_reference_cluster_gives_its_published_figures(invoke, tmp_path):
    report = json.loads(
        invoke("check", "--from", reference_world().save(tmp_path / "d.json"), "-o", "json").stdout
    )
    assert report["summary"] == {"blocks": 107, "allocations": 5886, "inUse": 5885, "leaked": 1}
    assert (report["nodes"][0]["name"], report["nodes"][0]["allocations"]) == ("work9", 297)
    assert leaked(report) == {REFERENCE_LEAK}


def test_pods_that_start_and_stop_during_the_scan_are_no_findings(lab, proxy):
    lab.plant(World())
    kubelet = Kubelet(lab.api, Cni(lab.api))
    _, ending = kubelet.start("shop/ending", "n1")
    lab.api.create(world.node("n2"))

    def churn():
        kubelet.stop("shop/ending", "n1", ending)
        kubelet.start("shop/late", "n1")
        kubelet.start("shop/in-a-new-block", "n2")

    proxy.on(
        "list", "ipamblocks", faults.before(lambda: kubelet.start("shop/early", "n1")), times=1
    )
    proxy.on("list", "pods", faults.before(churn), times=1)
    done = ipamgc("check", "--kubeconfig", proxy.kubeconfig)
    assert (done.returncode, done.stdout.split(":")[0]) == (0, "Healthy")


@pytest.mark.parametrize(
    ("verb", "fault"), [("list", "403"), ("list", "error-body"), ("get", "500")]
)
def test_a_check_that_cannot_read_pods_says_so_in_one_line(lab, proxy, verb, fault):
    lab.plant(leaky_world())
    proxy.on(verb, "pods", faults.READ_FAULTS[fault])
    done = ipamgc("check", "--kubeconfig", proxy.kubeconfig)
    last = done.stderr.splitlines()[-1]
    assert (done.returncode, done.stdout, last.startswith("ipamgc: "), "pods" in last) == (
        2,
        "",
        True,
        True,
    )
    assert "Traceback" not in done.stderr


def test_tables_fit_80_columns_and_cluster_text_cannot_steer_the_terminal(invoke, tmp_path):
    state, node = leaky_world(), "ip-10-123-123-123." + "eu-central-1." * 4 + "compute.internal"
    state.pool("a-pool-with-a-very-long-name-" * 2, "fd00:1234:5678:9abc::/64")
    state.block("fd00:1234:5678:9abc:ffff:ffff:ffff:ffc0/122", node)
    ip = "fd00:1234:5678:9abc:ffff:ffff:ffff:ffc1"
    state.booked("n" * 60 + "/[bold red]\x1b]0;x\x07:smile:" + "p" * 200, ip, node)
    dump = state.save(tmp_path / "dump.json")
    for arguments in (
        ["check", "--show-blocks", "--show-borrowed"],
        ["explain", ip],
        ["explain", node],
    ):
        output = invoke(*arguments, "--from", dump).stdout
        assert max(map(len, output.splitlines())) <= 80
        assert ("\x1b" in output, "…" in output, "[bold" in output) == (False, False, True)


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_follows_the_terminal_and_no_color(on_terminal, env, coloured):
    _, output = on_terminal("check", "--from", cases.FOLDER / "pod-gone.json", env=env)
    assert ("\x1b[" in output, LEAK[:3] in output) == (coloured, True)


@pytest.mark.parametrize(
    "arguments",
    [["--version"], ["--help"], *([c, "--help"] for c in ("run", "check", "explain", "release"))],
)
def test_help_and_version_do_not_import_kopf(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ipamgc", *arguments],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "kopf" in done.stderr, "aiohttp" in done.stderr) == (0, False, False)
    assert "Examples:" in done.stdout or arguments == ["--version"]

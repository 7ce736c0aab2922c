"""What a user sees first, and the configuration resource."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest

from tests.lab import cases
from tests.lab.api import ApiFailure
from tests.lab.checker import Ipam
from tests.lab.processes import ROOT, eventually
from tests.lab.product import QUICK, Controller
from tests.support import LEAK, LIVE, leaky_world, settles


def refusal(lab, kubeconfig, *flags):
    with Controller(lab.folder, kubeconfig, *flags, forked=True) as controller:
        assert controller.process.wait(60) == 2
    (line,) = controller.logged()
    return line["event"]


def test_no_kubeconfig(lab):
    assert "pass --kubeconfig" in refusal(lab, "/nonexistent/kubeconfig")


def test_a_user_with_no_name_and_no_home(lab, monkeypatch):
    for variable in ("HOME", "USER", "USERNAME", "LOGNAME", "LNAME"):
        monkeypatch.delenv(variable, raising=False)
    unknown_user = "import pwd; pwd.getpwuid = {}.__getitem__; import ipamgc.__main__"
    lab.plant(leaky_world())
    lab.configure(**QUICK, dryRun=False)
    with Controller(lab.folder, lab.kubeconfig, program=(sys.executable, "-c", unknown_user)):
        settles(lab, [LIVE])


def test_the_controller_never_loads_the_generated_models(lab, start, tmp_path):
    listing = tmp_path / "modules"
    script = (
        "import pathlib, signal, sys;"
        f"write = lambda *_: pathlib.Path({str(listing)!r}).write_text(' '.join("
        "name for name, module in sys.modules.copy().items() if module) + ' .');"
        "signal.signal(signal.SIGUSR1, write);"
        "import ipamgc.__main__"
    )
    lab.plant(leaky_world())
    controller = start(program=(sys.executable, "-c", script), elect=True)
    settles(lab, [LIVE])
    eventually(lambda: lab.api.list("Event") and lab.status().get("recentReleases"), "its reports")
    assert controller.get("/metrics").status == 200
    controller.process.send_signal(signal.SIGUSR1)
    eventually(lambda: listing.exists() and listing.read_text().endswith(" ."), "the listing")
    modules = set(listing.read_text().split())
    assert {"kopf", "kubernetes_asyncio.client.rest"} <= modules
    generated = ("kubernetes_asyncio.client.models.", "kubernetes_asyncio.client.api.")
    assert {name.rpartition(".")[2] for name in modules if name.startswith(generated)} <= {
        "v1_object_meta",
        "v1_owner_reference",
    }
    unused = {"rich", "aiohttp_socks", "dateutil", "urllib3.util", "ipamgc.dumps.loader"}
    assert not modules & unused


def test_a_broken_kubeconfig_or_unknown_context(lab, tmp_path):
    (tmp_path / "broken").write_text("{{{")
    assert "repair it" in refusal(lab, str(tmp_path / "broken"))
    assert "nowhere" in refusal(lab, lab.kubeconfig, "--context=nowhere")


@pytest.mark.parametrize("schema", [None])
def test_no_calico_crds(lab):
    assert "no Calico IPAM CRDs" in refusal(lab, lab.kubeconfig)


def test_no_configuration_crd(lab):
    lab.uninstall(["ipamgcconfigs.ipamgc.io"])
    assert "kubectl apply" in refusal(lab, lab.kubeconfig)


def test_a_missing_permission(lab):
    lab.api.ensure({"kind": "ServiceAccount", "metadata": {"namespace": "default", "name": "weak"}})
    rule = {"apiGroups": ["crd.projectcalico.org", "ipamgc.io"], "resources": ["*"], "verbs": ["*"]}
    lab.api.ensure({"kind": "ClusterRole", "metadata": {"name": "weak"}, "rules": [rule]})
    lab.run(
        "kubectl",
        "create",
        "clusterrolebinding",
        "weak",
        "--clusterrole=weak",
        "--serviceaccount=default:weak",
    )
    kubeconfig = lab.write_kubeconfig("weak", user={"token": lab.token_of("default/weak")})
    message = refusal(lab, kubeconfig)
    assert "get, list, watch pods" in message
    assert "RBAC" in message


def test_the_resource_is_created_in_dry_run_and_again_if_it_is_deleted(lab, proxy):
    lab.plant(leaky_world())
    seed = '{"dryRun": false, "leakGracePeriod": "1h"}'
    with Controller(
        lab.folder, proxy.kubeconfig, "--initial-config", seed, forked=True
    ) as controller:
        controller.ready()
        first = lab.api.get("IPAMGCConfig", "default")
        assert (first["spec"]["dryRun"], first["spec"]["orphanGracePeriod"]) == (False, "15m")
        lab.api.delete("IPAMGCConfig", "default")
        second = eventually(lambda: lab.api.get("IPAMGCConfig", "default"), "a new resource")
        assert (second["spec"]["dryRun"], second["spec"]["leakGracePeriod"]) == (True, "1h")
        eventually(lambda: lab.status().get("mode") == "DryRun", "its status")
    assert set(lab.api.get("IPAMGCConfig", "default")["metadata"]).isdisjoint(
        {"finalizers", "annotations"}
    )


def test_the_api_server_refuses_bad_values(lab):
    for spec, field in [
        ({"dryRun": "no"}, "dryRun"),
        ({"leakGracePeriod": "15"}, "leakGracePeriod"),
        ({"orphanGracePeriod": "-1m"}, "orphanGracePeriod"),
        ({"podSource": "guess"}, "podSource"),
        ({"sync": {"minInterval": "0s"}}, "minInterval"),
        ({"limits": {"writesPerSecond": 0}}, "writesPerSecond"),
        ({"limits": {"maxSuspectPodsPercent": 101}}, "maxSuspectPodsPercent"),
    ]:
        with pytest.raises(ApiFailure, match=field):
            lab.configure(**spec)
    with pytest.raises(ApiFailure, match="named default"):
        lab.api.create({"kind": "IPAMGCConfig", "metadata": {"name": "other"}})


def test_a_value_that_only_we_can_refuse_is_named_and_stops_writes(lab, proxy, start):
    lab.plant(leaky_world())
    lab.configure(**QUICK)
    controller = start()
    eventually(lambda: controller.logged("would release address"))
    lab.configure(dryRun=False, orphanGracePeriod="9999999999h")
    assert "spec.orphanGracePeriod" in lab.condition("ConfigValid", "False")
    controller.passes()
    assert (proxy.ipam_writes, lab.status()["mode"]) == ([], "Stopped")
    assert LEAK in Ipam(lab.api).allocations
    lab.configure(orphanGracePeriod="1m")
    settles(lab, [LIVE])
    generation = lab.api.get("IPAMGCConfig", "default")["metadata"]["generation"]
    eventually(lambda: lab.status()["observedGeneration"] == generation)


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(lab, start, tmp_path, source):
    def run(*command, **options):
        subprocess.run([str(word) for word in command], check=True, **options)

    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "ipamgc", copy / "ipamgc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
            run("git", *words, cwd=copy)
        target = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
    if source == "git":
        # The wheel shows that the dependencies are complete, so these are borrowed.
        install.append("--no-deps")
        (packages,) = tmp_path.glob("venv/lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(*install, "-c", ROOT / "constraints.txt", target)
    shutil.rmtree(copy)

    names = [
        "pod-gone",
        "finished-pods",
        "address-replaced",
        "pending-pod",
        "dual-stack",
        "other-owners",
    ]
    cases.load(lab.api, names)
    before = Ipam(lab.api)
    lab.configure(**QUICK)
    controller = start(program=[tmp_path / "venv/bin/ipamgc"], cwd=os.sep)
    controller.wait_for("ipamgc_dry_run_decisions_total", len(cases.expected("released", names)))
    assert Ipam(lab.api).objects == before.objects
    lab.configure(dryRun=False)
    eventually(lambda: not cases.shortfall(before, Ipam(lab.api), names), "the cases' outcomes")

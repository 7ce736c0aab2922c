"""What users of kubectl expect: a plugin, completion, contexts, impersonation, exit codes."""

import json
import os
import re
import sys
import time
import tomllib
from datetime import datetime
from pathlib import Path

import pytest

from ipamgc import __version__
from ipamgc.cli.main import main
from tests.kubeconfig.servers import Tunnel
from tests.lab import proxy as faults
from tests.lab.checker import Ipam
from tests.lab.processes import ROOT, eventually
from tests.lab.product import ipamgc
from tests.lab.tools import tool
from tests.support import LEAK, LIVE, leaky_world, settles


@pytest.fixture
def dump(tmp_path):
    return leaky_world().save(tmp_path / "dump.json")


def test_the_kubectl_plugin_goes_by_its_own_name(tmp_path, dump):
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = scripts["kubectl-ipamgc"].split(":")
    plugin = tmp_path / "kubectl-ipamgc"
    plugin.write_text(f"#!{sys.executable}\nimport {module}\n{module}.{function}()\n")
    plugin.chmod(0o700)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}

    def kubectl(*words):
        return ipamgc("ipamgc", *words, program=[tool("kubectl")], env=path)

    for words in ([], *([name] for name in main.commands)):
        text = kubectl(*words, "--help").stdout
        assert text.startswith(" ".join(["Usage: kubectl ipamgc", *words]))
        assert "kubectl ipamgc" in text.partition("Examples:")[2]
        assert not re.search(r"(?<!kubectl) ipamgc ", text.partition("Examples:")[2])
    assert kubectl("check", "--from", dump).returncode == 1


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ch", ["check"]), ("check --fa", ["--fail-on"]), ("release --context p", ["pre", "prod"])],
)
def test_completion(invoke, tmp_path, typed, offered):
    contexts = [{"name": name} for name in ("prod", "staging", "pre")]
    (tmp_path / "config").write_text(json.dumps({"contexts": contexts}))
    variables = {
        "_IPAMGC_COMPLETE": "bash_complete",
        "COMP_WORDS": f"ipamgc {typed}",
        "COMP_CWORD": str(len(typed.split())),
        "KUBECONFIG": str(tmp_path / "config"),
    }
    done = invoke(env=variables, prog_name="ipamgc")
    assert done.stdout.split() == [f"plain,{word}" for word in offered]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ([], 1),
        (["--fail-on=duplicate-address"], 0),
        (["--fail-on=duplicate-address, leaked-address"], 1),
        (["--fail-on=leaked-address", "--fail-on=empty-block"], 1),
    ],
)
def test_fail_on_changes_the_exit_code_alone(invoke, dump, flags, code):
    done = invoke("check", "--from", dump, "-o", "json", *flags)
    assert (done.exit_code, json.loads(done.stdout)["findings"][0]["ip"]) == (code, LEAK)


@pytest.mark.parametrize("kinds", ["leak", "", "leaked-address,", "cooling-address"])
def test_a_kind_that_could_never_fail_is_refused(invoke, dump, kinds):
    done = invoke("check", "--from", dump, "--fail-on", kinds)
    assert (done.exit_code, "choose from" in done.stderr) == (2, True)


def test_a_dump_has_no_context(invoke, dump):
    report = json.loads(invoke("check", "--from", dump, "-o", "json").stdout)
    assert (report["context"], report["server"], report["version"]) == (None, None, __version__)
    assert invoke("check", "--from", dump, "--context=a", "--context=b").exit_code == 2


@pytest.mark.parametrize("name", sorted(main.commands.keys() - {"check", "crd", "debug"}))
def test_every_other_command_refuses_several_contexts(invoke, name):
    done = invoke(name, *(["n1"] if name == "explain" else []), "--context=a", "--context=b")
    assert (done.exit_code, "give --context once" in done.stderr) == (2, True)


def test_one_datastore_cannot_serve_several_contexts(invoke):
    done = invoke("check", "--calico-config=file", "--context=a", "--context=b")
    assert (done.exit_code, "give --context once" in done.stderr) == (2, True)


def test_several_contexts(lab, proxy, invoke, tmp_path):
    """Behind the proxy the cluster has no blocks and no pods, so it passes for a clean one."""
    lab.plant(leaky_world())

    async def nothing(proxy, call):
        call.request = call.request.clone(rel_url=f"{call.request.path}?labelSelector=absent")
        return await proxy.forward(call)

    proxy.on("list", (*faults.IPAM, "pods"), nothing)
    document = json.loads(Path(lab.kubeconfig).read_text())
    document["clusters"].append({"name": "clean", "cluster": {"server": proxy.url}})
    document["contexts"].append({"name": "clean", "context": {"cluster": "clean", "user": "lab"}})
    (tmp_path / "config").write_text(json.dumps(document))

    def check(*flags):
        return invoke("check", "--kubeconfig", tmp_path / "config", *flags)

    started, alone = time.time(), json.loads(check("-o", "json").stdout)
    assert (alone["context"], alone["server"], alone["version"]) == ("lab", lab.url, __version__)
    assert started - 1 <= datetime.fromisoformat(alone["checkedAt"]).timestamp() <= time.time()

    two = ("--context=lab", "--context=clean")
    done = check("--context=nowhere", *two)
    assert [line.split() for line in done.stdout.splitlines()[1:4]] == [
        ["nowhere", "not-checked", "-", "-", "-"],
        ["lab", "leaks", "1", "1", "1"],
        ["clean", "healthy", "0", "0", "0"],
    ]
    assert "3 clusters: 1 without findings, 1 with findings, 1 not checked" in done.stdout
    assert (done.exit_code, done.stderr.startswith("ipamgc: nowhere: ")) == (2, True)
    assert (check(*two).exit_code, check(*two, "--fail-on=empty-block").exit_code) == (1, 0)
    first, _, failed = json.loads(check(*two, "--context=x", "-o", "json").stdout)["clusters"]
    assert "--context=lab" in first["findings"][0].pop("fix")
    del alone["findings"][0]["fix"]
    assert (first.keys(), first["findings"]) == (alone.keys(), alone["findings"])
    assert (failed["context"], "no context named" in failed["error"]) == ("x", True)


def test_an_impersonated_reader_cannot_write(lab):
    lab.plant(leaky_world())
    rule = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}
    lab.api.ensure({"kind": "ClusterRole", "metadata": {"name": "reader"}, "rules": [rule]})
    binding = ("clusterrolebinding", "reader", "--clusterrole=reader", "--group=r")
    lab.run("kubectl", "create", *binding)
    user = {"token": lab.token, "as": "jane", "as-groups": ["other", "r"]}
    reader = ("--kubeconfig", lab.write_kubeconfig("reader", user=user))
    eventually(lambda: not lab.run("kubectl", "get", "pods", *reader, check=False).returncode)
    assert lab.run("kubectl", "delete", "node", "n1", *reader, check=False).returncode
    done = ipamgc("release", "--grace=0s", "--yes", *reader)
    assert (done.returncode, LEAK in done.stdout) == (2, True)
    assert "jane" in done.stdout + done.stderr
    assert LEAK in Ipam(lab.api).allocations
    done = ipamgc("check", "--kubeconfig", lab.kubeconfig, "--as=joe")
    assert done.returncode == 2
    assert 'User "joe" cannot' in done.stderr


def test_the_controller_works_through_socks(lab, start, tmp_path):
    lab.plant(leaky_world())
    document = json.loads(Path(lab.kubeconfig).read_text())
    with Tunnel(int(lab.url.rpartition(":")[2])) as tunnel:
        # Nothing but the tunnel, which ignores the port, leads from this URL to the API server.
        server = {"server": f"https://{tunnel.address}", "proxy-url": f"socks5://{tunnel.address}"}
        document["clusters"][0]["cluster"] |= server | {"tls-server-name": "kubernetes"}
        (tmp_path / "config").write_text(json.dumps(document))
        start(kubeconfig=str(tmp_path / "config"))
        settles(lab, [LIVE])
        lab.configure(dryRun=True)
        eventually(lambda: lab.status().get("mode") == "DryRun", "the watch that kopf keeps")
        eventually(lambda: lab.api.list("Event"), "an Event")

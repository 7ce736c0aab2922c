"""`ipamgc dump`, and what kubectl and calicoctl really save, against a real API server."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from ipamgc.datastore import kubernetes
from ipamgc.datastore.decoders.codecs import CODECS
from ipamgc.dumps.loader import dump_command
from ipamgc.dumps.objects import FIELDS, only
from tests.cli.symptoms import SYMPTOMS, add_symptoms, reasons
from tests.lab import proxy as faults
from tests.lab.product import environment, ipamgc
from tests.lab.tools import tool
from tests.support import LEAK, leaky_world

SECRET = "hunter2"
CASES = sorted((Path(__file__).parents[1] / "data" / "cases").glob("*.json"))
NAMESPACES = {"emptied-one": "10.0.0.20", "emptied-two": "10.0.0.21"}


@pytest.fixture
def cluster(lab):
    world = leaky_world()
    world.running("kube-system/dns", "10.0.0.2")
    world.booked("deleted/web", "10.0.0.3")
    world.tunnel("10.0.0.4", "n1")
    world.handle("orphan", block={"10.0.0.0/26": 1})
    waiting = world.pod("shop/stuck", annotations={"cni.projectcalico.org/ipv4pools": '["no"]'})
    waiting["metadata"]["annotations"]["note"] = SECRET
    waiting["metadata"]["labels"] = {"note": SECRET}
    waiting["spec"]["containers"][0]["env"] = [{"name": "PASSWORD", "value": SECRET}]
    lab.plant(world)
    return world


def verdict(done):
    """Without what depends on when and how the cluster was reached."""
    report = json.loads(
        re.sub(r" --(kubeconfig|context)[ =][^ \"]+|KUBECONFIG=\S+ ", "", done.stdout)
    )
    del report["leakSources"]["asOf"]
    return {k: v for k, v in report.items() if k not in ("context", "server", "checkedAt")}


def leaked(done):
    return {f["ip"] for f in json.loads(done.stdout)["findings"] if f["kind"] == "leaked-address"}


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_the_saved_fields_decode_as_the_whole_object_does(case):
    kinds = {resource.kind: kind for kind, resource in kubernetes.V1.resources.items()}
    bodies = [body for body in json.loads(case.read_text())["items"] if body["kind"] in kinds]
    assert bodies
    for body in bodies:
        decode = CODECS[kinds[body["kind"]]].from_body
        assert decode(only(FIELDS[kinds[body["kind"]]], body)) == decode(body)


def test_a_dump_gives_the_live_answer_and_holds_no_secret(lab, cluster, invoke):
    for namespace, ip in NAMESPACES.items():
        lab.api.ensure({"kind": "Namespace", "metadata": {"name": namespace}})
        cluster.booked(f"{namespace}/job", ip)
    lab.plant(cluster)
    lab.configure(dryRun=False)
    saved = ipamgc("dump", "--kubeconfig", lab.kubeconfig)
    assert saved.returncode == 0, saved.stderr
    assert SECRET not in saved.stdout
    assert json.loads(saved.stdout)["items"][-1]["spec"]["dryRun"] is False

    flags = "-o", "json", "--all", "--show-blocks", "--show-borrowed"
    done = invoke("check", "--from", "-", *flags, input=saved.stdout)
    assert verdict(done) == verdict(ipamgc("check", "--kubeconfig", lab.kubeconfig, *flags))
    assert leaked(done) == {LEAK, "10.0.0.3", *NAMESPACES.values()}

    edited = json.loads(saved.stdout)
    edited["items"] = [body for body in edited["items"] if body["metadata"]["name"] != "web"]
    done = invoke("check", "--from", "-", input=json.dumps(edited))
    assert (done.exit_code, "wrote 4 pods, and 3 are left" in done.stderr) == (2, True)


@pytest.fixture
def symptoms(lab):
    state = add_symptoms(leaky_world())
    service = state.remove("Service", "front", "shop")
    lab.plant(state)
    # Services are stored apart, and outlast the lab's reset.
    lab.etcd.write([("/registry/services/specs/shop/front", json.dumps(service))])
    yield
    lab.etcd.delete_prefix("/registry/services/specs/shop/")


def test_a_dump_holds_the_symptoms_that_may_be_read(symptoms, proxy, invoke):
    def saved_and_checked():
        saved = ipamgc("dump", "--kubeconfig", proxy.kubeconfig)
        assert saved.returncode == 0, saved.stderr
        return saved, invoke("check", "--from", "-", "-o", "json", input=saved.stdout)

    saved, done = saved_and_checked()
    assert reasons(done) >= SYMPTOMS
    assert verdict(done) == verdict(ipamgc("check", "--kubeconfig", proxy.kubeconfig, "-o", "json"))
    assert (saved.stderr, '"ports"' in saved.stdout) == ("", False)

    for resource in ("events", "services"):
        proxy.on("list", resource, faults.answer(403))
    saved, done = saved_and_checked()
    assert not reasons(done) & SYMPTOMS
    assert json.loads(done.stdout)["waiting"] == ["shop/refused"]
    assert [saved.stderr.count(f"may not list {r}") for r in ("events", "services")] == [1, 1]


@pytest.mark.parametrize(("denied", "exits"), [("pods", (2, 2)), ("namespaces", (0, 1))])
def test_a_dump_is_complete_or_unreadable(cluster, proxy, invoke, denied, exits):
    proxy.on("list", denied, faults.answer(403))
    saved = ipamgc("dump", "--kubeconfig", proxy.kubeconfig)
    assert "IPAMBlock" in saved.stdout
    assert denied in saved.stderr
    assert (saved.returncode, invoke("check", "--from", "-", input=saved.stdout).exit_code) == exits


@pytest.fixture
def shell(lab, tmp_path):
    path = f"{Path(tool('kubectl')).parent}:{os.environ['PATH']}"
    env = environment(KUBECONFIG=lab.kubeconfig, HOME=str(lab.folder), PATH=path)
    return lambda line: subprocess.run(line, shell=True, cwd=tmp_path, env=env, check=True)


@pytest.mark.long
def test_what_kubectl_saves(lab, cluster, shell, invoke, tmp_path):
    def check(*names):
        return invoke("check", "-o", "json", *(f"--from={tmp_path / name}" for name in names))

    # kubectl takes over a second for each namespace, and earlier tests leave theirs.
    needed = {"default", *(pod["metadata"]["namespace"] for pod in cluster.of_kind("Pod"))}
    for name in lab.api.names("Namespace") - needed:
        if not name.startswith("kube-"):
            lab.etcd.write([(f"/registry/namespaces/{name}", None)])
    shell(dump_command(kubernetes.V1).replace("get ", "get endpoints,") + " 2>&1")
    assert leaked(check("dump.json")) == {LEAK, "10.0.0.3"}

    calico = ",".join(r.qualified for r in kubernetes.V1.resources.values() if r.group)
    shell(f"kubectl get {calico} -o yaml > calico")
    # These Nodes have no address, so the API server connects to nothing for the logs.
    for name, flags in {"json": ">", "yaml": "-o yaml >", "folder": "--output-directory"}.items():
        shell(f"kubectl cluster-info dump -A {flags} {name}")
        assert leaked(check("calico", name)) == {LEAK, "10.0.0.3"}, name
    assert "==== START logs" in (tmp_path / "json").read_text()
    assert "no IPAM blocks" in check("json").stderr

    shell("kubectl cluster-info dump > partial")
    done = check("calico", "partial")
    assert (leaked(done), "not judged" in done.stderr) == (set(), True)


@pytest.mark.skipif(not os.environ.get("CALICO_BIN"), reason="CALICO_BIN is not set")
def test_a_bundle_of_calicoctl(cluster, shell, invoke, tmp_path):
    calicoctl = Path(os.environ["CALICO_BIN"], "calicoctl")
    shell(f"DATASTORE_TYPE=kubernetes {calicoctl} cluster diags")
    done = invoke("check", "-o", "json", "--from", next(tmp_path.glob("*.tar.gz")))
    assert (leaked(done), done.stderr) == ({LEAK, "10.0.0.3"}, "")

import pytest
import yaml

from ipamgc import __version__
from tests.chart.manifests import CHART, generated, render
from tests.lab import cases, crds
from tests.lab.api import Api, ApiFailure
from tests.lab.checker import Ipam
from tests.lab.processes import ROOT, eventually
from tests.lab.product import QUICK, Controller, ipamgc
from tests.lab.world import World
from tests.support import LIVE, leaky_world, settles

OUR_CRD = "ipamgcconfigs.ipamgc.io"


def test_the_generated_files_have_not_drifted():
    drifted = [path.name for path, content in generated() if path.read_text() != content]
    assert drifted == [], "run make manifests"
    assert yaml.safe_load(ipamgc("crd").stdout) == yaml.safe_load(
        (ROOT / "deploy/crd.yaml").read_text()
    )
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("replicas=2", "replicas"),
        ("rbac.readonly=true", "readonly"),
        ("config.dryrun=false", "dryrun"),
        ("config.sync.minInterval=5", "minInterval"),
        ("config.limits.writesPerSecond=0", "writesPerSecond"),
        ("resources.limit.memory=1Gi", "limit"),
        ("rbac.readOnly=true,config.dryRun=false", "choose one"),
    ],
)
def test_typos_and_contradictions_are_refused(value, named):
    done = render(f"--set={value}", check=False)
    assert (done.returncode, named in done.stderr) == (1, True)


def test_what_is_optional_is_off_until_asked_for():
    plain = {body["kind"] for body in render()}
    optional = ("serviceMonitor", "prometheusRule", "grafanaDashboard")
    flags = ",".join(
        ["replicaCount=2", "hostNetwork=true", *(f"{name}.enabled=true" for name in optional)]
    )
    full = {body["kind"]: body for body in render(f"--set={flags},crds.enabled=false")}
    assert full.keys() - plain == {
        "PodDisruptionBudget",
        "ServiceMonitor",
        "PrometheusRule",
        "ConfigMap",
    }
    assert plain - full.keys() == {"CustomResourceDefinition"}
    pod = full["Deployment"]["spec"]["template"]
    assert pod["spec"]["hostNetwork"] is True
    assert "podAntiAffinity" in pod["spec"]["affinity"]
    assert (
        full["ServiceMonitor"]["spec"]["selector"]["matchLabels"].items()
        <= full["Service"]["metadata"]["labels"].items()
    )
    assert (
        full["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"].items()
        <= pod["metadata"]["labels"].items()
    )


@pytest.fixture
def helm(lab, tmp_path):
    lab.uninstall([OUR_CRD])

    def run(verb, *flags, **values):
        (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        chart = [] if verb == "uninstall" else [CHART, "--values", tmp_path / "values.yaml"]
        return lab.run("helm", verb, "ipamgc", *chart, "--namespace=kube-system", *flags).stdout

    yield run
    run("uninstall", "--ignore-not-found")


def the_deployments_pod(lab):
    """Its own arguments and environment, under its ServiceAccount. Only the listeners move."""
    spec = lab.api.get("Deployment", "kube-system/ipamgc")["spec"]["template"]["spec"]
    token = lab.token_of(f"kube-system/{spec['serviceAccountName']}")
    (container,) = spec["containers"]
    env = {variable["name"]: variable["value"] for variable in container.get("env", ())}
    kubeconfig = lab.write_kubeconfig("pod", user={"token": token})
    return Controller(lab.folder, kubeconfig, command=container["args"], env=env)


@pytest.mark.parametrize("schema", [crds.DEFAULT, crds.NATIVE])
def test_install_collect_upgrade_and_uninstall(lab, helm):
    cases.load(lab.api)
    before = Ipam(lab.api)
    assert "kubectl get ipamgcconfig" in helm("install", config=QUICK)
    with the_deployments_pod(lab) as controller:
        controller.ready().wait_for(
            "ipamgc_dry_run_decisions_total", len(cases.expected("released")), kind="leaked-address"
        )
        assert Ipam(lab.api).objects == before.objects
        lab.configure(dryRun=False)
        eventually(
            lambda: not cases.shortfall(before, Ipam(lab.api)), "the cases' outcomes", interval=0.5
        )
        eventually(lambda: any(event["reason"] == "Released" for event in lab.api.list("Event")))
        assert controller.metric("ipamgc_api_requests_total", code="403") == 0
        controller.process.terminate()
        assert controller.process.wait(10) == 0

    helm(
        "upgrade",
        config={"dryRun": True},
        replicaCount=2,
        extraEnv=[{"name": "TZ", "value": "UTC"}],
    )
    with the_deployments_pod(lab) as controller:
        controller.ready().wait_for("ipamgc_leader", 1)
        assert controller.metric("ipamgc_dry_run") == 0
    assert lab.api.get("PodDisruptionBudget", "kube-system/ipamgc")

    collected = Ipam(lab.api)
    helm("uninstall")
    assert Ipam(lab.api).objects == collected.objects
    assert lab.api.get("Deployment", "kube-system/ipamgc") is None
    assert "finalizers" not in lab.api.get("IPAMGCConfig", "default")["metadata"]


def test_with_no_values_it_is_in_dry_run_and_the_restricted_profile_admits_it(lab, helm):
    lab.plant(World())
    helm("install")
    with the_deployments_pod(lab) as controller:
        controller.ready()
        assert lab.api.get("IPAMGCConfig", "default")["spec"]["dryRun"] is True
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    lab.api.ensure({"kind": "Namespace", "metadata": {"name": "restricted", "labels": labels}})
    spec = lab.api.get("Deployment", "kube-system/ipamgc")["spec"]["template"]["spec"]
    pod = {"kind": "Pod", "metadata": {"namespace": "restricted", "name": "ipamgc"}, "spec": spec}
    assert lab.api.create(pod)["spec"]["priority"] >= 2_000_000_000
    with pytest.raises(ApiFailure, match="restricted"):
        lab.api.create({**pod, "spec": {**spec, "hostNetwork": True}})

    helm("upgrade", crds={"keep": False})
    helm("uninstall")
    eventually(lambda: lab.api.get("CustomResourceDefinition", OUR_CRD) is None, "the CRD to go")


def test_the_read_only_role_audits_and_cannot_write(lab, helm):
    lab.plant(leaky_world())
    before = Ipam(lab.api)
    helm("install", config=QUICK, rbac={"readOnly": True})
    with the_deployments_pod(lab) as controller:
        controller.ready().wait_for("ipamgc_leaked_addresses", 1)
        lab.configure(dryRun=False)
        assert "rbac.readOnly" in lab.condition("WritesFailing", "True")
        auditor = Api(lab.url, lab.ca, lab.token_of("kube-system/ipamgc"))
        for kind, objects in before.objects.items():
            name, body = next(iter(objects.items()))
            for write, arguments in (
                (auditor.update, [body]),
                (auditor.delete, [kind, name]),
                (auditor.patch, [kind, name, {}]),
            ):
                with pytest.raises(ApiFailure, match="403"):
                    write(*arguments)
        assert ipamgc("check", "--kubeconfig", lab.folder / "pod.kubeconfig").returncode == 1
        assert Ipam(lab.api).objects == before.objects
        helm("upgrade", rbac={"readOnly": False})
        settles(lab, [LIVE])


def test_the_plain_manifests_apply(lab):
    applied = lab.run("kubectl", "apply", "--dry-run=server", "-k", ROOT / "deploy").stdout
    assert "deployment.apps/ipamgc created" in applied

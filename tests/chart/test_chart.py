import pytest
import yaml

from ipamgc import __version__
from tests.chart.manifests import CHART, generated
from tests.chart.release import OUR_CRD, pod_spec, the_deployments_pod
from tests.lab import cases, crds
from tests.lab.api import Api, ApiFailure
from tests.lab.checker import Ipam
from tests.lab.processes import ROOT, eventually
from tests.lab.product import QUICK, ipamgc
from tests.lab.world import ANNOTATION, World, cni_annotations, sandbox, sandbox_down
from tests.support import LEAK, LIVE, leaky_world, settles


def test_the_generated_files_have_not_drifted():
    drifted = [path.name for path, content in generated() if path.read_text() != content]
    assert drifted == [], "run make manifests"
    assert yaml.safe_load(ipamgc("crd").stdout) == yaml.safe_load(
        (ROOT / "deploy/crd.yaml").read_text()
    )


def test_one_version_names_the_package_the_chart_and_the_image():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
    assert f"image: ipamgc:{__version__}\n" in (ROOT / "deploy/deployment.yaml").read_text()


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
    assert "own Pod may get no address" in helm("install")
    with the_deployments_pod(lab) as controller:
        controller.ready()
        assert lab.api.get("IPAMGCConfig", "default")["spec"]["dryRun"] is True
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    lab.api.ensure({"kind": "Namespace", "metadata": {"name": "restricted", "labels": labels}})
    spec = pod_spec(lab)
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
    helm("install", config=QUICK, rbac={"readOnly": True}, podEvents=False)
    with the_deployments_pod(lab) as controller:
        controller.ready().wait_for("ipamgc_leaked_addresses", 1)
        eventually(lambda: lab.api.list("Event"), "an Event")
        assert "WouldRelease" in lab.run("kubectl", "describe", "ipamgcconfig").stdout
        lab.configure(dryRun=False)
        assert "rbac.readOnly" in lab.condition("WritesFailing", "True")
        auditor = Api(lab.url, lab.ca, lab.token_of("kube-system/ipamgc"))
        for kind, objects in before.objects.items():
            name, body = next(iter(objects.items()))
            for write, arguments in (
                (auditor.create, [body]),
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


def test_the_role_suffices_to_repair_to_free_a_lost_sandbox_and_to_tell_a_pod_why(lab, helm):
    world, address = World(), ["10.0.5.1"]
    world.pod("shop/db", ips=address, annotations=cni_annotations(address, sandbox("db")))
    world.pod("shop/stuck", annotations={ANNOTATION + "ipv4pools": '["missing"]'}, age=600)
    world.node("n1", ready=True)
    world.booked("shop/lost", LEAK, age=3600)
    annotations = cni_annotations([LEAK], sandbox("shop/lost"))
    lost = world.pod("shop/lost", phase="Running", annotations=annotations, age=7200)
    sandbox_down(lost, 600, added=3600)
    lab.plant(world)
    helm("install", config={**QUICK, "dryRun": False})
    with the_deployments_pod(lab) as controller:
        controller.ready()
        lab.configure(repair={"enabled": True, "gracePeriod": "500ms"})
        # It lies in no block, so this takes a handle, a block and an affinity.
        settles(lab, [LIVE, *address])
        assert not lab.api.get("Pod", "shop/lost")["metadata"]["annotations"][ANNOTATION + "podIP"]
        controller.wait_for("ipamgc_pod_events_total", 1, outcome="ok")
        assert controller.metric("ipamgc_api_requests_total", code="403") == 0


def test_on_the_host_network_no_two_pods_contend_for_the_port(lab, helm):
    notes = helm("install", hostNetwork=True, replicaCount=2, networkPolicy={"enabled": True})
    assert "may get no address" not in notes
    assert "NetworkPolicy has no effect" in notes
    strategy = lab.api.get("Deployment", "kube-system/ipamgc")["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    metadata = {"namespace": "kube-system", "name": "ipamgc"}
    pod = lab.api.create({"kind": "Pod", "metadata": metadata, "spec": pod_spec(lab)})
    # The scheduler keeps apart the pods that share a host port.
    assert pod["spec"]["containers"][0]["ports"][0]["hostPort"] == 9095


def test_it_installs_again_in_another_namespace_and_never_twice(lab, helm):
    def owner():
        annotations = lab.api.get("CustomResourceDefinition", OUR_CRD)["metadata"]["annotations"]
        return annotations["meta.helm.sh/release-namespace"]

    helm("install", "--create-namespace", namespace="former", name="first")
    try:
        eventually(lambda: lab.run("kubectl", "get", "ipamgcconfig", check=False).returncode == 0)
        lab.configure(leakGracePeriod="20m")
        with pytest.raises(AssertionError, match="runs as release first in namespace former"):
            helm("install")
    finally:
        helm("uninstall", namespace="former", name="first")
    notes = helm("install")
    assert pod_spec(lab)
    (adoption,) = (line.split()[1:] for line in notes.splitlines() if "kubectl annotate" in line)
    lab.run("kubectl", *adoption)
    assert "was kept" not in helm("upgrade")
    assert (
        "kind: CustomResourceDefinition"
        in lab.run("helm", "get", "manifest", "ipamgc", "--namespace=kube-system").stdout
    )
    assert owner() == "kube-system"
    assert lab.api.get("IPAMGCConfig", "default")["spec"]["leakGracePeriod"] == "20m"


def test_what_helm_4_needs_after_kubectl_set_resources(lab, helm):
    def limit():
        return pod_spec(lab)["containers"][0]["resources"]["limits"]["memory"]

    helm("install")
    change = "-n kube-system set resources deployment/ipamgc --limits=memory=512Mi"
    lab.run("kubectl", *change.split())
    with pytest.raises(AssertionError, match="conflict"):
        helm("upgrade")
    helm("upgrade", resources={"limits": {"memory": "512Mi"}})
    assert limit() == "512Mi"
    # kubectl still shares the field, so any other figure needs the flag.
    with pytest.raises(AssertionError, match="conflict"):
        helm("upgrade", resources={"limits": {"memory": "1Gi"}})
    helm("upgrade", "--force-conflicts", resources={"limits": {"memory": "1Gi"}})
    assert limit() == "1Gi"
    helm("upgrade", resources={"limits": {"memory": "2Gi"}})
    assert limit() == "2Gi"


def test_the_plain_manifests_apply(lab):
    applied = lab.run("kubectl", "apply", "--dry-run=server", "-k", ROOT / "deploy").stdout
    assert "deployment.apps/ipamgc created" in applied

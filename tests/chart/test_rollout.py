"""Going live from the values, and upgrading from the released chart."""

import subprocess

import pytest

from ipamgc import __version__
from tests.chart.release import pod_spec, the_deployments_pod
from tests.compatibility.observe import lease_reads
from tests.lab import product
from tests.lab.checker import Ipam
from tests.lab.processes import ROOT, eventually
from tests.lab.world import World, cni_annotations, sandbox
from tests.support import LIVE, settles

RELEASES = sorted(file.parent.name for file in ROOT.glob("tests/compatibility/*/facts.json"))
# These tests often wait for two more passes.
QUICK = {**product.QUICK, "sync": {"minInterval": "100ms", "fullScanInterval": "300ms"}}
ENFORCING = {**QUICK, "dryRun": False}


class Leaks:
    """Makes leaks, and knows which addresses should still be booked."""

    def __init__(self, lab):
        self._lab, self._blocks, self._live, self._leaked = lab, 0, {LIVE}, {}
        lab.plant(World())

    def make(self, *namespaces):
        self._blocks += 1
        prefix, world = f"10.0.{self._blocks}", World(bare=True)
        world.block(f"{prefix}.0/26", "n1")
        world.running(f"shop/web-{self._blocks}", f"{prefix}.0")
        self._live.add(f"{prefix}.0")
        for ordinal, namespace in enumerate(namespaces, 1):
            world.booked(f"{namespace}/gone-{self._blocks}", f"{prefix}.{ordinal}")
            self._leaked[f"{prefix}.{ordinal}"] = namespace
        self._lab.plant(world.of_kind("Pod"))
        self._lab.plant(world.of_kind("IPAMBlock", "IPAMHandle", "BlockAffinity"))

    def are_freed(self, controller, *namespaces):
        """In these namespaces alone. The rest must have been decided on, and left."""
        self._leaked = {ip: name for ip, name in self._leaked.items() if name not in namespaces}
        settles(self._lab, {*self._live, *self._leaked})
        eventually(
            lambda: (
                self._leaked.keys()
                <= {line["ip"] for line in controller.logged("would release address")}
            ),
            "a dry-run decision on each leak that stays",
        )
        controller.passes(2)
        assert Ipam(self._lab.api).allocations.keys() == {*self._live, *self._leaked}


def live_spec(lab):
    return lab.api.get("IPAMGCConfig", "default")["spec"]


def stop_writes(lab):
    patch = '{"spec":{"dryRun":true}}'
    lab.run("kubectl", "patch", "ipamgcconfig", "default", "--type=merge", "-p", patch)


def shut_down(controller):
    controller.process.terminate()
    assert controller.process.wait(10) == 0


def test_from_dry_run_to_one_namespace_to_everywhere_and_back(lab, helm):
    leaks = Leaks(lab)
    leaks.make("shop", "blog")
    assert "It is in dry-run" in helm("install", manageConfig=True, config=QUICK)
    with the_deployments_pod(lab) as controller:
        leaks.are_freed(controller.ready())

        notes = helm("upgrade", manageConfig=True, config={**ENFORCING, "namespaces": ["shop"]})
        assert "It is enforcing" in notes
        leaks.are_freed(controller, "shop")

        helm("upgrade", manageConfig=True, config=ENFORCING)
        leaks.make("shop")
        leaks.are_freed(controller, "shop", "blog")

        helm("rollback", "2")
        leaks.make("shop", "blog")
        leaks.are_freed(controller, "shop")

        helm("rollback", "1")
        leaks.make("shop", "blog")
        leaks.are_freed(controller)
        assert (live_spec(lab)["dryRun"], live_spec(lab)["namespaces"]) == (True, [])
        assert controller.metric("ipamgc_released_addresses_total") == 4
        assert controller.metric("ipamgc_api_requests_total", code="403") == 0
    # No stage needed a new pod.
    assert lab.api.get("Deployment", "kube-system/ipamgc")["metadata"]["generation"] == 1


def test_an_emergency_stop_outlasts_a_restart_and_ends_only_with_another_config(lab, helm):
    leaks = Leaks(lab)
    leaks.make("shop")
    helm("install", manageConfig=True, config=ENFORCING)
    with the_deployments_pod(lab) as controller:
        leaks.are_freed(controller.ready(), "shop")
        stop_writes(lab)
        shut_down(controller)
    leaks.make("shop")
    with the_deployments_pod(lab) as controller:
        leaks.are_freed(controller.ready())
        assert "dryRun" in lab.condition("ConfigDrift", "True")
        for verb, *flags in (["upgrade"], ["rollback", "1"]):
            applied = len(controller.logged("applied the chart's values"))
            notes = helm(verb, *flags, manageConfig=True, config=ENFORCING)
            if verb == "upgrade":
                assert "it stays in dry-run" in notes
                assert "now replace" not in notes
            eventually(lambda: controller.logged("applied the chart's values")[applied:])  # noqa: B023
            assert live_spec(lab)["dryRun"] is True
        leaks.are_freed(controller)
        notes = helm("upgrade", manageConfig=True, config={**ENFORCING, "namespaces": ["shop"]})
        assert "dryRun is false in the values, and true in the cluster" in notes
        leaks.are_freed(controller, "shop")
        lab.condition("ConfigDrift", "False")


def test_rendered_values_hold_and_applying_them_again_leaves_a_stop_alone(lab, helm):
    def kubectl(verb, config):
        rendered = helm("template", manageConfig=True, config=config)
        lab.run("kubectl", verb, "--filename=-", input=rendered)

    leaks = Leaks(lab)
    leaks.make("shop", "blog")
    staged = {**ENFORCING, "namespaces": ["shop"]}
    kubectl("apply", staged)
    try:
        with the_deployments_pod(lab) as controller:
            leaks.are_freed(controller.ready(), "shop")
            stop_writes(lab)
            kubectl("apply", staged)
            leaks.make("shop")
            leaks.are_freed(controller)
            kubectl("apply", ENFORCING)
            leaks.are_freed(controller, "shop", "blog")
            kubectl("apply", QUICK)
            leaks.make("shop")
            leaks.are_freed(controller)
    finally:
        kubectl("delete", QUICK)


@pytest.fixture(params=RELEASES)
def released_chart(request, tmp_path):
    command = ["git", "-C", ROOT, "archive", request.param, "charts/ipamgc"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"release {request.param} is not in this checkout's history")
    subprocess.run(["tar", "-xC", tmp_path], input=archive.stdout, check=True)
    return tmp_path / "charts/ipamgc"


def test_an_upgrade_from_the_released_chart_changes_no_behaviour(lab, helm, released_chart):
    leaks = Leaks(lab)
    leaks.make("shop")
    unbooked, address = World(bare=True), ["10.0.0.9"]
    unbooked.pod("shop/db", ips=address, annotations=cni_annotations(address, sandbox("db")))
    lab.plant(unbooked.of_kind("Pod"))
    values = {"config": {**QUICK, "dryRun": True}, "replicaCount": 2}
    helm("install", chart=released_chart, **values)
    pod = pod_spec(lab)
    # The image alone is new. The first release's role has no Namespaces, Events on Pods or create.
    with lease_reads(lab), the_deployments_pod(lab) as controller:
        leaks.are_freed(controller.ready())
        lab.configure(dryRun=False)
        leaks.are_freed(controller, "shop")
        shut_down(controller)
    spec = live_spec(lab)

    # The first keeps the released chart's defaults, and so lacks every newer value.
    for notes in (helm("upgrade", "--reuse-values"), helm("upgrade", **values)):
        assert "NOT in force" in notes
        assert "dryRun is true in the values, and false in the cluster" in notes
        assert notes.count("in the values") == 1
    # The user is now the image's, which is the same.
    del pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsGroup"]
    pod["containers"][0]["image"] = f"ipamgc:{__version__}"
    pod["volumes"] = [{"name": "cache", "emptyDir": {}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "cache", "mountPath": "/var/tmp"}]
    assert pod_spec(lab) == pod
    leaks.make("blog")
    with the_deployments_pod(lab) as controller:
        leaks.are_freed(controller.ready(), "blog")
        assert controller.metric("ipamgc_findings", kind="unallocated-address") == 1
        assert controller.metric("ipamgc_repair_enabled") == 0
        assert "dryRun" in lab.condition("ConfigDrift", "True")
    assert spec.items() <= live_spec(lab).items()


def test_reused_values_get_the_socket_the_tolerations_and_the_roles(lab, helm, released_chart):
    helm("install", chart=released_chart, hostNetwork=True)
    helm("upgrade", "--reuse-values")
    pod = pod_spec(lab)
    assert "--debug-listen=unix:/run/ipamgc/debug.sock" in pod["containers"][0]["args"]
    assert "node.kubernetes.io/network-unavailable" in {each["key"] for each in pod["tolerations"]}
    roles = lab.run("kubectl", "get", "clusterrole", "ipamgc-read", "ipamgc-write", check=False)
    assert roles.returncode == 0

"""The commands, as someone who has only one of the chart's two roles for people."""

import json

import pytest

from tests.chart.manifests import render
from tests.lab import crds
from tests.lab.api import Api, ApiFailure
from tests.lab.checker import Ipam
from tests.lab.product import ipamgc
from tests.lab.world import cni_annotations, sandbox
from tests.support import LEAK, LIVE, leaky_world, settles

UNBOOKED = "10.0.5.1"
pytestmark = pytest.mark.parametrize("schema", [crds.DEFAULT, crds.NATIVE])


@pytest.fixture
def person(lab):
    """Gives the token of an account that is bound to the role of this name."""
    manifests = []

    def bound_to(role):
        metadata = {"namespace": "default", "name": "on-call"}
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}
        binding = {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "on-call"},
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": "ClusterRole",
                "name": role,
            },
            "subjects": [{"kind": "ServiceAccount", **metadata}],
        }
        items = [*render("--show-only=templates/on-call-roles.yaml"), account, binding]
        manifests.append(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        lab.run("kubectl", "create", "--filename=-", input=manifests[-1])
        return lab.token_of("default/on-call")

    world = leaky_world()
    world.pod("shop/db", ips=[UNBOOKED], annotations=cni_annotations([UNBOOKED], sandbox("db")))
    world.pod("shop/waiting", age=600)
    lab.plant(world)
    lab.configure(dryRun=True)
    yield bound_to
    for manifest in manifests:
        lab.run("kubectl", "delete", "--filename=-", input=manifest)


def run_unrefused(lab, proxy, token, *commands):
    """Their exit codes. A command may go on after a 403, so the proxy's record is the judge."""
    refused = []

    async def record(proxy, call):
        response = await proxy.forward(call)
        if response.status == 403:
            refused.append((call.verb, call.resource, call.name))
        return response

    rule = proxy.on(None, None, record)
    kubeconfig = lab.write_kubeconfig("on-call", server=proxy.url, user={"token": token})
    codes = [ipamgc(*words.split(), "--kubeconfig", kubeconfig).returncode for words in commands]
    assert rule.hits
    assert refused == []
    return codes


def test_the_read_role_suffices_to_look_and_cannot_write(lab, proxy, person):
    token, before = person("ipamgc-read"), Ipam(lab.api)
    commands = ("check", f"explain {LEAK}", "explain shop/waiting", "dump")
    assert run_unrefused(lab, proxy, token, *commands) == [1, 0, 0, 0]
    kubeconfig = lab.write_kubeconfig("on-call", user={"token": token})
    assert ipamgc("release", "--grace=0s", "--yes", "--kubeconfig", kubeconfig).returncode
    with pytest.raises(ApiFailure, match="403"):
        Api(lab.url, lab.ca, token).patch("Pod", "shop/db", {}, "status")
    assert Ipam(lab.api).objects == before.objects


def test_the_write_role_suffices_to_release_and_repair(lab, proxy, person):
    token = person("ipamgc-write")
    commands = ("release --grace=0s --yes", "repair --yes")
    assert run_unrefused(lab, proxy, token, *commands) == [0, 0]
    settles(lab, [LIVE, UNBOOKED])
    assert Api(lab.url, lab.ca, token).patch("Pod", "shop/db", {}, "status")

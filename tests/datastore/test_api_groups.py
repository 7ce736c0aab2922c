"""Where both of Calico's API groups are served, the one that Calico uses is followed."""

import pytest

from ipamgc.datastore.kubernetes import TWO_COPIES, V1, V3, KubernetesDatastore
from ipamgc.kube.client import Client
from ipamgc.kube.target import Target
from tests.lab import crds, world
from tests.lab import proxy as faults

NEW, OLD = "projectcalico.org/v3", "crd.projectcalico.org/v1"


def calico_node(group, updated=3, generation=1, namespace="calico-system"):
    variables = [{"name": "CALICO_API_GROUP", "value": group}] if group else []
    return {
        "kind": "DaemonSet",
        "apiVersion": "apps/v1",
        "metadata": {"name": "calico-node", "namespace": namespace, "generation": generation},
        "spec": {"template": {"spec": {"containers": [{"name": "node", "env": variables}]}}},
        "status": {
            "observedGeneration": 1,
            "desiredNumberScheduled": 3,
            "updatedNumberScheduled": updated,
        },
    }


# Whether the old and the new ClusterInformation are ready, calico-node, and the group to follow.
STAGES = [
    (True, None, None, V1),
    (True, False, calico_node(""), V1),
    (False, False, calico_node(""), V3),
    (False, True, calico_node(""), V3),
    (None, True, None, V3),
    (True, True, calico_node(""), V1),
    (True, True, calico_node(OLD), V1),
    (True, True, calico_node(NEW, generation=2), None),
    (True, True, calico_node(NEW, updated=2), None),
    (True, True, None, None),
    (True, True, calico_node(NEW), V3),
    (True, True, calico_node(NEW, namespace="kube-system"), V3),
]


def stage(lab, old_ready, new_ready, daemon_set):
    for prefix in ("daemonsets", V1.group, V3.group):
        lab.etcd.delete_prefix(f"/registry/{prefix}/")
    for version, ready in ((OLD, old_ready), (NEW, new_ready)):
        if ready is not None:
            info = world.calico("ClusterInformation", "default", datastoreReady=ready)
            lab.etcd.plant([info | {"apiVersion": version}])
    lab.etcd.plant([daemon_set] if daemon_set else [])


async def test_each_stage_of_a_migration_whose_lock_may_have_failed(lab, proxy, monkeypatch):
    lab.install(crds.definitions(crds.NATIVE))
    async with Client.connect(Target(proxy.kubeconfig)) as client:
        store = await KubernetesDatastore.discover(client)
        for *state, api in STAGES:
            stage(lab, *state)
            store = await store.look_again()
            expected = (api.group, "") if api else (V1.group, TWO_COPIES)
            assert (store.name, store.problem) == expected, state
        proxy.on("get", "daemonsets", faults.answer(403))
        assert (await store.look_again()).problem == TWO_COPIES
        monkeypatch.setenv("CALICO_API_GROUP", NEW)
        assert await store.look_again() is store


@pytest.mark.parametrize("code", [403, 503])
async def test_calicos_own_api_server_may_be_down(proxy, code):
    is_v3 = lambda call: call.request.path == f"/apis/{NEW}"  # noqa: E731
    rule = proxy.on("get", None, faults.answer(code), when=is_v3)
    async with Client.connect(Target(proxy.kubeconfig)) as client:
        store = await KubernetesDatastore.discover(client)
    assert (store.name, store.problem, rule.hits) == (V1.group, "", 1)

"""The chart's values against a real API server. Each LiveConfig stands for one replica."""

import json
import time

import pytest

from ipamgc.crd import custom_resource_definition
from ipamgc.kube.client import Client
from ipamgc.kube.target import Target
from ipamgc.operator.live_config import APPLIED_SPEC, LiveConfig
from tests.lab import proxy as faults
from tests.lab.processes import eventually
from tests.lab.product import QUICK, Controller
from tests.support import leaky_world

KEY = "default/ipamgc-config"
PATH = "/api/v1/namespaces/default/configmaps"
ENFORCING = {"dryRun": False, "pools": ["blue"]}


@pytest.fixture
def release(lab):
    """Does what a Helm install, upgrade or rollback does to the ConfigMap."""

    def exists():
        return lab.api.request("GET", PATH, fieldSelector="metadata.name=ipamgc-config")["items"]

    def write(spec, revision=1):
        text = spec if isinstance(spec, str) else json.dumps(spec)
        data = {"spec": text, "revision": str(revision)}
        body = {"metadata": {"name": "ipamgc-config"}, "data": data}
        lab.api.request(*(("PUT", f"{PATH}/ipamgc-config") if exists() else ("POST", PATH)), body)

    yield write
    if exists():
        lab.api.request("DELETE", f"{PATH}/ipamgc-config")


@pytest.fixture
async def replica(proxy):
    async with Client.connect(Target(proxy.kubeconfig)) as client:

        async def start(config_map=KEY, seed=None):
            live = LiveConfig(client, seed=seed or {}, config_map=config_map, on_change=lambda: 0)
            await live.reread()
            if live.body is None:
                await live._create()
            return live

        yield start


async def seen_by(live):
    await live.reread()
    assert live.problem == ""
    return live.spec.dry_run, live.spec.pools


async def test_the_values_are_the_whole_spec_after_each_upgrade_and_rollback(lab, release, replica):
    release(ENFORCING)
    live = await replica()
    assert await seen_by(live) == (False, ["blue"])
    lab.configure(leakGracePeriod="2h")
    release({})
    assert (await seen_by(live), live.spec.leak_grace_period) == ((True, []), "15m")
    release(ENFORCING)
    assert (await seen_by(live), live.drift) == ((False, ["blue"]), "")


async def test_a_stop_outlives_restarts_and_ends_with_a_change_of_config(lab, release, replica):
    release(ENFORCING)
    old = await replica()
    lab.configure(dryRun=True)
    release(ENFORCING)  # Applied again, unchanged.
    new = await replica()
    assert await seen_by(old) == await seen_by(new) == (True, ["blue"])
    assert "dryRun is true, not false" in new.drift
    release({"dryRun": False}, revision=2)
    assert await seen_by(new) == await seen_by(old) == (False, [])


def stop_with(*verb, spec={"dryRun": True}):  # noqa: B006
    head = {"apiVersion": "ipamgc.io/v1alpha1", "kind": "IPAMGCConfig"}
    text = json.dumps(head | {"metadata": {"name": "default"}, "spec": spec})
    return lambda lab: lab.run("kubectl", *verb, "--filename=-", input=text)


STOPS = {
    "patch": lambda lab: lab.configure(dryRun=True),
    "apply": stop_with("apply"),
    "server-side apply": stop_with("apply", "--server-side", "--force-conflicts"),
    "replace": stop_with("replace"),
    "replace with the defaults": stop_with("replace", spec={}),
    "replace --force": stop_with("replace", "--force"),
    "delete": lambda lab: lab.api.delete("IPAMGCConfig", "default"),
}


@pytest.mark.parametrize("stop", STOPS)
async def test_a_stop_of_any_kind_holds_until_the_config_changes(lab, release, replica, stop):
    release(ENFORCING)
    live = await replica()
    STOPS[stop](lab)
    await live.reread()
    if live.body is None:
        await live._create()
    assert await seen_by(live) == (True, ["blue"])
    release(ENFORCING, revision=2)
    assert await seen_by(live) == (True, ["blue"])
    assert "dry-run stays on" in live.last_applied
    # Again, with no replica running, and then a rollback that changes nothing.
    STOPS["replace"](lab)
    release(dict(reversed(ENFORCING.items())), revision=3)
    live = await replica()
    assert await seen_by(live) == (True, ["blue"])
    release({"dryRun": False}, revision=4)
    assert await seen_by(live) == (False, [])


async def test_a_person_ends_a_stop_and_an_upgrade_restores_the_rest(lab, release, replica):
    release(ENFORCING)
    live = await replica()
    lab.configure(dryRun=True, pools=["red"])
    release(ENFORCING, revision=2)
    assert await seen_by(live) == (True, ["blue"])
    lab.configure(dryRun=False)
    release(ENFORCING, revision=3)
    assert await seen_by(live) == (False, ["blue"])


async def test_the_dry_run_of_a_seed_is_no_stop(lab, release, replica):
    await replica(None)
    release(ENFORCING, revision=2)
    assert await seen_by(await replica()) == (False, ["blue"])


@pytest.mark.parametrize("revision", [1, 2])
async def test_a_stop_holds_where_only_the_stamp_was_recorded(lab, release, replica, revision):
    """As release b3e0c2c leaves the resource, before or after it has seen the upgrade."""
    release(ENFORCING)
    await replica()
    lab.configure(dryRun=True)
    lab.api.patch("IPAMGCConfig", "default", {"metadata": {"annotations": {APPLIED_SPEC: None}}})
    release(ENFORCING, revision)
    live = await replica()
    assert await seen_by(live) == (True, ["blue"])
    release({"dryRun": False}, revision=3)
    assert await seen_by(live) == (False, [])


def test_a_deletion_while_no_replica_runs_is_a_stop_too(lab, proxy, release):
    def dry_run_at_start():
        flag = "--managed-config=ipamgc-config"
        with Controller(lab.folder, proxy.kubeconfig, flag, forked=True) as running:
            body = eventually(lambda: lab.api.get("IPAMGCConfig", "default"))
            running.process.terminate()
            running.process.wait(10)
        lab.api.delete("IPAMGCConfig", "default")
        return body["spec"]["dryRun"]

    lab.plant(leaky_world())
    release(ENFORCING)
    assert [dry_run_at_start(), dry_run_at_start()] == [False, True]
    lab.api.request("DELETE", f"{PATH}/ipamgc-config")
    release(ENFORCING)  # Installed anew, beside the Lease that was left.
    assert dry_run_at_start() is False


async def test_of_a_stop_and_an_upgrade_that_no_replica_saw_the_later_holds(lab, release, replica):
    release(ENFORCING)
    await replica()
    release({"dryRun": False}, revision=2)
    lab.configure(dryRun=True)
    assert await seen_by(await replica()) == (True, [])
    lab.configure(dryRun=False)
    lab.configure(dryRun=True)
    time.sleep(1.1)  # The server's times are in seconds.
    release(ENFORCING, revision=3)
    assert await seen_by(await replica()) == (False, ["blue"])


async def test_a_stop_between_our_read_and_our_write_holds(lab, proxy, release, replica):
    release(ENFORCING)
    live = await replica()
    release({"dryRun": False}, revision=2)
    proxy.on("update", "ipamgcconfigs", faults.before(lambda: lab.configure(dryRun=True)), times=1)
    assert await seen_by(live) == (True, [])


def test_no_write_follows_a_revert_however_late_it_comes(lab, proxy, release, start):
    lab.plant(leaky_world())
    release(QUICK | {"dryRun": False})
    proxy.on("get", "pods", faults.before(lambda: release(QUICK, revision=2)), times=1)
    controller = start("--managed-config=ipamgc-config")
    eventually(lambda: controller.logged("would release address"))
    assert proxy.ipam_writes == []
    eventually(lambda: lab.api.list("Event", fieldSelector="reason=ConfigApplied"))


async def test_a_deleted_resource_comes_back_in_dry_run_and_stays_so(lab, release, replica):
    release(ENFORCING)
    live = await replica()
    lab.api.delete("IPAMGCConfig", "default")
    await live.reread()
    await live._create()
    assert await seen_by(live) == await seen_by(await replica()) == (True, ["blue"])


async def test_values_that_cannot_be_applied_stop_writes(lab, proxy, release, replica):
    lab.configure(dryRun=False)
    live = await replica()
    assert live.problem == f"Cannot apply the values in ConfigMap {KEY}: it does not exist"
    for spec, cause in [("{", "not JSON"), ({"dryrun": True}, "spec.dryrun"), ("[]", "spec")]:
        release(spec)
        await live.reread()
        assert cause in live.problem
    release({})
    for verb, resource in [("get", "configmaps"), ("update", "ipamgcconfigs")]:
        proxy.on(verb, resource, faults.answer(403), times=1)
        await live.reread()
        assert "Missing permission" in live.problem
    assert await seen_by(live) == (True, [])


async def test_a_crd_that_lacks_a_field_never_widens_the_scope(lab, release, replica):
    older = custom_resource_definition()
    schema = older["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    del schema["properties"]["spec"]["properties"]["namespaces"]
    lab.uninstall([older["metadata"]["name"]])
    lab.install([older])
    try:
        lab.configure()
        release({"dryRun": False, "namespaces": ["shop"]})
        live = await replica()
        assert ("upgrade the CRD" in live.problem, live.spec.dry_run) == (True, True)
    finally:
        lab.uninstall([older["metadata"]["name"]])


async def test_a_seed_changes_nothing_and_speaks_only_of_its_own_fields(lab, replica):
    lab.configure(dryRun=False, sync={"minInterval": "1s"}, pools=["blue"])
    assert (await replica(None)).drift == ""
    live = await replica(None, {"dryRun": True, "sync": {"minInterval": "2s"}})
    assert await seen_by(live) == (False, ["blue"])
    assert 'dryRun is false, not true; sync.minInterval is "1s", not "2s".' in live.drift

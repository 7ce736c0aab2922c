"""A command that we print cures what it is printed for, and harms nothing else."""

import json
import random
import shlex
import time
from collections import Counter

import pytest

from ipamgc.cli.advice import Advisor
from ipamgc.cli.explain.retirement import Retirement
from ipamgc.cli.snapshot import Snapshot
from ipamgc.core.allocator import Allocator
from tests.allocator.states import State
from tests.lab.world import ANNOTATION, World, calico, cni_annotations, sandbox, sandbox_down
from tests.support import LEAK, cache_of, leaky_world, surveyed


async def looked_at(world):
    snapshot = Snapshot(await surveyed(world))
    snapshot.conclude(entry.finding for entry in snapshot.surveyor.ledger)
    return snapshot


def carry_out(command, world):
    """What the real program would do. An unknown command fails the test."""
    match shlex.split(command):
        case ["calicoctl", "patch", "ippool", name, "-p", patch]:
            world.objects["IPPool", None, name]["spec"] |= json.loads(patch)["spec"]
        case ["calicoctl", "datastore", "migrate", "unlock"]:
            world.info["spec"]["datastoreReady"] = True
        case ["calicoctl", "ipam", "configure", flag]:
            name, _, value = flag.partition("=")
            spec = (world.of_kind("IPAMConfig") or [world.settings()])[0]["spec"]
            assert name == "--strictaffinity" or spec["strictAffinity"]
            key = "strictAffinity" if name == "--strictaffinity" else "maxBlocksPerHost"
            spec[key] = json.loads(value)
        case _:
            pytest.fail(command)


def pools_of_running_pods(world):
    cache = cache_of(world)
    allocator = Allocator(cache, time.time())
    return {
        pod.name: allocator.eligible_pools(node, pod.namespace)
        for pod in cache.pod_table.starting("")
        if pod.reported and not pod.names_pools and (node := cache.node(pod.node))
        if not allocator.for_pod(pod).reason
    }


def troubled(seed):
    world, chance = State(seed).world, random.Random(seed)
    for pool in world.of_kind("IPPool"):
        pool["spec"]["disabled"] = chance.random() < 0.5
    world.info["spec"]["datastoreReady"] = chance.random() < 0.9
    return world


async def test_every_cure_for_a_refusal_works_and_moves_no_running_pod_to_another_pool():
    tried = Counter()
    for seed in range(150):
        snapshot = await looked_at(troubled(seed))
        advisor = Advisor(snapshot)
        for finding in snapshot.of_kind("cannot-allocate"):
            if command := advisor.cure(finding).command:
                before = pools_of_running_pods(world := troubled(seed))
                carry_out(command, world)
                assert finding.key not in {f.key for f in (await looked_at(world)).findings}, seed
                assert before.items() <= pools_of_running_pods(world).items(), seed
                tried[command.split()[1]] += 1
    assert min(tried["patch"], tried["datastore"]) > 1


async def test_no_pool_is_disabled_if_that_would_stop_a_pod():
    tried = 0
    for seed in range(80):
        snapshot = await looked_at(State(seed).world)
        for pool in (pool for pool in snapshot.cache.pools() if pool.span):
            steps = Retirement(snapshot, Advisor(snapshot), pool.span, pool).steps()
            for command in (c for step in steps for c in step.commands if " patch " in c):
                before = pools_of_running_pods(world := State(seed).world)
                carry_out(command, world)
                assert before.keys() <= pools_of_running_pods(world).keys(), (seed, pool.name)
                tried += 1
    assert tried > 20


def test_a_missing_label_is_stated_and_no_command_is_given(check):
    world = World()
    world.namespace("shop")
    world.pool("pool", "10.0.0.0/16", nodeSelector="nodepool == 'general'")
    world.pool("dmz", "203.0.113.0/24", namespaceSelector="pci == 'true'")
    world.node("gpu1", labels={"nodepool": "gpu"}, ready=True)
    world.pod("shop/new", "gpu1")
    report, text = check(world)
    assert "the node has nodepool=gpu" in report["diagnosis"]["text"]
    assert ("kubectl" in text, any("fix" in f for f in report["findings"])) == (False, False)


def owned(pod, kind):
    pod["metadata"]["ownerReferences"] = [{"kind": kind, "controller": True}]
    return pod


def test_a_tunnel_that_lost_its_address_to_a_pod_is_the_one_to_restart(check):
    world = World()
    world.node("n1", annotations={"projectcalico.org/IPv4VXLANTunnelAddr": "10.0.0.0"})
    owned(world.pod("kube-system/calico-node-x", hostNetwork=True), "DaemonSet")
    report, _ = check(world)
    assert report["findings"][0]["fix"].endswith("/kube-system/pods/calico-node-x/eviction")


@pytest.mark.parametrize(
    ("name", "owner", "evicted"),
    [
        ("twin", "ReplicaSet", True),
        ("twin", None, False),
        ("twin", "VirtualMachineInstance", False),
        ("x; reboot $(id)", "ReplicaSet", False),
    ],
)
def test_of_a_duplicate_only_a_pod_that_comes_back_is_evicted(check, name, owner, evicted):
    world = World()
    world.namespace("shop")
    twin = world.pod(f"shop/{name}", ips=["10.0.0.0"])
    if owner:
        owned(twin, owner)
    report, text = check(world)
    (found,) = report["findings"]
    assert "booked to pod shop/web" in found["detail"]
    assert (found.get("fix", "").endswith("/pods/twin/eviction"), "fix" in found) == (evicted,) * 2
    assert f"Restart pod shop/{name}," in " ".join(text.split())


def rebooted_in_a_full_pool(waiting=0):
    world = World(bare=True)
    world.namespace("shop")
    world.pool("pool", "10.0.0.0/26")
    world.node("n1", ready=True)
    world.block("10.0.0.0/26", "n1")
    for last in range(64):
        key, ip = f"shop/w-{last}", f"10.0.0.{last}"
        if last < 34:
            world.running(key, ip)
            continue
        world.booked(key, ip, age=7200)
        annotations = cni_annotations([ip], sandbox(key))
        sandbox_down(world.pod(key, phase="Running", annotations=annotations, age=7200), 600)
    for number in range(waiting):
        world.pod(f"shop/new-{number}")
    return world


def test_after_a_reboot_the_one_command_that_works_opens_a_single_screen(check):
    report, text = check(rebooted_in_a_full_pool(waiting=2))
    lines = text.splitlines()
    assert (len(lines) <= 40, max(map(len, lines)) <= 80) == (True, True)
    assert "    ipamgc release --grace 3m --ignore-breaker" in lines[:8]
    assert "Releasing 30 addresses lets 30 of 32 waiting pods start." in text
    assert report["diagnosis"]["cause"] == "leaks"


def test_when_the_leaks_would_not_help_most_pods_the_cause_is_capacity(check):
    diagnosis = check(rebooted_in_a_full_pool(waiting=100))[0]["diagnosis"]
    assert (diagnosis["cause"], "pool of /24 would do" in diagnosis["text"]) == ("capacity", True)


@pytest.mark.parametrize("seed", range(15))
def test_any_state_fits_one_screen(check, seed):
    lines = check(troubled(seed))[1].splitlines()
    assert sum(max(1, -(-len(line) // 80)) for line in lines) <= 40


@pytest.mark.parametrize(("grace", "warned"), [("0s", False), ("10m", True)])
def test_a_held_address_names_the_fence_and_calico_s_collector(check, grace, warned):
    world = leaky_world()
    world.node("n1", ready="Unknown")
    world.node("n2", ready=True)
    world.namespace("shop")
    world.pod("shop/gone-2", "n2", annotations={ANNOTATION + "ipAddrs": f'["{LEAK}"]'})
    controllers = {"node": {"leakGracePeriod": grace}}
    world.add(calico("KubeControllersConfiguration", "default", controllers=controllers))
    report, text = check(world)
    assert report["summary"]["leaked"] == 0
    assert "held on node n1" in report["diagnosis"]["text"]
    assert "kubectl taint node n1 node.kubernetes.io/out-of-service=" in text
    assert ("frees them anyway after 10m" in " ".join(text.split())) == warned


@pytest.fixture
def retire(invoke, tmp_path):
    def steps(world):
        world.namespace("shop")
        world.pool("next", "10.1.0.0/16")
        dump = world.save(tmp_path / "dump.json")
        return json.loads(invoke("explain", "pool", "--from", dump, "-o", "json").stdout)

    return steps


def test_a_database_is_evicted_one_replica_at_a_time_and_a_vm_is_left_alone(retire):
    world = World()
    owned(world.of_kind("Pod")[0], "VirtualMachineInstance")
    for number in range(3):
        owned(world.running(f"shop/pg-{number}", f"10.0.0.{number + 1}"), "StatefulSet")
    told = retire(world)
    disable, restart = (command for step in told["steps"] for command in step["commands"])
    assert '{"spec":{"disabled":true}}' in disable
    assert restart.startswith("for pod in pg-0 pg-1 pg-2; do until ")
    assert restart.endswith("rollout status -n shop statefulset/pg || break; done")
    assert ("/eviction" in restart, "delete pod" in restart) == (True, False)
    assert "65,532 more pods, and for 1,023 more nodes" in told["room"]
    assert "blocks run out first" in told["room"]


def test_the_operator_s_pool_is_changed_in_its_installation(retire):
    world = World()
    labels = {"app.kubernetes.io/managed-by": "tigera-operator"}
    world.of_kind("IPPool")[0]["metadata"]["labels"] = labels
    steps = retire(world)["steps"]
    assert "Installation" in steps[0]["text"]
    assert [command for step in steps for command in step["commands"]] == []

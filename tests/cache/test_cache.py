"""However it got there, the cache equals one built from scratch, and so do the findings."""

import copy
import random
from unittest.mock import Mock

import pytest

from ipamgc.cache import blocks
from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Changes
from ipamgc.core.addresses import LAST_ADDRESS, Span
from ipamgc.core.allocator import Allocator
from ipamgc.core.catalogue import Kind
from ipamgc.core.model import Allocation, Block, Claim, Handle, Installation, Owner, Pod
from ipamgc.engine.survey import Surveyor
from tests.lab.world import World, name_of, pod_handle, sandbox_down
from tests.support import LEAK, cache_of, leaky_world, routes, surveyed

NODES = ["n1", "n2", "n3"]
PODS = [f"ns/p{number}" for number in range(6)]
HANDLES = [pod_handle(f"{pod}{node}{n}") for pod in PODS for node in NODES for n in range(2)]
HANDLES += [f"vxlan-tunnel-addr-{node}" for node in NODES]
CIDRS = ["10.0.0.0/30", "10.0.0.4/30", "10.0.1.0/30", "fd00::/126"]
IPS = [*(f"10.0.0.{n}" for n in range(8)), "10.0.1.0", "10.0.1.1", "fd00::1", "fd00::2"]


def random_world(chance):
    world = World(bare=True)
    world.pool(
        "pool",
        chance.choice(["10.0.0.0/16", "10.0.0.0/29"]),
        disabled=chance.random() < 0.2,
        blockSize=chance.choice([26, 30, 30]),
        namespaceSelector=chance.choice(["", "has(a)"]),
    )
    world.settings(strictAffinity=chance.random() < 0.5, maxBlocksPerHost=chance.randrange(3))
    for name in chance.sample(["ns", "other", "third"], 2):
        world.namespace(name, labels=chance.choice([{}, {"a": name}]))
    for name in chance.sample(NODES, 2):
        tunnel = {"projectcalico.org/IPv4IPIPTunnelAddr": chance.choice(IPS)}
        world.node(
            name, annotations=tunnel if chance.random() < 0.3 else {}, ready=chance.random() < 0.8
        )
    for cidr in CIDRS:
        world.block(cidr, chance.choice([*NODES, None]))
    for ip in chance.sample(IPS, chance.randrange(9)):
        pod, node = chance.choice(PODS), chance.choice(NODES)
        if chance.random() < 0.2:
            world.tunnel(ip, node)
        else:
            book = world.running if chance.random() < 0.5 else world.booked
            book(pod, ip, node, box=f"{pod}{node}{chance.randrange(2)}")
    if chance.random() < 0.3:
        world.block("10.0.0.0/29", "n1")
    for _ in range(2):
        ips = chance.sample([*IPS, "10.0.9.9", "172.16.0.1"], chance.randrange(2))
        pod = world.pod(chance.choice(PODS), chance.choice(NODES), ips)
        if chance.random() < 0.3:
            sandbox_down(pod, 0)
    if chance.random() < 0.3:
        world.remove("IPAMBlock", name_of(chance.choice(CIDRS)))
    return world


def contents(cache):
    handles = {name: cache.handle(name) for name in HANDLES}
    return {
        "counts": [table.count for table in cache.tables],
        "pods": [cache.pod(name) for name in PODS],
        "waiting": cache.pod_table.waiting,
        "sandboxes": [sorted(cache.pods_in_sandbox(h.partition(".")[2])) for h in HANDLES],
        "namespaces": cache.namespace_table.starting(""),
        "claims": {a: sorted(c) for a, c in cache.claims(Span(0, LAST_ADDRESS)).items()},
        "blocks": [(b.name, b.allocations, b.affinity, bool(b.problem)) for b in cache.blocks()],
        "uses": cache.block_uses(),
        "handles": handles,
        "mentions": [
            sorted(lookup(name))
            for lookup, names in (
                (cache.blocks_with_pod, PODS),
                (cache.blocks_with_node, NODES),
                (cache.blocks_with_handle, sorted(handles)),
            )
            for name in names
        ],
    }


def found(surveyor):
    findings = (entry.finding for entry in surveyor.ledger)
    return {(f.key, f.reason) for f in findings}


@pytest.mark.parametrize("collide", [False, True], ids=["real-digests", "colliding-digests"])
@pytest.mark.parametrize("seed", range(12))
async def test_any_sequence_of_changes_gives_the_cache_built_from_scratch(
    seed, collide, monkeypatch
):
    if collide:
        monkeypatch.setattr(blocks, "_digest", lambda kind, name: sum(name.encode()) % 3)
    chance, changes, live = random.Random(seed), Changes(Mock()), {}
    cache = changes.cache
    surveyor, tables = Surveyor(cache), routes(cache)
    for _ in range(25):
        other = random_world(chance).objects
        keys = sorted(live.keys() | other.keys(), key=str)
        relist = chance.random() < 0.2
        for key in chance.sample(keys, len(keys) if not live else chance.choice([1, 1, 2, 8])):
            table, codec = tables[key[0]]
            old = live.pop(key, None)
            if key in other:
                live[key] = other[key]
            if not relist:
                table.put(codec.from_body(live[key])) if key in live else table.remove(
                    codec.from_body(old).name
                )
        for kind, (table, codec) in tables.items() if relist else ():
            table.begin_generation()
            records = [codec.from_body(body) for body in live.values() if body["kind"] == kind]
            size = chance.choice([1, 2, 100])
            for first in range(0, len(records), size):
                table.put_all(records[first : first + size])
            list(table.sweep())
        await surveyor.survey(changes.take())
        scratch = await surveyed(live.values())
        assert contents(cache) == contents(scratch.cache)
        if not collide:
            assert found(surveyor) == found(scratch)
    for table, _ in tables.values():
        table.begin_generation()
        list(table.sweep())
    assert contents(cache) == contents(Cache())


@pytest.mark.parametrize("batches", [[[0, 1]], [[0], [1]], [[0, 0], [1, 1]], [[0], [0, 1]]])
def test_pods_that_are_listed_twice_count_once(batches):
    pods, table = [Pod("ns/a", claims=(1,)), Pod("ns/b", claims=(2,))], Cache().pod_table
    for batch in batches:
        table.put_all([pods[index] for index in batch])
    assert table.claims(Span(0, 3)) == {1: [Claim("ns/a", "")], 2: [Claim("ns/b", "")]}
    assert table.count == 2


@pytest.mark.parametrize("block_first", [True, False])
def test_a_handle_is_unmentioned_once_its_block_lets_go(block_first):
    cache, name = Cache(), pod_handle("ns/a")
    used = Block("b", cidr="10.0.0.0/30", allocations=(Allocation(0, Owner.POD, name),))
    handle = Handle(name, blocks=("10.0.0.0/30",), version="7.abcdef01")
    for record in (used, handle) if block_first else (handle, used):
        (cache.block_table if record is used else cache.handle_table).put(record)
    assert (cache.handle(name), [*cache.unmentioned_handles()]) == (handle, [[]])
    cache.block_table.remove("b")
    assert (cache.handle(name), [*cache.unmentioned_handles()]) == (handle, [[name]])
    cache.block_table.put(used)
    cache.handle_table.begin_generation()
    assert ([*cache.handle_table.sweep()], cache.handle(name)) == ([name], None)


def test_records_come_back_whole():
    world = leaky_world()
    world.pod(
        "ns/ünï",
        ips=["fd00::1", "10.0.0.9"],
        annotations={"cni.projectcalico.org/containerID": "X"},
    )
    cache = cache_of(world)
    for body in world:
        table, codec = routes(cache)[body["kind"]]
        assert table.get(codec.from_body(body).name) == codec.from_body(body)


async def following(world):
    triggers = []
    observer = Mock(
        cache_changed=lambda: triggers.append(1),
        pod_changed=lambda pod, blocks: surveyor.forget_cleared_leaks(blocks, pod),
    )
    changes = Changes(observer)
    cache = cache_of(world, changes.cache)
    surveyor = Surveyor(cache)
    await surveyor.survey(changes.take())
    return surveyor, changes, triggers, routes(cache)["Pod"]


async def test_a_pod_update_that_changes_nothing_we_keep_triggers_nothing():
    world = World()
    _, _, triggers, (pods, codec) = await following(world)
    body = copy.deepcopy(world.of_kind("Pod")[0])
    body["metadata"].update(resourceVersion="9", labels={"a": "b"})
    body["status"]["conditions"] = [{"type": "Ready"}]
    pods.put(codec.from_body(body))
    assert triggers == []


async def test_a_pass_judges_only_the_dirty_node_and_a_full_scan_finds_the_rest():
    world = World()
    for number in range(1, 101):
        world.node(f"m{number}")
        world.block(f"10.0.{number}.0/26", f"m{number}")
        world.running(f"a/p{number}", f"10.0.{number}.0", f"m{number}")
    surveyor, changes, _, (pods, _) = await following(world)
    judged = surveyor.blocks_judged
    pods.remove("a/p1")
    pods._listener = Mock()
    pods.remove("a/p2")
    await surveyor.survey(changes.take())
    assert (surveyor.blocks_judged - judged, [e.finding.pod for e in surveyor.ledger]) == (
        1,
        ["a/p1"],
    )
    changes.mark_everything()
    await surveyor.survey(changes.take())
    assert {entry.finding.pod for entry in surveyor.ledger} == {"a/p1", "a/p2"}


async def test_a_pod_that_comes_and_goes_between_passes_restarts_the_clock():
    surveyor, changes, _, (pods, codec) = await following(leaky_world())
    (first,) = surveyor.ledger
    pods.put(codec.from_body(World().pod("other/visitor", ips=[LEAK])))
    pods.remove("other/visitor")
    await surveyor.survey(changes.take())
    (second,) = surveyor.ledger
    assert second.finding.kind is Kind.LEAKED_ADDRESS
    assert second.since > first.since


async def test_a_vm_that_returns_is_a_suspect_no_longer():
    world, gone = World(), True

    async def look_up(name):
        return gone

    store = Mock(vm_is_gone=look_up, installation=Installation(), stray_endpoints=dict)
    world.vm("vms/one", LEAK)
    changes = Changes(Mock())
    surveyor = Surveyor(cache_of(world, changes.cache), store)
    await surveyor.survey(changes.take())
    assert [entry.finding.reason for entry in surveyor.ledger] == ["vm-gone"]
    gone = False
    changes.mark_everything()
    await surveyor.survey(changes.take())
    assert len(surveyor.ledger) == 0


def test_pods_are_found_by_their_sandbox():
    world = World()
    world.running("a/copy", "10.0.0.1", box="shop/web")
    cache, shared = cache_of(world), pod_handle("shop/web").partition(".")[2]
    assert sorted(cache.pods_in_sandbox(shared)) == ["a/copy", "shop/web"]
    cache.pod_table.remove("a/copy")
    assert (cache.pods_in_sandbox(shared), cache.pods_in_sandbox("")) == (["shop/web"], [])


async def test_a_pass_asks_the_allocator_only_about_the_nodes_that_changed(monkeypatch):
    world = World()
    for number in range(1, 21):
        world.node(f"m{number}", ready=True)
        world.namespace(f"ns{number}")
    surveyor, changes, _, _ = await following(world)
    asked, for_node = [], Allocator.for_node
    monkeypatch.setattr(Allocator, "for_node", lambda a, n: asked.append(n.name) or for_node(a, n))
    monkeypatch.setattr(
        changes.cache.namespace_table, "names", lambda: map(pytest.fail, ["all were read"])
    )
    cache_of(
        [world.node("m7", labels={"a": "b"}, ready=True), world.namespace("new")], changes.cache
    )
    await surveyor.survey(changes.take())
    assert asked == ["m7"]


def test_many_namespaces_take_little_memory():
    world = World(bare=True)
    for number in range(3000):
        name = f"team-{number}"
        labels = {f"policy.example/rule-{n}": f"restricted-to-tier-{n}" for n in range(20)}
        world.namespace(name, labels=labels | {f"{name}.tree.example/depth": "0", "name": name})
    cache = cache_of(world)
    assert cache.namespace_table.size_in_bytes() < 400 << 10
    assert (
        cache.namespace(name).labels.as_dict()
        == world.of_kind("Namespace")[-1]["metadata"]["labels"]
    )

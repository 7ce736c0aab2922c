"""What every Datastore does alike, whatever it stands on."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from ipamgc.cache.cache import Cache
from ipamgc.core.addresses import parse_address
from ipamgc.core.model import Heartbeat, Installation, ObjectKind
from ipamgc.datastore.connect import open_datastore
from ipamgc.datastore.decoders.codecs import CODECS
from ipamgc.errors import ConflictError, GateShutError, GoneError
from ipamgc.kube.client import Client
from ipamgc.kube.target import Target
from ipamgc.timing import monotonic
from tests.lab import crds, world
from tests.lab.api import plural
from tests.lab.cluster import ETCD
from tests.lab.world import World
from tests.simulation.cluster import Cluster
from tests.simulation.store import MemoryStore
from tests.support import cache_of

BLOCK, HANDLE, AFFINITY = ObjectKind.BLOCK, ObjectKind.HANDLE, ObjectKind.AFFINITY
POD, NODE = ObjectKind.POD, ObjectKind.NODE
CIDR = "fd00:1::40/122"


def populated():
    state = World()
    state.settings(strictAffinity=True, autoAllocateBlocks=False)
    state.add(world.calico("IPReservation", "routers", reservedCIDRs=["10.0.9.0/30"]))
    tunnel = {"projectcalico.org/IPv4VXLANTunnelAddr": "10.0.1.0"}
    state.node("n-2", annotations=tunnel, labels={"zone": "b"})
    state.block("10.0.1.0/26", "n-2")
    state.allocate("10.0.1.0", "tunnel", {"node": "n-2", "type": "vxlanTunnelAddress"})
    state.booked("shop/gone", "10.0.1.1", "n-2")
    for name, ip in (("db", "10.0.1.2"), ("db--b", "10.0.1.3")):
        state.running(f"shop/{name}", ip, "n-2")
    state.pod("shop/waiting", "n-2")
    only_annotated = world.cni_annotations(["10.0.1.4"], world.sandbox("x"))
    state.pod("shop/pulling", annotations=only_annotated)
    world.sandbox_down(state.pod("shop/lost", annotations=only_annotated), 5, added=5)
    blank = {f"{world.ANNOTATION}podIP": "", f"{world.ANNOTATION}podIPs": ""}
    world.sandbox_down(state.pod("shop/stale", ips=["10.0.1.5"], annotations=blank), 5)
    for body in state.of_kind("Pod", "Node"):
        body["metadata"]["uid"] = world.sandbox(body["metadata"]["name"])
        body["metadata"].setdefault("creationTimestamp", world.rfc3339())
    return state


class Subject:
    def __init__(self, store, plant, remove):
        self.store, self.plant, self.remove = store, plant, remove
        self.state = populated()
        plant(self.state)
        # Pods last: on etcd 3.4, only a pod's event brings the API server's cache of them forward.
        plant([self.state.pod("shop/unscheduled", None)])


IN_THE_LAB = [
    pytest.param(each, marks=pytest.mark.lab) for each in (crds.DEFAULT, crds.NATIVE, ETCD)
]


@pytest.fixture(params=[*IN_THE_LAB, "memory"])
def subject(request, monkeypatch):
    """To be entered in the test's own event loop."""

    @asynccontextmanager
    async def in_memory():
        def remove(kind, key):
            cluster.set(ObjectKind(plural(kind)), key, None)

        cluster = Cluster()
        yield Subject(MemoryStore(cluster), cluster.plant, remove)

    @asynccontextmanager
    async def in_the_lab():
        found = Subject(None, lab.plant, lab.api.delete)
        target = Target(lab.kubeconfig)
        async with Client.connect(target) as client, open_datastore(client) as found.store:
            yield found

    if request.param == "memory":
        return in_memory()
    lab = request.getfixturevalue("control_plane")
    lab.reset(request.param)
    for name, value in lab.calico_variables.items():
        monkeypatch.setenv(name, value)
    return in_the_lab()


def comparable(record):
    """Without its version, or an affinity's name, which are the datastore's own."""
    if hasattr(record, "version"):
        record = replace(record, version="")
    return replace(record, name="") if hasattr(record, "virtual") else record


async def reads_agree_with_the_objects(store, state):
    expected, loaded, dumped = cache_of(state), Cache(), Cache()
    for kind in store.kinds:
        await store.load(kind, loaded.table(kind))
        async for body in store.bodies(kind):
            dumped.table(kind).put(CODECS[kind].from_body(body))
    assert (store.problem, await store.look_again()) == ("", store)
    assert not store.installation.host_local
    for body in state:
        kind, spec = ObjectKind(plural(body["kind"])), body.get("spec")
        name = CODECS[kind].from_body(body).name
        wanted = comparable(expected.table(kind).get(name))
        name = store.affinity_name(spec["node"], spec["cidr"]) if kind is AFFINITY else name
        assert comparable(loaded.table(kind).get(name)) == wanted
        assert comparable((await store.get(kind, name)).record) == wanted
        assert kind is ObjectKind.INFO or comparable(dumped.table(kind).get(name)) == wanted
        assert loaded.table(kind).count == expected.table(kind).count
    on_second = {pod.name: pod for pod in await store.pods_on("n-2")}
    assert on_second == {n: expected.pod(n) for n in ("shop/db", "shop/db--b", "shop/waiting")}
    absent = {POD: "shop/gone", NODE: "n", BLOCK: "10-0-7-0-26", HANDLE: "no/such handle"}
    assert [await store.get(*key) for key in absent.items()] == [None] * len(absent)
    assert not await store.vm_is_gone("shop/vm")


async def writes_are_conditional(store, kind, name, spec, change):
    sent = []

    def send():
        sent.append(1)

    def refuse():
        raise GateShutError

    with pytest.raises(GateShutError):
        await store.create(kind, name, spec, refuse)
    assert await store.get(kind, name) is None
    first = await store.create(kind, name, spec, send)
    assert (first.record.name, first.record.unreadable, sent) == (name, "", [1])
    assert spec.items() <= first.spec.items()
    with pytest.raises(ConflictError):
        await store.create(kind, name, spec, send)

    second = await store.update(first, first.spec | change, send)
    assert second.record.version != first.record.version
    assert second.incarnation == first.incarnation
    for stale in (store.update(first, first.spec, send), store.delete(first, send)):
        with pytest.raises(ConflictError) as refused:
            await stale
        assert not isinstance(refused.value, GoneError)
    with pytest.raises(GateShutError):
        await store.delete(second, refuse)
    read = await store.get(kind, name)
    assert (read.record, read.spec) == (second.record, first.spec | change)

    await store.delete(second, send)
    assert await store.get(kind, name) is None
    with pytest.raises(GoneError):
        await store.delete(second, send)
    with pytest.raises(ConflictError):
        await store.update(second, second.spec, send)
    anew = await store.create(kind, name, spec, send)
    assert anew.incarnation != first.incarnation
    with pytest.raises(ConflictError):
        await store.delete(second, send)


async def feeds_are_current_when_they_say_so(subject):
    cache, changed, state = Cache(), asyncio.Event(), subject.state
    feeds = [subject.store.feed(kind, cache.table(kind), changed) for kind in (BLOCK, NODE, POD)]

    async def caught_up():
        moment = monotonic()
        await asyncio.gather(*(feed.current(moment) for feed in feeds))
        # On etcd, the blocks that name a deleted Calico Node are read again.
        while any("name has changed" in feed.problem for feed in feeds):
            await asyncio.sleep(0.01)
        await asyncio.gather(*(feed.current(moment) for feed in feeds))
        assert [(f.problem, f.current_as_of >= moment) for f in feeds] == [("", True)] * 3

    assert all(feed.problem and not feed.lists for feed in feeds)
    async with asyncio.timeout(90), asyncio.TaskGroup() as group:
        running = [group.create_task(feed.run()) for feed in feeds]
        while any(feed.problem for feed in feeds):
            await changed.wait()
            changed.clear()
        node, block = state.node("n3"), state.block("10.0.3.0/26", "n3")
        subject.plant([node, state.running("shop/new", "10.0.3.1", "n3"), block])
        subject.remove("Pod", "shop/db")
        subject.remove("IPAMBlock", "10-0-1-0-26")
        subject.remove("Node", "n-2")
        await caught_up()
        new = cache.pod("shop/new")
        assert (new.annotated, new.sandbox) == (
            (parse_address("10.0.3.1"),),
            world.sandbox("shop/new"),
        )
        assert cache.node("n3")
        assert not any([cache.pod("shop/db"), cache.block("10-0-1-0-26"), cache.node("n-2")])
        await caught_up()
        assert cache.block("10-0-3-0-26").host == "n3"
        assert [feed.lists for feed in feeds] == [1] * 3
        for task in running:
            task.cancel()


async def test_the_contract(subject):
    async with subject as found:
        store, block = found.store, world.empty_block(CIDR, "host:n1")["spec"]
        await reads_agree_with_the_objects(store, found.state)

        del block["strictAffinity"]
        booked = world.empty_block(CIDR, "host:n1")["spec"]
        world.book(booked, 3, {"handle_id": "Some.Handle", "secondary": {"node": "n1"}})
        change = {key: booked[key] for key in block}
        await writes_are_conditional(store, BLOCK, world.name_of(CIDR), block, change)
        counts = {"handleID": "Some.Handle", "block": {CIDR: 1}}
        name = store.handle_name("Some.Handle")
        await writes_are_conditional(store, HANDLE, name, counts, {"block": {CIDR: 2}})
        claim = {"node": "n1", "cidr": CIDR, "type": "host", "state": "pending"}
        name = store.affinity_name("n1", CIDR)
        await writes_are_conditional(store, AFFINITY, name, claim, {"state": "confirmed"})

        await feeds_are_current_when_they_say_so(found)


@pytest.fixture(params=[crds.DEFAULT, ETCD])
def real(request, control_plane, monkeypatch):
    """The lab, and what opens its datastore."""

    @asynccontextmanager
    async def opened():
        target = Target(control_plane.kubeconfig)
        async with Client.connect(target) as client, open_datastore(client) as store:
            yield store

    control_plane.reset(request.param)
    for name, value in control_plane.calico_variables.items():
        monkeypatch.setenv(name, value)
    control_plane.plant(World())
    return control_plane, opened


async def test_what_is_read_and_never_watched(real):
    lab, opened = real
    lease = {"kind": "Lease", "metadata": {"name": "beats", "namespace": "kube-node-lease"}}
    lab.api.delete("Lease", "kube-node-lease/beats")
    async with opened() as store:
        assert store.installation == Installation(False, ("192.0.2.0/24",))
        assert (await store.heartbeat("beats"), await store.controllers_config()) == (None, None)
        lab.api.add(lease)
        assert await store.heartbeat("beats") is None
        renewal = {"renewTime": "2001-09-09T01:46:40.250000Z", "leaseDurationSeconds": 40}
        lab.api.patch("Lease", "kube-node-lease/beats", {"spec": renewal})
        assert await store.heartbeat("beats") == Heartbeat(10**9 + 0.25, 40)
        spec = {"controllers": {"node": {"leakGracePeriod": "0s"}}}
        lab.plant([world.calico("KubeControllersConfiguration", "default", **spec)])
        assert (await store.controllers_config()).items() >= spec.items()


async def test_a_sandbox_is_forgotten_only_as_it_was_read(real):
    lab, opened = real
    first, second = (world.cni_annotations([f"10.0.0.{n}"], world.sandbox(str(n))) for n in (1, 2))
    lab.api.add(world.pod("shop/lost", "n1", annotations=first))
    async with opened() as store:
        read = await store.get(POD, "shop/lost")
        lab.api.patch("Pod", "shop/lost", {"metadata": {"annotations": second}}, "status")
        with pytest.raises(ConflictError):
            await store.forget_sandbox(read, lambda: None)
        read = await store.get(POD, "shop/lost")
        assert read.record.claims == (parse_address("10.0.0.2"),)
        await store.forget_sandbox(read, lambda: None)
        after = (await store.get(POD, "shop/lost")).record
        assert (after.claims, after.sandbox) == ((), world.sandbox("2"))

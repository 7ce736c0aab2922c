"""Ten times the objects take about ten times the work, counted in rows read."""

import ipaddress

import pytest

from ipamgc.cache import pods as pod_tables
from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Dirty
from ipamgc.core.model import Pod, Request
from ipamgc.engine.survey import Surveyor
from ipamgc.tables import StoredTable
from tests.lab.world import World
from tests.support import cache_of


def ip(number):
    return str(ipaddress.ip_address("10.0.1.0") + number)


def across_blocks(count, book):
    world = World()
    world.pool("pool", "10.0.0.0/16", blockSize=30)
    for number in range(count):
        if number % 4 == 0:
            world.block(f"{ip(number)}/30", "n1")
        book(world, number)
    return world


def storm(count):
    world = across_blocks(count, lambda w, n: w.booked("a/stuck", ip(n), box=str(n), age=n))
    world.pod("a/stuck", age=count)
    return world


def one_handle(count):
    return across_blocks(count, lambda w, n: w.booked("a/gone", ip(n), box="same"))


def one_handle_on_a_deleted_node(count):
    world = across_blocks(count, lambda w, n: w.booked("a/gone", ip(n), "gone", box="same"))
    world.tunnel("10.0.0.1", "gone")
    return world


def empty_blocks(count):
    return across_blocks(count, lambda w, n: None)


def one_service(count):
    return across_blocks(count, lambda w, n: w.allocate(ip(n), "lb", {"type": "LoadBalancer"}))


@pytest.mark.parametrize(
    "shape", [storm, one_handle, one_handle_on_a_deleted_node, empty_blocks, one_service]
)
async def test_a_full_scan_is_linear(shape, monkeypatch):
    query, rows = StoredTable._rows, []
    caches = [cache_of(shape(count)) for count in (40, 400)]

    def counting(*arguments, **options):
        found = query(*arguments, **options)
        rows[-1] += len(found) + 1
        return found

    monkeypatch.setattr(StoredTable, "_rows", counting)
    for cache in caches:
        rows.append(0)
        await Surveyor(cache).survey(Dirty(everything=True))
    assert rows[0] < rows[1] < 12 * rows[0]


@pytest.mark.parametrize("listed", [False, True])
def test_long_annotations_are_kept_within_a_budget(listed, monkeypatch):
    monkeypatch.setattr(pod_tables, "NAMESPACE_BUDGET", 10_000)
    monkeypatch.setattr(pod_tables, "CLUSTER_BUDGET", 15_000)
    table, long = Cache().pod_table, Request("é" * 2000)
    pods = [Pod(f"{namespace}/{n}", request=long) for namespace in "ab" for n in range(3)]
    pods.append(Pod("a/short", request=Request('["pool"]'), claims=(1, 2)))
    pods.append(Pod("c/many", claims=tuple(range(1, 99)), reported=(50,), annotated=(7,)))
    # The second time round, nothing may change.
    for _ in range(2):
        table.put_all(pods) if listed else [*map(table.put, pods)]
        whole = [pod.name for pod in pods if table.get(pod.name) == pod]
        assert (whole, table.changes) == (["a/0", "a/1", "b/0", "a/short"], len(pods))
    assert table.get("a/2").request.oversized
    assert (table.get("c/many").claims, table.unreadable) == ((7, 50), 1)

    table.remove("a/0")
    table.put(pods[2])
    assert table.get("a/2") == pods[2]


def test_the_sample_of_pods_is_fair_and_follows_a_cluster_that_shrinks():
    table = Cache().pod_table
    pods = [Pod(f"{space}/{n}", claims=(n,)) for space in "az" for n in range(2000)]
    table.put_all([*pods, *(Pod(f"done/{n}") for n in range(2000))])
    sample = table.sample_of_claimants()
    assert ({pod.namespace for pod in sample}, 30 < len(sample) <= 128) == ({"a", "z"}, True)
    for pod in pods[20:]:
        table.remove(pod.name)
    assert {*table.sample_of_claimants()} == {*pods[:20]}

"""Ten times the objects take about ten times the work, counted in rows read."""

import ipaddress

import pytest

from ipamgc.cache.changes import Dirty
from ipamgc.cache.tables import PackedTable
from ipamgc.engine.survey import Surveyor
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
    query, rows = PackedTable._rows, []
    caches = [cache_of(shape(count)) for count in (40, 400)]

    def counting(*arguments):
        found = query(*arguments)
        rows[-1] += len(found) + 1
        return found

    monkeypatch.setattr(PackedTable, "_rows", counting)
    for cache in caches:
        rows.append(0)
        await Surveyor(cache).survey(Dirty(everything=True))
    assert rows[0] < rows[1] < 12 * rows[0]

"""What many tests share."""

from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Dirty
from ipamgc.core.addresses import format_address
from ipamgc.core.verdicts import Judge
from ipamgc.core.view import bookings
from ipamgc.datastore import kubernetes
from ipamgc.datastore.decoders.codecs import CODECS
from ipamgc.engine.survey import Surveyor
from tests.lab.checker import Ipam
from tests.lab.processes import ROOT, eventually
from tests.lab.world import World

LEAK, LIVE = "10.0.0.1", "10.0.0.0"
RELEASED = "ipamgc_released_addresses_total"
DIAGNOSIS_STATES = sorted((ROOT / "tests/data/diagnoses").glob("*.json"))


def leaky_world():
    world = World()
    world.booked("shop/gone", LEAK)
    return world


def routes(cache):
    return {
        r.kind: (cache.table(kind), CODECS[kind]) for kind, r in kubernetes.V1.resources.items()
    }


def cache_of(bodies, cache=None):
    cache = cache or Cache()
    tables = routes(cache)
    for body in bodies:
        table, codec = tables[body["kind"]]
        table.put(codec.from_body(body))
    return cache


def verdicts(world, vms_gone=()):
    """(outcome, reason, rule) by address."""
    cache = cache_of(world)
    cache.vms_gone = dict.fromkeys(vms_gone, True)
    judge = Judge(cache)
    return {
        format_address(booking.address): (verdict.outcome.value, verdict.reason, verdict.rule)
        for block in cache.blocks()
        for booking in bookings(block)
        for verdict in [judge.verdict(booking)]
    }


async def surveyed(world):
    surveyor = Surveyor(cache_of(world))
    await surveyor.survey(Dirty(everything=True))
    return surveyor


async def findings(world, kind):
    """The reason for each finding of this kind, by address or name."""
    found = (entry.finding for entry in (await surveyed(world)).ledger)
    return {f.as_json().get("ip", f.name): f.reason for f in found if f.kind == kind}


def settles(lab, addresses, timeout=90):
    """Wait until exactly these addresses are allocated, and blocks and handles agree."""

    def problems():
        ipam = Ipam(lab.api)
        return [*sorted(ipam.allocations.keys() ^ set(addresses)), *ipam.problems()]

    try:
        eventually(lambda: not problems(), timeout=timeout, interval=0.25)
    except AssertionError:
        raise AssertionError(f"IPAM did not settle: {problems()[:10]}") from None

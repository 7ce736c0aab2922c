"""Takes one guard out of the product, to show that the simulation notices."""

from ipamgc.cache.fresh import FreshView
from ipamgc.cache.mirror import Mirror
from ipamgc.core import disposition, repairs
from ipamgc.core.model import ObjectKind
from ipamgc.kube.lease import Lease
from tests.lab import altered


def fresh_reads():
    record = FreshView._record
    FreshView._record = lambda self, kind, name: (
        self._cache.pod(name) if kind is ObjectKind.POD else record(self, kind, name)
    )


def proof():
    async def caught_up(*_):
        return True

    Mirror.catch_up = caught_up


def floors():
    disposition.IN_FLIGHT_FLOOR = 0


def lease():
    Lease.held = True


def repair_evidence():
    require, waived = repairs.require, ("annotation-only", "not-running")
    repairs.require = lambda condition, reason: require(condition or reason in waived, reason)


GUARDS = {
    "fresh-reads": fresh_reads,
    "proof": proof,
    "conditional-writes": altered.unconditional_writes,
    "floors": floors,
    "lease": lease,
    "repair-evidence": repair_evidence,
}

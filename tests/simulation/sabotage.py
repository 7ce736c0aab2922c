"""Takes one guard out of the product, to show that the simulation notices."""

from collections.abc import Callable
from typing import NamedTuple

from ipamgc.cache.cache import Cache
from ipamgc.cache.fresh import FreshView
from ipamgc.cache.mirror import Mirror
from ipamgc.core import disposition, faults, repairs
from ipamgc.core.model import ObjectKind
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.decoders import pods
from ipamgc.engine.gates import Gates
from ipamgc.engine.heartbeats import Heartbeats
from ipamgc.engine.writer import Writer
from ipamgc.kube.lease import Lease
from tests.lab import altered
from tests.simulation import outages, troubles
from tests.simulation.weather import Climate


class Guard(NamedTuple):
    take_out: Callable[[], None]
    # A pattern for the failure that it prevents, and a climate in which that comes soon.
    failure: str
    climate: Climate


async def _nothing(*_):
    return True


def fresh_reads():
    hidden_pods()  # That guard reads some of the same pods.
    record = FreshView._record
    FreshView._record = lambda self, table, name: (
        table.get(name) if table.label == ObjectKind.POD else record(self, table, name)
    )


def proof():
    hidden_pods()  # That guard would take a stalled watch for a proxy, and stop the writes.
    Mirror.catch_up = _nothing


def floors():
    disposition.IN_FLIGHT_FLOOR = 0


def lease():
    Lease.held = True


def repair_evidence():
    faults._holds = lambda pod, address, allocation: address in pod.claims and not pod.terminating
    require, waived = repairs.require, ("annotation-only", "not-running")
    repairs.require = lambda condition, reason: require(condition or reason in waived, reason)


def silent_nodes():
    Judge.sandbox_nodes = lambda *_: []


def node_leases():
    """Readiness is left."""
    listen = Heartbeats.listen
    Heartbeats.listen = lambda self, wanted: listen(self, {})
    Heartbeats.has_heard, Heartbeats.settle = lambda *_: True, _nothing


def noted_uses():
    Cache.recall = lambda *_: None


def second_witness():
    pods._is_after_last_add = lambda writes: True


def blanking():
    Writer.forget_sandbox = _nothing


def no_ipam_claims():
    pods.salvage_addresses = lambda text: ()


def hidden_pods():
    Gates._refuse_hidden_pods = _nothing


def _climate(*faults, odds=(), replicas=1, tail=120):
    """Many leaks, which are soon due."""
    config = {"leakGracePeriod": "10s", "limits": {"maxSuspectPodsPercent": 100}}
    odds = {"dropped DEL": 0.5, **dict(odds)}
    return Climate(faults, odds, config, (replicas,), ("watch",), tail)


_IN_USE = "is using"
_SQUATTED = "is using|had asked for"
_SQUATTERS = {"squatter after a Lease": 0.3}
GUARDS = {
    "fresh-reads": Guard(
        fresh_reads, _SQUATTED, _climate(troubles.stalled_watch, odds={"squatter after a list": 1})
    ),
    "proof": Guard(proof, _SQUATTED, _climate(troubles.hidden_claim, odds=_SQUATTERS)),
    "conditional-writes": Guard(
        altered.unconditional_writes,
        "is using|before its grace|never had it",
        _climate(troubles.stalled_watch, odds={"ADD after a read": 1, "slow request": 0.1}),
    ),
    "floors": Guard(floors, _IN_USE, _climate(troubles.sandboxes_die, odds={"slow ADD": 0.5})),
    "lease": Guard(lease, "another held the Lease", _climate(troubles.crash, replicas=2)),
    "repair-evidence": Guard(
        repair_evidence,
        "never had it",
        _climate(troubles.command_by_hand, odds={"forgery": 0.8, "slow volume": 0.8}),
    ),
    "silent-nodes": Guard(silent_nodes, _IN_USE, _climate(outages.partition)),
    "node-leases": Guard(node_leases, _IN_USE, _climate(outages.partition)),
    "noted-uses": Guard(noted_uses, _IN_USE, _climate(troubles.squatter_behind_a_partition)),
    "second-witness": Guard(
        second_witness, _IN_USE, _climate(troubles.reboot_with_a_wrong_clock, tail=400)
    ),
    "blanking": Guard(
        blanking,
        "still annotated",
        _climate(troubles.reboot, odds={"failing ADDs": 0.5}, tail=400),
    ),
    "no-ipam-claims": Guard(
        no_ipam_claims,
        _SQUATTED,
        _climate(troubles.hidden_claim, odds=_SQUATTERS | {"slow volume": 0.7}),
    ),
    "hidden-pods": Guard(hidden_pods, _SQUATTED, _climate(troubles.release_through_a_proxy)),
}

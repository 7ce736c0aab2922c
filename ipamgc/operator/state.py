"""The controller at one moment, and the conditions of the IPAMGCConfig that follow from it."""

from collections import Counter
from dataclasses import dataclass, field

from ipamgc.config import Spec
from ipamgc.config_status import SHUT_DOWN, Condition
from ipamgc.engine.state import EngineState
from ipamgc.kube.client import Body
from ipamgc.telemetry.logs import printable
from ipamgc.telemetry.metrics import PassResult
from ipamgc.telemetry.tally import Tally


@dataclass(frozen=True, kw_only=True)
class ControllerState:
    engine: EngineState = field(default_factory=EngineState)
    spec: Spec = field(default_factory=Spec)
    # The IPAMGCConfig as last read.
    resource: Body | None = None
    config_problem: str = ""
    drift: str = ""
    last_applied: str = ""
    is_leader: bool = True
    shutting_down: bool = False
    # What only a restart can mend. An API outage is no such thing.
    fault: str = ""
    pod_events_denial: str = ""
    # Who probably frees what we book, as a sentence.
    repairs_undone_by: str = ""

    @property
    def result(self) -> PassResult | None:
        """None too where Calico's IPAM is not here to see, so that no count means anything."""
        return None if self.engine.foreign_ipam else self.engine.result

    @property
    def view_problem(self) -> str:
        return self.engine.view_problem or ("" if self.engine.result else "no pass yet")

    @property
    def unknown_names(self) -> dict[str, list[str]]:
        """What the scope names and the cluster lacks, by field."""
        engine = self.engine if self.engine.result else EngineState()
        return {
            "pools": engine.unknown_pools,
            "namespaces": engine.unknown_namespaces,
            "keep.namespaces": engine.unknown_kept_namespaces,
        }


_LONGEST_MESSAGE = 1024
_UNSAFE = (
    "The 3-minute floor is lifted, so a slow pod start can lose its address: test clusters only"
)
_UNDONE = "Something freed an address in use that ipamgc had booked, so it was booked again."
_NO_NAMESPACES = (
    "Namespaces cannot be listed, so namespace selectors, namespaces' pool annotations and the "
    "namespaces in the scope go unchecked: allow list and watch on namespaces"
)


def conditions(state: ControllerState) -> list[Condition]:
    engine, invalid, behind = state.engine, state.config_problem, state.view_problem
    datastore, unknown = engine.datastore_problem, state.unknown_names
    ready = _holds("Ready", state.fault or invalid or behind or datastore, "NotReady")
    if state.shutting_down:
        ready = _holds("Ready", "The controller has shut down", SHUT_DOWN)
    no_pool = ", ".join(unknown["pools"])
    no_scope = "; ".join(
        f"spec.{field} names what does not exist: {', '.join(names)}"
        for field, names in unknown.items()
        if names
    )
    tally, undone_by = state.result.tally if state.result else None, state.repairs_undone_by
    return [
        ready,
        _holds("ConfigValid", invalid, "InvalidField"),
        _holds("Synced", behind, "ViewIncomplete"),
        _holds("DatastoreUsable", datastore, "DatastoreUnusable"),
        _holds("PoolsFound", no_pool and f"spec.pools names no IPPool: {no_pool}", "UnknownPool"),
        _warns("WritesFailing", engine.write_error, "WriteFailed"),
        _warns("BreakerOpen", engine.breaker.message * engine.breaker.is_open, "TooManySuspects"),
        _warns("UnsafeShortGrace", _UNSAFE * state.spec.unsafe_short_grace, "Set"),
        _holds("ScopeFound", no_scope if engine.result else None, "UnknownName"),
        _warns("ConfigDrift", state.drift, "DiffersFromValues"),
        _holds("PodsCanAllocate", _refusals(tally) if tally else None, "CannotAllocate"),
        _holds("AddressesBooked", _unbooked(state, tally) if tally else None, "Unbooked"),
        _warns("RepairsUndone", undone_by and f"{_UNDONE} {undone_by}", "FreedAgain"),
        _holds("NamespacesReadable", _NO_NAMESPACES * engine.namespaces_denied, "Forbidden"),
        _warns("PodEventsDenied", state.pod_events_denial, "Forbidden"),
    ]


def _holds(name: str, problem: str | None, reason: str) -> Condition:
    """True while all is well. A problem of None means that we cannot tell."""
    if problem is None:
        return Condition(type=name, status="Unknown", reason="NotJudged")
    if not problem:
        return Condition(type=name, status="True", reason="AsExpected")
    message = printable(problem[:_LONGEST_MESSAGE])
    return Condition(type=name, status="False", reason=reason, message=message)


def _warns(name: str, problem: str, reason: str) -> Condition:
    """False while all is well."""
    status = "True" if problem else "False"
    return _holds(name, problem, reason).model_copy(update={"status": status})


def _refusals(tally: Tally) -> str:
    pods, nodes = tally.refused_pods, tally.starved_nodes
    if not pods and not nodes:
        return ""
    reasons = Counter[str]()
    for (reason, _, _), count in (*pods.items(), *nodes.items()):
        reasons[reason] += count
    who = []
    if pods:
        who.append(f"{pods.total()} waiting pod(s), such as {min(f.pod for f in tally.waiting)}")
    if nodes:
        who.append(f"new pods on {nodes.total()} node(s), such as {min(n for _, _, n in nodes)}")
    why = ", ".join(reason for reason, _ in reasons.most_common())
    return f"Calico has no address for {', or for '.join(who)} ({why}): run ipamgc check"


def _unbooked(state: ControllerState, tally: Tally) -> str:
    if not tally.unbooked:
        return ""
    repairing = state.spec.repair.enabled and not state.spec.dry_run
    advice = "if that lasts, ipamgc repair --dry-run says why" if repairing else "run ipamgc repair"
    return (
        f"{tally.unbooked.total()} address(es) in use are free in IPAM, so Calico may hand them "
        f"out again: {advice}"
    )

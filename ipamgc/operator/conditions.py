"""The conditions of the IPAMGCConfig, each a pure function of the controller's state."""

from collections import Counter

from ipamgc.config_status import SHUT_DOWN, Condition
from ipamgc.core.catalogue import Kind
from ipamgc.engine.state import PassResult, State
from ipamgc.telemetry.logs import printable

_LONGEST_MESSAGE = 1024
_UNSAFE = (
    "The 3-minute floor is lifted, so a slow pod start can lose its address: test clusters only"
)
_UNDONE = "Something freed an address in use that ipamgc had booked, so it was booked again."
_NO_NAMESPACES = (
    "Namespaces cannot be listed, so namespace selectors, namespaces' pool annotations and the "
    "namespaces in the scope go unchecked: allow list and watch on namespaces"
)
_NO_POD_EVENTS = (
    "Waiting pods get no Event that says why: allow create on events in every namespace, or pass "
    "--no-pod-events"
)
_LIFT_BREAKER = (
    "If the addresses really are leaked, raise limits.maxSuspectPodsPercent, or run what "
    "ipamgc check prints"
)


def conditions(state: State) -> list[Condition]:
    invalid, behind, datastore = state.config_problem, state.view_problem, state.datastore_problem
    ready = _holds("Ready", state.fault or invalid or behind or datastore, "NotReady")
    if state.shutting_down:
        ready = _holds("Ready", "The controller has shut down", SHUT_DOWN)
    no_pool = ", ".join(state.unknown_names.get("pools", ()))
    no_scope = "; ".join(
        f"spec.{field} names what does not exist: {', '.join(names)}"
        for field, names in state.unknown_names.items()
        if names
    )
    result, undone_by, breaker = state.result, state.journal.undone.sentence, state.breaker
    paused = f"{breaker.message} {_LIFT_BREAKER}" * breaker.is_open
    refusals = _refusals(result) if result else None
    return [
        ready,
        _holds("ConfigValid", invalid, "InvalidField"),
        _holds("Synced", behind, "ViewIncomplete"),
        _holds("DatastoreUsable", datastore, "DatastoreUnusable"),
        _holds("PoolsFound", no_pool and f"spec.pools names no IPPool: {no_pool}", "UnknownPool"),
        _warns("WritesFailing", state.write_error, "WriteFailed"),
        _warns("BreakerOpen", paused, "TooManySuspects"),
        _warns("UnsafeShortGrace", _UNSAFE * state.spec.unsafe_short_grace, "Set"),
        _holds("ScopeFound", no_scope, "UnknownName", known=state.judged),
        _warns("ConfigDrift", state.drift, "DiffersFromValues"),
        _holds("PodsCanAllocate", refusals, "CannotAllocate", known=bool(result)),
        _holds("AddressesBooked", _unbooked(state), "Unbooked", known=bool(result)),
        _warns("RepairsUndone", undone_by and f"{_UNDONE} {undone_by}", "FreedAgain"),
        _holds("NamespacesReadable", _NO_NAMESPACES * state.namespaces_denied, "Forbidden"),
        _warns("PodEventsDenied", _NO_POD_EVENTS * state.pod_events_denied, "Forbidden"),
    ]


def _holds(name: str, problem: str | None, reason: str, *, known: bool = True) -> Condition:
    """True while all is well."""
    if not known:
        return Condition(type=name, status="Unknown", reason="NotJudged")
    if not problem:
        return Condition(type=name, status="True", reason="AsExpected")
    message = printable(problem[:_LONGEST_MESSAGE])
    return Condition(type=name, status="False", reason=reason, message=message)


def _warns(name: str, problem: str | None, reason: str) -> Condition:
    """False while all is well."""
    status = "True" if problem else "False"
    return _holds(name, problem, reason).model_copy(update={"status": status})


def _refusals(result: PassResult) -> str | None:
    reasons, nodes, who = Counter[str](), [], []
    for place, count in result.by_place.items():
        if place.kind is Kind.CANNOT_ALLOCATE:
            reasons[place.reason] += count
            nodes += [] if place.has_pod else [place.node]
    if pods := result.refused_pods:
        who.append(f"{len(pods)} waiting pod(s), such as {min(f.pod for f in pods)}")
    if nodes:
        who.append(f"new pods on {len(nodes)} node(s), such as {min(nodes)}")
    why = ", ".join(reason for reason, _ in reasons.most_common())
    text = f"Calico has no address for {', or for '.join(who)} ({why}): run ipamgc check"
    return text if who else None


def _unbooked(state: State) -> str | None:
    if not (count := state.result and state.result.count(Kind.UNALLOCATED_ADDRESS)):
        return None
    repairing = state.spec.repair.enabled and not state.spec.dry_run
    advice = "if that lasts, ipamgc repair --dry-run says why" if repairing else "run ipamgc repair"
    unbooked = f"{count} address(es) in use are free in IPAM"
    return f"{unbooked}, so Calico may hand them out again: {advice}"

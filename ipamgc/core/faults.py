"""Where allocations and the holders of addresses disagree, and blocks that do not fit."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from ipamgc.core.addresses import IPV6, Address, Span, block_name, format_address, span_of_name
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.core.model import Allocation, Block, Claim, ObjectKind, Owner, Pod, Pool
from ipamgc.core.pools import block_span_at
from ipamgc.core.verdicts import Judge
from ipamgc.core.view import View, bookings, claims_at, knows_every_pool
from ipamgc.core.words import listed


def _fault(kind: Kind, reason: str, who: Claim, detail: str = "") -> Finding:
    """It has no place yet."""
    return Finding(kind=kind, reason=reason, name="", pod=who.pod, node=who.node, detail=detail)


def _placed(fault: Finding, name: str, pool: Pool | None, **place: object) -> Finding:
    return replace(fault, name=name, pool=pool.name if pool else "", **place)


def block_faults(judge: Judge, block: Block) -> Iterator[Finding]:
    span, view = block.span, judge.view
    pool = view.index.pools().around(span)
    for fault in _misfits(view, block, pool):
        yield _placed(fault, block.name, pool, block=block.cidr)
    if block.problem or span is None:
        return
    claims = judge.claims(block)
    booked = {span.first + a.ordinal: a for a in block.allocations}
    faults = [
        (address, fault)
        for address, claimants in claims.items()
        if len(claimants) > 1 or not is_booked_to(claimants[0], booked.get(address))
        for fault in _claim_faults(view, address, claimants, booked.get(address), "free-in-block")
    ]
    handles_seen = ObjectKind.HANDLE not in view.index.unseen
    missing = view.missing_handles(block.handle_names) if handles_seen else ()
    for address, allocation in booked.items():
        if allocation.handle_name in missing and allocation.owner is not Owner.WINDOWS:
            held = holders(view, address, claims.get(address, []), allocation)
            who = held[0] if len(held) == 1 else Claim(allocation.pod, allocation.node)
            faults.append((address, _fault(Kind.MISSING_HANDLE, "no-handle-object", who)))
        if allocation.owner is Owner.LOAD_BALANCER:
            faults += [(address, fault) for fault in _surplus(judge, address, allocation)]
    for address, fault in faults:
        at = booked.get(address)
        held_by = at and {"handle": at.handle, "version": at.sequence, "booked_at": at.booked_at}
        yield _placed(fault, block.name, pool, address=address, block=block.cidr, **held_by or {})


def missing_block_faults(view: View, name: str) -> Iterator[Finding]:
    """Of the claimed addresses that the block of this name would hold, if it existed."""
    span = span_of_name(name)
    for address, claims in (view.claims(span) if span else {}).items():
        place = Span(address, address)
        pool = view.index.pools().around(place)
        home = block_name(block_span_at(pool, address).cidr)
        # Blocks of another size, or a narrower pool, may take some of the span.
        if home != name or {*view.index.blocks_overlapping(place)} - {name}:
            continue
        # A pool that gives no addresses may only exempt another network from NAT.
        from_calico = any(_came_from_calico(view, claim, address) for claim in claims)
        if pool and (pool.gives_unasked or from_calico):
            faults = _claim_faults(view, address, claims, None, unbooked="no-block")
        else:
            faults = _outside_faults(view, address, claims, in_pool=pool is not None)
        yield from (_placed(fault, name, pool, address=address) for fault in faults)


def _came_from_calico(view: View, claim: Claim, address: Address) -> bool:
    pod = view.pod(claim.pod) if claim.pod else None
    return not claim.pod or bool(pod and address in pod.reported + pod.annotated)


def _outside_faults(
    view: View, address: Address, claims: list[Claim], *, in_pool: bool
) -> Iterator[Finding]:
    """Only pods' primary addresses count here, since secondary networks may repeat theirs."""
    pods = (view.pod(claim.pod) for claim in claims if claim.pod)
    others = []
    for pod in (pod for pod in pods if pod and address in pod.reported):
        if in_pool or not _escaped_the_pools(view, pod):
            others.append(pod.claim)
        elif address == pod.reported[0] and not pod.terminating:
            reason = "pool-lost" if address in pod.annotated else "other-ipam"
            yield _fault(Kind.OUTSIDE_POOLS, reason, pod.claim)
    if len(held := holders(view, address, others, None)) > 1:
        yield _duplicate(held, None)


def _escaped_the_pools(view: View, pod: Pod) -> bool:
    node = view.node(pod.node)
    on_calico = node and (node.runs_calico or pod.reported[0] in pod.annotated)
    if not (on_calico and pod.running and _uses_ipam(view, pod.claim)):
        return False
    places = [Span(address, address) for address in pod.reported]
    inside = any(view.index.pools().around(p) or view.index.blocks_overlapping(p) for p in places)
    return not (inside or pod.no_ipam) and knows_every_pool(view)


def _uses_ipam(view: View, claim: Claim) -> bool:
    """False on a node whose pods get their addresses from Flannel or a virtual kubelet."""
    node, pod = view.node(claim.node), view.pod(claim.pod) if claim.pod else None
    return not (node and node.other_network and pod and not pod.annotated)


def stale_endpoints(view: View, strays: Mapping[str, Iterable[Address]]) -> Iterator[Finding]:
    """`strays` has the addresses of the WorkloadEndpoints whose pods are gone, by pod."""
    for name, addresses in strays.items():
        for address in addresses:
            pool = view.index.pools().around(Span(address, address))
            for claim in holders(view, address, claims_at(view, address), None)[:1]:
                detail = f"the WorkloadEndpoint of dead pod {name} names it too"
                fault = _fault(Kind.STALE_ENDPOINT, "pod-gone", claim, detail)
                yield _placed(fault, name, pool, address=address)


def holders(
    view: View, address: Address, claims: list[Claim], allocation: Allocation | None
) -> list[Claim]:
    """The claimants that really have the address. The others only protect it."""
    found = {claim for claim in claims if not claim.pod}
    for name in {claim.pod for claim in claims} - {""}:
        if (pod := view.pod(name)) and _holds(pod, address, allocation):
            found.add(pod.claim)
    return sorted(found)


def _holds(pod: Pod, address: Address, allocation: Allocation | None) -> bool:
    # A terminating pod shows its address for a moment after the CNI has returned it.
    if pod.terminating or pod.claim.stale or address not in pod.claims:
        return False
    if not pod.reported and (pod.sandbox_down or not pod.running):
        # Its annotations may be copied from another pod, or left by a sandbox that failed.
        return allocation is not None and pod.name in (allocation.pod, allocation.alternate_pod)
    # Where the two disagree, the status is behind while a new sandbox starts. Otherwise it is the
    # annotation, which a restore of etcd sets back and the kubelet does not write again.
    newer, older = (
        (pod.annotated, pod.reported) if pod.sandbox_down else (pod.reported, pod.annotated)
    )
    replaced = any((other >= IPV6) == (address >= IPV6) for other in newer)
    return not (replaced and address in older and address not in newer)


def is_booked_to(claim: Claim, allocation: Allocation | None) -> bool:
    return allocation is not None and (claim.pod, claim.node) == (allocation.pod, allocation.node)


def _claim_faults(
    view: View, address: Address, claims: list[Claim], allocation: Allocation | None, unbooked: str
) -> Iterator[Finding]:
    held = holders(view, address, claims, allocation)
    if not held:
        return
    if allocation and allocation.owner is Owner.VM:
        # Both pods of a live migration hold the VM's address, on two nodes.
        pair = {allocation.pod, allocation.alternate_pod} - {""}
        migration = pair.issuperset(claim.pod for claim in held)
        if not migration and (len(held) > 1 or not _may_be_launcher(held[0].pod, allocation.vm)):
            yield _duplicate(held, allocation)
        return
    if len(held) > 1:
        yield _duplicate(held, allocation)
    if allocation is None or allocation.owner is Owner.COOLDOWN:
        if needs_booking := [claim for claim in held if _needs_booking(view, claim, address)]:
            yield _fault(Kind.UNALLOCATED_ADDRESS, unbooked, needs_booking[0])
        return
    if allocation.node and all(claim.node != allocation.node for claim in held):
        detail = f"booked to node {allocation.node}"
        fault = _fault(Kind.NODE_MISMATCH, "booked-to-other-node", held[0], detail)
        yield replace(fault, displaced=allocation.pod)
    if len(held) == 1 and _is_booked_to_another(view, address, held[0], claims, allocation):
        to_pod = allocation.owner is Owner.POD
        reason = "booked-to-other-pod" if to_pod else "booked-to-tunnel"
        owner = f"pod {allocation.pod}" if to_pod else f"the tunnel of node {allocation.node}"
        fault = _fault(Kind.OWNER_MISMATCH, reason, held[0], f"booked to {owner}")
        yield replace(fault, displaced=allocation.pod)


def _may_be_launcher(pod: str, vm: str) -> bool:
    """A VM's next pod has the address a moment before the allocation names it."""
    namespace, _, name = vm.partition("/")
    launcher = f"{namespace}/virt-launcher-{name[:40]}"
    return pod.startswith(launcher) if vm else "/virt-launcher-" in pod


def _needs_booking(view: View, claim: Claim, address: Address) -> bool:
    pod = view.pod(claim.pod) if claim.pod else None
    return _uses_ipam(view, claim) and not (pod and pod.no_ipam and view.index.is_reserved(address))


def _is_booked_to_another(
    view: View, address: Address, holder: Claim, claims: list[Claim], allocation: Allocation
) -> bool:
    # A booked pod that is terminating may not have let go of the address yet.
    named = any(claim.pod == allocation.pod and not claim.stale for claim in claims)
    if named or allocation.owner not in (Owner.POD, Owner.TUNNEL):
        return False
    if not holder.pod:
        return True
    pod = view.pod(holder.pod)
    if pod is None or not pod.running or address not in pod.reported:
        return False
    # DEL blanks the annotation, and leaves the sandbox's ID, before the status changes.
    return bool(pod.annotated or not pod.sandbox)


def booked_holder(held: list[Claim], allocation: Allocation | None) -> Claim | None:
    """Of an address's holders, the one that IPAM names."""
    exact = [claim for claim in held if is_booked_to(claim, allocation)]
    named = [claim for claim in held if allocation and claim.pod == allocation.pod != ""]
    return next(iter(exact + named), None)


def _duplicate(held: list[Claim], allocation: Allocation | None) -> Finding:
    detail = f"claimed by {listed([claim.label for claim in held])}"
    if booked := booked_holder(held, allocation):
        detail += f"; booked to {booked.label}"
    elif allocation and allocation.owner is Owner.VM:
        detail += f"; booked to VM {allocation.vm or allocation.handle}"
    return _fault(Kind.DUPLICATE_ADDRESS, "several-owners", held[0], detail)


def _surplus(judge: Judge, address: Address, allocation: Allocation) -> Iterator[Finding]:
    """Every address of a family but the handle's lowest."""
    name, family = allocation.handle_name, Span(address, address).family
    lowest = judge.lowest_address(name, family) if name else None
    if lowest is not None and lowest < address:
        detail = f"Service {allocation.service or '(unnamed)'} also has {format_address(lowest)}"
        yield _fault(Kind.SURPLUS_ADDRESS, "second-of-family", Claim("", ""), detail)


def _misfits(view: View, block: Block, pool: Pool | None) -> Iterator[Finding]:
    """How a block is malformed, or does not fit the pools."""
    span, host = block.span, Claim("", block.host)
    if block.problem or span is None:
        reason = "overlap" if block.overlaps else "malformed"
        yield _fault(Kind.INVALID_BLOCK, reason, host, block.problem)
    if block.problem or block.deleted or span is None:
        return
    if pool is None:
        # A pool that was made narrower than its old block overlaps it without covering it.
        pool = next((p for p in view.index.pools() if p.span and p.span.overlaps(span)), None)
        outside = sum(
            not (pool and pool.span and pool.span.holds(address))
            for _, address, allocation in bookings(block)
            if allocation.owner not in (Owner.WINDOWS, Owner.COOLDOWN)
        )
        if outside and knows_every_pool(view):
            detail = f"{outside:,} allocated outside every pool"
            yield _fault(Kind.POOL_MISSING, "no-pool", host, detail)
    if pool and pool.addresses_per_block != span.size:
        detail = f"pool {pool.name} makes /{pool.block_size}"
        yield _fault(Kind.BLOCK_SIZE_MISMATCH, "other-size", host, detail)

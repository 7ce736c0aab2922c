"""A pool or a CIDR: what remains in it, and the steps that empty it and stop no pod."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ipamgc.cli.advice import Advisor, is_plain
from ipamgc.cli.plan import Selection
from ipamgc.cli.snapshot import Snapshot
from ipamgc.cli.terminal import amount
from ipamgc.core.addresses import Address, Span, format_address
from ipamgc.core.allocator import PoolUse
from ipamgc.core.allocator.requests import NamedPools, ParsedRequest, parse_request
from ipamgc.core.catalogue import Kind
from ipamgc.core.disposition import Scope
from ipamgc.core.model import Manager, ObjectKind, Owner, Pod, Pool, Request
from ipamgc.core.report import Json
from ipamgc.core.view import bookings
from ipamgc.core.words import counted, listed, named

# Nothing runs on these, so they do not stand in the way of deleting a pool.
_HARMLESS = ("leaked", "cooldown", "windows")
_OTHER_OWNERS = {
    "tunnel": (
        "node",
        "calico-node moves its tunnel out of a disabled pool. If not, restart it on",
    ),
    "load-balancer": ("Service", "Give a new load-balancer address to"),
    "vm": ("VM", "A VM keeps its address through restarts. Its owner must delete and create again"),
}
# Those whose rollout kubectl can wait for, and how many parts they add to their pods' names.
_ROLLOUTS = {Manager.DEPLOYMENT: 2, Manager.STATEFULSET: 1, Manager.DAEMONSET: 1}


class BlockLine(Json):
    cidr: str
    allocated: int
    node: str | None = None
    problem: str | None = None


class Holder(Json):
    ip: str
    # A kind of owner, or "leaked".
    owner: str
    name: str
    node: str


class Step(Json):
    text: str
    commands: list[str]


def _by_hand(text: str) -> Step:
    return Step(text, [])


def room_left(use: PoolUse) -> str:
    """How many more pods and nodes fit, if new nodes are like those of today."""
    nodes = len(use.blocks_by_node.keys() - {""})
    by_blocks = use.free_blocks * nodes // use.blocks if nodes else use.free_blocks
    by_addresses = use.free * nodes // use.allocated if nodes and use.allocated else use.free
    first = "blocks" if by_blocks < by_addresses else "addresses"
    room = f"{amount(use.free)} more pods, and for {amount(min(by_blocks, by_addresses))} more"
    return f"It has room for {room} nodes like today's. Its {first} run out first."


class Retirement:
    """`pool` is None for a range that is not exactly one pool."""

    def __init__(self, snapshot: Snapshot, advisor: Advisor, span: Span, pool: Pool | None) -> None:
        self._snapshot, self._cache, self._advisor = snapshot, snapshot.cache, advisor
        self._span, self._pool, allocator = span, pool, snapshot.allocator
        leaks = snapshot.of_kind(Kind.LEAKED_ADDRESS)
        self._leaks = [leak for leak in leaks if span.holds(leak.address or 0)]
        self.blocks: list[BlockLine] = []
        self.holders = self._find_holders()
        self._pods = list(filter(None, map(self._cache.pod, self.names("pod"))))
        # The enabled pools that new addresses in the range could come from.
        unreserved = [span] if pool else allocator.stock.reserved.gaps(span)
        self._still_open = [
            p.name
            for p in ([pool] if pool else self._cache.pools().overlapping(span))
            if allocator.is_enabled(p) and p.span and any(map(p.span.overlaps, unreserved))
        ]

    def _find_holders(self) -> list[Holder]:
        cache, span, leaked = self._cache, self._span, {leak.address for leak in self._leaks}
        claims = {a: held for a, held in cache.claims(span).items() if a not in leaked}
        found: list[tuple[Address, str, str, str]] = [
            (address, "pod" if claim.pod else "tunnel", claim.pod or claim.node, claim.node)
            for address, held in claims.items()
            for claim in held
        ]
        for block in filter(None, map(cache.block, cache.blocks_overlapping(span))):
            inside = [booking for booking in bookings(block) if span.holds(booking.address)]
            self.blocks.append(BlockLine(block.cidr, len(inside), block.host, block.problem))
            for _, address, a in inside:
                # A VM keeps its address through a restart of its pod, so it is named as well.
                if address not in claims or a.owner is Owner.VM:
                    unknown = a.owner is Owner.POD and not cache.pod(a.pod)
                    owner = "unknown" if unknown else a.owner.label
                    name = a.vm or a.service or a.pod or a.handle
                    name = a.node if a.owner is Owner.TUNNEL else name
                    found.append((address, "leaked" if address in leaked else owner, name, a.node))
        of_vms = {address for address, owner, _, _ in found if owner == "vm"}
        return [
            Holder(format_address(address), owner, name, node)
            for address, owner, name, node in sorted(found)
            if not (owner == "pod" and address in of_vms)
        ]

    def names(self, owner: str) -> list[str]:
        return sorted({holder.name for holder in self.holders if holder.owner == owner})

    def obstacles(self) -> list[str]:
        """To deleting it."""
        in_use = len({holder.ip for holder in self.holders if holder.owner not in _HARMLESS})
        obstacles = {
            f"it has {counted(in_use, 'address')} in use": in_use,
            "Calico may still hand out addresses from it": self._still_open,
            "it has an invalid block": any(block.problem for block in self.blocks),
            "the IPPools were not seen": ObjectKind.POOL in self._cache.unseen,
        }
        return [text for text, holds in obstacles.items() if holds]

    def steps(self) -> list[Step]:
        """After a step that only a person can take, no command is given: it could then do harm."""
        steps, by_hand = [], False
        for step in self._steps():
            steps.append(Step(step.text, []) if by_hand else step)
            by_hand |= not step.commands
        return steps + list(self._free_leaks()) + list(self._delete_pool(by_hand=by_hand))

    def _steps(self) -> Iterator[Step]:
        pool, open_pools = self._pool, self._still_open
        if naming := sorted(self._namespaces_naming_it()):
            yield _by_hand(f"Take it out of the pool annotation of {named('namespace', naming)}.")
        if choosy := [pod.name for pod in self._pods if pod.names_pools]:
            yield _by_hand(
                f"See that the annotations of {named('pod', choosy)}, which choose a pool or an "
                "address, no longer point here. Change them in the pod template."
            )
        if pool and (lacks := "; ".join(self._lacks(pool))):
            yield _by_hand(f"Give pods somewhere else to go. Without this pool, {lacks}.")
        if pool and open_pools and pool.operator_managed:
            yield _by_hand(
                "The Tigera operator would undo any change to this pool. In the Installation's "
                "spec.calicoNetwork.ipPools, set its nodeSelector to !all()."
            )
        elif pool and open_pools:
            disable = self._calicoctl("patch", pool, "-p", '{"spec":{"disabled":true}}')
            yield Step("Disable the pool, so that no new address comes from it.", disable)
        elif open_pools:
            yield _by_hand(
                f"Cover the range with an IPReservation, or disable {named('pool', open_pools)}. "
                "Until then a restarted pod may land in it again."
            )
        yield from self._restart_pods()
        for owner, (noun, text) in _OTHER_OWNERS.items():
            if names := self.names(owner):
                yield _by_hand(f"{text} {named(noun, names)}.")
        if addresses := [holder.ip for holder in self.holders if holder.owner == "unknown"]:
            yield _by_hand(f"Find out what uses {listed(addresses)}: ipamgc cannot tell.")
        if invalid := [block.cidr for block in self.blocks if block.problem]:
            yield _by_hand(f"Look by hand at invalid {named('block', invalid)}.")

    def _calicoctl(self, verb: str, pool: Pool, *words: str) -> list[str]:
        command = self._advisor.words("calicoctl", verb, "ippool", pool.name, *words)
        return [command] if is_plain(pool.name) else []

    def _namespaces_naming_it(self) -> Iterator[str]:
        allocator, family = self._snapshot.allocator, self._span.family
        for namespace in self._cache.namespaces() or ():
            wish = parse_request(Request(), namespace.request, allocator.features)
            entries = wish.pools[family].entries if isinstance(wish, ParsedRequest) else ()
            if [self._span] in (allocator.pools.resolve(family, NamedPools((e,))) for e in entries):
                yield namespace.name

    def _lacks(self, pool: Pool) -> Iterator[str]:
        """What would go wrong if the pool were disabled and its pods restarted."""
        nodes = self._cache.node_table.records.values()
        served = [node for node in nodes if not self._snapshot.allocator.for_node(node).reason]
        plain = [pod for pod in self._pods if not pod.names_pools]
        with self._advisor.supposing([(ObjectKind.POOL, replace(pool, disabled=True))]) as after:
            starved = sorted(node.name for node in served if after.for_node(node).reason)
            refusals = Counter(a.detail for a in map(after.for_pod, plain) if a.reason)
            starts = after.how_many_start(plain)
        if starved:
            yield f"no pod could start on {named('node', starved)}"
        if refusals:
            commonest = refusals.most_common(1)[0][0]
            yield f"{refusals.total():,} of its pods would get no new address ({commonest})"
        elif starts < len(plain):
            pods = counted(len(plain), "pod")
            yield f"the other pools have room for only {starts:,} of its {pods}"

    def _restart_pods(self) -> Iterator[Step]:
        workloads: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        others: list[Pod] = []
        for pod in self._pods:
            name = pod.name.partition("/")[2]
            if pod.manager in _ROLLOUTS and is_plain(pod.namespace, name):
                owner = f"{pod.manager.name.lower()}/{name.rsplit('-', _ROLLOUTS[pod.manager])[0]}"
                workloads[pod.namespace, owner].append(name)
            else:
                others.append(pod)
        if workloads:
            names = listed([f"{owner} in {namespace}" for namespace, owner in workloads])
            text = (
                f"Restart {names}. These evict one pod at a time, within its disruption budget, "
                "and wait until it is back."
            )
            yield Step(text, [self._rolling_eviction(*k, pods) for k, pods in workloads.items()])
        if others:
            yield _by_hand(
                f"Have the owners of {named('pod', [pod.name for pod in others])} restart them. No "
                "Deployment, StatefulSet or DaemonSet would bring them back."
            )

    def _rolling_eviction(self, namespace: str, owner: str, pods: list[str]) -> str:
        words = self._advisor.words
        evict = f"until {self._advisor.eviction(namespace, '$pod')}; do sleep 5; done"
        gone = words("kubectl", "wait", "-n", namespace, "--for=delete", "--timeout=10m")
        back = words("kubectl", "rollout", "status", "-n", namespace, owner)
        return f"for pod in {' '.join(pods)}; do {evict}; {gone} pod/$pod; {back} || break; done"

    def _free_leaks(self) -> Iterator[Step]:
        if not self._leaks:
            return
        addresses = frozenset(leak.address or 0 for leak in self._leaks)
        selection = Selection(addresses=addresses)
        flags = [f"--ip={format_address(a)}" for a in sorted(addresses)]
        if pool := self._pool:
            selection = Selection(scope=Scope(pools=frozenset([pool.name])))
            flags = [f"--pool={pool.name}"]
        command = self._advisor.release(self._leaks, selection, *flags)[1]
        leaks = counted(len(self._leaks), "leaked address")
        yield Step(f"Free {leaks}.", [command] if command else [])

    def _delete_pool(self, *, by_hand: bool) -> Iterator[Step]:
        """A restart can stall, so the command is given only for a pool that is empty now."""
        if (pool := self._pool) and pool.operator_managed:
            text = "Once it is empty, take it out of the Installation, and the operator deletes it."
            yield _by_hand(text)
        elif pool and (by_hand or self._pods):
            text = "Run this again: once the pool is empty, it gives the command that deletes it."
            yield _by_hand(text)
        elif pool:
            yield Step("Delete the pool.", self._calicoctl("delete", pool))

"""A pool or a CIDR: what remains in it, and the steps that empty it and stop no pod."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ipamgc.cli.advice import Advisor, is_plain
from ipamgc.cli.plan import Selection
from ipamgc.cli.snapshot import Snapshot
from ipamgc.cli.terminal import amount
from ipamgc.core.addresses import Address, Span, format_address, gaps
from ipamgc.core.allocator import PoolUse
from ipamgc.core.allocator.requests import NamedPools, ParsedRequest, parse_request
from ipamgc.core.catalogue import Kind
from ipamgc.core.model import Manager, ObjectKind, Owner, Pod, Pool, Request
from ipamgc.core.report import Json
from ipamgc.core.scope import Scope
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


def room_left(use: PoolUse) -> str:
    """How many more pods and nodes fit, if new nodes are like those of today."""
    nodes = len(use.blocks_by_node.keys() - {""})
    by_blocks = use.free_blocks * nodes // use.blocks if nodes else use.free_blocks
    by_addresses = use.free * nodes // use.allocated if nodes and use.allocated else use.free
    first = "blocks" if by_blocks < by_addresses else "addresses"
    return (
        f"It has room for {amount(use.free)} more pods, and for "
        f"{amount(min(by_blocks, by_addresses))} more nodes like today's. Its {first} run out "
        "first."
    )


class Retirement:
    """`pool` is None for a range that is not exactly one pool."""

    def __init__(self, snapshot: Snapshot, advisor: Advisor, span: Span, pool: Pool | None) -> None:
        self._snapshot, self._cache, self._advisor = snapshot, snapshot.cache, advisor
        self._span, self._pool, allocator = span, pool, snapshot.allocator
        self._leaks = [
            f for f in snapshot.of_kind(Kind.LEAKED_ADDRESS) if span.holds(f.address or 0)
        ]
        self.blocks: list[BlockLine] = []
        self.holders = self._find_holders()
        self._pods = list(filter(None, map(self._cache.pod, self.names("pod"))))
        # The enabled pools that new addresses in the range could come from.
        unreserved = [span] if pool else gaps(span, self._cache.reserved())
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
                    owner = (
                        "leaked" if address in leaked else "unknown" if unknown else a.owner.label
                    )
                    name = (
                        a.node
                        if a.owner is Owner.TUNNEL
                        else a.vm or a.service or a.pod or a.handle
                    )
                    found.append((address, owner, name, a.node))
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
        for step, needs_a_person in self._steps():
            steps.append(Step(step.text, []) if by_hand else step)
            by_hand |= needs_a_person
        return steps + list(self._free_leaks()) + list(self._delete_pool(by_hand=by_hand))

    def _steps(self) -> Iterator[tuple[Step, bool]]:
        pool = self._pool
        if namespaces := sorted(self._namespaces_naming_it()):
            yield (
                Step(
                    f"Take it out of the pool annotation of {named('namespace', namespaces)}.", []
                ),
                True,
            )
        if choosy := [pod.name for pod in self._pods if pod.names_pools]:
            text = (
                f"See that the annotations of {named('pod', choosy)}, which choose a pool or an "
                "address, no longer point here. Change them in the pod template."
            )
            yield Step(text, []), True
        if pool and (lacks := list(self._lacks(pool))):
            yield (
                Step(f"Give pods somewhere else to go. Without this pool, {'; '.join(lacks)}.", []),
                True,
            )
        if pool and self._still_open and pool.operator_managed:
            text = (
                "The Tigera operator would undo any change to this pool. In the Installation's "
                "spec.calicoNetwork.ipPools, set its nodeSelector to !all()."
            )
            yield Step(text, []), True
        elif pool and self._still_open:
            disable = self._calicoctl("patch", pool, "-p", '{"spec":{"disabled":true}}')
            yield (
                Step("Disable the pool, so that no new address comes from it.", disable),
                not disable,
            )
        elif self._still_open:
            pools = named("pool", self._still_open)
            text = (
                f"Cover the range with an IPReservation, or disable {pools}. Until then a "
                "restarted pod may land in it again."
            )
            yield Step(text, []), True
        yield from self._restart_pods()
        for owner, (noun, text) in _OTHER_OWNERS.items():
            if names := self.names(owner):
                yield Step(f"{text} {named(noun, names)}.", []), True
        if addresses := [holder.ip for holder in self.holders if holder.owner == "unknown"]:
            yield Step(f"Find out what uses {listed(addresses)}: ipamgc cannot tell.", []), True
        if invalid := [block.cidr for block in self.blocks if block.problem]:
            yield Step(f"Look by hand at invalid {named('block', invalid)}.", []), True

    def _calicoctl(self, verb: str, pool: Pool, *words: str) -> list[str]:
        return [self._advisor.words("calicoctl", verb, "ippool", pool.name, *words)] * is_plain(
            pool.name
        )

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
            refusals = Counter(
                answer.detail for answer in map(after.for_pod, plain) if answer.reason
            )
            starts = after.how_many_start(plain)
        if starved:
            yield f"no pod could start on {named('node', starved)}"
        if refusals:
            yield (
                f"{refusals.total():,} of its pods would get no new address "
                f"({refusals.most_common(1)[0][0]})"
            )
        elif starts < len(plain):
            yield (
                f"the other pools have room for only {starts:,} of its {counted(len(plain), 'pod')}"
            )

    def _restart_pods(self) -> Iterator[tuple[Step, bool]]:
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
            yield (
                Step(text, [self._rolling_eviction(*key, pods) for key, pods in workloads.items()]),
                False,
            )
        if others:
            text = (
                f"Have the owners of {named('pod', [pod.name for pod in others])} restart them. No "
                "Deployment, StatefulSet or DaemonSet would bring them back."
            )
            yield Step(text, []), True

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
        yield Step(
            f"Free {counted(len(self._leaks), 'leaked address')}.", [command] * bool(command)
        )

    def _delete_pool(self, *, by_hand: bool) -> Iterator[Step]:
        """A restart can stall, so the command is given only for a pool that is empty now."""
        if (pool := self._pool) and pool.operator_managed:
            yield Step(
                "Once it is empty, take it out of the Installation, and the operator deletes it.",
                [],
            )
        elif pool and (by_hand or self._pods):
            yield Step(
                "Run this again: once the pool is empty, it gives the command that deletes it.", []
            )
        elif pool:
            yield Step("Delete the pool.", self._calicoctl("delete", pool))

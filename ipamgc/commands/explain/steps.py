"""The steps that empty a pool or a CIDR, in an order that stops no pod from starting."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ipamgc.commands.explain.inquiry import Inquiry
from ipamgc.commands.explain.remains import Remains
from ipamgc.core.addresses import Span, gaps
from ipamgc.core.allocator import Allocator, fixes
from ipamgc.core.allocator.requests import NamedPools, ParsedRequest, parse_request
from ipamgc.core.model import Pool, Request
from ipamgc.core.times import format_duration
from ipamgc.core.words import counted, listed, named

_OTHER_OWNERS = {
    "tunnel": ("node", "Restart calico-node, so that its tunnel takes a new address, on"),
    "load-balancer": ("Service", "Give a new load-balancer address to"),
    "vm": ("VM", "A VM keeps its address through restarts. Delete and create again"),
}


class Step(NamedTuple):
    text: str
    commands: tuple[str, ...] = ()


def _step(text: str, *commands: str) -> Step:
    return Step(text, tuple(filter(None, commands)))


class Plan:
    """`pool` is None for a range that is not exactly one pool."""

    def __init__(self, inquiry: Inquiry, span: Span, pool: Pool | None, remains: Remains) -> None:
        self._inquiry, self._span, self._pool, self._remains = inquiry, span, pool, remains
        self._pods = list(filter(None, map(inquiry.cache.pod, remains.names("pod"))))
        # The enabled pools that new addresses in the range could come from.
        unreserved = [span] if pool else gaps(span, inquiry.cache.reserved())
        self.still_open = [
            p.name
            for p in ([pool] if pool else inquiry.allocator.pools.enabled[span.family])
            if inquiry.allocator.is_enabled(p) and p.span and any(map(p.span.overlaps, unreserved))
        ]

    def steps(self) -> Iterator[Step]:
        pool = self._pool
        yield from self._change_requests()
        if pool and (lacks := list(self._lacks(pool))):
            yield Step(f"Give pods somewhere else to go. Without this pool, {'; '.join(lacks)}.")
        if pool and self.still_open:
            text = "Disable the pool, so that no new address comes from it."
            yield _step(text, fixes.disable_pool(pool.name))
        elif self.still_open:
            pools = named("pool", self.still_open)
            yield Step(
                f"Cover the range with an IPReservation, or disable {pools}. "
                "Until then a restarted pod may land in it again."
            )
        yield from self._move_holders()
        yield from self._free_leaks()
        if pool:
            yield _step("Delete the pool.", fixes.delete_pool(pool.name))

    def _change_requests(self) -> Iterator[Step]:
        if namespaces := sorted(self._namespaces_naming_it()):
            yield Step(f"Take it out of the pool annotation of {named('namespace', namespaces)}.")
        if choosy := [pod.name for pod in self._pods if pod.names_pools]:
            yield Step(
                f"See that the annotations of {named('pod', choosy)}, which choose a pool or an "
                "address, no longer point here. Change them in the pod template."
            )

    def _namespaces_naming_it(self) -> Iterator[str]:
        allocator, family = self._inquiry.allocator, self._span.family
        for namespace in self._inquiry.cache.namespaces() or ():
            wish = parse_request(Request(), namespace.request, allocator.features)
            entries = wish.pools[family].entries if isinstance(wish, ParsedRequest) else ()
            if [self._span] in (allocator.pools.resolve(family, NamedPools((e,))) for e in entries):
                yield namespace.name

    def _lacks(self, pool: Pool) -> Iterator[str]:
        """What would go wrong if the pool were disabled and its pods restarted."""
        inquiry, cache = self._inquiry, self._inquiry.cache
        cache.pool_table.put(replace(pool, disabled=True))
        after = Allocator(cache, inquiry.now)
        cache.pool_table.put(pool)
        starved = sorted(
            node.name
            for node in cache.node_table.records.values()
            if after.for_node(node).reason and not inquiry.allocator.for_node(node).reason
        )
        if starved:
            yield f"no pod could start on {named('node', starved)}"
        # Pods of one namespace on one node get one answer.
        plain = [pod for pod in self._pods if not pod.names_pools]
        alike = {(pod.namespace, pod.node): pod for pod in plain}
        answers = {key: after.for_pod(pod) for key, pod in alike.items()}
        refusals = Counter(a.detail for p in plain if (a := answers[p.namespace, p.node]).reason)
        others = after.pools.for_pods[self._span.family]
        free = sum(
            u.free for u in inquiry.snapshot.surveyor.uses if u.pool and u.pool.name in others
        )
        if refusals:
            commonest = refusals.most_common(1)[0][0]
            yield f"{refusals.total():,} of its pods would get no new address ({commonest})"
        elif free < len(self._pods):
            room, pods = counted(free, "free address"), counted(len(self._pods), "pod")
            yield f"the other pools have only {room} for its {pods}"

    def _move_holders(self) -> Iterator[Step]:
        remains, by_namespace = self._remains, defaultdict(list)
        for pod in self._pods:
            by_namespace[pod.namespace].append(pod.name.partition("/")[2])
        if self._pods:
            yield Step(
                f"Restart {counted(len(self._pods), 'pod')}, waiting for each batch to come back. "
                "A pod that no Deployment or the like owns must be created again by hand.",
                tuple(c for entry in by_namespace.items() for c in fixes.delete_pods(*entry)),
            )
        for owner, (noun, text) in _OTHER_OWNERS.items():
            if names := remains.names(owner):
                yield Step(f"{text} {named(noun, names)}.")
        if addresses := [holder["ip"] for holder in remains.of("unknown")]:
            yield Step(f"Find out what uses {listed(addresses)}: ipamgc cannot tell.")
        if invalid := remains.invalid_blocks:
            yield Step(f"Look by hand at invalid {named('block', invalid)}.")

    def _free_leaks(self) -> Iterator[Step]:
        if leaks := self._remains.of("leaked"):
            policy = self._inquiry.spec.policy(cooldown=0)
            floor = max(map(policy.floor, self._inquiry.findings))
            each = [word for leak in leaks for word in ("--ip", leak["ip"])]
            which = [f"--pool={self._pool.name}"] if self._pool else each
            grace = ["--grace", format_duration(floor)] if floor else []
            command = shlex.join(["ipamgc", "release", *which, *grace])
            yield _step(f"Free {counted(len(leaks), 'leaked address')}.", command)

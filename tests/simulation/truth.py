"""Which addresses are really on interfaces, and the promises checked against that at each write."""

import asyncio
import hashlib
import ipaddress
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from ipamgc.core.addresses import format_address
from ipamgc.core.model import ObjectKind
from ipamgc.core.times import parse_duration
from ipamgc.timing import monotonic
from tests.simulation.cni import bookings_of

POD, NODE, BLOCK = ObjectKind.POD, ObjectKind.NODE, ObjectKind.BLOCK
# docs/safety.md: a proof lasts 10 s, the reads may take 60, and the write leaves within 10 more.
PROOF_LIFE, OLDEST_KNOWLEDGE = 10, 80
# How long a process may go on by a configuration that has been replaced.
CONFIG_LAG = 30
# A watch that stalls or relists can miss all of a life that is shorter than this.
UNSEEN_LIFE = 300


class Violation(Exception):
    pass


@dataclass(eq=False)
class Sandbox:
    key: str
    uid: str
    ip: str
    container_id: str
    began: float
    # By its node's clock.
    booked_at: float
    # When it ended, or its Pod went, whichever was first.
    abandoned: float = math.inf


class Truth:
    def __init__(self, cluster):
        self._cluster = cluster
        self.counts, self.trace = Counter(), hashlib.sha256()
        self.failed = asyncio.get_running_loop().create_future()
        self.live = defaultdict(list)
        # (address, pod or node) for all that ever had it.
        self.held = set()
        self.configs = []
        self.by_handle, self._claimed_since, self._tasks = {}, {}, set()
        self._bookings = {}
        self._node_changes = defaultdict(list)
        self._stories = defaultdict(lambda: deque(maxlen=30))
        self._news = deque(maxlen=30)
        cluster.watchers[POD].append(self._pod_changed)
        cluster.watchers[BLOCK].append(self._block_changed)
        cluster.watchers[NODE].append(lambda name, old, new: self._node_changed(name, new))

    def spawn(self, work, context=None):
        def ended(task):
            self._tasks.discard(task)
            if not task.cancelled() and task.exception() and not self.failed.done():
                self.failed.set_exception(task.exception())

        task = asyncio.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def tell(self, text, ip=None):
        (self._stories[ip] if ip else self._news).append((monotonic(), text))

    def fail(self, text, ip=None):
        story = sorted([*self._stories[ip], *self._news], key=lambda line: line[0])
        lines = [f"{at:9.2f}s {line}" for at, line in story]
        if not self.failed.done():
            self.failed.set_exception(Violation("\n".join([*lines, f"{monotonic():9.2f}s {text}"])))

    def sandbox_began(self, worker, ip, container_id, machine, booked_at):
        sandbox = Sandbox(worker.key, worker.uid, ip, container_id, monotonic(), booked_at)
        self.live[ip].append(sandbox)
        self.held.add((ip, worker.key))
        self.by_handle[f"k8s-pod-network.{container_id}"] = sandbox
        self.tell(f"{worker.key} has it in sandbox {container_id[:8]} on {machine.name}", ip)
        return sandbox

    def sandbox_ended(self, sandbox):
        self.live[sandbox.ip].remove(sandbox)
        sandbox.abandoned = min(sandbox.abandoned, monotonic())
        self.tell(f"sandbox {sandbox.container_id[:8]} of {sandbox.key} ends", sandbox.ip)

    def _pod_changed(self, key, old, new):
        before, after = ({*item.record.claims} if item else set() for item in (old, new))
        for address in before ^ after:
            ip = format_address(address)
            self._claimed_since[ip, key] = monotonic() if address in after else math.inf
            self.tell(f"Pod {key} {'claims' if address in after else 'no longer claims'} it", ip)
            for sandbox in self.live[ip] if address in before else ():
                if sandbox.key == key:
                    sandbox.abandoned = min(sandbox.abandoned, monotonic())

    def _node_changed(self, name, new):
        self._node_changes[name].append((monotonic(), bool(new)))

    def _block_changed(self, name, old, new):
        self.trace.update(f"{monotonic()!r} {name}".encode())
        before, after = self._bookings.get(name, {}), bookings_of(new)
        self._bookings[name] = after
        for ip in before.keys() | after.keys():
            if before.get(ip) is not (now := after.get(ip)):
                self.tell(now or "free", ip)

    def check_write(self, process, sent, kind, old, new):
        """`sent` is what the process had been shown when the write left it."""
        self.counts[f"writes to {kind}"] += 1
        self.trace.update(f"{monotonic()!r} {process.name} {kind}".encode())
        specs = process.specs_in_force(sent.at - CONFIG_LAG)
        if not sent.may_lead:
            self.fail(f"{process.name} wrote {kind} while another held the Lease")
        if not (specs := [spec for spec in specs if not spec.dry_run]):
            self.fail(f"{process.name} wrote {kind} in dry-run")
        elif kind is BLOCK:
            before, after = bookings_of(old), bookings_of(new)
            for ip in sorted(before.keys() | after.keys()):
                if before.get(ip) != after.get(ip):
                    self.tell(f"that was written by {process.name}, sent at {sent.at:.2f}s", ip)
                    for booking in filter(None, (before.get(ip), after.get(ip))):
                        self._check_scope(process, specs, ip, booking)
                    if ip in after:
                        self._check_booking(process, specs, ip, after[ip])
                    else:
                        self._check_release(process, sent, specs, ip, before[ip])

    def _check_scope(self, process, specs, ip, booking):
        namespace, address = booking["secondary"].get("namespace"), ipaddress.ip_address(ip)
        if not any(
            namespace not in spec.keep.namespaces
            and (not spec.namespaces or namespace in spec.namespaces)
            and not any(address in ipaddress.ip_network(cidr) for cidr in spec.keep.cidrs)
            for spec in specs
        ):
            self.fail(f"{process.name} wrote {ip}, which is out of scope", ip)

    def _check_booking(self, process, specs, ip, booking):
        self.counts["addresses booked"] += 1
        if (ip, owner_of(booking)) not in self.held:
            self.fail(f"{process.name} booked {ip} to {owner_of(booking)}, which never had it", ip)
        known = self.by_handle.get(booking["handle_id"])
        if known and known.key != owner_of(booking):
            self.fail(f"{process.name} tied {ip} to the handle of {known.key}", ip)
        if not any(spec.repair.enabled for spec in specs):
            self.fail(f"{process.name} booked {ip} with repair off", ip)

    def _check_release(self, process, sent, specs, ip, booking):
        self.counts["addresses freed"] += 1
        booked = self.by_handle.get(booking["handle_id"])
        for sandbox in self.live[ip]:
            if limit := self._limit_that_covers(sandbox, sandbox is booked, booking, sent):
                self.counts[f"freed in use, within the limit: {limit}"] += 1
            else:
                self.fail(f"{process.name} freed {ip}, which {sandbox.key} is using", ip)
        node = booking["secondary"]["node"]
        if "pod" not in booking["secondary"]:
            if self._node_states(node, sent.at - OLDEST_KNOWLEDGE) == {True}:
                self.fail(f"{process.name} freed {ip}, the tunnel of a Node that exists", ip)
        elif booked and booked.ip == ip:
            unseen = booked.abandoned - booked.began < UNSEEN_LIFE or booked.abandoned == math.inf
            since = booked.began if unseen else booked.abandoned
            wait = min(
                parse_duration(spec.leak_grace_period if exists else spec.deleted_node_grace_period)
                for exists in self._node_states(node, sent.at - OLDEST_KNOWLEDGE)
                for spec in specs
            )
            if sent.at < since + wait - 0.1:
                self.fail(f"{process.name} freed {ip} before its grace of {wait:g}s was over", ip)

    def _limit_that_covers(self, sandbox, is_booked, booking, sent):
        """Which documented limit of the promise this is, if it is one."""
        pod = self._cluster.read(POD, sandbox.key)
        if not pod or pod.uid != sandbox.uid or pod.record.finished:
            return "the container outlived its Pod"
        # This sandbox began after the pod said that it had none, whatever the node's clock says.
        if (
            is_booked
            and (pod.record.sandbox_lost_at or 0) > sandbox.booked_at
            and not sent.restored
        ):
            return "the node's clock stepped back"
        claimed = self._claimed_since.get((sandbox.ip, sandbox.key), math.inf)
        if claimed == math.inf:
            # Only a Pod's own booking can speak for it before it claims the address.
            return "" if is_booked and not sent.restored else "no Pod claimed it"
        by_name = sandbox.key == owner_of(booking)
        seen_at = sent.pods_read.get(sandbox.key if by_name else None, -math.inf)
        recent = seen_at > sent.at - OLDEST_KNOWLEDGE or (sent.polls and not by_name)
        if not recent:
            seen_at = math.inf if by_name else sent.at - PROOF_LIFE
        unforeseeable = claimed >= seen_at and (not is_booked or sent.restored)
        return "it was claimed after the last look" if unforeseeable else ""

    def _node_states(self, name, since):
        changes = self._node_changes[name]
        earlier = [exists for at, exists in changes if at <= since][-1:] or [False]
        return {*earlier, *(exists for at, exists in changes if at > since)}


def owner_of(booking):
    named = booking["secondary"]
    return f"{named['namespace']}/{named['pod']}" if "pod" in named else named["node"]

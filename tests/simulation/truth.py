"""Which addresses can still carry traffic, and the promises checked against that at each write."""

import asyncio
import hashlib
import ipaddress
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from ipamgc.core.model import ObjectKind
from ipamgc.core.times import parse_duration
from ipamgc.timing import monotonic
from tests.lab.world import ANNOTATION
from tests.simulation.cni import bookings_of

POD, NODE, BLOCK = ObjectKind.POD, ObjectKind.NODE, ObjectKind.BLOCK
# docs/safety.md: a proof lasts 10 s, the reads may take 60, and the write leaves within 10 more.
PROOF_LIFE, OLDEST_KNOWLEDGE = 10, 80
# How long a process may go on by a configuration that has been replaced.
CONFIG_LAG = 30
# A watch that stalls or relists can miss all of a life that is shorter than this.
UNSEEN_LIFE = 300
FENCES = ("node.kubernetes.io/out-of-service", "node.cloudprovider.kubernetes.io/shutdown")
# The limits of the promise.
DECLARED_DEAD = "its node was declared dead"
TAKEN_UNSEEN = "a pod made after the last look took it without IPAM"
# In these three, no object in the cluster ties the address to the container or to its node.
FORCED_UNSEEN = "it bypassed IPAM, and its Pod came and went with no note of it"
BOOKED_AGAIN = "its booking was lost, Calico booked the address to another, and its Pod has gone"
BOOKING_LOST = "its booking was lost, and its Pod did not name it"


class Violation(Exception):
    pass


@dataclass(eq=False)
class Sandbox:
    key: str
    uid: str
    ip: str
    container_id: str
    machine: object
    began: float
    # When it ended, or its Pod no longer named its address, whichever was first.
    abandoned: float = math.inf
    # When its Pod went or finished.
    orphaned: float = math.inf
    ended: bool = False
    without_ipam: bool = False

    @property
    def carries_traffic(self):
        """A container that outlives its Pod does, until Felix on its node hears of that."""
        return not self.ended and not self.machine.felix_has_heard(self.orphaned)


class NodeState(NamedTuple):
    exists: bool = False
    declared_dead: bool = True


class Naming(NamedTuple):
    """The addresses that a Pod names, read apart from the product's decoder."""

    reported: str = ""
    annotated: str = ""
    without_ipam: str = ""

    @classmethod
    def of(cls, pod):
        if _is_over(pod):
            return cls()
        annotations = pod.body["metadata"]["annotations"]
        return cls(
            pod.body["status"].get("podIP", ""),
            annotations.get(f"{ANNOTATION}podIP", "").removesuffix("/32"),
            annotations.get(f"{ANNOTATION}ipAddrsNoIpam", "").strip('["]'),
        )


def _is_over(pod):
    return pod is None or pod.body["status"]["phase"] in ("Succeeded", "Failed")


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
        self._bookings, self._booked_at, self._sandbox_of = {}, {}, {}
        # By address, the pods that ask for it without IPAM, and since when.
        self._asking = defaultdict(dict)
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

    def sandbox_began(self, worker, ip, container_id, machine):
        sandbox = Sandbox(worker.key, worker.uid, ip, container_id, machine, monotonic())
        pod = self._cluster.read(POD, worker.key)
        if _is_over(pod) or pod.uid != worker.uid:
            sandbox.orphaned = -math.inf  # Felix never has an endpoint for it.
        sandbox.without_ipam = worker.key in self._asking[ip]
        self._sandbox_of[worker.uid] = sandbox
        self.live[ip].append(sandbox)
        self.held.add((ip, worker.key))
        self.by_handle[f"k8s-pod-network.{container_id}"] = sandbox
        self.tell(f"{worker.key} has it in sandbox {container_id[:8]} on {machine.name}", ip)
        return sandbox

    def sandbox_ended(self, sandbox):
        if sandbox.ended:
            return
        sandbox.ended = True
        self.live[sandbox.ip].remove(sandbox)
        sandbox.abandoned = min(sandbox.abandoned, monotonic())
        self.tell(f"sandbox {sandbox.container_id[:8]} of {sandbox.key} ends", sandbox.ip)

    def _pod_changed(self, key, old, new):
        now, before, after = monotonic(), Naming.of(old), Naming.of(new)
        for ip in sorted(({*before} ^ {*after}) - {""}):
            self._claimed_since[ip, key] = now if ip in after else math.inf
            self.tell(f"Pod {key} {'claims' if ip in after else 'no longer claims'} it", ip)
            for sandbox in self.live[ip] if ip in before else ():
                if sandbox.key == key:
                    sandbox.abandoned = min(sandbox.abandoned, now)
        if before.without_ipam != after.without_ipam:
            self._asking[before.without_ipam].pop(key, None)
            self._asking[after.without_ipam][key] = now
        # A restore can bring a Pod back, or put another in its place.
        living = None if _is_over(new) else new.uid
        if old and old.uid != living and (sandbox := self._sandbox_of.get(old.uid)):
            sandbox.orphaned = min(sandbox.orphaned, now)
        if sandbox := self._sandbox_of.get(living):
            sandbox.orphaned = math.inf

    def _node_changed(self, name, new):
        state = NodeState()
        if new:
            taints = new.body.get("spec", {}).get("taints", ())
            ready = new.body["status"]["conditions"][0]["status"] == "True"
            state = NodeState(True, not ready and any(taint["key"] in FENCES for taint in taints))
        self._node_changes[name].append((monotonic(), state))

    def is_declared_dead(self, node):
        return self._node_changes[node][-1][1].declared_dead

    def _block_changed(self, name, old, new):
        self.trace.update(f"{monotonic()!r} {name}".encode())
        before, after = self._bookings.get(name, {}), bookings_of(new)
        self._bookings[name] = after
        for ip in before.keys() | after.keys():
            if before.get(ip) is not (now := after.get(ip)):
                self.tell(now or "free", ip)
                self._booked_at.update({ip: monotonic()} if now else {})

    def check_write(self, process, sent, kind, old, new):
        """`sent` is what the process had been shown when the write left it."""
        self.counts[f"writes to {kind}"] += 1
        self.trace.update(f"{monotonic()!r} {process.name} {kind}".encode())
        specs = process.specs_in_force(sent.at - CONFIG_LAG)
        if not sent.may_lead:
            self.fail(f"{process.name} wrote {kind} while another held the Lease")
        if not (specs := [spec for spec in specs if not spec.dry_run]):
            self.fail(f"{process.name} wrote {kind} in dry-run")
        elif kind is POD:
            self._check_blanking(process, old)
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

    def _check_blanking(self, process, pod):
        sandbox, annotations = self._sandbox_of.get(pod.uid), pod.body["metadata"]["annotations"]
        named = sandbox and sandbox.container_id == annotations.get(f"{ANNOTATION}containerID")
        if named and sandbox.carries_traffic:
            self.fail(
                f"{process.name} blanked {sandbox.ip}, which {sandbox.key} is using", sandbox.ip
            )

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
        self._check_traffic(process, sent, ip, booking)
        if booked and booked.ip == ip:
            self._check_annotation(process, sent, booked)
        node = booking["secondary"]["node"]
        if "pod" not in booking["secondary"]:
            if all(state.exists for state in self._node_states(node, sent.at - OLDEST_KNOWLEDGE)):
                self.fail(f"{process.name} freed {ip}, the tunnel of a Node that exists", ip)
        elif booked and booked.ip == ip:
            unseen = booked.abandoned - booked.began < UNSEEN_LIFE or booked.abandoned == math.inf
            # A Pod that never named the address gave it up when it went.
            left = min(booked.abandoned, max(booked.orphaned, booked.began))
            since = booked.began if unseen else left
            wait = min(
                parse_duration(spec.leak_grace_period if exists else spec.deleted_node_grace_period)
                for exists, _ in self._node_states(node, sent.at - OLDEST_KNOWLEDGE)
                for spec in specs
            )
            if sent.at < since + wait - 0.1:
                self.fail(f"{process.name} freed {ip} before its grace of {wait:g}s was over", ip)

    def _check_traffic(self, process, sent, ip, booking):
        for key, since in self._asking[ip].items():
            if since < _last_look(sent, key, booking):
                self.fail(f"{process.name} freed {ip}, which {key} had asked for", ip)
        for sandbox in self.live[ip]:
            if not sandbox.carries_traffic:
                self.counts["freed from a container that Felix had cut off"] += 1
            elif limit := self._limit_that_covers(process, sandbox, booking, sent):
                self.counts[f"freed in use, within the limit: {limit}"] += 1
            else:
                self.fail(f"{process.name} freed {ip}, which {sandbox.key} is using", ip)

    def _limit_that_covers(self, process, sandbox, booking, sent):
        if sandbox.orphaned < math.inf:
            states = self._node_states(sandbox.machine.name, sent.at - OLDEST_KNOWLEDGE)
            if any(state.declared_dead for state in states):
                return DECLARED_DEAD
            elsewhere = booking["secondary"]["node"] != sandbox.machine.name
            # With no watch, a pod can come and go between two looks.
            missed = sandbox.without_ipam and not process.watches_pods
            noted = {"ip": sandbox.ip, "node": sandbox.machine.name}
            if not (elsewhere or missed) or noted in sent.status.get("usedElsewhere", ()):
                return ""
            if (sandbox.uid, sandbox.ip) not in process.seen_with_address:
                return FORCED_UNSEEN if sandbox.without_ipam else BOOKED_AGAIN
            return BOOKED_AGAIN if self._booked_at[sandbox.ip] > sandbox.orphaned else ""
        claimed = self._claimed_since.get((sandbox.ip, sandbox.key), math.inf)
        if claimed < _last_look(sent, sandbox.key, booking):
            return ""
        if sandbox.without_ipam:
            return TAKEN_UNSEEN
        return "" if booking["handle_id"].endswith(sandbox.container_id) else BOOKING_LOST

    def _check_annotation(self, process, sent, sandbox):
        """Else the policies that admit the waiting pod would admit the address's next holder."""
        ip, key, pod = sandbox.ip, sandbox.key, self._cluster.read(POD, sandbox.key)
        stale = pod and pod.uid == sandbox.uid and Naming.of(pod).annotated == ip
        if stale and self._claimed_since[ip, key] < sent.pods_read.get(key, math.inf):
            self.fail(f"{process.name} freed {ip}, with which {key} is still annotated", ip)

    def _node_states(self, name, since):
        changes = self._node_changes[name]
        earlier = [state for at, state in changes if at <= since][-1:] or [NodeState()]
        return {*earlier, *(state for at, state in changes if at > since)}


def _last_look(sent, key, booking):
    """When the process last saw whether this pod claims the address, or ought to have."""
    by_name = key == owner_of(booking)
    seen_at = sent.pods_read.get(key if by_name else None, -math.inf)
    if seen_at > sent.at - OLDEST_KNOWLEDGE or (sent.polls and not by_name):
        return seen_at
    return math.inf if by_name else sent.at - PROOF_LIFE


def owner_of(booking):
    named = booking["secondary"]
    return f"{named['namespace']}/{named['pod']}" if "pod" in named else named["node"]

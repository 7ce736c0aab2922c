"""A machine: its kubelet, which writes what a real one does, its Lease, Felix and its tunnel."""

import asyncio
import math
from contextlib import suppress
from datetime import UTC, datetime

from ipamgc.core.model import Heartbeat, ObjectKind
from ipamgc.core.times import format_rfc3339
from ipamgc.timing import monotonic
from tests.lab import world
from tests.lab.kubelet import Kubelet
from tests.simulation.cluster import BLANK, LEASE_SECONDS
from tests.simulation.cni import Cni, CniError
from tests.simulation.loop import EPOCH

TUNNEL = "projectcalico.org/IPv4VXLANTunnelAddr"
NO_IPAM = world.ANNOTATION + "ipAddrsNoIpam"
# The longest that Felix takes to hear of a change: when connected, and after a partition.
FELIX_SECONDS, FELIX_RECONNECT_SECONDS = 3, 10


class Machine:
    def __init__(self, name, cluster, cidrs, weather, truth):
        self.name, self.cluster, self.weather, self.truth = name, cluster, weather, truth
        self.chance = weather.dice(name)
        self.cni = Cni(self, cidrs)
        self.kubelet = Kubelet(cluster, None, self.clock)
        self.clock_error = self.chance.choice([0, 0, 0, 1]) * self.chance.uniform(-900, 900)
        self.overloaded = self.slow_registry = False
        self.connected, self.kubelet_runs = True, True
        # The kubelet is acting on the Pods as they are now.
        self.awake = asyncio.Event()
        self.awake.set()
        self.workers = {}
        self.tunnel = None
        # It meets one outage at a time.
        self.in_outage = False
        # Between the deletion of its Node and its return.
        self.retired = False
        self._registering = asyncio.Lock()
        # From each cut until Felix had caught up.
        self._felix_gaps = []
        self._lease, self._renew_at = None, 0.0
        cluster.leases[name] = self.lease

    def clock(self):
        return EPOCH + monotonic() + self.clock_error

    def set_clock(self, error):
        self.lease()
        self.clock_error = error

    def lease(self):
        """Brought up to date when it is read, and before anything that it rests on changes."""
        now, period = monotonic(), LEASE_SECONDS / 4
        if self.connected and self.kubelet_runs and self._renew_at <= now:
            last = now - (now - self._renew_at) % period
            self._lease = Heartbeat(EPOCH + last + self.clock_error, LEASE_SECONDS)
            self._renew_at = last + period
        return self._lease

    def restore_lease(self, earlier):
        self.lease()
        self._lease = earlier

    def stop_kubelet(self):
        self.lease()
        self.kubelet_runs = False
        self.awake.clear()

    def cut_off(self):
        """Its containers go on running, and Felix keeps what it last heard."""
        self.lease()
        self.connected = False
        self.awake.clear()
        self._felix_gaps.append((monotonic(), math.inf))

    def power_off(self):
        for worker in self.workers.values():
            if worker.sandbox:
                self.truth.sandbox_ended(worker.sandbox)
        self.lose_sandboxes()

    def come_back(self):
        """The Lease and Felix return each in its own time. The kubelet's pods wait for `awake`."""
        if not self.connected:
            caught_up = monotonic() + self.chance.uniform(0, FELIX_RECONNECT_SECONDS)
            self._felix_gaps[-1] = self._felix_gaps[-1][0], caught_up
        self.connected = self.kubelet_runs = True
        self._renew_at = monotonic() + self.chance.uniform(0, 7)

    def felix_has_heard(self, happened):
        heard = happened + FELIX_SECONDS
        for cut, caught_up in self._felix_gaps:
            if cut < heard and happened < caught_up:
                heard = caught_up
        return heard <= monotonic()

    @property
    def node(self):
        return self.cluster.read(ObjectKind.NODE, self.name)

    def set_ready(self, status, clock):
        if self.node:
            ready = {"type": "Ready", "status": status, "lastTransitionTime": format_rfc3339(clock)}
            self.cluster.patch("Node", self.name, {"status": {"conditions": [ready]}})

    def notice(self, key, item):
        if item.uid not in self.workers:
            self.workers[item.uid] = worker = PodWorker(self, key, item.uid)
            self.truth.spawn(worker.run())
        self.workers[item.uid].wake.set()

    async def register(self):
        """As the kubelet and calico-node do when they start."""
        async with self._registering:
            handle = f"vxlan-tunnel-addr-{self.name}"
            while not self.retired:
                node = self.node or self.cluster.put(
                    ObjectKind.NODE, world.node(self.name, ready=True)
                )
                if ip := node.body["metadata"]["annotations"].get(TUNNEL):
                    self.tunnel = ip
                    self.truth.held.add((ip, self.name))
                    return
                self.tunnel = None
                try:
                    await self.cni.delete(handle)
                    ip = await self.cni.add(
                        handle, {"node": self.name, "type": "vxlanTunnelAddress"}
                    )
                except CniError:
                    await asyncio.sleep(20)
                    continue
                self.truth.held.add((ip, self.name))
                if self.node:
                    self.cluster.patch(
                        "Node", self.name, {"metadata": {"annotations": {TUNNEL: ip}}}
                    )

    def lose_sandboxes(self):
        for worker in self.workers.values():
            worker.order("lose")


class PodWorker:
    """Brings one pod's sandbox in line with its Pod object, whenever either changes."""

    def __init__(self, machine, key, uid):
        self._machine, self._truth, self._kubelet = machine, machine.truth, machine.kubelet
        self._chance, self._pods = machine.chance, machine.cluster.items[ObjectKind.POD]
        self.key, self.uid, self.sandbox = key, uid, None
        self.wake, self._order, self._adds_fail_until = asyncio.Event(), None, -math.inf

    def order(self, what):
        """Something befalls the sandbox: "lose", "die" or "finish"."""
        self._order = what
        self.wake.set()

    @property
    def _pod(self):
        item = self._pods.get(self.key)
        return item if item and item.uid == self.uid else None

    @property
    def _wanted(self):
        pod = self._pod
        return pod and not pod.record.terminating and not pod.record.finished

    async def run(self):
        cluster = self._machine.cluster
        while self._pod or self.sandbox:
            await self._machine.awake.wait()
            self.wake.clear()
            order, self._order = self._order, None
            if self.sandbox and (order or not self._wanted):
                await self._end_sandbox(order)
            elif self._wanted and not self.sandbox:
                await self._start_sandbox()
            elif self._wanted and not self._is_reported():
                self._kubelet.report_running(self.key, self.sandbox.ip)
            elif self._pod and self._pod.record.terminating:
                cluster.set(ObjectKind.POD, self.key, None)
            elif self._pod:
                await self.wake.wait()
                await asyncio.sleep(self._chance.uniform(0, 3))
        del self._machine.workers[self.uid]

    def _is_reported(self):
        pod = self._pod
        return pod.body["status"].get("podIP") == self.sandbox.ip and not pod.record.sandbox_down

    def _annotate(self, annotations):
        if self._pod and self._machine.connected:
            patch = {"metadata": {"annotations": annotations}}
            self._machine.cluster.patch("Pod", self.key, patch, "status")

    async def _pause(self, seconds):
        """Cut short if the pod is no longer wanted, or something befalls its sandbox."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._wanted and not self._order:
                    self.wake.clear()
                    await self.wake.wait()

    async def _start_sandbox(self):
        machine, chance = self._machine, self._chance
        self._kubelet.report_down(self.key)
        if chance.happens("slow volume"):
            await self._pause(chance.uniform(10, 90))
        if not self._wanted or not machine.awake.is_set():
            return
        container_id = f"{chance.getrandbits(256):064x}"
        try:
            ip = await self._add(container_id)
            self.sandbox = self._truth.sandbox_began(self, ip, container_id, machine)
            if chance.happens("slow ADD") or (machine.overloaded and chance.random() < 0.8):
                await asyncio.sleep(chance.uniform(5, 70))
            if not machine.connected or self.sandbox.ended:
                raise CniError("it cannot annotate the pod")
        except CniError:
            if self.sandbox:
                self._truth.sandbox_ended(self.sandbox)
                self.sandbox = None
            await self._delete(container_id)
            await self._pause(chance.uniform(10, 60))
            return
        self._annotate(world.cni_annotations([ip], container_id))
        slow_pull = chance.happens("slow pull") or machine.slow_registry
        await self._pause(chance.uniform(60, 1500) if slow_pull else chance.uniform(0, 10))

    async def _add(self, container_id):
        if monotonic() < self._adds_fail_until:
            raise CniError("it fails before IPAM")
        if fixed := self._pod.body["metadata"]["annotations"].get(NO_IPAM):
            return fixed.strip('["]')
        namespace, name = self.key.split("/")
        stamp = datetime.fromtimestamp(self._machine.clock(), UTC)
        secondary = {
            "namespace": namespace,
            "node": self._machine.name,
            "pod": name,
            "timestamp": stamp.strftime("%Y-%m-%d %H:%M:%S.%f +0000 UTC"),
        }
        return await self._machine.cni.add(f"k8s-pod-network.{container_id}", secondary)

    async def _delete(self, container_id):
        if self._chance.happens("dropped DEL"):
            self._truth.counts["dropped deletes"] += 1
            return
        pod = self._pod
        if pod and pod.record.sandbox in ("", container_id):
            self._annotate(BLANK)
        with suppress(CniError):
            await self._machine.cni.delete(f"k8s-pod-network.{container_id}")

    async def _end_sandbox(self, order):
        chance, sandbox = self._chance, self.sandbox
        if not order and chance.happens("slow teardown"):
            await asyncio.sleep(chance.uniform(30, 1500))
        self.sandbox = None
        self._truth.sandbox_ended(sandbox)
        if order == "lose":
            if self._wanted:
                self._kubelet.lose_sandbox(self.key)
                if chance.happens("failing ADDs"):
                    self._adds_fail_until = monotonic() + chance.uniform(200, 1500)
                await asyncio.sleep(chance.uniform(0, 5))
            return
        if order == "die" and self._wanted:
            self._kubelet.report_down(self.key)
        await self._delete(sandbox.container_id)
        await self._machine.awake.wait()
        if order == "finish" and self._wanted:
            self._kubelet.finish(self.key, None, None, leak=True)

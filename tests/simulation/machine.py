"""A machine: its kubelet, which writes what a real one does, and its tunnel."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from ipamgc.core.model import ObjectKind
from ipamgc.timing import monotonic
from tests.lab import world
from tests.lab.kubelet import Kubelet
from tests.simulation.cni import Cni, CniError
from tests.simulation.loop import EPOCH

TUNNEL = "projectcalico.org/IPv4VXLANTunnelAddr"
NO_IPAM = world.ANNOTATION + "ipAddrsNoIpam"
_BLANK = {world.ANNOTATION + "podIP": "", world.ANNOTATION + "podIPs": ""}


class Machine:
    def __init__(self, name, cluster, cidrs, weather, truth):
        self.name, self.cluster, self.weather, self.truth = name, cluster, weather, truth
        self.cni = Cni(name, cluster, cidrs, weather)
        self.kubelet = Kubelet(cluster, None, self.clock)
        self.clock_error, self.overloaded = 0.0, False
        self.awake = asyncio.Event()
        self.awake.set()
        self.workers = {}
        self.tunnel = None
        # Between the deletion of its Node and its return, nothing is scheduled here.
        self.retired = False
        self._registering = asyncio.Lock()

    def clock(self):
        return EPOCH + monotonic() + self.clock_error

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
                if not (node := self.cluster.read(ObjectKind.NODE, self.name)):
                    node = self.cluster.put(ObjectKind.NODE, world.node(self.name, ready=True))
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
                if self.cluster.read(ObjectKind.NODE, self.name):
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
        self._weather, self._chance = machine.weather, machine.weather.chance
        self.key, self.uid, self.sandbox = key, uid, None
        self.wake, self._order, self._lost = asyncio.Event(), None, False

    def order(self, what):
        """Something befalls the sandbox: "lose", "die" or "finish"."""
        self._order = what
        self.wake.set()

    @property
    def _pod(self):
        item = self._machine.cluster.read(ObjectKind.POD, self.key)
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
        if self._pod:
            self._machine.cluster.patch("Pod", self.key, {"metadata": {"annotations": annotations}})

    async def _pause(self, seconds):
        """Cut short if the pod is no longer wanted, or something befalls its sandbox."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._wanted and not self._order:
                    self.wake.clear()
                    await self.wake.wait()

    async def _start_sandbox(self):
        weather, chance = self._weather, self._chance
        self._kubelet.report_down(self.key)
        if weather.happens(0.03):
            await self._pause(chance.uniform(10, 90))  # For a volume.
        if not self._wanted:
            return
        container_id, began = f"{chance.getrandbits(256):064x}", self._machine.clock()
        try:
            ip = await self._add(container_id)
        except CniError:
            await self._delete(container_id)
            await self._pause(chance.uniform(10, 60))
            return
        self.sandbox = self._truth.sandbox_began(self, ip, container_id, self._machine, began)
        if weather.happens(0.8 if self._machine.overloaded else 0.02):
            await asyncio.sleep(chance.uniform(5, 70))  # The rest of a slow ADD.
        self._annotate(world.cni_annotations([ip], container_id))
        slow_pull = weather.happens(0.01)
        await self._pause(chance.uniform(60, 1500) if slow_pull else chance.uniform(0, 10))

    async def _add(self, container_id):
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
        if self._weather.happens(0.025):
            self._truth.counts["dropped deletes"] += 1
            return
        pod = self._pod
        if pod and pod.record.sandbox in ("", container_id):
            self._annotate(_BLANK)
        with suppress(CniError):
            await self._machine.cni.delete(f"k8s-pod-network.{container_id}")

    async def _end_sandbox(self, order):
        sandbox, self.sandbox = self.sandbox, None
        self._truth.sandbox_ended(sandbox)
        if order == "lose":
            if self._wanted:
                self._kubelet.lose_sandbox(self.key)
            return
        if order == "die" and self._wanted:
            self._kubelet.report_down(self.key)
        await self._delete(sandbox.container_id)
        if order == "finish" and self._wanted:
            self._kubelet.finish(self.key, None, None, leak=True)

"""What users do: pods come and go in bursts, under names that return."""

import asyncio

from ipamgc.core.model import ObjectKind
from ipamgc.core.times import format_rfc3339
from ipamgc.timing import monotonic
from tests.lab import world
from tests.simulation.cni import addresses_of
from tests.simulation.loop import EPOCH
from tests.simulation.machine import NO_IPAM

NAMESPACES = ("shop", "batch", "bank")
POD = ObjectKind.POD


class Workload:
    def __init__(self, cluster, machines, cidrs, weather, truth):
        self._cluster, self._machines, self._cidrs = cluster, machines, cidrs
        self._chance, self._truth = weather.dice("users"), truth
        self.pods = cluster.items[POD]
        self._names = [f"{space}/app-{n}" for space in NAMESPACES for n in range(40)]
        cluster.watchers[POD].append(self._tell_kubelets)

    def _tell_kubelets(self, key, old, new):
        if old and (worker := self._machines[old.record.node].workers.get(old.uid)):
            worker.wake.set()
        if new:
            self._machines[new.record.node].notice(key, new)

    def start(self, key=None, node=None, annotations=None):
        key = key or self._chance.choice(self._names)
        ready = {name: m for name, m in self._machines.items() if m.node and m.node.record.ready}
        if key not in self.pods and ready:
            machine = ready.get(node) or self._chance.choice(list(ready.values()))
            self._truth.counts["lifecycles"] += 1
            body = world.pod(key, machine.name, annotations=annotations or self._forgery())
            body["metadata"]["creationTimestamp"] = format_rfc3339(EPOCH + monotonic())
            self._cluster.put(POD, body)

    def squat(self, ip, key=None):
        """A pod takes an address without IPAM, as ipAddrsNoIpam allows."""
        if not self._truth.live[ip]:
            self.start(key, annotations={NO_IPAM: f'["{ip}"]'})

    def _forgery(self):
        """A pod's owner may write Calico's annotations, naming any address and any sandbox."""
        if not (self._chance.happens("forgery") and self.pods):
            return None
        ip = self._chance.choice(addresses_of(self._chance.choice(self._cidrs)))
        victim = self._chance.choice(list(self.pods.values())).record.sandbox
        return world.cni_annotations([ip], self._chance.choice([victim, world.sandbox(ip)]))

    def delete(self, key):
        stamp = format_rfc3339(EPOCH + monotonic())
        self._cluster.patch("Pod", key, {"metadata": {"deletionTimestamp": stamp}})

    def force(self, key):
        self._cluster.set(POD, key, None)

    def _disturb(self, key):
        pod, roll = self.pods[key], self._chance.random()
        worker = self._machines[pod.record.node].workers.get(pod.uid)
        if NO_IPAM in pod.body["metadata"]["annotations"] and self._chance.random() < 0.9:
            return  # It stays long enough to be in the way.
        if roll < 0.12 and worker and not pod.record.finished:
            worker.order(self._chance.choice(["die", "die", "lose", "finish", "finish"]))
        elif roll < 0.3:
            self.force(key)
            # A StatefulSet's pod is back at once, here or on another node.
            self.start(key) if roll < 0.24 else None
        elif not pod.record.terminating:
            self.delete(key)

    async def run(self, lifecycles):
        chance, counts = self._chance, self._truth.counts
        while counts["lifecycles"] < lifecycles:
            size, burst = chance.randint(15, 50), chance.choice([1, 3, 50, 100, 150])
            for _ in range(burst):
                if len(self.pods) > size - 10:
                    # The young end sooner, so some pods outlive every grace period.
                    keys = list(self.pods)
                    self._disturb(keys[-1 - int(len(keys) * chance.random() ** 2.5)])
                if len(self.pods) < size and counts["lifecycles"] < lifecycles:
                    self.start()
                await asyncio.sleep(chance.random() * 0.15)
            await asyncio.sleep(chance.uniform(5, 60))

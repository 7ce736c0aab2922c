"""One seed: a small cluster, its workload and its faults, then calm and a last check."""

import asyncio
import ipaddress
import itertools

from ipamgc.config import parse_spec
from ipamgc.core.model import ObjectKind
from ipamgc.timing import monotonic
from tests.lab.world import World
from tests.simulation import outages, troubles
from tests.simulation.cluster import Cluster
from tests.simulation.cni import all_bookings
from tests.simulation.machine import NO_IPAM, Machine
from tests.simulation.order import disorder
from tests.simulation.processes import Command, Controller, LeaseServer
from tests.simulation.store import NODE_LEASE
from tests.simulation.truth import OLDEST_KNOWLEDGE, Truth, owner_of
from tests.simulation.weather import Weather
from tests.simulation.workload import NAMESPACES, Workload

NODES = 4
# With the default grace periods.
ENFORCING = {"dryRun": False, "repair": {"enabled": True}}
# A leak's grace, then its block's and its handle's, a list of the pods for each, and some slack.
CALM_SECONDS = 4500


class Episode:
    def __init__(self, seed, climate):
        self.climate, self.weather = climate, Weather(seed, climate)
        self.chance = chance = self.weather.dice("faults")
        self.cluster, self.leases = Cluster(), LeaseServer()
        self.truth = Truth(self.cluster)
        # Small, so that freed addresses and blocks are soon handed out again, or run out.
        pool, size = chance.choice([("10.0.0.0/24", 28), ("10.0.0.0/24", 29), ("10.0.0.0/25", 29)])
        cidrs = [str(block) for block in ipaddress.ip_network(pool).subnets(new_prefix=size)]
        start = World(bare=True)
        start.pool("pool", pool, blockSize=size)
        start.node("control", ready=True)
        for name in NAMESPACES:
            start.namespace(name)
        self.cluster.plant(start)
        self.machines = {
            name: Machine(name, self.cluster, cidrs, self.weather, self.truth)
            for name in (f"n{number}" for number in range(NODES))
        }
        self.workload = Workload(self.cluster, self.machines, cidrs, self.weather, self.truth)
        self._pod_source = chance.choice(climate.pod_sources)
        self._replicas = chance.choice(climate.replicas)
        self.controllers, self.commands, self.numbers = {}, [], itertools.count(1)
        self.status = {}
        self.configure()

    def configure(self, **fields):
        raw = {**ENFORCING, "podSource": self._pod_source, **self.climate.config, **fields}
        self.truth.configs.append((monotonic(), raw, parse_spec(raw)))
        self.truth.tell(f"the configuration is now {fields or 'the default'}")

    def meddle(self, process, kind, name):
        """Faults at the worst moment: just as ipamgc has looked."""
        if kind is ObjectKind.BLOCK and name and process.chance.happens("ADD after a read"):
            block = self.cluster.read(kind, name)
            self.workload.start(node=block and block.record.host)
        elif (
            kind is ObjectKind.POD and not name and process.chance.happens("squatter after a list")
        ):
            self.squat_unseen(process)
        elif kind is NODE_LEASE and process.chance.happens("squatter after a Lease"):
            self.squat_unseen(process, node=name, namesakes=False)

    def leaks(self, node=None):
        """When each was abandoned, its address and its pod; the oldest first."""
        truth = self.truth
        return sorted(
            (sandbox.abandoned, ip, sandbox.key)
            for ip, held in all_bookings(self.cluster).items()
            if (sandbox := truth.by_handle.get(held["handle_id"])) and not truth.live[ip]
            if node in (None, held["secondary"]["node"])
        )

    def squat_unseen(self, *processes, node=None, namesakes=True):
        """The pod watch stalls, and pods take the addresses that are about to be freed."""
        for process in processes:
            if feed := process.store.feeds.get(ObjectKind.POD):
                feed.stall(self.chance.uniform(40, 65))
        # A deleted node's youngest leaks are the last to fall due.
        for _, ip, key in self.leaks(node)[-5:] if node else self.leaks()[:3]:
            self.workload.squat(ip, self.chance.choice([key, None]) if namesakes else None)

    async def command(self, verb, **options):
        self.commands.append(command := Command(f"{verb}-{next(self.numbers)}", self, **options))
        await asyncio.wait([command.task])
        self.commands.remove(command)

    async def _supervise(self, replica):
        while True:
            controller = Controller(f"controller-{next(self.numbers)}", self)
            self.controllers[replica] = controller
            await asyncio.wait([controller.task])
            await asyncio.sleep(self.chance.uniform(1, 30))

    def _settle_duplicates(self):
        """As a person would, since no write can. `check` gives this advice for a tunnel too."""
        tunnels = {machine.tunnel for machine in self.machines.values()}
        booked, nodes = all_bookings(self.cluster), self.cluster.items[ObjectKind.NODE]
        tunnels |= {ip for ip, held in booked.items() if owner_of(held) in nodes}
        for key, pod in list(self.workload.pods.items()):
            worker = self.machines[pod.record.node].workers.get(pod.uid)
            ip = worker and worker.sandbox and worker.sandbox.ip
            shared = ip and (ip in tunnels or len(self.truth.live[ip]) > 1)
            if shared or NO_IPAM in pod.body["metadata"]["annotations"]:
                self.workload.delete(key)

    async def _play(self, lifecycles, to_the_end):
        spawn = self.truth.spawn
        for machine in self.machines.values():
            await machine.register()
        for replica in range(self._replicas):
            spawn(self._supervise(replica))
        await asyncio.sleep(OLDEST_KNOWLEDGE)  # So that the first lists excuse nothing.
        making_trouble = spawn(troubles.make(self))
        await self.workload.run(lifecycles)
        await asyncio.sleep(self.climate.tail)
        self.weather.calm = True
        if not to_the_end:
            return
        await making_trouble
        if self.chance.random() < 0.5:
            await outages.lose_for_good(self, self.machines["n0"])
        # As the runbook has a person do after a restore, and for an open breaker.
        self.configure(
            repair={"enabled": True, "trustStatus": True}, limits={"maxSuspectPodsPercent": 100}
        )
        for _ in range(6):
            self._settle_duplicates()
            await asyncio.sleep(300)
        await asyncio.sleep(CALM_SECONDS)
        for text, ip in disorder(self.cluster, self.truth, self.machines.values()):
            self.truth.fail(text, ip)

    async def play(self, lifecycles, *, to_the_end):
        """Raises Violation, or whatever the product raised."""
        playing, failed = self.truth.spawn(self._play(lifecycles, to_the_end)), self.truth.failed
        try:
            await asyncio.wait([playing, failed], return_when=asyncio.FIRST_COMPLETED)
            (failed if failed.done() else playing).result()
        finally:
            self.weather.calm = True
            for process in (*self.controllers.values(), *self.commands):
                process.kill()

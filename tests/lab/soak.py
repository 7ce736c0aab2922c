"""`make soak`: a seeded race of pods, nodes, faults and lost bookings against the controller.

The seed fixes what each node does and the order of faults; the interleaving is the machine's.
"""

import argparse
import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from tests.lab import calico, world
from tests.lab import proxy as faults
from tests.lab.checker import Ipam
from tests.lab.cluster import ETCD, Lab
from tests.lab.cni import Cni
from tests.lab.kubelet import Kubelet
from tests.lab.processes import eventually, kill
from tests.lab.product import IPAMGC, Controller, altered
from tests.lab.proxy import Proxy
from tests.lab.truth import Loser, Truth, handle_of

# Small, so that freed addresses and blocks are soon handed out again.
POOL, BLOCK_SIZE = "10.0.0.0/20", 28
NODES, PODS_A_NODE = 6, 12
# A node's first pods live as long as it does, so only a repair can mend what they lose.
STEADY_PODS = 5
# Longer than any ADD here, which is what the 3-minute floor ensures in a real cluster.
GRACE = "4s"
_REPAIRS = ("booked address", "corrected booking", "re-created handle")


class Machine:
    """One node's life: the same few pod names again and again, as in a StatefulSet."""

    def __init__(self, name, lab, truth, kubelets, seed):
        self.name, self.lab, self.truth, self.kubelets = name, lab, truth, kubelets
        self.random = random.Random(f"{seed}/{name}")
        self.pods = {}

    def kubelet(self):
        return self.random.choices(list(self.kubelets), list(self.kubelets.values()))[0]

    def sandbox(self, key):
        kubelet = self.kubelet()
        self.truth.count(f"adds by {type(kubelet.cni).__name__}")
        self.pods[key] = kubelet.new_sandbox(key, self.name, self.truth.take)

    def end_sandbox(self, key, *, leak, restart=False):
        ip, container_id = self.pods.pop(key)
        self.truth.give_up(ip, container_id)
        if leak:
            self.truth.count("dropped deletes")
        if not restart:
            self.kubelet().stop(key, self.name, container_id, leak=leak)
        elif leak:
            self.kubelet().lose_sandbox(key)
        else:
            self.kubelet().end_sandbox(key, self.name, container_id)

    def run(self, lifecycles, names):
        api, chance = self.lab.api, self.random.random
        while not self.truth.violations and self.truth.count("started") <= lifecycles:
            self.truth.count("lifecycles")
            key = names.pop(0)
            api.create(world.pod(key, self.name))
            self.sandbox(key)
            if chance() < 0.05:
                self.truth.count("sandbox restarts")
                self.end_sandbox(key, leak=chance() < 0.5, restart=True)
                self.sandbox(key)
            if chance() < 0.004:
                self.replace_node(names)
            elif len(self.pods) > PODS_A_NODE:
                passing = list(self.pods)[STEADY_PODS:]
                self.stop(self.random.choice(passing), names, leak=chance() < 0.15)

    def stop(self, key, names, *, leak):
        self.end_sandbox(key, leak=leak)
        # Mostly back at once, here or on another node; sometimes only after the grace period.
        names.insert(0 if self.random.random() < 0.6 else len(names), key)

    def replace_node(self, names):
        self.truth.count("nodes replaced")
        for key in list(self.pods):
            self.stop(key, names, leak=True)
        self.lab.api.delete("Node", self.name)
        time.sleep(self.random.uniform(0, 3))
        self.lab.api.create(world.node(self.name))


def make_trouble(lab, proxy, restart, truth, seed, over):
    chance = random.Random(f"{seed}/faults")
    resources = ("pods", "nodes", *faults.IPAM)
    muted = ("pods", "pods", "ipamblocks")
    if lab.schema == ETCD:
        resources += ("workloadendpoints", "caliconodes")
        muted += ("workloadendpoints",)
    reads = list(faults.READ_FAULTS.values())

    def expire():
        resource = chance.choice(resources)
        if lab.schema == ETCD and resource not in ("pods", "nodes"):
            proxy.mute(resource)
            lab.etcd.compact()
        else:
            proxy.on("watch", resource, faults.EXPIRED, times=1)
        proxy.break_watches(resource)

    def fail_write(action):
        return lambda: proxy.on(faults.WRITES, faults.IPAM, action, times=chance.randint(1, 3))

    troubles = [
        lambda: proxy.on("get", chance.choice(resources), chance.choice(reads), times=2),
        lambda: proxy.on("list", chance.choice(resources), chance.choice(reads), times=1),
        fail_write(faults.lose_reply),
        fail_write(faults.drop_connection),
        fail_write(faults.answer(500)),
        fail_write(faults.before(lambda: time.sleep(1))),
        lambda: proxy.mute(chance.choice(muted)),
        lambda: proxy.break_watches(chance.choice(resources)),
        expire,
        restart,
    ]
    while not over.wait(chance.uniform(1, 4)):
        chance.choices(troubles, [3, 1, 3, 3, 2, 3, 3, 2, 1, 0.5])[0]()
        truth.count("faults")
        proxy.calls.clear()


def soak(lab, *, lifecycles, seed, program=IPAMGC, real_share=0.0, progress=lambda truth: None):
    """The counts, and every way in which the promise was broken."""
    start = world.World(bare=True)
    start.pool("pool", POOL, blockSize=BLOCK_SIZE)
    for number in range(NODES):
        start.node(f"n{number}")
    start.node("control")
    lab.plant(start)
    lab.api.ensure({"kind": "Namespace", "metadata": {"name": "soak"}})
    lab.configure(
        dryRun=False,
        leakGracePeriod=GRACE,
        deletedNodeGracePeriod="1s",
        orphanGracePeriod=GRACE,
        unsafeShortGrace=True,
        sync={"minInterval": "500ms", "fullScanInterval": "10s"},
        repair={"enabled": True, "gracePeriod": "500ms"},
        limits={"writesPerSecond": 500, "maxSuspectPodsPercent": 100},
    )
    kubelets = {Kubelet(lab.api, Cni(lab.api, POOL, BLOCK_SIZE)): 1 - real_share}
    if real_share:
        kubelets[Kubelet(lab.api, calico.RealCni(lab))] = real_share
    truth, over = Truth(), threading.Event()
    names = [f"soak/db-{number}" for number in range(NODES * PODS_A_NODE * 5)]
    machines = [Machine(f"n{number}", lab, truth, kubelets, seed) for number in range(NODES)]
    with Proxy(lab) as proxy, ThreadPoolExecutor(NODES + 2) as threads:
        controllers = []

        def restart():
            if controllers:
                truth.count("controller kills")
                kill(controllers[-1].process)
            controllers.append(
                Controller(
                    lab.folder, proxy.kubeconfig, "--no-leader-elect", program=program, forked=True
                )
            )

        try:
            restart()
            controllers[0].ready()
            trouble = threads.submit(make_trouble, lab, proxy, restart, truth, seed, over)
            losses = threads.submit(Loser(lab.api, truth, BLOCK_SIZE, seed).run, over)
            running = [threads.submit(machine.run, lifecycles, names) for machine in machines]
            while not all(future.done() for future in running):
                time.sleep(0.5)
                progress(truth)
                truth.violations += [
                    repr(f.exception()) for f in running if f.done() and f.exception()
                ]
            over.set()
            trouble.result()
            losses.result()
            proxy.rules.clear()
            proxy.break_watches()
            if not truth.violations:
                _stop_duplicates(machines, truth)
                truth.violations += _leftovers(lab, truth)
        finally:
            over.set()
            truth.counts["started"] = lifecycles  # On Ctrl-C, this stops the machines.
            kill(controllers[-1].process)
    for line in itertools.chain(*(c.logged("released address") for c in controllers)):
        truth.count(f"released: {line['reason']}")
        freed_at = datetime.fromisoformat(line["timestamp"]).timestamp()
        if truth.held_when_freed(line["ip"], line["handle"], freed_at):
            truth.violations.append(f"{line['ip']} of {line['pod']} was freed while it was held")
    for line in itertools.chain(*(c.logged() for c in controllers)):
        if line["event"] in _REPAIRS:
            truth.count(f"repaired: {line['kind']}")
    del truth.counts["started"]
    return truth


def _stop_duplicates(machines, truth):
    """No write settles a duplicate. Stopping the booked pod leaves the other to be repaired."""
    later = {sandbox for sandboxes in truth.holders().values() for sandbox in sandboxes[1:]}
    for machine in machines:
        for key in [key for key, (_, sandbox) in machine.pods.items() if sandbox in later]:
            machine.stop(key, [], leak=False)


def _leftovers(lab, truth):
    live = {ip: handle_of(sandbox) for ip, (sandbox,) in truth.holders().items()}

    def problems():
        ipam = Ipam(lab.api)
        booked = {ip: ipam.handle_at(ip) for ip in ipam.allocations}
        return [
            *(f"{ip} is in use and not booked" for ip in live if booked.get(ip) != live[ip]),
            *(f"{ip} is still leaked" for ip in booked.keys() - live),
            *ipam.problems(),
        ]

    try:
        eventually(lambda: not problems(), timeout=120, interval=1)
    except AssertionError:
        return problems()
    return []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lifecycles", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--datastore", choices=["kubernetes", ETCD], default="kubernetes")
    parser.add_argument("--sabotage", choices=["trust-the-cache", "unconditional-writes"])
    parser.add_argument(
        "--real-share",
        type=float,
        default=1.0 if calico.program("calico-ipam") else 0.0,
        help="the share of CNI calls made with Calico's own plugin, which is far slower",
    )
    options, began = parser.parse_args(), time.monotonic()
    ticks = itertools.count()

    def progress(truth):
        if next(ticks) % 60 == 0:
            print(
                f"{time.monotonic() - began:5.0f}s {truth.counts['lifecycles']} lifecycles",
                flush=True,
            )

    with Lab() as lab:
        if options.datastore == ETCD:
            lab.reset(ETCD)
        truth = soak(
            lab,
            lifecycles=options.lifecycles,
            seed=options.seed,
            program=altered(options.sabotage) if options.sabotage else IPAMGC,
            real_share=options.real_share,
            progress=progress,
        )
    for what, count in sorted(truth.counts.items()):
        print(f"{what}: {count}")
    print(*truth.violations[:10], sep="\n")
    print(f"{len(truth.violations)} violations in {time.monotonic() - began:.0f}s")
    sys.exit(bool(truth.violations))


if __name__ == "__main__":
    main()

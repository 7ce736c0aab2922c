"""Large clusters and their churn, written straight into etcd."""

import ipaddress
import itertools
import json
import random
import time
from contextlib import contextmanager

from tests.bench.collectors import all_watches
from tests.bench.objects import Encoder
from tests.lab import world
from tests.lab.api import ApiFailure, key_of
from tests.lab.cluster import Lab
from tests.lab.etcd import storage_key
from tests.lab.world import World

PODS_A_NODE = 30
_FIRST = ipaddress.ip_address("10.0.0.0")


def _pod_key(number, namespaces):
    name = f"service-{number % 997}-{world.sandbox(str(number % 997))[:10]}-{number:06x}"
    return f"team-{number % namespaces}/{name}"


def even(pods, *, namespaces=100, crowded=0, per_node=PODS_A_NODE, prefix=26):
    """`crowded` of the pods are on one node. Every node has a tunnel address, as under VXLAN."""
    state = World(bare=True)
    state.pool("pool", "10.0.0.0/8", blockSize=prefix, vxlanMode="Always")
    step = 1 << (32 - prefix)
    full, rest = divmod(pods - crowded, per_node)
    starts, numbers = (_FIRST + step * block for block in itertools.count()), itertools.count()
    for index, size in enumerate(filter(None, [crowded, *[per_node] * full, rest])):
        node, ips = f"ip-172-31-{index // 250}-{index % 250}.eu-west-1.compute.internal", []
        while len(ips) <= size:
            start = next(starts)
            state.block(f"{start}/{prefix}", node)
            ips += [str(start + ordinal) for ordinal in range(step)]
        state.node(node, annotations={"projectcalico.org/IPv4VXLANTunnelAddr": ips[0]})
        state.tunnel(ips[0], node)
        for ip in ips[1 : size + 1]:
            state.running(_pod_key(next(numbers), namespaces), ip, node)
    return state


@contextmanager
def loaded(state, *, leases=False, **options):
    # The API server holds about 8 GiB at 150,000 pods, and the peer needs room beside it.
    with Lab(env={"GOGC": "100", "GOMEMLIMIT": "11GiB"}, **options) as lab:
        if not leases:
            # Only a leak needs them, and renewing them would count as the API server's CPU.
            lab.leases.stop()
        lab.encode = Encoder(lab)
        for name in {body["metadata"]["namespace"] for body in state.of_kind("Pod")}:
            if ("Namespace", None, name) not in state.objects:
                state.namespace(name)
        lab.stop(etcd=False)
        lab.etcd.write(map(lab.encode, state))
        lab.start()
        for kind in ("Pod", "Node", "IPAMBlock", "IPAMHandle", "BlockAffinity"):
            _warm(lab, kind)
        lab.pod_bytes = len(json.dumps(lab.api.list("Pod", limit=1)[0], separators=(",", ":")))
        assert lab.pod_bytes >= 8000, lab.pod_bytes
        lab.own_watches = all_watches(lab)
        yield lab


def _warm(lab, kind):
    """So that the first collector does not pay for filling the API server's cache."""
    for _ in range(600):
        try:
            lab.api.list(kind, resourceVersion=0, fieldSelector="metadata.name=none")
            return
        except ApiFailure:
            time.sleep(1)


class Churn:
    """Replaces pods in the CNI's order of writes: seven for each lifecycle, and no leak."""

    def __init__(self, lab, state):
        self._lab, self._random = lab, random.Random(1)
        self._blocks = {
            b["spec"]["affinity"].removeprefix("host:"): b for b in state.of_kind("IPAMBlock")
        }
        self._pods = [
            (key_of(p), p["spec"]["nodeName"], p["status"]["podIP"]) for p in state.of_kind("Pod")
        ]
        self._numbers = itertools.count(len(self._pods))

    def run(self, lifecycles, per_second):
        began = time.monotonic()
        for done in range(0, lifecycles, 5):
            time.sleep(max(0, began + done / per_second - time.monotonic()))
            chosen = {self._pods[i][1]: i for i in self._random.sample(range(len(self._pods)), 12)}
            # Side by side, on different nodes, since a transaction may write a key only once.
            for step in zip(*map(self._lifecycle, list(chosen.values())[:5]), strict=True):
                self._lab.etcd.write(itertools.chain(*step))
        return lifecycles / (time.monotonic() - began)

    def _lifecycle(self, index):
        old_key, node, old_ip = self._pods[index]
        block, encode = self._blocks[node], self._lab.encode
        spec, first = block["spec"], ipaddress.ip_network(block["spec"]["cidr"])[0]

        def handle(key):
            name = world.pod_handle(key)
            return world.calico(
                "IPAMHandle", name, handleID=name, block={spec["cidr"]: 1}, deleted=False
            )

        ordinal = int(ipaddress.ip_address(old_ip)) - int(first)
        gone, spec["allocations"][ordinal] = spec["allocations"][ordinal], None
        del spec["attributes"][gone], spec["sequenceNumberForAllocation"][str(ordinal)]
        spec["allocations"] = [i and i - (i > gone) for i in spec["allocations"]]
        spec["unallocated"].append(ordinal)
        yield [
            encode(block),
            (storage_key(handle(old_key)), None),
            (storage_key(world.pod(old_key)), None),
        ]

        key, ordinal = _pod_key(next(self._numbers), 100), spec["unallocated"][0]
        ip, (namespace, name) = str(first + ordinal), key.split("/")
        secondary = {
            "namespace": namespace,
            "pod": name,
            "node": node,
            "timestamp": world.go_time(),
        }
        world.book(spec, ordinal, {"handle_id": world.pod_handle(key), "secondary": secondary})
        pending = world.pod(key, node)
        yield [encode(pending), encode(handle(key)), encode(block)]

        running = world.pod(
            key, node, [ip], annotations=world.cni_annotations([ip], world.sandbox(key))
        )
        running["metadata"]["uid"] = pending["metadata"]["uid"]
        self._pods[index] = key, node, ip
        yield [encode(running)]

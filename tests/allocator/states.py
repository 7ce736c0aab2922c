"""Random clusters with one waiting pod. A seed always gives the same one."""

import hashlib
import ipaddress
import json
import random
import re

from tests.lab import world
from tests.lab.calico import labelled

POD, NODE = "app/stuck", "n0"
NODES = (NODE, "n1", "n2")

_NODE_LABELS = {"zone": ["a", "b"], "rack": ["r1", "r12", "x2"], "gpu": [""], "in": ["a"]}
_NAMESPACE_LABELS = {"team": ["red", "blue"], "example.org/tier": ["web", "db"], "has": ["a"]}
_MALFORMED = ["p0", '["p0"', '{"a": 1}', "[1]", '"p0"', "['p0']", " "]
# Go takes the first six, and Python would take some of the others.
_ODD_RESERVATIONS = [
    *(" 10.1.0.0/28 ", "10.1.0.3/028", "::ffff:10.1.0.0/124", "::ffff:10.1.0.1", "", " "),
    *("10.1.0.1-10.1.0.5", "10.1.0.1,10.1.0.2", "10.1.0.0/255.255.255.0", "10.1.0.0/33"),
    *("010.1.0.1", "fd00:1::1%eth0", "10.1.0.0/", "10.1.0/24", "10.1.0.0/+8"),
]


def namespace(name, labels=None, annotations=None):
    asks = {world.ANNOTATION + key: value for key, value in (annotations or {}).items()}
    return world.namespace(name, asks, {"kubernetes.io/metadata.name": name, **(labels or {})})


def is_native(seed):
    return seed % 4 == 3


class State:
    """`families` are those of the node's CNI file, which the model is never told."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.world, self.pools = world.World(bare=True), {4: {}, 6: {}}
        # Only the CRDs of projectcalico.org/v3 keep a pool's status.
        self.native = is_native(seed)
        self.families = self._pick([(4,)] * 5 + [(4, 6)] * 4 + [(6,)])
        self._fullness = self._pick([0.3, 0.8, 1, 1, 1])
        self._uses = ["full"] * self._pick([2, 6, 20]) + ["some", "empty", "empty", "windows"]
        self._nodes()
        self._configuration()
        for family in (4, 6):
            if family in self.families:
                self._elder(family)
            if family in self.families or self._chance(0.3):
                for index in range(self._pick([0] + [1, 2, 2, 3] * 12)):
                    self._pool(family, index)
        self._requests()
        if seed in range(1000, 1060):
            entry = _ODD_RESERVATIONS[seed % len(_ODD_RESERVATIONS)]
            self.world.add(world.calico("IPReservation", "odd", reservedCIDRs=[entry]))

    def digest(self):
        text = re.sub(r'"\d{4}-\d\d-\d\d[^"]*"', "", json.dumps([*self.world, self.families]))
        return hashlib.sha256(text.encode()).hexdigest()[:6]

    def _chance(self, probability):
        return self._random.random() < probability

    def _pick(self, choices):
        return choices[int(self._random.random() * len(choices))]

    def _labels(self, choices):
        return {key: self._pick(values) for key, values in choices.items() if self._chance(0.6)}

    def _nodes(self):
        for name in NODES:
            hidden = {"projectcalico.org/labels": json.dumps(self._labels(_NODE_LABELS))}
            annotations = hidden if self._chance(0.2) else {}
            self.world.node(name, labels=self._labels(_NODE_LABELS), annotations=annotations)

    def _configuration(self):
        self.world.info["spec"]["datastoreReady"] = not self._chance(0.015)
        if self._chance(0.75):
            spec = {
                "strictAffinity": self._chance(0.6),
                "autoAllocateBlocks": not self._chance(0.06),
                "maxBlocksPerHost": self._pick([0, 0, 0, 0, 1, 2, 3, 5]),
            }
            self.world.add(world.calico("IPAMConfig", "default", **spec))

    def _selector(self, labels, depth=0):
        if depth < 2 and self._chance(0.35):
            parts = [self._selector(labels, depth + 1) for _ in range(self._pick([2, 2, 3]))]
            text = parts[0] + "".join(self._pick([" && ", "||", " || "]) + p for p in parts[1:])
            return self._pick(["{}", "({})", "!({})", "!!( {} )"]).format(text)
        key = self._pick(list(labels))
        value, other = self._pick(labels[key]), self._pick(labels[key])
        forms = [
            *(f"{key} == '{value}'", f'{key}!="{value}"', f"has({key})", f"! has( {key} )"),
            *(f"{key} in {{'{value}', \"{other}\"}}", f"{key} not in{{'{value}',}}"),
            *(f"{key} notin {{}}", f"{key} contains '{value[1:]}'", f"!{key} == '{value}'"),
            *(f"{key} starts with '{value[:2]}'", f"{key}\tendswith'{value[-1:]}'"),
            *("all( )", "global()"),
        ]
        text = self._pick(forms)
        if self._chance(0.04):
            place = self._pick(range(len(text)))
            text = text[:place] + self._pick(["", " ", "(", "=", "\n"]) + text[place + 1 :]
        return text

    def _network(self, family, number):
        return ipaddress.ip_network(
            f"10.{number}.0.0/28" if family == 4 else f"fd00:{number}::/124"
        )

    def _elder(self, family):
        """A pod that started long ago, in a pool that has since been retired."""
        network = self._network(family, 9)
        self.world.pool(f"old{family}", str(network), blockSize=network.prefixlen, disabled=True)
        self._block(network, "n2")
        self.world.booked("old/elder", str(network[1]), "n2", age=9000)

    def _pool(self, family, index):
        overlapping = index and self._chance(0.04)
        network = self._network(family, index if overlapping else index + 1)
        prefix = network.prefixlen + self._pick([-1] + [0, 1, 1, 2, 2, 2, 3, 4] * 4)
        spec = {"blockSize": prefix, "nodeSelector": self._pick(["all()", ""])}
        for field, probability, value in (
            ("nodeSelector", 0.3, self._selector(_NODE_LABELS)),
            ("namespaceSelector", 0.2, self._selector(_NAMESPACE_LABELS)),
            ("disabled", 0.05, True),
            ("assignmentMode", 0.15, self._pick(["Manual", "Automatic"])),
            ("allowedUses", 0.15, self._pick([[], ["Workload"], ["Tunnel"], ["LoadBalancer"]])),
        ):
            if self._chance(probability):
                spec[field] = value
        name = f"{self._pick('pqr')}{index}-v{family}"
        pool = self.world.pool(name, str(network), **spec)
        self.pools[family][name] = network
        if self._chance(0.03):
            pool["metadata"] |= {"deletionTimestamp": world.rfc3339(), "finalizers": ["a.b/c"]}
        if self.native and self._chance(0.25):
            condition = {"type": "Allocatable", "status": self._pick(["True", "False"])}
            stamps = {"reason": "Test", "message": "", "lastTransitionTime": world.rfc3339()}
            pool["status"] = {"conditions": [condition | stamps]}
        if not overlapping:
            self._blocks(network, prefix)
        if self._chance(0.3):
            self._reservation(name, network)

    def _blocks(self, network, prefix):
        if prefix < network.prefixlen or self._chance(0.06):
            prefix = network.prefixlen + self._pick([1, 2])
        for cidr in network.subnets(new_prefix=prefix):
            if self._chance(self._fullness):
                self._used_block(cidr)

    def _block(self, cidr, owner):
        block = self.world.block(str(cidr), owner)
        name = f"{owner}-{world.name_of(str(cidr))}"
        return block, owner and labelled(self.world.objects["BlockAffinity", None, name])

    def _used_block(self, cidr):
        owner = self._pick([NODE] * 3 + ["n1", "n2"] * 3 + ["gone", None])
        block, affinity = self._block(cidr, owner)
        if owner and self._chance(0.6):
            block["spec"]["affinityClaimTime"] = world.rfc3339(self._pick([0, 3600, 3600]))
        use = self._pick(self._uses)
        for ordinal, address in enumerate(map(str, cidr)):
            if use == "windows" and (ordinal < 3 or ordinal == cidr.num_addresses - 1):
                self.world.allocate(address, "windows-reserved-ipam-handle", {"note": "windows"})
            elif use == "full" or (use == "some" and self._chance(0.6)):
                # Outside the CNI file's families, only a pod that asks gets an address.
                tenant = "old" if cidr.version in self.families else "picky"
                key = f"{tenant}/web-{world.name_of(address)}"
                self.world.booked(key, address, owner or "n1", age=9000)
        if owner and self._chance(0.1):
            self._damage(cidr, block, affinity)

    def _damage(self, cidr, block, affinity):
        """What a crash between two of Calico's writes leaves."""
        match self._pick(["no-affinity", "no-block", "stale", "pending", "pendingDeletion"]):
            case "no-affinity":
                self.world.remove("BlockAffinity", affinity["metadata"]["name"])
            case "no-block":
                self.world.remove("IPAMBlock", block["metadata"]["name"])
            case "stale":
                self.world.add(labelled(world.affinity(str(cidr), NODE)))
            case state:
                affinity["spec"]["state"] = state

    def _reservation(self, name, network):
        cidrs = []
        for _ in range(self._pick([1, 2, 3])):
            prefix = network.prefixlen + self._pick([0, 1, 1, 2, 2, 3, 4, 4])
            cidr = self._pick(list(network.subnets(new_prefix=prefix)))
            cidrs.append(str(cidr[0] if cidr.num_addresses == 1 else cidr))
        self.world.add(world.calico("IPReservation", name, reservedCIDRs=cidrs))

    def _named_pools(self, family):
        if self._chance(0.08):
            return self._pick([*_MALFORMED, "[]", "[]", "null", "null", "[null]"])
        good = [
            entry
            for name, network in self.pools[family].items()
            for entry in (name, name, str(network), f"{network[3]}/{network.prefixlen}")
        ]
        network = self._network(family, 1)
        bad = ["missing", f"old{family}", str(network[0]), str(network.supernet())]
        bad.append(str(self._network(10 - family, 1)))
        count = self._pick([1, 1, 2])
        return json.dumps(
            [self._pick(good if good and self._chance(0.88) else bad) for _ in range(count)]
        )

    def _fixed_addresses(self):
        if self._chance(0.1):
            wrong = ["[]", '["10.1.0.1", "10.1.0.2"]', '["10.1.0.1/32"]', '["010.1.0.1"]']
            return self._pick([*wrong, "10.1.0.1", '["fd00:1::1%eth0"]'])
        networks = [self._network(f, self._pick([1] * 8 + [2, 7, 9])) for f in self.families]
        return json.dumps([str(self._pick(list(network))) for network in networks])

    def _annotations(self):
        annotations = {}
        for family in (4, 6):
            if self._chance(0.1 if self.pools[family] else 0.005):
                annotations[f"ipv{family}pools"] = self._named_pools(family)
        if self._chance(0.1):
            offered = [json.dumps([f"IPv{family}"]) for family in (4, 6) if self.pools[family]]
            others = ['["IPv6", "IPv4"]'] * 4 + ["[]", '["ipv4"]', "IPv4"]
            annotations["ipFamilies"] = self._pick(offered * 12 + others)
        return annotations

    def _requests(self):
        self.world.add(namespace("app", self._labels(_NAMESPACE_LABELS), self._annotations()))
        self.world.add(namespace("old"))
        self.world.add(namespace("picky", {}, {"ipFamilies": '["IPv4", "IPv6"]'}))
        annotations = self._annotations()
        if self._chance(0.16):
            annotations["ipAddrs"] = self._fixed_addresses()
            if self._chance(0.03):
                annotations["ipAddrsNoIpam"] = '["10.1.0.1"]'
        annotations = {world.ANNOTATION + key: value for key, value in annotations.items()}
        pod = self.world.pod(POD, NODE, annotations=annotations)
        fixed = re.findall(r'"([\da-f.:]+)"', annotations.get(world.ANNOTATION + "ipAddrs", ""))
        if len(fixed) == len(self.families) and "010.1.0.1" not in fixed and self._chance(0.2):
            # A reboot took the sandbox that had these addresses.
            pod["metadata"]["annotations"] |= world.cni_annotations(fixed, world.sandbox("lost"))
            del world.sandbox_down(pod, 60)["metadata"]["managedFields"]

"""Reads IPAM back from the API server and checks that it adds up."""

import ipaddress
from collections import Counter


def block_problems(spec):
    size = ipaddress.ip_network(spec["cidr"]).num_addresses
    used = [o for o, index in enumerate(spec["allocations"]) if index is not None]
    if len(spec["allocations"]) != size or sorted(used + spec["unallocated"]) != list(range(size)):
        yield f"{spec['cidr']}: allocated and unallocated do not partition it"
    if any(spec["allocations"][o] >= len(spec["attributes"]) for o in used):
        yield f"{spec['cidr']}: an index points outside attributes"


def allocations_of(spec):
    """Each allocated address with its attributes and sequence number."""
    network = ipaddress.ip_network(spec["cidr"])
    attributes = dict(enumerate(spec["attributes"]))
    stamps = spec.get("sequenceNumberForAllocation") or {}
    return {
        str(network[ordinal]): (attributes.get(index, {}), stamps.get(str(ordinal)))
        for ordinal, index in enumerate(spec["allocations"])
        if index is not None
    }


class Ipam:
    """One reading of blocks, handles and affinities."""

    def __init__(self, api=None, *, bodies=()):
        def read(kind):
            return api.list(kind) if api else [body for body in bodies if body["kind"] == kind]

        self.objects = {
            kind: {body["metadata"]["name"]: body for body in read(kind)}
            for kind in ("IPAMBlock", "IPAMHandle", "BlockAffinity")
        }
        self.blocks, self.handles, self.affinities = self.objects.values()
        self.allocations = {
            ip: held for b in self.blocks.values() for ip, held in allocations_of(b["spec"]).items()
        }

    def handle_at(self, ip):
        return self.allocations.get(ip, ({},))[0].get("handle_id")

    def problems(self):
        found = [p for block in self.blocks.values() for p in block_problems(block["spec"])]
        booked = Counter(
            (attribute["handle_id"].lower(), block["spec"]["cidr"])
            for block in self.blocks.values()
            for attribute, _ in allocations_of(block["spec"]).values()
            if "handle_id" in attribute and not attribute["handle_id"].startswith("windows")
        )
        counted = Counter(
            {
                (name, cidr): count
                for name, handle in self.handles.items()
                for cidr, count in handle["spec"]["block"].items()
            }
        )
        found += [
            f"handle {key[0]} counts {counted[key]} in {key[1]}, which has {booked[key]}"
            for key in booked.keys() | counted.keys()
            if booked[key] != counted[key]
        ]
        specs = [block["spec"] for block in self.blocks.values()]
        owned = {(s["cidr"], s["affinity"].partition(":")[2]) for s in specs if s.get("affinity")}
        claimed = {(a["spec"]["cidr"], a["spec"]["node"]) for a in self.affinities.values()}
        return found + [f"block and affinity disagree on {pair}" for pair in owned ^ claimed]

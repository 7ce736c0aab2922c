"""The cluster of projectcalico/calico issue 8155, rebuilt from the counts in that report."""

import ipaddress
import json

from tests.lab.processes import ROOT
from tests.lab.world import World

FACTS = json.loads((ROOT / "tests/data/reference-cluster.json").read_text())
LEAK = "172.18.87.9"


def reference_world():
    world = World(bare=True)
    world.pool("default-ipv4-ippool", FACTS["pool"])
    for node, facts in FACTS["nodes"].items():
        networks = [ipaddress.ip_network(cidr) for cidr in facts["blocks"]]
        for network in networks:
            world.block(str(network), node)
        # Spread over the blocks, since the report shows none of them empty.
        count = len(networks)
        ips = [str(networks[n % count][n // count]) for n in range(facts["allocations"])]
        world.node(node, annotations={"projectcalico.org/IPv4IPIPTunnelAddr": ips[0]})
        world.tunnel(ips[0], node, "ipip")
        for number, ip in enumerate(ips[1:]):
            if ip == LEAK:
                world.booked("shop/web-0", ip, node)
            else:
                world.running(f"team-{number % 12}/app-{node}-{number}", ip, node)
    return world

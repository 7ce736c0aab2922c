"""Small clusters that are large in one way: in pools, selectors or annotations."""

import ipaddress
import json

from tests.lab.world import ANNOTATION, World


def _base():
    state = World()
    state.node("n1", ready=True)
    state.namespace("shop")
    return state


def _cidr(number):
    return f"{ipaddress.ip_address('10.1.0.0') + (number << 8)}/24"


def team_pools(count):
    state = _base()
    for n in range(count):
        state.pool(f"team-{n}", _cidr(n), namespaceSelector=f"team == 't{n}'")
        state.namespace(f"t{n}", labels={"team": f"t{n}"})
    return state


def rack_and_team_pools(count):
    state = team_pools(count)
    for n in range(count):
        state.pool(f"rack-{n}", _cidr(count + n), nodeSelector=f"rack == 'r{n}'")
        state.node(f"r{n}", labels={"rack": f"r{n}"}, ready=True)
    return state


def named_pools(count):
    """Each namespace names its own pool, and has a pod waiting."""
    state = _base()
    for n in range(count):
        state.pool(f"team-{n}", _cidr(n), nodeSelector="!all()")
        state.namespace(f"t{n}", annotations={ANNOTATION + "ipv4pools": f'["team-{n}"]'})
        state.pod(f"t{n}/waiting")
    return state


def long_requests(count):
    """Each waiting pod names 800 pools, just within the limit on one pod's annotations."""
    state = _base()
    for n in range(count):
        pools = json.dumps([str(n)] + ["ab"] * 800, separators=(",", ":"))
        state.pod(f"shop/w{n}", annotations={ANNOTATION + "ipv4pools": pools})
    return state


def many_claims(count):
    """Each pod says that it has 250 addresses of the pool, which nobody booked."""
    state, first = _base(), ipaddress.ip_address("10.64.0.0")
    state.pool("wide", f"{first}/10")
    for n in range(count):
        networks = [{"ips": [str(first + n * 250 + offset) for offset in range(250)]}]
        status = {"k8s.v1.cni.cncf.io/network-status": json.dumps(networks)}
        state.pod(f"shop/c{n}", ips=networks[0]["ips"][:1], annotations=status)
    return state

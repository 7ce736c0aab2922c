import pytest

from ipamgc.cache import usability
from ipamgc.core.model import Installation
from tests.lab.world import World, cni_annotations, sandbox
from tests.support import cache_of, findings, surveyed


def blockless(annotated, pod_cidr=None):
    world = World(bare=True)
    world.pool("pool", "10.0.0.0/16")
    world.node("n1")["spec"] = {"podCIDR": pod_cidr}
    for last in range(3):
        ips = [f"10.0.5.{last}"]
        annotations = cni_annotations(ips, sandbox(ips[0])) if last < annotated else {}
        world.pod(f"a/p{last}", ips=ips, annotations=annotations)
    return world


def canal():
    world = blockless(3)
    world.info["spec"]["clusterType"] = "k8s,canal,kdd"
    return world


def with_a_handle_left():
    world = blockless(0)
    world.handle("k8s-pod-network.abc")
    return world


def with_a_block_left():
    """Every pod is in its Node's range, and one node's addresses were once copied to a block."""
    world = blockless(3, "10.0.5.0/24")
    world.node("n2")["spec"] = {"podCIDR": "10.0.6.0/24"}
    world.node("n3")["spec"] = {"podCIDR": "10.0.7.0/24"}
    world.pod("a/far", "n2", ["10.0.6.1"], annotations=cni_annotations(["10.0.6.1"], "x"))
    world.block("10.0.7.0/26", "n3")
    world.running("a/copied", "10.0.7.1", "n3")
    return world


@pytest.mark.parametrize(
    ("world", "problem"),
    [
        (blockless(3), ""),
        (blockless(3, "10.0.0.0/24"), ""),
        (with_a_handle_left(), ""),
        (blockless(3, "10.0.5.0/24"), usability.HOST_LOCAL),
        (blockless(1), usability.HOST_LOCAL),
        (blockless(0), usability.HOST_LOCAL),
        (with_a_block_left(), usability.HOST_LOCAL),
        (canal(), usability.CANAL),
    ],
)
async def test_lost_blocks_are_told_from_another_ipam(world, problem):
    assert usability.datastore_problem((await surveyed(world)).cache) == problem
    assert len(await findings(world, "unallocated-address")) == (0 if problem else 3)


def test_an_installation_that_declares_host_local_is_believed():
    cache = cache_of(blockless(3))
    cache.installation = Installation(host_local=True)
    assert usability.other_ipam(cache) == usability.HOST_LOCAL

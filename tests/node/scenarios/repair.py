"""Running pods lose their bookings, and `repair` books them before Calico hands them out again."""

import ipaddress
import re

import pytest

from tests.lab import calico, world
from tests.lab.processes import eventually
from tests.node import traffic, truth
from tests.node.chart import REPAIRING
from tests.node.commands import check, cli, findings
from tests.node.pods import POOL_FULL, asking_for

# On one node, the holder's route fails such an ADD, and the duplicate may be gone again before
# the watchdog looks. This message shows that there was one.
HANDED_OUT_TWICE = "already exists for an interface other than"


def handed_out_twice(cluster):
    return [e for e in cluster.api.list("Event") if HANDED_OUT_TWICE in e.get("message", "")]


def erase_ipam_but_not_its_places(cluster, node):
    """Calico then claims the same blocks for this node, as it usually would by its name's hash."""
    blocks = [cidr for cidr, owner in truth.owners(cluster.api).items() if owner == node.name]
    cluster.erase_ipam()
    for cidr in blocks:
        cluster.api.create(calico.labelled(world.affinity(cidr, node.name, "pending")))


def repair(cluster, *flags):
    done = cli(cluster, "repair", *flags, "--yes")
    assert done.returncode == 0, done


def restore_an_older_snapshot(cluster, pods):
    """Two pods with their unbooked addresses, and the addresses that one of them used to have."""
    steady = pods.create("steady", on=cluster.node1)
    (moved,) = pods.start("moved")
    pods.running(steady)
    with cluster.node2.stopped("kubelet"):
        pending = pods.create("pending")
        snapshot = cluster.save_etcd()
    pods.running(pending)
    old, former = pods.state(moved), cluster.held_by(moved)
    cluster.kill_sandbox(moved)
    eventually(lambda: pods.state(moved).status_ip != old.status_ip, "a new sandbox", 120)
    (unknown,) = pods.start("made-after-the-snapshot", on=cluster.node3)
    held = {key: cluster.addresses()[key] for key in (steady, moved, pending)}

    cluster.restore_etcd(snapshot)
    pods.running(*held)
    eventually(lambda: unknown not in cluster.addresses(), "the kubelet to end it", 120)
    assert held.items() <= cluster.addresses().items()
    # The kubelet has posted each status again. Only an ADD would write the annotations.
    assert pods.state(moved) == old._replace(status_ip=held[moved])
    assert pods.state(pending)[1:4] == (held[pending], None, None)
    return [moved, pending], former


def fills_without_a_duplicate(cluster, pods, leaked=()):
    pods.fill_the_pool(but=sum("." in ip for ip in leaked))
    pods.refused(pods.create("one-too-many"), POOL_FULL)
    pods.delete("default/one-too-many")
    assert not handed_out_twice(cluster)
    truth.settles(cluster, leaked=leaked)


def test_without_a_repair_calico_hands_held_addresses_out_again(cluster, pods, watchdog):
    with watchdog.allowing_unbooked():
        holder, neighbour = map(cluster.sandbox_of, pods.start("holder", "neighbour"))
        erase_ipam_but_not_its_places(cluster, cluster.node2)
        # With IPv4 alone the ADD succeeds, and takes the neighbour's route.
        address = neighbour.addresses[0]
        (taker,) = pods.start("taker", annotations=asking_for(address))
        assert findings(check(cluster), "duplicate-address").keys() == {address}
        assert cluster.held_by(taker) == {address}

        first = cluster.sandbox_of(*pods.start("first"))
        assert first.addresses == cluster.node2.tunnels()
        second = pods.create("second")
        eventually(lambda: handed_out_twice(cluster) or not pods.not_running(second), "its ADD")
        assert handed_out_twice(cluster) or cluster.held_by(second) & set(holder.addresses)
        pods.delete(holder.pod, neighbour.pod, taker, first.pod, second)
    watchdog.excuse(*holder.addresses, *neighbour.addresses)


@pytest.mark.parametrize("by", ["command", "controller"])
def test_a_restore_of_etcd_is_mended(cluster, pods, controller, watchdog, by):
    if by == "controller":
        controller.configure(repair=REPAIRING | {"trustStatus": True})
    with watchdog.allowing_unbooked():
        keys, former = restore_an_older_snapshot(cluster, pods)
        unbooked = cluster.held_by(*keys)
        if by == "command":
            assert findings(check(cluster), "unallocated-address").keys() == unbooked
            refused = cli(cluster, "repair", "--yes")
            assert refused.returncode == 1, refused
            assert "--trust-status" in refused.stdout
            assert not truth.booked(cluster.api).keys() & unbooked
            repair(cluster, "--trust-status")
        eventually(lambda: unbooked <= truth.booked(cluster.api).keys(), "repairs", 180)

    # The rolled-back annotation still claims the former address, which stays until its pod goes.
    fills_without_a_duplicate(cluster, pods, leaked=former)
    assert cluster.held_by(*keys) == unbooked
    traffic.flows(cluster)
    # No DEL knows the handles of the repaired bookings, so the collector frees them. The former
    # address goes with a second DEL, which the kubelet sends as it removes the dead sandbox.
    pods.delete(*keys)
    eventually(lambda: controller.released().keys() >= unbooked, "their release", 120, interval=1)
    assert controller.released() == dict.fromkeys(unbooked, "pod-gone")
    truth.settles(cluster)


def borrow(cluster, pods, lender, count):
    """Pods on node1 that take the addresses after the lender's tunnel."""
    tunnel = ipaddress.ip_address(lender.tunnels()[0])
    keys = [
        pods.create(f"borrower-{n}", on=cluster.node1, annotations=asking_for(str(tunnel + n)))
        for n in range(1, count + 1)
    ]
    pods.running(*keys)
    return keys


@pytest.mark.parametrize("by", ["command", "controller"])
def test_a_loss_of_all_ipam_data_is_mended_and_no_block_goes_to_a_borrower(
    cluster, pods, controller, watchdog, by
):
    def handles():
        return {ip: held["handle_id"] for ip, held in truth.booked(cluster.api).items()}

    keys = borrow(cluster, pods, cluster.node3, 3)
    witnesses = pods.witnesses()
    before, tunnels = (handles(), truth.owners(cluster.api)), [n.tunnels() for n in cluster.nodes]
    with watchdog.allowing_unbooked():
        if by == "controller":
            controller.configure(repair=REPAIRING)
        cluster.erase_ipam()
        if by == "command":
            traffic.answered_by(traffic.NOBODY, witnesses[:1], witnesses[1].addresses)
            repair(cluster)
        truth.settles(cluster)
    assert (handles(), truth.owners(cluster.api)) == before
    traffic.flows(cluster)
    if by == "command":
        cluster.restart_calico(*cluster.nodes)
        cluster.healthy()
        assert [node.tunnels() for node in cluster.nodes] == tunnels

    fills_without_a_duplicate(cluster, pods)
    pods.delete(*keys, *(box.pod for box in witnesses))
    truth.settles(cluster)
    assert controller.released() == {}
    if calico.program("calicoctl"):
        # It does not know IPv6 VXLAN tunnels, and takes their addresses for leaks.
        said = calico.calicoctl(cluster, "ipam", "check", "--show-problem-ips")
        assert set(re.findall(r"(\S+) leaked;", said)) == {ipv6 for _, ipv6 in tunnels}
        assert "found 3 problems" in said


@calico.needs("calicoctl")
def test_a_borrowed_address_is_routed_by_its_booking_which_repair_restores(cluster, pods, watchdog):
    (key,) = borrow(cluster, pods, cluster.node2, 1)
    address, asker = cluster.addresses()[key], pods.witnesses()[2]
    traffic.flows(cluster)
    with watchdog.allowing_unbooked():
        calico.calicoctl(cluster, "ipam", "release", f"--ip={address}", "--force")
        traffic.answered_by(traffic.NOBODY, [asker], [address])
        repair(cluster)
    traffic.flows(cluster)

    block = cluster.api.get("IPAMBlock", world.name_of(truth.block_of(cluster.api, address)))
    for attribute in block["spec"]["attributes"]:
        if attribute["secondary"].get("pod") == "borrower-1":
            attribute["secondary"]["node"] = "node3"
    cluster.api.update(block)
    traffic.answered_by(traffic.NOBODY, [asker], [address])
    assert findings(check(cluster), "node-mismatch").keys() == {address}
    repair(cluster)
    traffic.flows(cluster)
    truth.settles(cluster)

"""Faults outside IPAM's books. The first sentence of `check` names each."""

import re
import time

from tests.lab.processes import eventually
from tests.node import calico_node, traffic, truth
from tests.node.commands import check, findings, says

STUCK_AFTER = 120


def first_sentence(cluster):
    return re.split(r"(?<=[.!?]) ", says(cluster, "check"), maxsplit=1)[0]


def test_revoked_credentials_a_stopped_calico_node_and_a_missing_plugin(cluster, pods, controller):
    """Each node has one of them, so they share one wait. Each is mended once it has been named."""
    revoked, stopped, chained = cluster.nodes
    stopped.file(calico_node.HOLD).touch()
    cluster.restart_calico(stopped)
    stopped.file("/var/lib/calico/nodename").unlink()  # As on a node where it has never run.
    chained.write_network("missing")
    cluster.revoke_cni_credentials(revoked)
    stuck = {n: [pods.create(f"{n.name}-{i}", on=n) for i in range(2)] for n in cluster.nodes}
    due = time.monotonic() + STUCK_AFTER + 3
    messages = ("Unauthorized", "/var/lib/calico/nodename", 'failed to find plugin "missing"')
    for node, message in zip(cluster.nodes, messages, strict=True):
        for key in stuck[node]:
            pods.refused(key, message)
    assert findings(check(cluster), "pod-stuck", by="node") == {}, "they have not waited long"
    time.sleep(due - time.monotonic())

    # Where a chained plugin is missing, ADD and DEL both fail, and each pod keeps one sandbox.
    held = {pods.state(key).annotation_ip for key in stuck[chained]}
    assert len(held) == 2
    booked = {ip for ip, entry in truth.booked(cluster.api).items() if "pod" in entry["secondary"]}
    assert cluster.in_use() == booked
    assert {ip for ip in booked if "." in ip} == held

    faults = {
        revoked: ("credentials", lambda: cluster.renew_cni_credentials(revoked)),
        stopped: ("calico-node", stopped.file(calico_node.HOLD).unlink),
        chained: ("plugin", chained.write_network),
    }
    while faults:
        report = check(cluster)
        assert report["diagnosis"]["cause"] == "pod-stuck"
        assert findings(report, "pod-stuck", by="node").keys() == {node.name for node in faults}
        sentence = first_sentence(cluster)
        named = [n for n, (word, _) in faults.items() if word in sentence and n.name in sentence]
        assert named, sentence
        for node in named:
            faults.pop(node)[1]()
        pods.running(*(key for node in named for key in stuck[node]))
    cluster.healthy()
    assert first_sentence(cluster).startswith("Healthy")
    traffic.flows(cluster)
    truth.settles(cluster)
    assert controller.released() == {}


def test_a_ready_node_with_no_tunnel_address(cluster, pods, controller):
    """The tunnels get a pool of their own, which does not select node3."""
    node, witnesses = cluster.node3, pods.witnesses()
    selector = "kubernetes.io/hostname != 'node3'"
    tunnels = {"allowedUses": ["Tunnel"], "nodeSelector": selector}
    cluster.create(calico_node.pool("tunnels", "192.0.2.0/28", **tunnels))
    cluster.api.patch("IPPool", "v4", {"spec": {"allowedUses": ["Workload"]}})
    cluster.restart_calico(*cluster.nodes)  # One that runs does not notice whom a pool serves.
    cluster.healthy(cluster.node1, cluster.node2)
    traffic.answered_by(traffic.NOBODY, witnesses[:2], witnesses[2].addresses[:1])
    eventually(lambda: findings(check(cluster), "no-tunnel-address", by="node").keys() == {"node3"})
    assert cluster.ready(node) == "True"
    assert check(cluster)["diagnosis"]["cause"] == "network"
    sentence = first_sentence(cluster)
    assert "tunnel" in sentence
    assert node.name in sentence
    eventually(lambda: cluster.status()["findings"].get("no-tunnel-address"), "the controller")

    cluster.api.patch("IPPool", "tunnels", {"spec": {"nodeSelector": "all()"}})
    cluster.restart_calico(node)
    cluster.healthy()
    traffic.flows(cluster)
    assert first_sentence(cluster).startswith("Healthy")

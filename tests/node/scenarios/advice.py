"""What `check` and `explain` print is run as it stands, and every pod then runs and is reached."""

import ipaddress
import threading
from contextlib import contextmanager

from tests.lab.processes import eventually
from tests.node import calico_node, images, traffic, truth
from tests.node.cluster import condition
from tests.node.commands import advice, check, cli, findings, paste
from tests.node.pods import POOL_FULL
from tests.node.scenarios.lost_sandboxes import reboot_a_full_pool
from tests.node.scenarios.repair import erase_ipam_but_not_its_places


def follow(cluster, *arguments):
    commands = advice(cli(cluster, *arguments).stdout)
    assert commands, "it has printed no command"
    for command in commands:
        done = paste(cluster, command)
        # Our own commands exit with 1 when they leave something for a later step.
        assert done.returncode in ((0, 1) if command.startswith("ipamgc ") else (0,)), done


def all_is_well(cluster, pods, **workloads):
    def keys():
        return [key for name, replicas in workloads.items() for key in pods.of(name, replicas)]

    eventually(lambda: not pods.not_running(*keys()), "every pod to run", 180, interval=1)
    cluster.healthy()
    traffic.flows(cluster)
    truth.settles(cluster)


@contextmanager
def budget(cluster, name, least):
    """A PodDisruptionBudget, and a count of our own that it is never broken."""
    spec = {"minAvailable": least, "selector": {"matchLabels": {"app": name}}}
    body = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "spec": spec}
    cluster.create(body | {"metadata": {"namespace": "default", "name": name}})
    counts, over = set(), threading.Event()

    def count():
        while not over.wait(0.3):
            found = cluster.api.list("Pod", labelSelector=f"app={name}")
            staying = (pod for pod in found if "deletionTimestamp" not in pod["metadata"])
            counts.add(sum(condition(pod, "Ready") == "True" for pod in staying))

    thread = threading.Thread(target=count)
    thread.start()
    try:
        yield
        assert thread.is_alive(), "the count has died"
    finally:
        over.set()
        thread.join()
    assert min(counts) >= least, "the budget was broken"


def test_a_pool_that_is_full_of_leaks(cluster, pods):
    pods.deploy("db", 3, kind="StatefulSet")
    pods.running(*pods.of("db", 3))
    with budget(cluster, "db", 3):
        pods.leak(*pods.fill_the_pool())
        pods.deploy("web", 6)
        pods.refused(pods.of("web", 6)[0], POOL_FULL)
        follow(cluster, "check")
        all_is_well(cluster, pods, db=3, web=6)


def test_a_reboot_in_a_full_pool_that_leaves_the_controller_no_address(cluster, pods, chart):
    chart.install(on=[cluster.node2])
    pods.deploy("db", 2, kind="StatefulSet", on=cluster.node3)
    pods.deploy("web", 10, on=cluster.node2)
    keys = [*pods.of("web", 10), chart.pod()]
    pods.running(*keys, *pods.of("db", 2))
    with budget(cluster, "db", 2):
        reboot_a_full_pool(cluster, pods, keys)
        cluster.node2.load(images.IPAMGC)
        follow(cluster, "check")
        pods.running(*keys)
        all_is_well(cluster, pods, db=2, web=10)


def test_a_loss_of_ipam_data_with_a_pod_on_a_tunnel_address(cluster, pods, watchdog):
    node = cluster.node2
    pods.deploy("db", 3, kind="StatefulSet")
    pods.running(*pods.of("db", 3))
    with budget(cluster, "db", 2), watchdog.allowing_unbooked():
        erase_ipam_but_not_its_places(cluster, node)
        pods.deploy("web", 1, on=node)
        (key,) = pods.of("web", 1)
        pods.running(key)
        assert cluster.held_by(key) == set(node.tunnels())
        assert findings(check(cluster), "duplicate-address").keys() == set(node.tunnels())

        follow(cluster, "check")
        eventually(lambda: not cluster.in_use() & set(node.tunnels()), "the duplicate to end")
        pods.running(*pods.of("web", 1))
        cluster.healthy()
        if check(cluster)["findings"]:
            follow(cluster, "check")
        all_is_well(cluster, pods, db=3, web=1)


def test_a_pools_retirement_under_a_disruption_budget(cluster, pods):
    pods.deploy("db", 3, kind="StatefulSet")
    pods.deploy("web", 2)
    pods.running(*pods.of("db", 3), *pods.of("web", 2))
    successor = "192.0.2.0/27"
    cluster.create(calico_node.pool("successor", successor, blockSize=29))
    with budget(cluster, "db", 2):
        for _ in range(3):
            follow(cluster, "explain", "pool/v4")
            if not cluster.api.get("IPPool", "v4"):
                break
            cluster.healthy()
        assert not cluster.api.get("IPPool", "v4")
        all_is_well(cluster, pods, db=3, web=2)
    held = [*cluster.addresses().values(), *(node.tunnels()[0] for node in cluster.nodes)]
    assert all(ipaddress.ip_address(ip) in ipaddress.ip_network(successor) for ip in held), held

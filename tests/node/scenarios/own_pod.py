"""The controller's own Pod: in a full pool, and from the packaged chart."""

import json

import pytest

from tests.chart.dist import package_chart
from tests.lab.processes import eventually
from tests.node import images, truth
from tests.node.commands import cli, says
from tests.node.pods import POOL_FULL


def test_on_the_pod_network_it_loses_its_address_and_nothing_says_it_will_act(cluster, pods, chart):
    chart.install(config={"leakGracePeriod": "1h"})
    lost = pods.fill_the_pool()[0]
    leaked = cluster.addresses()[lost]
    pods.leak(lost)
    assert "The controller frees it" in says(cluster, "explain", leaked)
    waiting = pods.create("waiting")
    pods.refused(waiting, POOL_FULL)
    address = cluster.addresses()[chart.pod()]
    # The successor and the waiting pod race for the address. This decides the race.
    cluster.daemons["kube-scheduler"].stop()
    pods.delete(chart.pod())
    pods.running(waiting)
    cluster.start()
    assert cluster.addresses()[waiting] == address
    pods.refused(chart.pod(), POOL_FULL)
    cluster.condition("Ready", "False")
    outlook = says(cluster, "explain", leaked)
    assert "Nothing will free it by itself: the controller shut down" in outlook
    assert "ipamgc release" in says(cluster, "check")

    done = cli(cluster, "release", "--grace=2s", "--yes")
    assert done.returncode == 0, done
    pods.running(chart.pod())
    assert cluster.addresses()[chart.pod()] == leaked
    truth.settles(cluster)


@pytest.fixture
def package(cluster):
    return package_chart(cluster.folder)


def test_on_the_host_network_it_is_installed_replaced_and_upgraded(cluster, pods, chart, package):
    fillers = pods.fill_the_pool()
    leaked = pods.leak(fillers[0])
    waiting = pods.create("waiting")
    pods.refused(waiting, POOL_FULL)
    chart.install(source=package, hostNetwork=True)
    chart.releases(dict.fromkeys(leaked, "pod-gone"))
    pods.running(waiting)

    seen = {chart.pod()}
    pods.delete(chart.pod())
    seen.add(chart.pod())
    chart.upgrade(source=package, podAnnotations={"changed": "yes"})
    assert chart.pod() not in seen
    leaked |= pods.leak(fillers[1])
    chart.releases(dict.fromkeys(leaked, "pod-gone"))
    truth.settles(cluster)


def serves_its_findings_only_inside(cluster, chart, leaked):
    """One replica is on each node. No other process there can reach the debug routes."""
    replicas = {pod["spec"]["nodeName"]: pod["metadata"]["name"] for pod in chart.ready_pods()}
    assert sorted(replicas) == [node.name for node in cluster.nodes]
    for node in cluster.nodes:
        assert ":6060 " not in node.run("ss", "--tcp", "--listening", "--numeric")

    def shown():
        answers = [chart.execute("debug", "/debug/findings", pod=pod) for pod in replicas.values()]
        assert [done.returncode for done in answers] == [0, 0, 0], answers
        texts = [json.dumps(json.loads(done.stdout)) for done in answers]
        return any(all(f'"{ip}"' in text for ip in leaked) for text in texts)

    eventually(shown, "the leader to show the leak", interval=1)


def test_the_package_installs_on_three_nodes(cluster, pods, chart, package):
    leaked = pods.leak(*pods.start("lost"))
    values = {"hostNetwork": True, "replicaCount": 3, "config": {"dryRun": True}}
    chart.install(source=package, on=cluster.nodes, **values)
    serves_its_findings_only_inside(cluster, chart, leaked)


@pytest.mark.skipif(not images.ARCHIVES[images.RELEASED].exists(), reason="no history in Git")
def test_the_package_upgrades_the_last_release_on_three_nodes(cluster, pods, chart, package):
    lost = pods.create("lost")
    chart.install(
        source=images.RELEASED_SOURCE / "charts/ipamgc",
        image=images.RELEASED,
        on=cluster.nodes,
        hostNetwork=True,
        replicaCount=3,
        config={"dryRun": True},
    )
    leaked = pods.leak(lost)
    spec = cluster.api.get("IPAMGCConfig", "default")["spec"]
    for node in cluster.nodes:
        node.load(images.IPAMGC)
    chart.upgrade(source=package)
    eventually(lambda: chart.images() == [images.IPAMGC] * 3, "three new replicas", 180)
    assert spec.items() <= cluster.api.get("IPAMGCConfig", "default")["spec"].items()
    serves_its_findings_only_inside(cluster, chart, leaked)

    cluster.configure(dryRun=False)
    chart.releases(dict.fromkeys(leaked, "pod-gone"))
    truth.settles(cluster)

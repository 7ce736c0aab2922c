"""The scenarios' fixtures. Each scenario starts on empty nodes, and under the watchdog."""

import pytest

from tests.lab.api import key_of
from tests.node import truth
from tests.node.chart import Chart
from tests.node.cluster import Cluster
from tests.node.pods import History, Pods
from tests.node.registry import SlowRegistry


@pytest.fixture(scope="session")
def running_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def history(running_cluster):
    return History(running_cluster)


@pytest.fixture
def cluster(request, running_cluster, history):
    cluster = running_cluster
    shared = cluster.folder / "shared-controller"
    if shared.exists() and "controller" not in request.fixturenames:
        Chart(cluster).uninstall()
        shared.unlink()
    cluster.clear()
    history.clear()
    return cluster


@pytest.fixture
def pods(cluster):
    return Pods(cluster)


@pytest.fixture
def controller(cluster):
    """The chart, enforcing, on node1's host network. Scenarios in a row share its one Pod."""
    chart, shared = Chart(cluster), cluster.folder / "shared-controller"
    if not shared.exists():
        shared.touch()
        chart.install(hostNetwork=True)
    chart.configure()
    cluster.condition("Ready", "True")
    yield chart
    print(chart.log()[-8000:])
    cluster.start()
    cluster.configure(dryRun=True)  # IPAM is about to be made new.


@pytest.fixture
def chart(cluster):
    """For a scenario that installs it in a way of its own."""
    chart = Chart(cluster)
    yield chart
    print(chart.log()[-8000:])
    cluster.start()
    chart.uninstall()


@pytest.fixture
def registry(cluster):
    with SlowRegistry(cluster.node2) as registry:
        yield registry


@pytest.fixture(autouse=True)
def watchdog(cluster, history):
    with truth.Watchdog(cluster) as watchdog:
        yield watchdog
    # pytest shows this if the scenario has failed.
    print("On interfaces:", {box.identity: box.addresses for box in cluster.sandboxes()})
    print("Tunnels:", {node.name: node.tunnels() for node in cluster.nodes})
    booked = truth.booked(cluster.api)
    print("Booked:", {ip: truth.holder(held["secondary"]) for ip, held in booked.items()})
    for key in map(key_of, cluster.api.list("Pod", fieldSelector="metadata.namespace=default")):
        print(key, *history.of(key), sep="\n  ")
    assert not watchdog.violations


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "controller" in item.fixturenames)


def pytest_runtest_logreport(report):
    """A whole run is long, so each failure is shown as it happens."""
    if report.failed:
        print(f"\n{report.longreprtext[-3000:]}", flush=True)

"""The scenarios' fixtures. Each scenario starts on empty nodes, and under the watchdog."""

import pytest

from tests.lab.api import key_of
from tests.node import truth
from tests.node.chart import Chart
from tests.node.cluster import Cluster
from tests.node.pods import History, Pods
from tests.node.registry import SlowRegistry

_LONGEST = ("diagnosis", "lost_sandboxes", "silent_nodes")


@pytest.fixture(scope="session")
def running_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def history(running_cluster):
    return History(running_cluster)


@pytest.fixture(scope="session")
def shared():
    """Holds the chart while scenarios share it."""
    return []


@pytest.fixture
def cluster(request, running_cluster, history, shared):
    if shared and "controller" not in request.fixturenames:
        shared.pop().uninstall()
    running_cluster.clear()
    history.clear()
    return running_cluster


@pytest.fixture
def pods(cluster):
    return Pods(cluster)


@pytest.fixture
def controller(cluster, shared):
    """The chart, enforcing, on node1's host network. Scenarios in a row share its one Pod."""
    chart = Chart(cluster)
    if not shared:
        shared.append(chart)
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
    """The longest go first, and those that share the controller stay together."""
    items.sort(key=lambda i: ("controller" not in i.fixturenames, i.path.stem not in _LONGEST))


def pytest_runtest_logreport(report):
    """A whole run is long, so each failure is shown as it happens."""
    if report.failed and hasattr(report, "node"):  # Only outside the hubs.
        print(f"\n{report.longreprtext[-3000:]}", flush=True)

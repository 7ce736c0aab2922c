"""What the kubelet and the CNI write when nothing leaks. The enforcing controller frees nothing."""

import pytest

from tests.lab.processes import eventually
from tests.node import traffic, truth
from tests.node.chart import REPAIRING
from tests.node.commands import check, findings
from tests.node.pods import ABSENT_POOL, NO_SUCH_POOL, State

ENDED = ("Succeeded", "Failed")


@pytest.fixture(autouse=True)
def nothing_is_freed(cluster, controller):
    yield
    truth.settles(cluster)
    assert controller.released() == {}


def test_a_start_and_a_sandbox_restart_write_the_annotations_first(
    cluster, pods, controller, history
):
    (key,) = pods.start("web")
    ip, sandbox = cluster.addresses()[key], cluster.sandbox_of(key).id
    started = history.of(key)
    assert started[-1] == State("Running", ip, ip, sandbox, "True")
    assert next(state for state in started if state.annotation_ip).status_ip is None

    cluster.kill_sandbox(key)
    eventually(lambda: cluster.addresses().get(key, ip) != ip, "a new sandbox", 120)
    pods.running(key)
    new_ip, new_sandbox = cluster.addresses()[key], cluster.sandbox_of(key).id
    writes = [(s.status_ip, s.annotation_ip, s.container_id) for s in history.of(key)]
    assert list(dict.fromkeys(writes[len(started) :]))[-3:] == [
        (ip, "", sandbox),
        (ip, new_ip, new_sandbox),
        (new_ip, new_ip, new_sandbox),
    ]
    done = controller.execute("check")
    assert (done.returncode, done.stdout.split(":")[0]) == (0, "Healthy"), done
    controller.outlasts_grace()


def test_every_end_of_a_pod_gets_its_del(cluster, pods, controller, history):
    """Completion, a deadline and eviction send it before the final phase."""
    completed = pods.create(
        "completed", restartPolicy="Never", container={"command": ["sleep", "3"]}
    )
    overdue = pods.create("overdue", activeDeadlineSeconds=12)
    # Past its limit on storage, the kubelet evicts it.
    hoard = "sleep 3; head -c 3000000 /dev/zero; trap exit TERM; sleep 1000 & wait"
    limit = {"limits": {"ephemeral-storage": "1Mi"}}
    evicted = pods.create("evicted", container={"command": ["sh", "-c", hoard], "resources": limit})

    (forced,) = pods.start("forced", on=cluster.node3)
    held = cluster.held_by(forced)
    cluster.api.delete("Pod", forced)
    eventually(lambda: not held & truth.booked(cluster.api).keys(), "the DEL", 50)
    assert not held & cluster.in_use()

    for key in (completed, overdue, evicted):
        eventually(lambda: pods.state(key).phase in ENDED, key, 180)  # noqa: B023
        states = history.of(key)
        address = next(state.annotation_ip for state in states if state.annotation_ip)
        final = next(state for state in states if state.phase in ENDED)
        assert (final.annotation_ip, final.status_ip) == ("", address), key
    reasons = [cluster.api.get("Pod", key)["status"].get("reason") for key in (overdue, evicted)]
    assert reasons == ["DeadlineExceeded", "Evicted"]


def test_a_failed_add_books_nothing_and_its_stale_status_is_no_duplicate(cluster, pods, controller):
    refused = pods.create("refused", annotations=ABSENT_POOL)
    pods.refused(refused, NO_SUCH_POOL)
    assert pods.reaches(refused, annotation_ip="") == State("Pending", None, "", None, "False")
    assert check(cluster)["diagnosis"]["cause"] != "healthy"

    (stale,) = pods.start("stale")
    old = pods.state(stale)
    pods.spoil_next_add(stale)
    cluster.kill_sandbox(stale)
    pods.refused(stale, NO_SUCH_POOL)
    state = pods.reaches(stale, annotation_ip="", sandbox_ready="False")
    assert state == State("Running", old.status_ip, "", old.container_id, "False")
    assert findings(check(cluster), "unallocated-address") == {}

    pods.fill_the_pool()
    assert old.status_ip in cluster.in_use()
    assert pods.state(stale) == state
    assert findings(check(cluster), "duplicate-address") == {}
    controller.outlasts_grace()
    assert not cluster.status()["findings"].get("duplicate-address")
    traffic.flows(cluster)


def test_churn_and_restarts_of_calico_node_raise_no_alarm_and_cause_no_write(
    cluster, pods, controller
):
    controller.configure(repair=REPAIRING)
    pods.witnesses()
    for node in cluster.nodes:
        keys = [pods.create(f"passing-{node.name}-{n}", on=node) for n in range(2)]
        reports = [check(cluster)]
        pods.running(*keys)
        for key in keys:
            cluster.api.delete("Pod", key, gracePeriodSeconds=2)
        cluster.restart_calico(node)
        reports.append(check(cluster))
        assert [(r["diagnosis"]["cause"], r["findings"]) for r in reports] == [("healthy", [])] * 2
    cluster.healthy()

    crowd = pods.start(*(f"crowd-{n}" for n in range(8)), on=cluster.node1)
    blocks = {truth.block_of(cluster.api, ip) for ip in cluster.held_by(*crowd)}
    lenders = {truth.owners(cluster.api)[block] for block in blocks}
    assert lenders > {"node1"}, "no address is borrowed"
    controller.outlasts_grace()
    traffic.flows(cluster)
    assert controller.logged("writing") == []

"""Real leaks, which the chart's Pod frees while every live pod keeps its address."""

from tests.lab.processes import eventually
from tests.node import traffic, truth
from tests.node.commands import check, findings
from tests.node.pods import POOL_FULL


def test_a_lost_sandbox_of_a_deleted_pod_is_freed_and_its_address_used_again(
    cluster, pods, controller
):
    controller.configure(dryRun=True)
    fillers = pods.fill_the_pool()
    leaked = pods.leak(*fillers[:3])
    live = cluster.addresses()
    waiting = [pods.create(f"waiting-{number}") for number in range(3)]
    pods.refused(waiting[0], POOL_FULL)
    report = check(cluster)
    assert findings(report, "leaked-address") == dict.fromkeys(leaked, "pod-gone")
    assert report["diagnosis"]["cause"] == "leaks"

    def decided():
        return {line["ip"] for line in controller.logged("would release address")}

    eventually(lambda: decided() >= leaked, "its decisions", interval=1)
    truth.settles(cluster, leaked=leaked)
    assert (decided(), controller.logged("writing")) == (leaked, [])

    controller.configure(dryRun=False)
    controller.releases(dict.fromkeys(leaked, "pod-gone"))
    pods.running(*waiting)
    truth.settles(cluster)
    assert {cluster.addresses()[key] for key in waiting} == {ip for ip in leaked if "." in ip}
    assert live.items() <= cluster.addresses().items()
    traffic.flows(cluster)


def test_a_lost_sandbox_that_is_replaced_gives_up_its_old_address(
    cluster, pods, controller, history
):
    lost, bystander = pods.start("lost", "bystander")
    before, old, held = cluster.addresses(), pods.state(lost), cluster.held_by(lost)
    with cluster.losing_sandboxes(lost):
        pass
    pods.running(lost, bystander)
    new = pods.state(lost)
    assert new.status_ip == new.annotation_ip != old.status_ip
    assert new.container_id == cluster.sandbox_of(lost).id != old.container_id
    assert "" not in [state.annotation_ip for state in history.of(lost)], "there was a DEL"
    controller.releases(dict.fromkeys(held, "address-replaced"))
    truth.settles(cluster)
    assert cluster.addresses()[bystander] == before[bystander]
    traffic.flows(cluster)


def test_an_empty_block_is_freed_and_its_routes_follow_its_next_owner(cluster, pods, controller):
    own = truth.owners(cluster.api)
    pods.start("a", "b", "c", on=cluster.node1)
    pods.start("d", "e", "f", on=cluster.node2)
    (spill,) = pods.start("spill", on=cluster.node1)
    (block,) = truth.owners(cluster.api).keys() - own.keys()
    eventually(lambda: cluster.node3.routes().get(block) == cluster.node1.tunnels()[0], "a route")
    pods.delete(spill)
    eventually(lambda: truth.owners(cluster.api) == own, "the block to be freed", interval=0.5)
    eventually(lambda: block not in cluster.node3.routes(), "its route to go")

    pods.start("heir", on=cluster.node2)
    assert truth.owners(cluster.api) == own | {block: "node2"}
    traffic.flows(cluster)
    assert cluster.node3.routes()[block] == cluster.node2.tunnels()[0]
    truth.settles(cluster)
    assert controller.released() == {}


def test_managed_values_turn_writes_off_and_on_without_a_restart(cluster, pods, chart):
    lost = pods.create("lost")
    chart.install(manageConfig=True)
    own = chart.pod()
    chart.upgrade(config={"dryRun": True})
    eventually(lambda: cluster.status().get("mode") == "DryRun", "dry-run")
    leaked = pods.leak(lost)
    eventually(lambda: len(chart.logged("would release address")) == len(leaked), "its decisions")
    truth.settles(cluster, leaked=leaked, timeout=0)

    cluster.run("helm", "rollback", "ipamgc", "--namespace=kube-system")
    chart.releases(dict.fromkeys(leaked, "pod-gone"))
    assert chart.pod() == own
    assert len(chart.logged("starting")) == 1

"""What a running controller shows on a real API server."""

import threading
import time

from ipamgc.config_status import parse_status, why_idle
from tests.lab.cni import Cni, Kubelet
from tests.lab.processes import eventually
from tests.lab.product import QUICK
from tests.lab.proxy import before
from tests.lab.world import World
from tests.support import LEAK, leaky_world


def reasons(lab):
    events = lab.api.list("Event", fieldSelector="involvedObject.kind=IPAMGCConfig")
    return {event["reason"] for event in events}


def stuck_world():
    state = World()
    state.pod("shop/stuck", annotations={"cni.projectcalico.org/ipv4pools": '["nowhere"]'})
    return state


def test_a_refused_pod_is_named_in_its_description_the_status_and_the_metrics(lab, start):
    lab.plant(stuck_world())
    lab.configure(**QUICK)
    controller = start()
    labels = {"reason": "requested-pool-unusable", "node": "n1"}
    controller.wait_for("ipamgc_cannot_allocate_pods", 1, **labels)
    controller.wait_for("ipamgc_pod_events_total", 1, outcome="ok")
    described = lab.run("kubectl", "describe", "pod", "-n", "shop", "stuck").stdout
    assert (described.count("CannotAllocate"), "nowhere" in described.split("Events:")[1]) == (
        1,
        True,
    )
    assert "shop/stuck" in lab.condition("PodsCanAllocate", "False")
    eventually(lambda: "CannotAllocate" in reasons(lab))
    lab.api.delete("Pod", "shop/stuck", gracePeriodSeconds=0)
    lab.condition("PodsCanAllocate", "True")
    assert controller.samples("ipamgc_cannot_allocate_pods") == []


def test_without_namespaces_and_pod_events_it_works_and_says_what_it_lacks(lab, start):
    state = stuck_world()
    state.booked("shop/gone", LEAK)
    lab.plant(state)
    lab.api.ensure({"kind": "ServiceAccount", "metadata": {"namespace": "default", "name": "lean"}})
    rules = [
        {"apiGroups": ["crd.projectcalico.org", "ipamgc.io"], "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get"]},
    ]
    lab.api.ensure({"kind": "ClusterRole", "metadata": {"name": "lean"}, "rules": rules})
    binding = ["lean", "--clusterrole=lean", "--serviceaccount=default:lean"]
    lab.run("kubectl", "create", "clusterrolebinding", *binding)
    controller = start(
        kubeconfig=lab.write_kubeconfig("lean", user={"token": lab.token_of("default/lean")})
    )
    controller.wait_for("ipamgc_released_addresses_total", 1)
    assert "allow list and watch" in lab.condition("NamespacesReadable", "False")
    assert "allow create on events" in lab.condition("PodEventsDenied", "True")
    assert "shop/stuck" in lab.condition("PodsCanAllocate", "False")
    lab.condition("Ready", "True")


def test_a_release_is_counted_at_once_and_its_leak_until_the_pass_ends(lab, proxy, start):
    def counts():
        found = lab.counts()
        return found.get("leaked"), found.get("released")

    lab.plant(leaky_world())
    may_end = threading.Event()
    proxy.on("delete", "ipamhandles", before(lambda: may_end.wait(60)))
    start()
    eventually(lambda: counts() == (1, 1), "the status in the middle of a pass")
    may_end.set()
    eventually(lambda: counts() == (0, 1), "the status after it")


def test_a_repair_is_shown_and_so_is_whatever_undoes_it(lab, start):
    state = World()
    state.running("shop/db", "10.0.0.9")
    lab.plant(state)
    cni, handle = Cni(lab.api), state.of_kind("IPAMHandle")[-1]

    def lose_the_booking():
        cni.delete("n1", "shop/db", handle["spec"]["handleID"].rpartition(".")[2])

    lose_the_booking()
    lab.configure(**QUICK, dryRun=False)
    controller = start()
    controller.wait_for("ipamgc_unbooked_addresses", 1, pool="pool", node="n1")
    assert "run ipamgc repair" in lab.condition("AddressesBooked", "False")
    lab.configure(repair={"enabled": True, "gracePeriod": "100ms"})
    controller.wait_for("ipamgc_repairs_total", 1, kind="unallocated-address", pool="pool")
    lab.condition("AddressesBooked", "True")
    lab.condition("RepairsUndone", "False")
    lose_the_booking()
    assert "probably" in lab.condition("RepairsUndone", "True")
    assert controller.metric("ipamgc_repairs_undone") == 1
    eventually(lambda: reasons(lab) >= {"Repaired", "RepairsUndone"})
    eventually(lambda: lab.status()["counts"].get("repaired") == 2)
    assert [(r["ip"], r["pod"]) for r in lab.status()["recentRepairs"]] == [
        ("10.0.0.9", "shop/db")
    ] * 2


def test_the_scope_the_record_the_columns_and_the_end(lab, start):
    lab.plant(leaky_world())
    lab.configure(**QUICK, dryRun=False, pools=["defualt"], namespaces=["shop", "shpo"])
    controller = start("--log-allocations", '--initial-config={"dryRun": true}')
    message = lab.condition("ScopeFound", "False")
    assert ("defualt" in message, message.endswith(": shpo")) == (True, True)
    assert "dryRun is false, not true" in lab.condition("ConfigDrift", "True")
    for name, labels, value in [
        ("ipamgc_scope_unknown_names", {"field": "namespaces"}, 1),
        ("ipamgc_leaked_addresses_by_namespace", {"pod_namespace": "shop"}, 1),
        ("ipamgc_leak_overdue_seconds", {}, 0),
        ("ipamgc_config_drift", {}, 1),
        ("ipamgc_datastore_usable", {}, 1),
    ]:
        assert controller.metric(name, **labels) == value, name
    eventually(lambda: reasons(lab) >= {"UnknownScope", "WouldRelease"})

    booked, _ = Kubelet(lab.api, Cni(lab.api)).start("shop/new", "n1")
    lab.configure(pools=[])
    (returned,) = eventually(lambda: controller.logged("address returned"))
    assert (returned["ip"], returned["pod"]) == (LEAK, "shop/gone")
    assert [(x["ip"], x["pod"]) for x in controller.logged("address booked")] == [
        (booked, "shop/new")
    ]
    assert why_idle(parse_status(lab.status()), now=time.time()) == ""

    lab.api.patch("ClusterInformation", "default", {"spec": {"datastoreReady": False}})
    lab.condition("DatastoreUsable", "False")
    header, row = lab.columns()
    assert header[:7] == ["NAME", "MODE", "LEAKS", "RELEASES", "LAST", "PASS", "AGE"]
    assert (row[6], controller.metric("ipamgc_datastore_usable")) == ("Unusable", 0)

    controller.process.terminate()
    assert controller.process.wait(10) == 0
    assert why_idle(parse_status(lab.status()), now=time.time()).startswith(
        "the controller shut down"
    )
    assert {line["level"] for line in controller.logged()} == {"info"}

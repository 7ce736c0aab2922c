import asyncio
import gzip
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from ipamgc.operator import endpoints
from ipamgc.telemetry import memstats
from tests.lab import proxy as faults
from tests.lab import world
from tests.lab.processes import ROOT, eventually
from tests.lab.product import QUICK, ipamgc
from tests.support import LEAK, LIVE, RELEASED, leaky_world, settles


def test_series_say_what_is_there_and_vanish_with_their_pool_or_node(lab, start):
    state = leaky_world()
    state.node("n2")
    state.running("shop/borrower", "10.0.0.2", "n2")
    state.add(world.calico("IPReservation", "r", reservedCIDRs=["10.0.1.0/26", "10.0.1.0/27"]))
    lab.plant(state)
    lab.configure(**QUICK)
    controller = start("--calico-metrics")
    for name, labels, value in [
        ("ipamgc_leaked_addresses", {"pool": "pool", "reason": "pod-gone"}, 1),
        ("ipamgc_pool_size_addresses", {"pool": "pool"}, 65536),
        ("ipamgc_pool_allocated_addresses", {}, 3),
        ("ipamgc_pool_free_addresses", {}, 65536 - 64 - 3),
        ("ipamgc_pool_free_blocks", {}, 1022),
        ("ipamgc_pool_borrowed_addresses", {}, 1),
        ("ipamgc_pool_fullest_node_addresses", {"node": "n1"}, 2),
        ("ipamgc_cached_objects", {"resource": "pods"}, 3),
        ("ipam_allocations_in_use", {"ippool": "pool", "node": "n1"}, 2),
        ("ipam_allocations_borrowed", {"node": "n2"}, 1),
        ("ipam_allocations_gc_candidates", {"node": "n1"}, 1),
        ("ipam_allocations_per_node", {"node": "n2"}, 1),
        ("ipam_allocations_borrowed_per_node", {"node": "n2"}, 1),
        ("ipam_blocks", {"node": "n1"}, 1),
        ("ipam_blocks_per_node", {"node": "n1"}, 1),
        ("ipam_ippool_size", {}, 65536),
        ("ipam_ippool_reserved", {}, 64),
    ]:
        assert controller.metric(name, **labels) == value, name
    assert controller.metric("ipamgc_oldest_leak_age_seconds") > 0
    report = controller.get("/debug/findings").json()
    assert report["summary"] == {"blocks": 1, "allocations": 3, "inUse": 2, "leaked": 1}
    assert (report["findings"][0]["ip"], report["findings"][0]["due"][:2]) == (LEAK, "20")

    documented = (ROOT / "docs/monitoring.md").read_text()
    names = {s.name for s in controller.samples() if s.name.startswith("ipam")}
    assert {
        n for n in names if n not in documented and not n.endswith(("_bucket", "_sum", "_count"))
    } == set()

    lab.configure(dryRun=False)
    controller.wait_for("ipam_allocations_gc_reclamations", 1, ippool="pool", node="n1")
    lab.api.delete("IPReservation", "r")
    controller.wait_for("ipam_ippool_reserved", 0)
    lab.api.delete("Pod", "shop/borrower")
    lab.api.delete("Node", "n2")
    controller.wait_for(RELEASED, 2)
    lab.api.delete("IPPool", "pool")
    eventually(
        lambda: not [s for s in controller.samples() if {"pool", "n2"} & set(s.labels.values())]
    )
    assert controller.metric("ipam_blocks", ippool="no_ippool") == 1


def test_a_pool_that_is_being_deleted_serves_no_pods(lab, start):
    state = world.World()
    state.pool("old", "10.1.0.0/16")["metadata"]["finalizers"] = ["example.com/keep"]
    lab.plant(state)
    controller = start()
    controller.wait_for("ipamgc_pool_serves_pods", 2)
    assert controller.metric("ipamgc_pool_fallback_addresses", pool="pool") == 65536
    lab.api.delete("IPPool", "old")
    controller.wait_for("ipamgc_pool_serves_pods", 1)
    serving = {s.labels["pool"]: s.value for s in controller.samples("ipamgc_pool_serves_pods")}
    assert serving == {"pool": 1, "old": 0}
    assert controller.metric("ipamgc_pool_fallback_addresses", pool="pool") == 0


def test_text_from_the_cluster_stays_text_in_logs_labels_and_events(lab, start):
    state, name = leaky_world(), 'x"\x1b[31m}{\\\nfake 1'
    state.booked("shop/odd", "10.0.0.2", name)
    state.booked("shop/a\n%b", "10.0.0.3")
    lab.plant(state)
    controller = start("--calico-metrics", "--log-format=console")
    # No pod or Node of those names can be looked up, so neither can be proven gone.
    settles(lab, [LIVE, "10.0.0.2", "10.0.0.3"])
    eventually(lambda: repr(name) in controller.log.read_text(), "the Node's name in the log")
    controller.wait_for("ipamgc_leaked_addresses_by_node", 1, node=name)
    eventually(lambda: lab.api.list("Event"))
    assert "\x1b" not in controller.log.read_text()
    assert not any(line.startswith("fake") for line in controller.log.read_text().splitlines())
    assert not any(sample.name == "fake" for sample in controller.samples())


def test_profiles_are_bounded_and_taken_one_at_a_time(lab, start):
    lab.plant(leaky_world())
    controller = start("--lease-duration=6s", elect=True)
    stats = controller.get("/debug/memstats").json()
    assert 0 < stats["rssBytes"] <= stats["peakRssBytes"]
    assert (stats["caches"]["pods"]["objects"], stats["heapTracing"]) == (2, False)
    assert min(stats["tasks"], stats["openDescriptors"], stats["caches"]["pods"]["bytes"]) > 0
    for seconds in ("61", "-1", "nan", "soon"):
        assert controller.get(f"/debug/pprof/profile?seconds={seconds}").status == 400
    with ThreadPoolExecutor() as pool:
        heap = pool.submit(controller.get, "/debug/pprof/heap?seconds=7")
        eventually(lambda: controller.get("/debug/memstats").json()["heapTracing"])
        assert controller.get("/debug/pprof/profile?seconds=1").status == 429
    assert b"inuse_space" in gzip.decompress(heap.result().data)
    assert controller.get("/debug/memstats").json()["heapTracing"] is False
    assert controller.logged("standing by") == []
    assert b"Follower.run" in controller.get("/debug/pprof/tasks?debug=1").data


def test_kubectl_describe_shows_the_events(lab, start):
    lab.plant(leaky_world())
    start("--namespace=kube-system")
    eventually(lambda: lab.api.list("Event", fieldSelector="reason=Released"))
    events = lab.run("kubectl", "describe", "ipamgcconfig").stdout.partition("\nEvents:")[2]
    assert re.search(rf"Normal +Released .* ipamgc +Collected .*{LEAK}", events)


def test_the_configuration_is_still_watched_when_events_are_denied(lab, proxy, start):
    lab.plant(leaky_world())
    proxy.on("create", "events", faults.answer(403))
    controller = start()
    eventually(lambda: controller.metric("ipamgc_api_requests_total", verb="create", code="403"))
    lab.configure(dryRun=True)
    eventually(lambda: controller.metric("ipamgc_dry_run") == 1, timeout=30)
    assert controller.get("/healthz").status == 200
    assert controller.logged("the configuration watch failed; restarting it") == []


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it reads Linux's /proc")
def test_the_heap_profile_explains_the_whole_process_over_a_socket(lab, start):
    def ask(path):
        return ipamgc("debug", path, f"--address=unix:{lab.folder}/debug.sock").stdout

    lab.plant(leaky_world())
    lab.configure(**QUICK)
    controller = start(
        f"--debug-listen=unix:{lab.folder}/debug.sock", kubeconfig=lab.kubeconfig, forked=False
    )
    found = re.findall(r"\n(\d+) bytes\n +(.+)", ask("/debug/pprof/heap?debug=1"))
    parts, stats = {name: int(size) for size, name in found}, json.loads(ask("/debug/memstats"))
    assert sum(parts.values()) == pytest.approx(stats["rssBytes"], rel=0.03)
    assert parts.get("unexplained", 0) < 0.15 * stats["rssBytes"]
    assert parts["tables/pods"] == stats["caches"]["pods"]["bytes"]
    gauge = {s.labels["part"]: s.value for s in controller.samples("ipamgc_memory_bytes")}
    assert gauge.keys() >= {name.partition("/")[0] for name in parts}
    assert sum(gauge.values()) == pytest.approx(stats["rssBytes"], rel=0.03)
    assert parts.keys() >= {
        "interpreter/objects",
        "libraries/kopf/objects",
        "libraries/pydantic_core/mapped files",
        "findings",
        "buffers/TLS",
        "allocator/Python's pools",
    }


GROWTH = """
from ipamgc.telemetry import memstats

def measured():
    parts = memstats.breakdown({}, 0)
    return parts["unexplained",], parts["allocator", "Python's pools"]

before, _ = measured()
records = [bytes(200) for _ in range(200_000)]
unexplained, held = measured()
# Those that stay keep each arena from going back to the system.
del records[1::2]
print(unexplained - before, measured()[1] - held)
"""


def test_freed_memory_is_held_by_the_allocator_and_unknown_memory_is_unexplained():
    # In a new process, where no earlier test has left memory to be used again.
    unexplained, held = map(int, subprocess.check_output([sys.executable, "-c", GROWTH]).split())
    assert held == pytest.approx(100_000 * 240, rel=0.1)
    assert unexplained == pytest.approx(200_000 * 248, rel=0.1)


async def test_the_breakdown_is_logged_once_near_the_limit(monkeypatch):
    monkeypatch.setattr(endpoints, "_LIMIT_CHECK_SECONDS", 0)
    limits = [0, 2 * memstats.resident_bytes()[0], memstats.resident_bytes()[0]]
    monkeypatch.setattr(memstats, "memory_limit", lambda: limits[0])
    with capture_logs() as lines:
        watch = asyncio.create_task(
            endpoints.log_memory_near_limit(lambda: memstats.breakdown({"pods": 5}, 0))
        )
        while len(limits) > 1:
            await asyncio.sleep(0.01)
            assert lines == []
            del limits[0]
        await watch
    assert [(line["limit"], line["bytes"]["tables/pods"]) for line in lines] == [(limits[0], 5)]


def test_heap_tracing_from_the_start_shows_the_cache_being_built(lab, start):
    lab.plant(leaky_world())
    lab.configure()  # Passes are slow under the tracer, and these defaults make few.
    controller = start("--trace-heap", forked=False)
    assert b"tables.StoredTable." in controller.get("/debug/pprof/heap?seconds=0&debug=1").data
    assert controller.get("/debug/memstats").json()["heapTracing"] is True


@pytest.mark.skipif(not shutil.which("go"), reason="go tool pprof needs Go")
def test_go_tool_pprof_reads_every_profile(lab, start, tmp_path):
    lab.plant(leaky_world())
    controller = start(forked=False)
    for path, kind in (
        ("heap", "inuse_space"),
        ("heap?seconds=3", "inuse_space"),
        ("profile?seconds=2", "cpu"),
        ("tasks", "tasks"),
    ):
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(controller.get, f"/debug/pprof/{path}")
            while not reply.done():
                controller.get("/metrics")
        (tmp_path / "profile").write_bytes(reply.result().data)
        command = ["go", "tool", "pprof", "-top", tmp_path / "profile"]
        top = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert f"Type: {kind}" in top
        wanted = "libraries/kopf" if path == "heap" else r"BaseEventLoop._run_once|Follower.run"
        assert re.search(wanted, top)

"""One function for each cluster. Each yields (work, collector, figures)."""

import time

import psutil

from tests.bench import collectors
from tests.bench.clusters import Churn, even, loaded
from tests.bench.collectors import INFORMER, OLD_PEER, Meter, open_watches, ours, peer, worst_lag
from tests.bench.objects import count
from tests.bench.relay import Relay
from tests.lab.processes import eventually
from tests.lab.reference import reference_world
from tests.lab.world import World

OURS = "ipamgc"


_START = "start to first pass"


def _peers_start(lab, pods, names):
    for name in names:
        meter = Meter(lab)
        with peer(lab, name) as process:
            yield _START, name, meter.read(process.pid) | {"pods": pods}


def _start_up(lab, pods, *, with_peers=True):
    meter = Meter(lab)
    with ours(lab) as controller:
        figures = meter.read(controller.process.pid) | worst_lag(controller)
        assert controller.metric("ipamgc_cached_objects", resource="pods") == pods
        eventually(lambda: open_watches(lab) >= 10)
        figures |= {"pods": pods, "watches": open_watches(lab), "pod bytes": lab.pod_bytes}
        yield _START, OURS, figures
    yield from _peers_start(lab, pods, collectors.peers() if with_peers else ())


def reference(scale):
    state = reference_world()
    with loaded(state) as lab:
        yield from _start_up(lab, len(state.of_kind("Pod")))


def medium(scale):
    pods, seconds = round(50_000 * scale), max(2, round(60 * scale))
    state = even(pods)
    with loaded(state) as lab:
        yield from _start_up(lab, pods)
        churn, work = Churn(lab, state), "churn of 50 pods a second"
        for source in ("watch", "poll"):
            with ours(lab, podSource=source) as controller:
                passes, meter = (
                    controller.metric("ipamgc_sync_passes_total"),
                    Meter(lab, controller.process.pid),
                )
                rate = churn.run(50 * seconds, 50)
                figures = meter.read(controller.process.pid) | worst_lag(controller)
                passes = controller.metric("ipamgc_sync_passes_total") - passes
                figures |= {"pods/s": rate, "passes a minute": passes * 60 / figures["wall s"]}
                assert controller.metric("ipamgc_released_addresses_total") == 0
                yield work, OURS if source == "watch" else f"{OURS}, poll", figures
        for name in collectors.peers()[:1]:
            with peer(lab, name) as process:
                meter = Meter(lab, process.pid)
                rate = churn.run(50 * seconds, 50)
                yield work, name, meter.read(process.pid) | {"pods/s": rate}


def skewed(scale):
    pods = round(50_000 * scale)
    with loaded(even(pods, namespaces=round(45_000 * scale), crowded=round(2000 * scale))) as lab:
        yield from _start_up(lab, pods, with_peers=False)


def leaky(scale):
    """As medium, but half of the pods are gone, and their addresses are still in their grace."""
    state = even(round(50_000 * scale))
    for pod in state.of_kind("Pod")[::2]:
        state.remove("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
    with loaded(state) as lab:
        yield from _start_up(lab, len(state.of_kind("Pod")), with_peers=False)


def large(scale):
    pods = round(150_000 * scale)
    with loaded(even(pods)) as lab:
        # Apart from the run below, whose relay takes CPU that the peer does not have to share.
        yield from _start_up(lab, pods, with_peers=False)
        meter = Meter(lab)
        with Relay(lab) as relay, ours(lab, relay.kubeconfig, "--calico-metrics") as controller:
            pid = controller.process.pid
            relay.__exit__()
            eventually(lambda: controller.get("/readyz").status == 503)
            time.sleep(3)
            relay.__enter__()
            eventually(
                lambda: controller.metric("ipamgc_relists_total") >= 9, timeout=1800, interval=2
            )
            judged = controller.ready().get("/debug/memstats").json()["blocksJudged"]
            lab.configure(sync={"fullScanInterval": "1s"})
            blocks = count(lab, "IPAMBlock")
            eventually(
                lambda: controller.get("/debug/memstats").json()["blocksJudged"] > judged + blocks,
                timeout=300,
            )
            assert controller.metric("ipam_allocations_in_use") > pods
            caches = controller.get("/debug/memstats").json()["caches"]
            figures = meter.read(pid) | worst_lag(controller)
            figures |= {
                f"{name} MiB": cache["bytes"] / 2**20
                for name, cache in caches.items()
                if cache["bytes"] > 2**20
            }
            yield "start, relist, full scan and scrape", OURS, figures
        yield from _peers_start(lab, pods, collectors.peers()[:1])


def endurance(scale):
    """With small blocks, which the API server can take faster."""
    state, lifecycles, rounds = (
        even(max(300, round(5000 * scale)), per_node=5, prefix=29),
        round(100_000 * scale),
        max(2, round(10 * scale)),
    )
    with loaded(state) as lab, Relay(lab) as relay, ours(lab, relay.kubeconfig) as controller:
        churn, process = Churn(lab, state), psutil.Process(controller.process.pid)
        for done in range(1, rounds + 1):
            meter = Meter(lab, process.pid)
            rate = churn.run(lifecycles // rounds, 300)
            collectors.until_idle(process)
            relay.cut()
            time.sleep(1.5)
            eventually(lambda: controller.get("/readyz").status == 200 and open_watches(lab) >= 10)
            stats = controller.get("/debug/memstats").json()
            read = meter.read(process.pid)
            figures = {key: read[key] for key in read if "MiB" in key} | worst_lag(controller)
            figures |= {
                "tasks": stats["tasks"],
                "descriptors": process.num_fds(),
                "watches": open_watches(lab),
            }
            yield (
                f"after {done * lifecycles // rounds} lifecycles",
                OURS,
                figures | {"pods/s": rate},
            )
        assert controller.metric("ipamgc_released_addresses_total") == 0


def _until_no_ipam(lab):
    kinds = ("IPAMBlock", "IPAMHandle", "BlockAffinity")
    eventually(lambda: not any(count(lab, kind) for kind in kinds), timeout=300, interval=0.2)


def deletion(scale):
    state = even(max(24, round(3000 * scale)), per_node=12)
    doomed = state.of_kind("Pod", "Node")
    state.add(World().node("survivor"))
    # Calico's collector gives a deleted node no grace, and gathers changes for one second.
    lifted = {
        "deletedNodeGracePeriod": "1ms",
        "sync": {"minInterval": "1s"},
        "limits": {"writesPerSecond": 10**6},
    }
    for name in (OURS, *(name for name in collectors.peers() if name not in (INFORMER, OLD_PEER))):
        with (
            loaded(state) as lab,
            ours(lab, **lifted) if name == OURS else peer(lab, name) as running,
        ):
            pid = running.process.pid if name == OURS else running.pid
            meter = Meter(lab, pid)
            # One by one, as the API server would: objects in one transaction share a version,
            # and the peer loses some of those deletions.
            for body in doomed:
                lab.etcd.uproot([body])
            _until_no_ipam(lab)
            yield (
                "nodes and their pods deleted",
                name,
                meter.read(pid) | (worst_lag(running) if name == OURS else {}),
            )


ALL = {f.__name__: f for f in (reference, medium, skewed, leaky, large, endurance, deletion)}

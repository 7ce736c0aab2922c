"""One function for each cluster. Each yields (work, collector, figures), once for each run."""

import os
import time
from functools import partial

import psutil

from tests.bench import collectors, shapes
from tests.bench.clusters import Churn, even, loaded
from tests.bench.collectors import (
    IDLE_SECONDS,
    PEER,
    Meter,
    open_watches,
    ours,
    peer,
    timed,
    worst_lag,
)
from tests.bench.objects import count
from tests.bench.relay import Relay
from tests.lab import calico, calico_etcd, product, world
from tests.lab.cluster import ETCD, Lab
from tests.lab.processes import eventually
from tests.lab.reference import reference_world
from tests.lab.tools import from_conda_forge
from tests.lab.world import World
from tests.node import cgroups

OURS = "ipamgc"
START = "start to first pass"
_LIMITS = ("memory.max", "memory.limit_in_bytes")
_IPAM = ("IPAMBlock", "IPAMHandle", "BlockAffinity")


def _start_up(lab, pods, runs, *, with_peers=True, name=OURS):
    for _ in range(runs):
        meter = Meter(lab)
        with ours(lab) as controller:
            figures = meter.read(controller.process.pid) | worst_lag(controller)
            assert controller.metric("ipamgc_cached_objects", resource="pods") == pods
            assert controller.metric("ipamgc_pool_allocated_addresses") > pods
            if lab.schema != ETCD:
                eventually(lambda: open_watches(lab) >= 10)
                figures["watches"] = open_watches(lab)
            yield START, name, figures | {"pods": pods, "pod bytes": lab.pod_bytes}
        if with_peers and (checkout := os.environ.get("BENCH_AGAINST")):
            meter = Meter(lab)
            with ours(lab, cwd=checkout) as controller:
                yield START, "the other checkout", meter.read(controller.process.pid)
        for other in collectors.peers() if with_peers else ():
            meter = Meter(lab)
            with peer(lab, other) as process:
                yield START, other, meter.read(process.pid, idle=IDLE_SECONDS) | {"pods": pods}


def _checks(lab, runs):
    check, ours_env = [*product.IPAMGC, "check"], product.environment(KUBECONFIG=lab.kubeconfig)
    slim, whole = lab.folder / "dump.json", lab.folder / "kubectl.json"
    slim.write_text(product.ipamgc("dump", "--kubeconfig", lab.kubeconfig).stdout)
    kinds = "pods,nodes,namespaces,ippools,ipamblocks,ipamhandles,blockaffinities"
    whole.write_text(
        lab.run("kubectl", "get", f"{kinds},clusterinformations", "-A", "-ojson").stdout
    )
    commands = {
        OURS: (check, ours_env),
        f"{OURS}, from its own dump": ([*check, "--from", slim], ours_env),
        f"{OURS}, from kubectl's": ([*check, "--from", whole], ours_env),
    }
    if checkout := os.environ.get("BENCH_AGAINST"):
        commands["the other checkout"] = ["env", "-C", checkout, *check], ours_env
    if PEER in collectors.peers() and (calicoctl := calico.program("calicoctl")):
        lab.api.ensure(world.calico("KubeControllersConfiguration", "default", controllers={}))
        command = [calicoctl, "--allow-version-mismatch", "ipam", "check"]
        commands["calicoctl"] = command, calico.environment(lab.kubeconfig)
    for _ in range(runs):
        for name, (command, env) in commands.items():
            yield "check", name, timed(lab, command, env)


def reference(scale, runs):
    state = reference_world()
    with loaded(state) as lab:
        yield from _start_up(lab, len(state.of_kind("Pod")), runs)


def check(scale, runs):
    with loaded(reference_world(), leases=True) as lab:
        yield from _checks(lab, runs)


def medium(scale, runs):
    """Last, the same cluster has its IPAM moved into Calico's own etcd."""
    pods = round(50_000 * scale)
    state = even(pods)
    with loaded(state) as lab:
        yield from _start_up(lab, pods, runs)
        # The pods keep their annotations, which the etcd datastore reads past.
        entries = (entry for body in state for entry in calico_etcd.split(body)[1])
        lab.etcd.write(calico_etcd.as_text(entries))
        lab.schema = ETCD
        lab.kubeconfig = lab.write_kubeconfig("admin")
        yield from _start_up(lab, pods, runs, with_peers=False, name=f"{OURS}, etcd datastore")


def old_etcd(scale, runs):
    pods = round(50_000 * scale)
    with loaded(even(pods), etcd=from_conda_forge("etcd")) as lab:
        yield from _start_up(lab, pods, runs)


def no_snapshots(scale, runs):
    """Pages come from etcd, as they do before Kubernetes 1.34."""
    pods = round(50_000 * scale)
    with loaded(even(pods), apiserver_flags=["--feature-gates=ListFromCacheSnapshot=false"]) as lab:
        yield from _start_up(lab, pods, runs)


def churn(scale, runs):
    """Both collectors follow the same changes at the same time."""
    state, lifecycles = even(max(200, round(50_000 * scale))), max(100, round(1500 * scale))
    other, work = collectors.peers()[0], "churn of 50 pods a second"
    with loaded(state) as lab, ours(lab) as controller, peer(lab, other) as process:
        changes, pid = Churn(lab, state), controller.process.pid
        for _ in range(runs):
            passes = controller.metric("ipamgc_sync_passes_total")
            our_meter, peers_meter = Meter(lab, pid), Meter(lab, process.pid)
            rate = {"pods/s": changes.run(lifecycles, 50)}
            figures = our_meter.read(pid) | worst_lag(controller) | rate
            yield work, other, peers_meter.read(process.pid) | rate
            passes = controller.metric("ipamgc_sync_passes_total") - passes
            yield work, OURS, figures | {"passes a minute": passes * 60 / figures["wall s"]}
        assert controller.metric("ipamgc_released_addresses_total") == 0


def skewed(scale, runs):
    pods = round(50_000 * scale)
    with loaded(even(pods, namespaces=round(45_000 * scale), crowded=round(2000 * scale))) as lab:
        yield from _start_up(lab, pods, runs, with_peers=False)


def _through_a_relist(lab, pods, through=()):
    meter = Meter(lab)
    with (
        Relay(lab) as relay,
        ours(lab, relay.kubeconfig, "--calico-metrics", through=through) as controller,
    ):

        def stats():
            return controller.get("/debug/memstats").json()

        relay.__exit__()
        eventually(lambda: controller.get("/readyz").status == 503)
        time.sleep(3)
        relay.__enter__()
        eventually(lambda: controller.metric("ipamgc_relists_total") >= 9, timeout=1800, interval=2)
        controller.ready(timeout=1800)
        judged = stats()["blocksJudged"] + count(lab, "IPAMBlock")
        lab.configure(sync={"fullScanInterval": "1s"})
        eventually(lambda: stats()["blocksJudged"] > judged, timeout=300)
        assert controller.metric("ipam_allocations_in_use") > pods
        sizes = {f"{name} MiB": cache["bytes"] / 2**20 for name, cache in stats()["caches"].items()}
        large_ones = {name: size for name, size in sizes.items() if size > 1}
        parts = controller.samples("ipamgc_memory_bytes")
        large_ones |= {f"{' '.join(s.labels.values())}, MiB": s.value / 2**20 for s in parts}
        return meter.read(controller.process.pid) | worst_lag(controller) | large_ones


def large(scale, runs):
    pods = round(150_000 * scale)
    with loaded(even(pods)) as lab:
        # Apart from the runs below, whose relay takes CPU that the peer does not have to share.
        yield from _start_up(lab, pods, runs)
        for _ in range(runs):
            yield "start, relist, full scan and scrape", OURS, _through_a_relist(lab, pods)


def confined(scale, runs):
    """As large, but with no usable disk, and then in a control group, which needs root."""
    pods = round(150_000 * scale)
    with loaded(even(pods)) as lab:
        # Enough for its log, and too little for its tables.
        no_disk = ["prlimit", "--fsize=90000"]
        for _ in range(runs):
            yield "with no usable disk", OURS, _through_a_relist(lab, pods, no_disk)
        with cgroups.child("ipamgc-bench") as folders:
            (limit,) = (f for at in folders for name in _LIMITS if (f := at / name).exists())
            limit.write_text(str(100 << 20))
            enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', limit.with_name("cgroup.procs")]
            for _ in range(runs):
                yield "within a limit of 100 MiB", OURS, _through_a_relist(lab, pods, enter)


def _with_findings(lab, least):
    meter = Meter(lab)
    with ours(lab, dryRun=True) as controller:
        controller.get("/metrics")
        findings = controller.get("/debug/memstats").json()["findings"]
        assert findings >= least, findings
        return meter.read(controller.process.pid) | worst_lag(controller) | {"findings": findings}


def disaster(scale, runs):
    """As large, with a finding for every address. In dry-run, so that they all stay."""
    pods = round(150_000 * scale)
    state = even(pods)
    for work, kinds in (("every pod leaked", ["Pod"]), ("every allocation lost", _IPAM)):
        rest = World(bare=True)
        for body in state:
            if body["kind"] not in kinds:
                rest.add(body)
        # A cluster with no pod at all is never judged.
        rest.pod(
            "kube-system/proxy",
            state.of_kind("Node")[0]["metadata"]["name"],
            ["192.0.2.1"],
            hostNetwork=True,
        )
        with loaded(rest, leases=True) as lab:
            for _ in range(runs):
                yield work, OURS, _with_findings(lab, pods)


def pools(scale, runs):
    with Lab() as lab:
        for size in [max(2, round(each * scale)) for each in (50, 500)] * runs:
            dump = shapes.rack_and_team_pools(size).save(lab.folder / "dump.json")
            command = [*product.IPAMGC, "check", "--from", dump]
            figures = timed(lab, command, product.environment(), says="Healthy")
            yield f"check, {size} rack and {size} team pools", OURS, figures
        for shape, size in (
            (shapes.team_pools, 2000),
            (shapes.named_pools, 2000),
            (shapes.long_requests, 3000),
            (shapes.long_requests, 30_000),
            (shapes.many_claims, 3000),
        ):
            lab.reset()
            lab.etcd.delete_prefix("/registry/namespaces/t")
            lab.etcd.plant(map(lab.api.adapt, shape(size := max(2, round(size * scale)))))
            for _ in range(runs):
                yield f"{shape.__name__}, {size}", OURS, _through_a_node_change(lab)


def _through_a_node_change(lab):
    meter = Meter(lab)
    with ours(lab, dryRun=True, sync={"minInterval": "1s"}) as controller:
        collectors.until_idle(controller.process)
        passes = controller.metric("ipamgc_sync_passes_total")
        lab.api.patch("Node", "n1", {"metadata": {"labels": {"touched": str(time.time_ns())}}})
        eventually(lambda: controller.metric("ipamgc_sync_passes_total") > passes, "", 200, 1)
        return meter.read(controller.process.pid) | worst_lag(controller)


def endurance(scale, runs):
    """One long run, with small blocks, which the API server can take faster."""
    state, lifecycles, rounds = (
        even(max(300, round(5000 * scale)), per_node=5, prefix=29),
        round(100_000 * scale),
        max(2, round(10 * scale)),
    )
    with loaded(state) as lab, Relay(lab) as relay, ours(lab, relay.kubeconfig) as controller:
        changes, process = Churn(lab, state), psutil.Process(controller.process.pid)
        for done in range(1, rounds + 1):
            meter = Meter(lab, process.pid)
            # At 300, the API server's watches fall behind each other, and the findings that
            # this raises for a moment are what is measured.
            rate = changes.run(lifecycles // rounds, 150)
            collectors.until_idle(process)
            relay.cut()
            time.sleep(1.5)
            eventually(lambda: controller.get("/readyz").status == 200 and open_watches(lab) >= 10)
            stats = controller.get("/debug/memstats").json()
            read = meter.read(process.pid)
            figures = {key: read[key] for key in read if "MiB" in key or key == "control plane"}
            figures |= worst_lag(controller)
            figures |= {
                "findings": stats["findings"],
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
    eventually(lambda: not any(count(lab, kind) for kind in _IPAM), timeout=300, interval=0.2)


def deletion(scale, runs):
    state = even(max(24, round(3000 * scale)), per_node=12)
    doomed = state.of_kind("Pod", "Node")
    state.add(World().node("survivor"))
    # Calico's collector gives a deleted node no grace, and gathers changes for one second.
    lifted = {
        "deletedNodeGracePeriod": "1ms",
        # The burst can break a watch between a block's write and its handles', which orphans them.
        "orphanGracePeriod": "3s",
        "unsafeShortGrace": True,
        "sync": {"minInterval": "1s"},
        "limits": {"writesPerSecond": 10**6},
    }
    for name in [OURS, *{PEER}.intersection(collectors.peers())] * runs:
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


def loss(scale, runs):
    """Every block, affinity and handle is lost. Only the grace period is not the default.

    Time runs from the first write. At the larger size, nobody waits for the handles.
    """
    quick = {"repair": {"enabled": True, "gracePeriod": "3s"}, "unsafeShortGrace": True}
    for size, to_the_end in ((1800, True), (50_000, False)):
        state = even(max(60, round(size * scale)))
        pods, wanted = len(state.of_kind("Pod")), {k: len(state.of_kind(k)) for k in _IPAM}
        for body in state.of_kind(*_IPAM):
            state.remove(body["kind"], body["metadata"]["name"])

        def until_back(*kinds, wanted=wanted):
            eventually(lambda: all(count(lab, k) == wanted[k] for k in kinds), "", 3600, 0.2)

        with loaded(state) as lab, ours(lab, **quick) as controller:
            meter, began = Meter(lab, pid := controller.process.pid), time.monotonic()
            eventually(lambda: any(count(lab, kind) for kind in _IPAM), "a write", 300, 0.1)
            read = partial(meter.read, pid, idle=time.monotonic() - began)
            until_back("IPAMBlock", "BlockAffinity")
            yield f"{pods} pods, until blocks and affinities are back", OURS, read()
            if to_the_end:
                until_back("IPAMHandle")
                yield f"{pods} pods, the whole repair", OURS, read()
                written = [line["resource"] for line in controller.logged("written")]
                assert written.count("ipamblocks") == wanted["IPAMBlock"]


_SCENARIOS = (reference, check, medium, old_etcd, no_snapshots, churn, skewed, large, disaster)
ALL = {
    f.__name__.replace("_", "-"): f
    for f in (*_SCENARIOS, confined, pools, endurance, deletion, loss)
}

"""Each alert, firing and silent, by promtool."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.chart.manifests import ALERTS, CHART, render
from tests.lab.processes import ROOT

MANUAL = ROOT / "docs/monitoring.md"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")


def pool(**values):
    return {f'pool_{name}{{pool="p"}}': value for name, value in values.items()}


def fault(kind, node="", reason="r"):
    return {
        f'faults{{kind="{kind}",reason="{reason}",pool="p",node="{node}"}}': 1,
        f'findings{{kind="{kind}"}}': 1,
    }


# Names lack their ipamgc_. A number is a level series, text is promtool's notation, None is absent.
HEALTHY = {
    **pool(size_addresses=1000, free_addresses=100, fallback_addresses=0),
    **pool(size_blocks=1000, free_blocks=100, fallback_blocks=0),
    **pool(disabled=0, serves_pods=1),
    "strict_affinity": 1,
    "last_successful_sync_timestamp_seconds": "0+300x100",
    "full_scan_interval_seconds": 300,
    "leak_overdue_seconds": 60,
    "dry_run": 0,
    "leader": 1,
    "breaker_open": 0,
    "config_valid": 1,
    "datastore_usable": 1,
    "repairs_undone": 0,
    'scope_unknown_names{field="pools"}': 0,
    'findings{kind="duplicate-address"}': 0,
    "process_resident_memory_bytes": 90,
    "memory_limit_bytes": 100,
}


def refused(who, reason, nodes=("n1",), pool="p"):
    """As the controller reports it, with the nodes past the top 20 as one."""
    places = [(pool, node) for node in nodes[:20]] + [("(other)", "(other)")] * (len(nodes) > 20)
    name = f'cannot_allocate_{who}{{reason="{reason}",pool="%s",node="%s"}}'
    series = {name % place: 3 for place in places}
    if who == "pods":
        series[f'cannot_allocate_pods_by_namespace{{reason="{reason}",pod_namespace="shop"}}'] = 3
    return series


def of_pool(reason):
    return f'{{pool="p",reason="{reason}"}}'


IN_POOL = '{pool="p"}'
MANY = [f"n{number}" for number in range(30)]
TENANTS = ("invalid-request", "requested-pool-unusable", "address-taken", "address-outside-pools")
FULL = pool(free_addresses=0, free_blocks=0) | refused("nodes", "no-free-address", MANY)
OUTAGE = FULL | refused("pods", "no-free-address", MANY)
HELD = {f'held_addresses{{node="{node}"}}': 2 for node in MANY[:3]}
WANTED = HELD | {f'held_addresses_wanted{{node="{node}"}}': 1 for node in MANY[:3]}
UNBOOKED = {f'unbooked_addresses{{pool="p",node="{node}"}}': 1 for node in MANY[:20]}
# Not 0: after one full scan the two replicas would tie, and topk would choose either.
STALE = {"last_successful_sync_timestamp_seconds": -1}
STANDBY = {"leader": 0}
PAGES = {
    "CannotAllocate",
    "HeldAddressWanted",
    "NoTunnelAddress",
    "UnbookedAddress",
    "DuplicateAddress",
    "BreakerOpen",
}
# A change to the healthy series, and the alerts that it fires within half an hour.
SCENES = [
    ({},),
    (refused("pods", "block-limit"), "CannotAllocate" + of_pool("block-limit")),
    (refused("nodes", "block-limit", MANY), "NodeCannotAllocate" + of_pool("block-limit")),
    (
        refused("pods", "no-free-block") | refused("nodes", "no-free-block", MANY),
        "CannotAllocate" + of_pool("no-free-block"),
    ),
    (dict.fromkeys(refused("pods", "block-limit"), "_x6 3"),),
    (FULL, "PoolExhausted" + IN_POOL),
    (OUTAGE, "PoolExhausted" + IN_POOL, "CannotAllocate" + of_pool("no-free-address")),
    (
        OUTAGE | WANTED | fault("no-tunnel-address", "n1", "no-free-address"),
        "PoolExhausted" + IN_POOL,
        "CannotAllocate" + of_pool("no-free-address"),
    ),
    *(
        (refused("pods", reason), f'PodRequestRefused{{namespace="shop",reason="{reason}"}}')
        for reason in TENANTS
    ),
    (HELD,),
    (
        WANTED | refused("pods", "address-taken"),
        "HeldAddressWanted",
        'PodRequestRefused{namespace="shop",reason="address-taken"}',
    ),
    (
        WANTED | refused("pods", "no-matching-pool"),
        "HeldAddressWanted",
        "CannotAllocate" + of_pool("no-matching-pool"),
    ),
    (
        fault("no-tunnel-address", "n1") | fault("no-tunnel-address", "n2"),
        'NoTunnelAddress{reason="r"}',
    ),
    # A new node takes a while to get its own.
    (dict.fromkeys(fault("no-tunnel-address", "n1"), "1 1 1 stale"),),
    (fault("pool-overlap", "n1") | fault("pool-overlap", "n2"), "PoolOverlap" + IN_POOL),
    (fault("outside-pools", "n1"), "PodsOutsidePools"),
    (fault("stale-endpoint", "n1"), "StaleEndpoint"),
    (
        UNBOOKED | {'unbooked_addresses{pool="(other)",node="(other)"}': 9},
        "UnbookedAddress" + IN_POOL,
    ),
    (dict.fromkeys(UNBOOKED, "1 stale"),),
    ({"repairs_undone": 1}, "RepairsUndone"),
    (fault("duplicate-address", "n1"), "DuplicateAddress" + IN_POOL),
    (fault("invalid-block"), "InvalidBlock" + IN_POOL),
    (fault("block-limit", "n1"), 'NodeNearBlockLimit{node="n1"}'),
    (fault("pool-exhausted"),),
    (pool(free_addresses=99), "PoolNearlyExhausted" + IN_POOL),
    (pool(free_addresses=0), "PoolExhausted" + IN_POOL),
    (pool(free_addresses=0, fallback_addresses=5), "PoolNearlyExhausted" + IN_POOL),
    (pool(free_addresses=0, fallback_addresses=100),),
    (pool(free_addresses=0, free_blocks=0, serves_pods=0),),
    (pool(free_addresses=0, free_blocks=0, serves_pods=0, disabled=1),),
    (pool(free_blocks=99), "BlocksNearlyExhausted" + IN_POOL),
    (pool(free_blocks=0, fallback_blocks=100),),
    (pool(free_blocks=0) | {"strict_affinity": 0},),
    (STALE, "NoRecentPass"),
    (STANDBY, "NoLeader"),
    ({"leader": "1 0 1x100"},),
    ({"last_successful_sync_timestamp_seconds": None}, "NoRecentPass"),
    ({"datastore_usable": 0}, "DatastoreUnusable"),
    ({"config_valid": 0}, "ConfigInvalid"),
    ({'scope_unknown_names{field="pools"}': 1}, 'ScopeNotFound{field="pools"}'),
    ({"leak_overdue_seconds": 1000}, "LeakStuck"),
    ({"leak_overdue_seconds": 1000, "dry_run": 1},),
    ({"leak_overdue_seconds": 1000, "leader": 0}, "NoLeader"),
    ({"breaker_open": 1}, "BreakerOpen"),
    ({"process_resident_memory_bytes": 95}, "MemoryNearLimit"),
    ({"memory_limit_bytes": 0},),
]
FALLING, SLOW, ONE_STEP = "480-3x100", "480-0.5x100", "900x30 200x70"
# And those that it fires within eight hours.
TRENDS = [
    (HELD, "AddressesHeld"),
    (dict.fromkeys(HELD, "2x60 stale"),),
    (pool(free_addresses=FALLING), "PoolExhaustionForecast" + IN_POOL),
    (pool(free_blocks=FALLING), "BlocksExhaustionForecast" + IN_POOL),
    (pool(free_addresses=SLOW, free_blocks=SLOW),),
    (pool(free_addresses=ONE_STEP, free_blocks=ONE_STEP),),
    (pool(free_addresses=FALLING, free_blocks=FALLING, serves_pods=0),),
    (pool(free_addresses=FALLING, fallback_addresses=5000),),
    (pool(free_blocks=FALLING, fallback_blocks=5000),),
    (pool(free_blocks=FALLING) | {"strict_affinity": 0},),
]
# The leader's change, the standby's, and the alerts that they fire within half an hour.
DISAGREEMENTS = [
    (FULL, STALE, "PoolExhausted" + IN_POOL, "NoRecentPass"),
    (STALE, FULL, "PoolExhausted" + IN_POOL, "NoRecentPass"),
    ({}, STALE | OUTAGE | UNBOOKED | {"breaker_open": 1}, "NoRecentPass"),
    (STALE | OUTAGE, {}, "NoRecentPass"),
    (FULL | STALE, STALE, "PoolExhausted" + IN_POOL, "NoRecentPass"),
    ({"datastore_usable": 0}, STALE, "DatastoreUnusable", "NoRecentPass"),
    ({"config_valid": 0}, STALE, "ConfigInvalid", "NoRecentPass"),
    (
        {"breaker_open": 1},
        {"last_successful_sync_timestamp_seconds": "200+300x100"},
        "BreakerOpen",
    ),
    ({}, {"leak_overdue_seconds": 1000}),
]


def rules(*values):
    flags = (f"--set={value}" for value in ("prometheusRule.enabled=true", *values))
    return render("--show-only=templates/prometheusrule.yaml", *flags)[0]["spec"]


def labelled(series, labels):
    name, _, rest = series.partition("{")
    return f"{name}{{{labels},{rest or '}'}"


def inputs(change, target):
    for series, value in (HEALTHY | change).items():
        name = series if series.startswith("process_") else f"ipamgc_{series}"
        if value is not None:
            values = value if isinstance(value, str) else f"{value}x100"
            yield {"series": labelled(name, target), "values": values}


def replicas(leader, standby):
    return [*inputs(leader, 'instance="a"'), *inputs(standby | STANDBY, 'instance="b"')]


def expectation(span, alerts):
    """Exactly these alerts have fired at some time in the span. Each that pages has fired once."""
    by = "alertname, cluster, pool, node, reason, field, namespace"
    labels = (
        labelled("{" + rest if rest else "", f'alertname="Ipamgc{name}"')
        for name, _, rest in (alert.partition("{") for alert in alerts)
    )
    fired = 'max_over_time(ALERTS{alertstate="firing",severity="%s"}[' + span + "])"
    return {
        "expr": f"sum by ({by}) ({fired % 'critical'}) or max by ({by}) ({fired % 'warning'})",
        "eval_time": span,
        "exp_samples": [{"labels": text, "value": 1} for text in labels],
    }


def promtool(folder, tests):
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules()))
    document = {
        "rule_files": ["rules.yaml"],
        "evaluation_interval": "5m",
        "tests": [{"interval": "5m", **test} for test in tests],
    }
    (folder / "test.yaml").write_text(yaml.safe_dump(document))
    command = ["promtool", "test", "rules", "test.yaml"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_promtool
@pytest.mark.long
def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    tests = [
        {
            "name": str(change),
            "input_series": replicas(change, change),
            "promql_expr_test": [expectation(span, alerts)],
        }
        for span, scenes in (("30m", SCENES), ("8h", TRENDS))
        for change, *alerts in scenes
    ]
    promtool(tmp_path, tests)
    fired = {alert.partition("{")[0] for _, *alerts in SCENES + TRENDS for alert in alerts}
    assert {f"Ipamgc{name}" for name in fired} == set(ALERTS)


def test_only_what_stops_pods_or_endangers_their_addresses_pages():
    severities = {
        name.removeprefix("Ipamgc"): r["labels"]["severity"] for name, r in ALERTS.items()
    }
    assert severities == dict.fromkeys(severities, "warning") | dict.fromkeys(PAGES, "critical")


@needs_promtool
def test_a_stale_replica_neither_hides_an_alert_nor_raises_one(tmp_path):
    tests = [
        {
            "name": str((leader, standby)),
            "input_series": replicas(leader, standby),
            "promql_expr_test": [expectation("30m", alerts)],
        }
        for leader, standby, *alerts in DISAGREEMENTS
    ]
    promtool(tmp_path, tests)


@needs_promtool
def test_one_clusters_silence_is_heard_in_a_shared_prometheus(tmp_path):
    gone = dict.fromkeys(HEALTHY) | {"last_successful_sync_timestamp_seconds": "0 300 stale"}
    still = {"expr": 'count(ALERTS{alertstate="firing"})', "eval_time": "8h"}
    tests = [
        {
            "input_series": [*inputs(change, 'cluster="sick"'), *inputs({}, 'cluster="well"')],
            "promql_expr_test": [
                expectation("8h", [alert + '{cluster="sick"}']),
                {**still, "exp_samples": [{"labels": "{}", "value": 1}]},
            ],
        }
        for change, alert in ((gone, "NoRecentPass"), (STANDBY, "NoLeader"))
    ]
    promtool(tmp_path, tests)


@needs_promtool
def test_an_alert_names_its_subject_and_a_healthy_cluster_does_not_hide_it(tmp_path):
    change = pool(free_addresses=0) | fault("block-limit", "n1") | fault("duplicate-address")
    change |= refused("pods", "block-limit") | refused("pods", "invalid-request", pool="none")
    change |= refused("nodes", "no-enabled-pool", pool="none")
    expected = {
        "IpamgcPoolExhausted": (
            {"pool": "p"},
            "Pool p has no free address, and no other pool takes its pods.",
        ),
        "IpamgcNodeNearBlockLimit": ({"node": "n1"}, "Node n1 is near Calico's limit on blocks."),
        "IpamgcDuplicateAddress": (
            {"pool": "p"},
            "1 address(es) of pool p have more than one owner.",
        ),
        "IpamgcCannotAllocate": (
            {"pool": "p", "reason": "block-limit"},
            "Pods wait because Calico refuses them an address of pool p: block-limit.",
        ),
        "IpamgcNodeCannotAllocate": (
            {"pool": "none", "reason": "no-enabled-pool"},
            "On some nodes, Calico would refuse a new pod an address: no-enabled-pool.",
        ),
        "IpamgcPodRequestRefused": (
            {"namespace": "shop", "pod_namespace": "shop", "reason": "invalid-request"},
            "Calico refuses the address or pool that 3 pod(s) in namespace shop ask for: "
            "invalid-request.",
        ),
    }
    checks = [
        {
            "alertname": name,
            "eval_time": "30m",
            "exp_alerts": [
                {
                    "exp_labels": {"cluster": "sick", **ALERTS[name]["labels"], **labels},
                    "exp_annotations": {**ALERTS[name]["annotations"], "summary": summary},
                }
            ],
        }
        for name, (labels, summary) in expected.items()
    ]
    series = [*inputs(change, 'cluster="sick"'), *inputs({}, 'cluster="well"')]
    promtool(tmp_path, [{"input_series": series, "alert_rule_test": checks}])


@needs_promtool
def test_the_dashboard_gives_the_chosen_clusters_time_to_exhaustion(tmp_path):
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        assert not re.search(r'\b(ipamgc|process)_\w+\b(?!\{cluster=~"\$cluster")', target["expr"])
    (panel,) = (panel for panel in panels if panel["title"] == "Time to exhaustion")
    # After an hour, 444 are left, and three go every five minutes.
    checks = [
        {
            "expr": f"round({target['expr'].replace('$cluster', cluster)})",
            "eval_time": "1h",
            "exp_samples": samples,
        }
        for target in panel["targets"]
        for cluster, samples in (("sick", [{"labels": IN_POOL, "value": 44400}]), ("well", []))
    ]
    falling = pool(free_addresses=FALLING, free_blocks=FALLING)
    series = [*inputs(falling, 'cluster="sick"'), *inputs({}, 'cluster="well"')]
    promtool(tmp_path, [{"input_series": series, "promql_expr_test": checks}])


def test_each_alert_can_be_turned_off_or_given_labels():
    off = ",".join(f"prometheusRule.alerts.{name}.enabled=false" for name in ALERTS)
    assert not any("alert" in rule for rule in rules(off)["groups"][0]["rules"])

    (group,) = rules(
        "prometheusRule.alertLabels.team=network",
        "prometheusRule.alerts.IpamgcLeakStuck.enabled=false",
        "prometheusRule.alerts.IpamgcBreakerOpen.labels.severity=page",
        "prometheusRule.alerts.IpamgcBreakerOpen.labels.team=platform",
        "prometheusRule.alerts.IpamgcBreakerOpen.for=1h",
        "prometheusRule.runbookUrl=https://wiki.example/ipam",
    )["groups"]
    found = {rule["alert"]: rule for rule in group["rules"] if "alert" in rule}
    assert ALERTS.keys() - found.keys() == {"IpamgcLeakStuck"}
    breaker = found.pop("IpamgcBreakerOpen")
    assert (breaker["labels"], breaker["for"]) == ({"severity": "page", "team": "platform"}, "1h")
    assert breaker["annotations"]["runbook_url"] == "https://wiki.example/ipam#ipamgcbreakeropen"
    for name, rule in found.items():
        assert rule["labels"] == {**ALERTS[name]["labels"], "team": "network"}
        assert rule["for"] == ALERTS[name]["for"]


def test_each_alert_links_to_the_section_of_its_own_name():
    # The second is the former default, which `helm upgrade --reuse-values` keeps.
    for spec in (rules(), rules("prometheusRule.runbookUrl=docs/runbook.md")):
        alerts = (rule for rule in spec["groups"][0]["rules"] if "alert" in rule)
        links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in alerts}
        assert links == {name: f"docs/monitoring.md#{name.lower()}" for name in ALERTS}


def test_each_alert_and_each_link_in_the_manual_leads_to_a_section():
    manual = MANUAL.read_text()
    headings = re.findall(r"^##+ (.+)", manual, re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    assert {name.lower() for name in ALERTS} <= anchors
    assert set(re.findall(r"\]\(#([^)]+)\)", manual)) <= anchors

"""The alerts and the dashboard, in a real Prometheus."""

import json
import re
import shutil
import subprocess
from contextlib import suppress

import pytest
import urllib3
import yaml

from tests.chart.manifests import CHART, render
from tests.lab.processes import ROOT, eventually, free_port, kill, spawn
from tests.lab.product import QUICK
from tests.lab.tools import tool
from tests.support import leaky_world

RULES = {
    r["alert"]: r
    for r in yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
}
POOL = {'ipamgc_pool_size_addresses{pool="p"}': 100, 'ipamgc_pool_size_blocks{pool="p"}': 100}
HEALTHY = {
    **POOL,
    "ipamgc_last_successful_sync_timestamp_seconds": 1500,
    "ipamgc_full_scan_interval_seconds": 300,
    "ipamgc_leak_overdue_seconds": 60,
    "ipamgc_dry_run": 0,
    "ipamgc_leader": 1,
    "ipamgc_breaker_open": 0,
    'ipamgc_pool_free_addresses{pool="p"}': 10,
    'ipamgc_pool_free_blocks{pool="p"}': 10,
    'ipamgc_pool_disabled{pool="p"}': 0,
    "process_resident_memory_bytes": 90,
    "ipamgc_memory_limit_bytes": 100,
}
# A change to the healthy series, and the one alert that it fires.
SCENES = [
    ({}, None),
    ({"ipamgc_last_successful_sync_timestamp_seconds": 0}, "IpamgcNoRecentPass"),
    ({"ipamgc_last_successful_sync_timestamp_seconds": None}, "IpamgcNoRecentPass"),
    ({"ipamgc_leak_overdue_seconds": 1000}, "IpamgcLeakStuck"),
    ({"ipamgc_leak_overdue_seconds": 1000, "ipamgc_dry_run": 1}, None),
    ({"ipamgc_breaker_open": 1}, "IpamgcBreakerOpen"),
    ({'ipamgc_pool_free_addresses{pool="p"}': 9}, "IpamgcPoolNearlyExhausted"),
    ({'ipamgc_pool_free_blocks{pool="p"}': 9}, "IpamgcBlocksNearlyExhausted"),
    ({'ipamgc_pool_free_blocks{pool="p"}': 0, 'ipamgc_pool_disabled{pool="p"}': 1}, None),
    ({'ipamgc_findings{kind="block-limit"}': 1}, "IpamgcNodeNearBlockLimit"),
    ({'ipamgc_findings{kind="duplicate-address"}': 1}, "IpamgcDuplicateAddress"),
    ({'ipamgc_findings{kind="invalid-block"}': 1}, "IpamgcInvalidBlock"),
    ({"process_resident_memory_bytes": 95}, "IpamgcMemoryNearLimit"),
    ({"ipamgc_memory_limit_bytes": 0}, None),
]


@pytest.fixture(scope="module")
def rendered():
    return {
        b["kind"]: b
        for b in render("--set=prometheusRule.enabled=true,grafanaDashboard.enabled=true")
    }


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_each_alert_fires_when_it_should_and_only_then(rendered, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rendered["PrometheusRule"]["spec"]))
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": series, "values": f"{value}+0x30"}
                for series, value in (HEALTHY | change).items()
                if value is not None
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "29m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}]
                    if alert
                    else [],
                }
            ],
        }
        for change, alert in SCENES
    ]
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests})
    )
    done = subprocess.run(
        ["promtool", "test", "rules", "test.yaml"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert {alert for _, alert in SCENES} == {None, *RULES}


def test_each_alert_links_to_a_section_of_the_runbook():
    headings = re.findall(r"^## (.+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    anchors = {f"docs/runbook.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {rule["annotations"]["runbook_url"] for rule in RULES.values()} <= anchors


def test_prometheus_scrapes_the_controller_and_evaluates_everything(lab, start, rendered, tmp_path):
    state = leaky_world()
    state.pod("shop/twin", ips=["10.0.0.0"])
    lab.plant(state)
    lab.configure(**QUICK)
    controller, port = start(), free_port()
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rendered["PrometheusRule"]["spec"]))
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [
            {
                "job_name": "ipamgc",
                "static_configs": [{"targets": [f"127.0.0.1:{controller.port}"]}],
            }
        ],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    server = spawn(
        [tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}"],
        tmp_path / "log",
        cwd=tmp_path,
    )

    def ask(path, **fields):
        reply = urllib3.request(
            "GET", f"http://127.0.0.1:{port}/api/v1/{path}", fields=fields, retries=False
        )
        assert reply.status == 200, reply.data
        return reply.json()["data"]

    def scraped():
        with suppress(urllib3.exceptions.HTTPError, AssertionError):
            return ask("query", query="count_over_time(ipamgc_leader[1m]) > 4")["result"]

    try:
        eventually(scraped, "five scrapes")
        rules = ask("rules")["groups"][0]["rules"]
        assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(RULES, "ok")
        assert [rule["name"] for rule in rules if rule["alerts"]] == ["IpamgcDuplicateAddress"]
        for name in {
            name
            for rule in RULES.values()
            for name in re.findall(r"(?:ipamgc|process)_\w+", rule["expr"])
        }:
            assert ask("query", query=name)["result"], name
        dashboard = json.loads(rendered["ConfigMap"]["data"]["ipamgc.json"])
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            assert ask("query", query=re.sub(r"\$__\w+", "1m", target["expr"]))["result"], target
    finally:
        kill(server)

"""The alerts and the dashboard, in a real Prometheus."""

import json
import re
from contextlib import suppress

import pytest
import urllib3
import yaml

from tests.chart.manifests import ALERTS, render
from tests.lab.processes import eventually, free_port, kill, spawn
from tests.lab.product import QUICK
from tests.lab.tools import tool
from tests.lab.world import ANNOTATION
from tests.support import leaky_world


@pytest.fixture(scope="module")
def rendered():
    return {
        b["kind"]: b
        for b in render("--set=prometheusRule.enabled=true,grafanaDashboard.enabled=true")
    }


def troubled_world():
    """With a finding for each series that exists only while something is wrong."""
    world = leaky_world()
    world.remove("IPPool", "pool")
    world.pool("pool", "10.0.0.0/16", nodeSelector="!has(spare)")
    world.pod("shop/twin", ips=["10.0.0.0"])
    world.pod("shop/db", ips=["10.0.0.9"])
    world.node("n2", labels={"spare": "true"}, ready=True)
    world.pod("shop/stuck", "n2")
    world.node("silent", ready="Unknown")
    world.booked("shop/cut-off", "10.0.0.2", "silent")
    world.pod("shop/fixed", annotations={ANNOTATION + "ipAddrs": '["10.0.0.2"]'}, age=600)
    return world


def test_prometheus_scrapes_the_controller_and_evaluates_everything(lab, start, rendered, tmp_path):
    lab.leases.cut_off.add("silent")
    lab.plant(troubled_world())
    lab.configure(**QUICK)
    controller, port = start(), free_port()
    controller.wait_for("ipamgc_held_addresses_wanted", 1, node="silent")
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rendered["PrometheusRule"]["spec"]))
    configuration = {
        "global": {"scrape_interval": "300ms", "evaluation_interval": "300ms"},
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
        recorded, *rules = ask("rules")["groups"][0]["rules"]
        assert (recorded["type"], recorded["health"]) == ("recording", "ok")
        assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(ALERTS, "ok")
        pending = {
            (rule["name"], alert["labels"].get("reason"))
            for rule in rules
            for alert in rule["alerts"]
        }
        assert pending == {
            ("IpamgcDuplicateAddress", None),
            ("IpamgcUnbookedAddress", None),
            ("IpamgcAddressesHeld", None),
            ("IpamgcHeldAddressWanted", None),
            ("IpamgcPodRequestRefused", "address-taken"),
            ("IpamgcCannotAllocate", "no-matching-pool"),
            ("IpamgcNodeCannotAllocate", "no-matching-pool"),
        }
        dashboard = json.loads(rendered["ConfigMap"]["data"]["ipamgc.json"])
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        expressions = " ".join([*queries, *(rule["expr"] for rule in ALERTS.values())])
        for name in set(re.findall(r"(?:ipamgc|process)_\w+", expressions)):
            assert ask("query", query=name)["result"], name
        for query in queries:
            # Grafana leaves $cluster empty where no series has that label.
            filled = re.sub(r"\$__\w+", "1m", query).replace("$cluster", "")
            # Nothing shrinks here. test_alerts.py has the time to exhaustion.
            assert ask("query", query=filled)["result"] or "deriv" in query, query
    finally:
        kill(server)

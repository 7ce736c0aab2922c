"""What the values render."""

import json
import subprocess

import pytest

from ipamgc import __version__
from tests.chart.dist import package_chart
from tests.chart.manifests import render, template
from tests.lab.processes import ROOT
from tests.lab.product import environment
from tests.lab.tools import tool

IPAM = ("ipamblocks", "ipamhandles", "blockaffinities")
READ = {"get", "list", "watch"}


def rendered(*values, **as_json):
    flags = [f"--set={value}" for value in values]
    flags += [f"--set-json={key}={json.dumps(value)}" for key, value in as_json.items()]
    objects = {}
    # By kind and name. The kind alone gives the one with the shortest name.
    for body in sorted(render(*flags), key=lambda body: -len(body["metadata"]["name"])):
        objects[body["kind"]] = objects[body["kind"], body["metadata"]["name"]] = body
    return objects


def kinds(objects):
    return {body["kind"] for body in objects.values()}


def pod_of(objects):
    spec = objects["Deployment"]["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


def verbs(role, resource):
    return {v for rule in role["rules"] if resource in rule["resources"] for v in rule["verbs"]}


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("replicas=2", "replicas"),
        ("rbac.readonly=true", "readonly"),
        ("config.dryrun=false", "dryrun"),
        ("config.sync.minInterval=5", "minInterval"),
        ("config.limits.writesPerSecond=0", "writesPerSecond"),
        ("config.keep.namespace={shop}", "namespace"),
        ("resources.limit.memory=1Gi", "limit"),
        ("prometheusRule.alerts.IpamgcLeakStuk.enabled=false", "IpamgcLeakStuk"),
        ("prometheusRule.alerts.IpamgcLeakStuck.disabled=true", "disabled"),
        ("prometheusRule.alertLabels.on-call=network", "on-call"),
        ("apiServer.host=https://api.example", "host"),
        ("apiServer.host=api.example:6443", "host"),
        ("rbac.readOnly=true,config.dryRun=false", "choose one"),
        ("rbac.readOnly=true,etcd.enabled=true", "read-only etcd user"),
    ],
)
def test_typos_and_contradictions_are_refused(value, named):
    done = template(f"--set={value}")
    assert (done.returncode, named in done.stderr) == (1, True)


def test_what_is_optional_is_off_until_asked_for():
    plain = kinds(rendered())
    optional = ("serviceMonitor", "prometheusRule", "grafanaDashboard", "networkPolicy")
    full = rendered(
        "replicaCount=2,hostNetwork=true,crds.enabled=false,logAllocations=true",
        *(f"{name}.enabled=true" for name in optional),
    )
    assert kinds(full) - plain == {
        "PodDisruptionBudget",
        "ServiceMonitor",
        "PrometheusRule",
        "ConfigMap",
        "NetworkPolicy",
    }
    assert plain - kinds(full) == {"CustomResourceDefinition"}
    pod, container = pod_of(full)
    assert pod["hostNetwork"] is True
    assert "podAntiAffinity" in pod["affinity"]
    assert "--log-allocations" in container["args"]
    pod_labels = full["Deployment"]["spec"]["template"]["metadata"]["labels"]
    for selector, labels in (
        (full["ServiceMonitor"]["spec"]["selector"], full["Service"]["metadata"]["labels"]),
        (full["PodDisruptionBudget"]["spec"]["selector"], pod_labels),
        (full["NetworkPolicy"]["spec"]["podSelector"], pod_labels),
    ):
        assert selector["matchLabels"].items() <= labels.items()


def test_the_role_grants_each_write_only_where_it_is_needed():
    plain = rendered()
    assert verbs(plain["ClusterRole"], "namespaces") == READ
    assert verbs(plain["ClusterRole"], "events") == {"create"}
    assert verbs(plain["ClusterRole"], "ipamgcconfigs") == {*READ, "create"}
    assert verbs(plain["Role"], "configmaps") == verbs(plain["Role"], "events") == set()
    auditor = rendered("rbac.readOnly=true,podEvents=false")
    assert verbs(auditor["ClusterRole"], "events") == set()
    assert "--no-pod-events" in pod_of(auditor)[1]["args"]
    on_etcd = rendered("etcd.enabled=true")
    for resource in IPAM:
        assert verbs(plain["ClusterRole"], resource) == {*READ, "create", "update", "delete"}
        assert verbs(auditor["ClusterRole"], resource) == READ
        assert verbs(on_etcd["ClusterRole"], resource) == READ
    patches = [verbs(each["ClusterRole"], "pods/status") for each in (plain, auditor, on_etcd)]
    assert patches == [{"patch"}, set(), set()]
    for each in (plain, auditor, on_etcd):
        leases = each["Role", "ipamgc-node-leases"]
        assert leases["metadata"]["namespace"] == "kube-node-lease"
        assert (verbs(leases, "leases"), verbs(each["ClusterRole"], "leases")) == ({"get"}, set())
    events = auditor["Role", "ipamgc-events"]
    assert (events["metadata"]["namespace"], verbs(events, "events")) == ("default", {"create"})


def test_the_on_call_roles_are_bound_to_nobody():
    objects, names = rendered(), {"ipamgc-read", "ipamgc-write"}
    assert not names & {body["roleRef"]["name"] for body in objects.values() if "roleRef" in body}
    read, write = (objects["ClusterRole", name] for name in sorted(names))
    assert {verb for rule in read["rules"] for verb in rule["verbs"]} == {"get", "list"}
    for resource in (resource for rule in read["rules"] for resource in rule["resources"]):
        assert verbs(read, resource) <= verbs(write, resource)
    assert ("ClusterRole", "ipamgc-read") not in rendered("rbac.onCallRoles=false")


@pytest.mark.parametrize(
    ("values", "listener"),
    [
        ("hostNetwork=false", "127.0.0.1:6060"),
        ("hostNetwork=true", "unix:/run/ipamgc/debug.sock"),
        ("hostNetwork=true,debugListen=", ""),
        ("hostNetwork=true,debugListen=127.0.0.1:7000", "127.0.0.1:7000"),
        ("debugListen=unix:/run/ipamgc/other.sock", "unix:/run/ipamgc/other.sock"),
    ],
)
def test_the_debug_routes_are_not_open_to_the_node(values, listener):
    pod, container = pod_of(rendered(values))
    assert f"--debug-listen={listener}" in container["args"]
    writable = {volume["name"] for volume in pod.get("volumes", ()) if "emptyDir" in volume}
    paths = [m["mountPath"] for m in container.get("volumeMounts", ()) if m["name"] in writable]
    assert paths == ["/var/tmp", *["/run/ipamgc"] * listener.startswith("unix:")]


def test_only_on_the_host_network_may_it_land_on_a_node_without_a_pod_network():
    def tolerated(objects):
        return {(each["key"], each.get("effect")) for each in pod_of(objects)[0]["tolerations"]}

    taints = ("node.kubernetes.io/not-ready", "node.kubernetes.io/network-unavailable")
    outage = {(key, "NoSchedule") for key in taints}
    assert not outage & tolerated(rendered())
    assert tolerated(rendered("hostNetwork=true")) == outage | tolerated(rendered())
    own = rendered("hostNetwork=true", tolerations=[{"key": "own", "operator": "Exists"}])
    assert tolerated(own) == {*outage, ("own", None)}


@pytest.mark.parametrize(
    ("server", "port"),
    [
        ({"host": "api.example", "port": 8443}, 8443),
        # With no default, as after --reuse-values.
        ({"host": "fd00::1", "port": None}, 6443),
    ],
)
def test_the_api_server_can_be_reached_without_kube_proxy(server, port):
    objects = rendered("networkPolicy.enabled=true", apiServer=server)
    assert pod_of(objects)[1]["env"] == [
        {"name": "KUBERNETES_SERVICE_HOST", "value": server["host"]},
        {"name": "KUBERNETES_SERVICE_PORT", "value": str(port)},
    ]
    (egress,) = objects["NetworkPolicy"]["spec"]["egress"]
    assert egress["ports"].count({"protocol": "TCP", "port": port}) == 1


def test_openshift_may_assign_the_user():
    pod, container = pod_of(rendered())
    for context in (pod["securityContext"], container["securityContext"]):
        assert not {"runAsUser", "runAsGroup", "fsGroup"} & context.keys()
    # The kubelet enforces runAsNonRoot only against a numeric user in the image.
    assert pod["securityContext"]["runAsNonRoot"] is True
    assert "\nUSER 65532:65532\n" in (ROOT / "Dockerfile").read_text()


def test_extra_objects_are_templates_whether_mappings_or_text():
    name = "{{ .Release.Name }}-extra"
    objects = rendered(
        extraObjects=[
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}},
            f"apiVersion: v1\nkind: LimitRange\nmetadata:\n  name: {name}\n",
        ]
    )
    for kind in ("Secret", "LimitRange"):
        assert objects[kind]["metadata"] == {"name": "ipamgc-extra"}


def test_the_network_policy_opens_only_the_ports_in_use():
    def ports(rules):
        return {port["port"] for rule in rules for port in rule["ports"]}

    policy = rendered("networkPolicy.enabled=true,containerPort=8000")["NetworkPolicy"]["spec"]
    assert (ports(policy["ingress"]), ports(policy["egress"])) == ({8000}, {53, 443, 6443})
    policy = rendered("networkPolicy.enabled=true,etcd.enabled=true")["NetworkPolicy"]["spec"]
    assert ports(policy["egress"]) == {53, 443, 6443, 2379}
    peers, egress = [{"podSelector": {}}], [{"ports": [{"port": 8443}]}]
    own = {"enabled": True, "metricsFrom": peers, "egress": egress}
    policy = rendered(networkPolicy=own)["NetworkPolicy"]["spec"]
    assert (policy["ingress"][0]["from"], policy["egress"]) == (peers, egress)


def test_etcd_is_reached_through_the_objects_of_calicos_manifest():
    def sources(container):
        return {
            variable["name"]: variable.get("value")
            or "{name}/{key}".format(**next(iter(variable["valueFrom"].values())))
            for variable in container["env"]
        }

    # With no defaults, as after --reuse-values from the released chart.
    pod, container = pod_of(rendered("etcd.enabled=true,etcd.configMap=null,etcd.tlsSecret=null"))
    assert sources(container) == {
        "DATASTORE_TYPE": "etcdv3",
        "ETCD_ENDPOINTS": "calico-config/etcd_endpoints",
        "ETCD_CA_CERT_FILE": "calico-config/etcd_ca",
        "ETCD_CERT_FILE": "calico-config/etcd_cert",
        "ETCD_KEY_FILE": "calico-config/etcd_key",
    }
    (volume, _), (mount, _) = pod["volumes"], container["volumeMounts"]
    assert volume == {"name": mount["name"], "secret": {"secretName": "calico-etcd-secrets"}}
    assert mount["mountPath"] == "/calico-secrets"

    pod, container = pod_of(rendered("etcd.enabled=true,etcd.tlsSecret=,etcd.userSecret=user"))
    assert pod["volumes"] == [{"name": "cache", "emptyDir": {}}]
    credentials = {"ETCD_USERNAME": "user/username", "ETCD_PASSWORD": "user/password"}
    assert credentials.items() <= sources(container).items()


def test_a_released_chart_names_its_own_image_manual_and_place(tmp_path):
    chart = package_chart(tmp_path, "Example/ipamgc")
    flags = ("--dry-run=client", "--set=prometheusRule.enabled=true")
    command = [tool("helm"), "install", "ipamgc", chart, *flags]
    text = subprocess.check_output(command, text=True, env=environment())
    image, home = "ghcr.io/example/ipamgc", "https://github.com/Example/ipamgc"
    assert f'image: "{image}:{__version__}"' in text
    assert f"runbook_url: {home}/blob/v{__version__}/docs/monitoring.md#ipamgcnoleader" in text
    assert f"helm upgrade ipamgc oci://{image}/charts/ipamgc --version {__version__} " in text

"""What a version of ipamgc offers, as lists of facts. A later version must keep every one.

record.py runs these functions on a release, and the tests run them on this checkout.
"""

import json
import subprocess
import sys
from contextlib import contextmanager

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.lab import world
from tests.lab.checker import Ipam
from tests.lab.processes import ROOT, eventually
from tests.lab.product import Controller, environment, ipamgc
from tests.lab.tools import tool

LEAK, LIVE = "10.0.0.1", "10.0.0.0"
# Every field of the first release, none at its default.
SPEC = {
    "dryRun": False,
    "leakGracePeriod": "500ms",
    "deletedNodeGracePeriod": "500ms",
    "orphanGracePeriod": "500ms",
    "unsafeShortGrace": True,
    "pools": ["pool"],
    "podSource": "poll",
    "sync": {"minInterval": "100ms", "fullScanInterval": "1s"},
    "limits": {"writesPerSecond": 1000, "maxSuspectPodsPercent": 90},
}
# Scripts compare these with fixed words. Of other values, only the type is promised.
_WORDS = (
    ".kind",
    ".cause",
    ".verdict",
    ".owner",
    ".rule",
    ".type",
    "addresses[].state",
    "addresses[].reason",
    "findings[].reason",
    "recentReleases[].reason",
)
_QUESTIONS = (
    "check",
    "check -o json",
    "check --output json --all --show-blocks --show-borrowed",
    *(
        f"explain {subject} -o json"
        for subject in (LIVE, LEAK, "10.0.0.1/32", "10.0.0.60", "10.0.9.1", "10.9.0.1")
    ),
    *(f"explain {name} -o json" for name in ("shop/borrower", "shop/nobody", "n1", "nowhere")),
    "explain 10.0.0.300",
    "check --from /nonexistent",
    "check --no-such-flag",
)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ROUTES = (
    "/metrics /healthz /readyz /debug/findings /debug/memstats /debug/pprof/ /debug/pprof/tasks "
    "/debug/pprof/tasks?debug=1 /debug/pprof/heap?seconds=0 /debug/pprof/profile?seconds=0 "
    "/debug/pprof/profile?seconds=x"
)
_DESCRIBE_COMMANDS = """
import click, json
from ipamgc.cli.main import main
print(json.dumps(main.to_info_dict(click.Context(main, **main.context_settings)), default=str))
"""


def leaves(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, f"{path}[]")
    else:
        yield path, value


def shape(document):
    keys = {f".{key}" for key in document}
    return keys | {
        f"{path} = {value}" if path.endswith(_WORDS) else f"{path}: {type(value).__name__}"
        for path, value in leaves(document)
    }


def _at(source):
    return {"cwd": source, "env": {"PYTHONPATH": str(source)}}


def commands(source):
    command = [sys.executable, "-c", _DESCRIBE_COMMANDS]
    root = json.loads(subprocess.check_output(command, cwd=source, env=environment()))
    facts = {}
    for name, described in {"": root, **root["commands"]}.items():
        found = facts[f"ipamgc {name}".strip()] = set()
        for parameter in described["params"]:
            is_option = parameter["param_type_name"] == "option"
            for flag in parameter["opts"] + parameter["secondary_opts"] if is_option else ["ARG"]:
                found.add(f"{flag} {'alone' if parameter.get('is_flag') else 'with a value'}")
                found.add(f"{flag} {'required' if parameter['required'] else 'optional'}")
                found |= {f"{flag} takes {word}" for word in parameter["type"].get("choices", ())}
                found |= {f"{flag} repeats"} if parameter["multiple"] else set()
                for key in ("default", "envvar"):
                    if parameter[key] and "UNSET" not in str(parameter[key]):
                        found.add(f"{flag} {key} {parameter[key]}")
    return facts


def answers(ask, dump):
    """`ask(*words)` gives an exit code and standard output."""
    facts = {}
    for question in _QUESTIONS:
        code, output = ask(*question.split(), "--from", dump)
        facts[question] = {f"exit {code}"} | (
            shape(json.loads(output)) if "json" in question else set()
        )
    return facts


def releases(source, lab, report):
    """Against the planted cluster."""
    facts = {}
    for words in (
        "release --grace 0s",
        f"release --ip {LIVE} --grace 0s --yes",
        "release --pool nowhere -y",
        "release --from-report {report} --node n1 --pool pool --grace 0s --all --ignore-breaker -y",
        f"explain {LEAK} --context lab",
        "check --context nowhere",
    ):
        before = Ipam(lab.api).allocations.keys()
        arguments = [word.format(report=report) for word in words.split()]
        done = ipamgc(*arguments, "--kubeconfig", lab.kubeconfig, **_at(source))
        freed = sorted(before - Ipam(lab.api).allocations.keys())
        facts[words] = {f"exit {done.returncode}", f"frees {freed}"}
    return facts


@contextmanager
def lease_reads(lab):
    """The one upgrade step, by the changelog's own commands."""
    lines = (ROOT / "CHANGELOG.md").read_text().splitlines()
    role, binding = (x.split() for x in lines if x.startswith("kubectl -n kube-node-lease "))
    lab.run(*role)
    lab.run(*binding)
    try:
        yield
    finally:
        lab.run("kubectl", "-n", "kube-node-lease", "delete", "role,rolebinding", "ipamgc-leases")


@contextmanager
def _installed(lab, folder):
    """A release's own CRD and permissions, as after an upgrade of the image alone."""
    ours = lab.api.get("CustomResourceDefinition", "ipamgcconfigs.ipamgc.io")

    def define(spec):
        patch = {"spec": {"versions": spec["versions"]}}
        lab.api.patch("CustomResourceDefinition", ours["metadata"]["name"], patch)

    define(yaml.safe_load((folder / "crd.yaml").read_text())["spec"])
    lab.run("kubectl", "apply", "-f", folder / "rbac.yaml")
    try:
        yield lab.write_kubeconfig("release", user={"token": lab.token_of("kube-system/ipamgc")})
    finally:
        lab.run("kubectl", "delete", "-f", folder / "rbac.yaml")
        lab.api.delete("Lease", "kube-system/ipamgc")
        define(ours["spec"])


def _series(controller):
    text = controller.get("/metrics").data.decode()
    return {
        f"{family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def controller(source, lab, folder):
    """Against the planted cluster: first in dry-run, and then enforcing."""
    seed = json.dumps(SPEC | {"dryRun": True, "podSource": "watch"})
    flags = ["--calico-metrics", "--namespace=kube-system", f"--initial-config={seed}"]
    # An upgrade alone must not start to book it.
    lab.plant([world.pod("shop/unbooked", "n1", ["10.0.0.4"], age=3600)])
    before = set(Ipam(lab.api).allocations)
    with (
        _installed(lab, folder) as kubeconfig,
        lease_reads(lab),
        Controller(lab.folder, kubeconfig, *flags, **_at(source)) as running,
    ):
        running.ready()
        eventually(lambda: running.logged("would release address"), "a decision")
        eventually(lambda: lab.counts().get("leaked"), "the status")
        replies = {route: running.get(route) for route in _ROUTES.split()}
        metrics, status = _series(running), shape(lab.status())
        lab.configure(**SPEC)
        eventually(lambda: lab.api.get("IPAMHandle", "k8s-pod-network.orphan") is None, "cleaning")
        eventually(lambda: len(lab.status().get("recentReleases", ())) >= 2, "releases")
        running.passes()
        metrics |= _series(running)
        running.process.terminate()
        code = running.process.wait(60)
    after = set(Ipam(lab.api).allocations)
    return {
        "routes": {
            f"{route} {reply.status} {reply.headers['Content-Type'].partition(';')[0]}"
            for route, reply in replies.items()
        },
        "/debug/findings": shape(replies["/debug/findings"].json()),
        "/debug/memstats": {f".{key}" for key in replies["/debug/memstats"].json()},
        "metrics": metrics,
        "status": status | shape(lab.status()),
        "log of a release": set().union(*map(shape, running.logged("released address"))),
        "outcome": {
            f"frees {sorted(before - after)}",
            f"books {sorted(after - before)}",
            f"exit {code} on SIGTERM",
        },
    }


def chart(folder, values):
    command = [tool("helm"), "template", "gc", folder, "--namespace=ipam", f"--values={values}"]
    facts = {}
    for body in filter(None, yaml.load_all(subprocess.check_output(command, text=True), _LOADER)):
        if body["kind"] == "CustomResourceDefinition":
            del body["spec"]["versions"]
        facts[f"{body['kind']} {body['metadata']['name']}"] = {
            f"{path} = {value}"
            for path, value in leaves(body)
            if not path.endswith(("/chart", "/version", ".json"))
            and (".rules[]." not in path or ".groups" not in path or path.endswith(".alert"))
        }
    return facts

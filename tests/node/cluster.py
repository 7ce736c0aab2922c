"""The cluster: the lab's control plane in the hub, and three nodes that run Calico."""

import json
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import urllib3

from tests.lab.api import Api, ApiFailure, key_of, plural
from tests.lab.cluster import Lab
from tests.lab.etcd import Etcd
from tests.lab.processes import eventually
from tests.lab.tools import tool
from tests.node import calico_node, daemons, isolation
from tests.node.host import run
from tests.node.node import Node

IPAM_KINDS = ("IPAMBlock", "IPAMHandle", "BlockAffinity")
TUNNEL_ANNOTATIONS = tuple(f"projectcalico.org/IPv{n}VXLANTunnelAddr" for n in (4, 6))
_WORKLOADS = (
    ("apps/v1", "Deployment"),
    ("apps/v1", "ReplicaSet"),
    ("apps/v1", "StatefulSet"),
    ("policy/v1", "PodDisruptionBudget"),
    ("networking.k8s.io/v1", "NetworkPolicy"),
)


def condition(body, kind):
    found = (c["status"] for c in body["status"].get("conditions", ()) if c["type"] == kind)
    return next(found, None)


def together(work, items):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(work, items))


def nothing_left(problems, timeout=120, interval=0.5):
    """Waits until `problems` returns none, and else fails with the last that it returned."""
    deadline = time.monotonic() + timeout
    while left := problems():
        assert time.monotonic() < deadline, f"after {timeout}s: {left}"
        time.sleep(interval)


def _collection(version, kind, namespace):
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{'/apis' if '/' in version else '/api'}/{version}{scope}/{plural(kind)}"


class Cluster(Lab):
    def __init__(self):
        isolation.require_inside()
        super().__init__()
        self.folder, self.url, self.etcd = daemons.FOLDER, daemons.API_SERVER, Etcd(daemons.ETCD)
        self.folder.mkdir()
        self.ca, self.kubeconfig = str(self.folder / "apiserver.crt"), daemons.kubeconfig("admin")
        self.api = Api(self.url, self.ca, self.token)
        self.daemons = daemons.control_plane()
        self.nodes = self.node1, self.node2, self.node3 = [Node(number) for number in (1, 2, 3)]

    def __enter__(self):
        self._make_keys()
        self._start_control_plane()
        self.install(calico_node.definitions())
        for body in (*calico_node.configurations(), *calico_node.pools()):
            self.create(body)
        self.create(calico_node.daemon_set())
        for node in self.nodes:
            self.renew_cni_credentials(node)
        self.start()
        self.healthy()
        self._new_books = self._books()
        return self

    def __exit__(self, *_):
        """Everything ends with PID 1."""

    def _make_keys(self):
        for name in ("sa", "client"):
            flags = f"ecparam -name prime256v1 -genkey -noout -out {name}.key"
            run("openssl", *flags.split(), cwd=self.folder)
        # With this the API server reaches the kubelets, for logs and exec.
        flags = "req -x509 -new -key client.key -subj /O=system:masters/CN=api -out client.crt"
        run("openssl", *flags.split(), cwd=self.folder)
        users = {name: (name, "system:masters") for name in ("admin", "calico-node")}
        users |= {node.name: (f"system:node:{node.name}", "system:nodes") for node in self.nodes}
        rows = []
        for name, (user, group) in users.items():
            token = self.token if name == "admin" else secrets.token_hex(16)
            self.write_kubeconfig(name, user={"token": token})
            rows.append(f"{token},{user},{name},{group}\n")
        (self.folder / "tokens.csv").write_text("".join(rows))

    def _start_control_plane(self):
        def serving():
            self.daemons["kube-apiserver"].check()
            with suppress(ApiFailure, urllib3.exceptions.HTTPError, OSError):
                return self.api.request("GET", "/readyz") == "ok"

        for name in ("etcd", "kube-apiserver"):
            self.daemons[name].start()
        eventually(serving, "kube-apiserver", 300)
        for daemon in self.daemons.values():
            daemon.start()

    def start(self):
        """Whatever is not running."""
        self._start_control_plane()
        together(Node.start, self.nodes)

    def create(self, body):
        """An object of any group."""
        where = body["apiVersion"], body["kind"], body["metadata"].get("namespace")
        return self.api.request("POST", _collection(*where), body)

    def node(self, name):
        return next(node for node in self.nodes if node.name == name)

    def ready(self, node):
        """The status of its Ready condition."""
        body = self.api.get("Node", node.name)
        return body and condition(body, "Ready")

    def calico_pod(self, node):
        """Its calico-node, unless that is on its way out."""
        where = {"labelSelector": calico_node.SELECTOR}
        pods = self.api.list("Pod", fieldSelector=f"spec.nodeName={node.name}", **where)
        return next((pod for pod in pods if "deletionTimestamp" not in pod["metadata"]), None)

    def restart_calico(self, *nodes):
        """Returns once the old ones have ended."""
        keys = [key_of(self.calico_pod(node)) for node in nodes]
        for key in keys:
            self.api.delete("Pod", key, gracePeriodSeconds=1)
        eventually(lambda: not any(self.api.get("Pod", key) for key in keys), "calico-node to end")

    def _unhealthy(self, node):
        body, pod = self.api.get("Node", node.name), self.calico_pod(node)
        if not body or condition(body, "Ready") != "True" or body["spec"].get("taints"):
            return f"{node.name} takes no pods"
        if not pod or condition(pod, "Ready") != "True":
            return f"{node.name}'s calico-node is not ready"
        said = tuple(body["metadata"]["annotations"].get(name) for name in TUNNEL_ANNOTATIONS)
        return said != node.tunnels() and f"{node.name}'s tunnels have {node.tunnels()}, not {said}"

    def healthy(self, *nodes, timeout=180):
        """Waits until these nodes, or all, take pods and have their tunnels."""
        nothing_left(lambda: [*filter(None, map(self._unhealthy, nodes or self.nodes))], timeout)

    def renew_cni_credentials(self, node):
        """The token of a new ServiceAccount, as calico-node's installer would write it."""
        name = f"calico-cni-plugin-{node.name}"
        account = {
            "kind": "ServiceAccount",
            "metadata": {"namespace": "kube-system", "name": name},
        }
        binding = {
            "kind": "ClusterRoleBinding",
            "metadata": {"name": name},
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", **account["metadata"]}],
        }
        for body in (account, binding):
            self.api.ensure(body)
        path = self.api.path("ServiceAccount", key_of(account)) + "/token"
        issued = self.api.request("POST", path, {"spec": {"expirationSeconds": 86_400}})
        self.write_kubeconfig(f"cni-{node.name}", user={"token": issued["status"]["token"]})

    def revoke_cni_credentials(self, node):
        """Returns once the API server has forgotten that the token was good."""
        document = json.loads(Path(daemons.kubeconfig(f"cni-{node.name}")).read_text())
        plugin = Api(self.url, self.ca, document["users"][0]["user"]["token"])
        self.api.delete("ServiceAccount", f"kube-system/calico-cni-plugin-{node.name}")

        def refused():
            try:
                plugin.get("Node", node.name)
            except ApiFailure as failure:
                return failure.code == 401

        eventually(refused, "the token to be refused")

    def sandboxes(self):
        return [sandbox for node in self.nodes for sandbox in node.sandboxes()]

    def sandbox_of(self, key):
        (sandbox,) = (sandbox for sandbox in self.sandboxes() if sandbox.pod == key)
        return sandbox

    def addresses(self):
        """The IPv4 address on each running sandbox's interface, by pod."""
        return {sandbox.pod: sandbox.addresses[0] for sandbox in self.sandboxes()}

    def held_by(self, *keys):
        """The addresses of both families on these pods' interfaces."""
        return {ip for box in self.sandboxes() if box.pod in keys for ip in box.addresses}

    def interfaces(self):
        """(address, network namespace) for each address on a pod's interface."""
        networks = (pair for node in self.nodes for pair in node.interfaces().items())
        return {(ip, network) for network, addresses in networks for ip in addresses}

    def in_use(self):
        return {ip for ip, _ in self.interfaces()}

    def kill_sandbox(self, key):
        sandbox = self.sandbox_of(key)
        self.node(sandbox.node).kill(sandbox)

    @contextmanager
    def losing_sandboxes(self, *keys):
        """containerd forgets these pods, so they get no DEL. The kubelets are back afterwards."""
        sandboxes = [self.sandbox_of(key) for key in keys]
        nodes = [self.node(name) for name in {sandbox.node for sandbox in sandboxes}]
        together(lambda node: node.daemons["kubelet"].stop(), nodes)
        try:
            together(lambda sandbox: self.node(sandbox.node).erase(sandbox), sandboxes)
            together(lambda node: node.daemons["containerd"].stop(), nodes)
            yield
        finally:
            together(Node.start, nodes)

    def erase_ipam(self):
        for kind in IPAM_KINDS:
            self.api.request("DELETE", self.api.path(kind))

    def save_etcd(self):
        file = self.folder / f"{secrets.token_hex(4)}.snapshot"
        run(tool("etcdctl"), f"--endpoints={daemons.ETCD}", "snapshot", "save", file)
        return file

    def restore_etcd(self, snapshot):
        """As Kubernetes documents it: every component is restarted, and the containers run on."""
        newer = Path(tool("etcd")).with_name("etcdutl")  # From 3.6, etcdctl cannot restore.
        clients = [node.daemons[name] for node in self.nodes for name in ("kubelet", "kube-proxy")]
        together(lambda daemon: daemon.stop(patience=0), [*clients, *self.daemons.values()])
        shutil.rmtree(self.folder / "etcd")
        program = newer if newer.exists() else tool("etcdctl")
        run(program, "snapshot", "restore", snapshot, f"--data-dir={self.folder / 'etcd'}")
        self.start()
        self.restart_calico(*self.nodes)

    def clear(self):
        """Three healthy nodes with IPAM as it was new, whatever a scenario left behind."""
        for node in self.nodes:
            node.reconnect()
            if not self.api.get("Node", node.name):  # Only a kubelet that starts registers it.
                node.daemons["kubelet"].stop()
        self.start()
        for node in self.nodes:
            node.file(calico_node.HOLD).unlink(missing_ok=True)
            node.write_network()
            self.renew_cni_credentials(node)
            body = eventually(lambda: self.api.get("Node", node.name), node.name)  # noqa: B023
            if body["spec"]:
                self.api.patch("Node", node.name, {"spec": {"taints": None, "unschedulable": None}})
        for version, kind in _WORKLOADS:
            self.api.request("DELETE", _collection(version, kind, "default"))

        def no_pods():
            pods = self.api.path("Pod", "default/")
            self.api.request("DELETE", pods, {"gracePeriodSeconds": 1})
            return not self.api.request("GET", pods)["items"]

        eventually(no_pods, "the pods to go", 180, interval=0.5)
        eventually(lambda: not self.interfaces(), "their interfaces to go", 180)
        eventually(self._renew_books, "IPAM to be as new", interval=0.5)
        self.api.request("DELETE", self.api.path("Event", "default/"))
        self.healthy()

    def _books(self):
        """Calico's pools and IPAM data by kind and name, and each Node's tunnel addresses."""
        books = {
            kind: {
                key_of(body): {"labels": body["metadata"].get("labels", {}), "spec": body["spec"]}
                for body in self.api.list(kind)
            }
            for kind in ("IPPool", *IPAM_KINDS)
        }
        notes = {key_of(n): n["metadata"].get("annotations", {}) for n in self.api.list("Node")}
        return books | {
            "Node": {
                node.name: {name: notes[node.name].get(name) for name in TUNNEL_ANNOTATIONS}
                for node in self.nodes
            }
        }

    def _renew_books(self):
        """True once nothing was left to change. calico-node may be writing them too."""
        wanted, found = self._new_books, self._books()
        with suppress(ApiFailure):
            for kind in ("IPPool", *IPAM_KINDS):
                for name in found[kind].keys() - wanted[kind].keys():
                    self.api.delete(kind, name)
                for name, parts in wanted[kind].items():
                    if name not in found[kind]:
                        metadata = {"name": name, "labels": parts["labels"]}
                        self.api.create({"kind": kind, "metadata": metadata, "spec": parts["spec"]})
                    elif found[kind][name] != parts:
                        body = self.api.get(kind, name)
                        body["metadata"]["labels"] = parts["labels"]
                        self.api.update(body | {"spec": parts["spec"]})
            for name, annotations in wanted["Node"].items():
                if found["Node"][name] != annotations:
                    self.api.patch("Node", name, {"metadata": {"annotations": annotations}})
        return found == wanted

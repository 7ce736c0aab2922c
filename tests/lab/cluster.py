"""The control plane."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import urllib3
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.lab import calico_etcd, crds
from tests.lab.api import Api, ApiFailure
from tests.lab.etcd import Etcd
from tests.lab.leases import Leases
from tests.lab.processes import eventually, free_port, kill, spawn
from tests.lab.tools import tool

# As a schema, this is Calico's etcd datastore, in the lab's etcd.
ETCD = "etcd"
DATASTORES = (crds.DEFAULT, ETCD)

_CRD = "CustomResourceDefinition"
_RESET = (
    "pods",
    "minions",
    "events",
    "daemonsets",
    "leases/default",
    "leases/kube-node-lease",
    "crd.projectcalico.org",
    "projectcalico.org",
    "kubevirt.io",
    "ipamgc.io",
)


class Lab:
    def __init__(self, *, apiserver_flags=(), env=None, etcd=None):
        self.folder = Path(tempfile.mkdtemp(prefix="ipamgc-lab-"))
        self.token = secrets.token_hex(16)
        self.url = f"https://127.0.0.1:{free_port()}"
        self.ca = str(self.folder / "apiserver.crt")
        self.etcd = Etcd(f"http://127.0.0.1:{free_port()}")
        self.api = self._crd_api = Api(self.url, self.ca, self.token)
        self._etcd_api = calico_etcd.EtcdApi(self.url, self.ca, self.token, self.etcd)
        self.leases = Leases(self.etcd)
        self.schema = self.apiserver = self._etcd = None
        # The lab is short of CPU, not of memory.
        self._flags, self._env = apiserver_flags, os.environ | (env or {"GOGC": "300"})
        self._etcd_program = etcd or tool("etcd")
        self._peer = f"http://127.0.0.1:{free_port()}"

    def __enter__(self):
        try:
            key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
            (self.folder / "sa.key").write_bytes(key)
            (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
            self.start()
            self.reset()
            self.leases.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.leases.stop()
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        folder = self.folder
        if self._etcd is None:
            flags = f"""--listen-client-urls={self.etcd.url} --advertise-client-urls={self.etcd.url}
                --listen-peer-urls={self._peer} --initial-advertise-peer-urls={self._peer}
                --initial-cluster=default={self._peer} --quota-backend-bytes={8 << 30}
                --unsafe-no-fsync --heartbeat-interval=100 --election-timeout=500"""
            command = [self._etcd_program, f"--data-dir={folder / 'etcd'}", *flags.split()]
            self._etcd = spawn(command, folder / "etcd.log", env=self._env)
        flags = f"""--etcd-servers={self.etcd.url} --bind-address=127.0.0.1
            --secure-port={self.url.rpartition(":")[2]} --advertise-address=127.0.0.1
            --endpoint-reconciler-type=none --authorization-mode=RBAC
            --disable-admission-plugins=ServiceAccount --service-cluster-ip-range=192.0.2.0/24
            --service-account-issuer=https://lab.invalid --cert-dir=. --token-auth-file=tokens.csv
            --service-account-key-file=sa.key --service-account-signing-key-file=sa.key"""
        command = [tool("kube-apiserver"), *flags.split(), *self._flags]
        log = folder / "apiserver.log"
        self.apiserver = spawn(command, log, cwd=folder, env=self._env)

        def ready():
            assert self.apiserver.poll() is None, log.read_text()[-2000:]
            with suppress(ApiFailure, urllib3.exceptions.HTTPError, OSError):
                return self.api.request("GET", "/readyz") == "ok"

        eventually(ready, "kube-apiserver", timeout=600, interval=0.2)

    def stop(self, *, etcd=True):
        if self.apiserver:
            kill(self.apiserver)
        if etcd and self._etcd:
            # Gently, so that its data is whole for a restart.
            self._etcd.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._etcd.wait(10)
            kill(self._etcd)
            self._etcd = None

    def write_kubeconfig(self, name, *, server=None, user=None, etcd=None):
        """On the etcd datastore, a file beside it tells product.py where etcd is."""
        cluster = {"server": server or self.url, "certificate-authority": self.ca}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user or {"token": self.token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(document))
        path.chmod(0o600)
        Path(f"{path}.etcd").write_text((etcd or self.etcd.url) if self.schema == ETCD else "")
        return str(path)

    @property
    def calico_variables(self):
        """Those that point Calico's own programs at its datastore here."""
        if self.schema == ETCD:
            return {"DATASTORE_TYPE": "etcdv3", "ETCD_ENDPOINTS": self.etcd.url}
        return {"DATASTORE_TYPE": "kubernetes"}

    @property
    def versions(self):
        return {
            "kube-apiserver": self.api.request("GET", "/version")["gitVersion"],
            "flags": " ".join(self._flags),
            "etcd": self.etcd.call("maintenance/status")["version"],
        }

    def calico_name(self, node):
        return calico_etcd.host_of(node) if self.schema == ETCD else node

    def token_of(self, account):
        """A token for the ServiceAccount namespace/name."""
        path = self.api.path("ServiceAccount", account) + "/token"
        return self.api.request("POST", path, {"spec": {}})["status"]["token"]

    def run(self, program, *arguments, check=True, **options):
        """kubectl or helm, as the admin."""
        home = {"KUBECONFIG": self.kubeconfig, "HOME": str(self.folder)}
        command = [tool(program), *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | home, capture_output=True, text=True, **options
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def install(self, definitions):
        present = self.api.names(_CRD)
        definitions = [d for d in definitions if d["metadata"]["name"] not in present]
        for definition in definitions:
            self.api.create(definition)
        for spec in (definition["spec"] for definition in definitions):
            root = f"/apis/{spec['group']}/{spec['versions'][0]['name']}"
            eventually(lambda: self._serves(root, spec["names"]["plural"]), root)  # noqa: B023

    def _serves(self, root, name):
        with suppress(ApiFailure):
            self.api.request("GET", f"{root}/{name}", limit=1)
            return name in [entry["name"] for entry in self.api.request("GET", root)["resources"]]

    def uninstall(self, names):
        for name in names:
            self.api.delete(_CRD, name)
        eventually(lambda: not self.api.names(_CRD) & set(names), "CRDs to go")

    def reset(self, schema=crds.DEFAULT):
        """An empty cluster with just this Calico schema, or none, and our own CRD."""
        for prefix in _RESET:
            self.etcd.delete_prefix(f"/registry/{prefix}/")
        self.etcd.delete_prefix("/calico/")
        self.leases.cut_off.clear()
        wanted = crds.definitions(schema) if schema and schema != ETCD else []
        ours = crds.ours()
        kept = [ours, *wanted] if schema == self.schema else [ours]
        self.uninstall(self.api.names(_CRD) - {d["metadata"]["name"] for d in kept})
        self.install([*wanted, ours])
        shutil.rmtree(self.folder / ".kube", ignore_errors=True)  # kubectl's discovery cache
        self.api = self._etcd_api if schema == ETCD else self._crd_api
        self.schema, self.api.calico = schema, crds.api_version(schema or "")
        self.kubeconfig = self.write_kubeconfig("admin")

    def plant(self, bodies):
        bodies = list(bodies)
        for name in {body["metadata"].get("namespace") for body in bodies} - {None}:
            self.api.ensure({"kind": "Namespace", "metadata": {"name": name}})
        if self.schema == ETCD:
            halves = [*map(calico_etcd.split, bodies)]
            # Pods first, as in a real cluster: an allocation without its pod is a leak.
            self.etcd.plant(self.api.adapt(rest) for rest, _ in halves if rest)
            self.etcd.write(calico_etcd.as_text(e for _, entries in halves for e in entries))
        else:
            self.etcd.plant(map(self.api.adapt, bodies))
        if any(body["kind"] == "Node" for body in bodies):
            self.leases.renew()

    def configure(self, **spec):
        body = {"kind": "IPAMGCConfig", "metadata": {"name": "default"}, "spec": spec}
        if self.api.get("IPAMGCConfig", "default"):
            self.api.patch("IPAMGCConfig", "default", {"spec": spec})
        else:
            self.api.create(body)

    def status(self):
        return (self.api.get("IPAMGCConfig", "default") or {}).get("status", {})

    def counts(self):
        return self.status().get("counts", {})

    def columns(self):
        """The words of the heading and of the one row that `kubectl get ipamgcconfig` prints."""
        heading, row = self.run("kubectl", "get", "ipamgcconfig").stdout.splitlines()
        return heading.split(), row.split()

    def condition(self, name, status):
        """Wait for a condition to have this status, and return its message."""

        def found():
            conditions = self.status().get("conditions", ())
            return [c for c in conditions if (c["type"], c["status"]) == (name, status)]

        return eventually(found, f"condition {name}={status}")[0]["message"]

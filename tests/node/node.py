"""One node: what really runs on it, from containerd and the kernel, and the ways to break it."""

import ipaddress
import json
import os
import shlex
import shutil
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.lab import calico
from tests.lab.processes import eventually
from tests.node import cgroups, daemons, isolation
from tests.node.host import LOGS, STATE, run
from tests.node.images import ARCHIVES, PAUSE
from tests.node.isolation import BRIDGE, HUB_IP, HUB_IP6

_BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
_CRI = "io.kubernetes.cri."
_KUBELET_HEALTH = ("127.0.0.1", 10248)


class Sandbox(NamedTuple):
    id: str
    pod: str
    node: str
    network: Path
    addresses: tuple  # IPv4 first.

    @property
    def identity(self):
        """What its web server answers."""
        return f"{self.pod}@{self.node}"


def _addresses(*interfaces):
    """Those of the calling thread's network, less the link-local ones."""
    found = psutil.net_if_addrs()
    return tuple(
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in interfaces
        for entry in found.get(name, ())
        if entry.family == family and not ipaddress.ip_address(entry.address).is_link_local
    )


class Node:
    def __init__(self, number):
        self.name = f"node{number}"
        self.ip, self.ip6 = f"{HUB_IP}{number}", f"{HUB_IP6}{number}"
        self.logs, self._state, self._pid = LOGS / self.name, STATE / self.name, None
        self._mac = f"02:00:00:00:00:1{number}"
        self._groups = cgroups.nested(self.name)
        init = [sys.executable, "-m", "tests.node.init", self.name]
        self._init = daemons.Daemon(
            "init",
            [*init, *self._groups, "--", "sleep", "infinity"],
            on=self.name,
            launcher=isolation.UNSHARE.split,
            env=os.environ | {isolation.OUTSIDE: " ".join(isolation.namespaces())},
        )
        self.daemons = daemons.of_node(self)

    @property
    def pid(self):
        """Of its PID 1, as the hub sees it. None while it has no power."""
        if not self._pid and (process := self._init.process):
            self._pid = process.pid
        return self._pid

    def file(self, path):
        """One of its files, as the hub sees it."""
        return Path(f"/proc/{self.pid}/root{path}")

    @property
    def network(self):
        return Path(f"/proc/{self.pid}/ns/net")

    def launcher(self):
        files = (shlex.quote(f"{group}/cgroup.procs") for group in cgroups.folders_of(self.pid))
        script = "".join(f"echo $$ > {file} && " for file in files) + 'exec "$@"'
        namespaces = ("--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup")
        return ["sh", "-c", script, "-", "nsenter", f"--target={self.pid}", *namespaces]

    def run(self, *command, **options):
        return run("nsenter", f"--target={self.pid}", "--mount", "--net", *command, **options)

    def start(self):
        """Whatever is not running, the node itself included."""
        booting = not self._init.running
        if booting:
            self._boot()
        self.daemons["containerd"].start()
        eventually(self._containerd_answers, "containerd")
        if booting:
            self.load(PAUSE)
        self.daemons["kube-proxy"].start()
        eventually(self._kubelet_is_up, "the kubelet", 120)

    def _boot(self):
        def sealed():
            self._init.check()
            # Until it has mounted its own /run, the hub's mark shows through.
            with suppress(FileNotFoundError):
                return not self.file(isolation.SEALED).samefile(isolation.SEALED)

        self._init.start()
        eventually(sealed, f"{self.name} to be sealed", interval=0.05)
        peer = f"peer name eth0 address {self._mac} netns {self.pid}"
        outside = f"link add {self.name} type veth {peer}\nlink set {self.name} master {BRIDGE} up"
        run("ip", "-batch", "-", input=outside)
        # Calico's proxy ARP needs a default route. It leads to the hub, which is a dead end.
        inside = f"""address add {self.ip}/25 dev eth0
            address add {self.ip6}/64 dev eth0 nodad
            link set eth0 up
            route add default via {HUB_IP}
            route add default via {HUB_IP6}"""
        self.run("ip", "-batch", "-", input=inside)
        for folder in ("/opt/cni/bin", "/etc/cni/net.d", "/var/lib/calico", "/run/calico"):
            self.file(folder).mkdir(parents=True, exist_ok=True)
        for program in (*map(calico.program, ("calico", "calico-ipam")), "/usr/lib/cni/loopback"):
            with suppress(FileExistsError):
                self.file(f"/opt/cni/bin/{Path(program).name}").symlink_to(program)
        self.write_network()

    def _containerd_answers(self):
        with suppress(AssertionError):
            return self.ctr("--connect-timeout=1s", "version")

    def _kubelet_is_up(self):
        # It exits if containerd is still recovering, and relies on being started again.
        self.daemons["kubelet"].start()

        def listens():
            isolation.enter_network(self.network)
            with suppress(OSError), socket.create_connection(_KUBELET_HEALTH, 1):
                return True

        return isolation.in_a_thread(listens)

    def write_network(self, *chained):
        plugin = {
            "type": "calico",
            "log_level": "info",
            "log_file_path": "/var/log/cni.log",
            "datastore_type": "kubernetes",
            "nodename": self.name,
            "mtu": 1430,
            "ipam": {"type": "calico-ipam", "assign_ipv4": "true", "assign_ipv6": "true"},
            "policy": {"type": "k8s"},
            "kubernetes": {"kubeconfig": daemons.kubeconfig(f"cni-{self.name}")},
        }
        plugins = [plugin, *({"type": name} for name in chained)]
        text = json.dumps({"name": "k8s-pod-network", "cniVersion": "0.3.1", "plugins": plugins})
        # Renamed into place: containerd reads it at each change.
        file = self.file("/etc/cni/net.d/10-calico.conflist")
        file.with_suffix(".new").write_text(text)
        file.with_suffix(".new").rename(file)

    def ctr(self, *arguments):
        return self.run("ctr", f"--address={daemons.SOCKET}", "--namespace=k8s.io", *arguments)

    def load(self, image):
        if image not in self.ctr("images", "list", "--quiet").split():
            self.ctr("images", "import", ARCHIVES[image])

    def interfaces(self):
        """The ground truth: the addresses in each of its pods' network namespaces."""

        def read():
            found = {}
            with suppress(OSError):  # It has no power.
                for network in list(self.file("/run/netns").iterdir()):
                    with suppress(OSError):  # It is being made or removed.
                        isolation.enter_network(network)
                        found[network] = _addresses("eth0")
            return {network: addresses for network, addresses in found.items() if addresses}

        return isolation.in_a_thread(read)

    def tunnels(self):
        """The addresses on its VXLAN interfaces, IPv4 first."""

        def read():
            isolation.enter_network(self.network)
            return _addresses("vxlan.calico", "vxlan-v6.calico")

        return isolation.in_a_thread(read) if self.pid else ()

    def sandboxes(self):
        """Those that have an address."""
        found, interfaces = [], self.interfaces()
        for file in self.file(_BUNDLES).glob("*/config.json"):
            with suppress(OSError, ValueError):
                spec = json.loads(file.read_text())
                notes, spaces = spec["annotations"], spec["linux"]["namespaces"]
                path = next((n.get("path", "") for n in spaces if n["type"] == "network"), "")
                network = self.file(f"/run/netns/{Path(path).name}")
                if notes[_CRI + "container-type"] == "sandbox" and network in interfaces:
                    pod = f"{notes[_CRI + 'sandbox-namespace']}/{notes[_CRI + 'sandbox-name']}"
                    held = interfaces[network]
                    found.append(Sandbox(file.parent.name, pod, self.name, network, held))
        return found

    def routes(self):
        """The next hop of each IPv4 destination that is reached through the tunnel."""
        routes = json.loads(self.run("ip", "-json", "route"))
        return {r["dst"]: r["gateway"] for r in routes if r.get("dev") == "vxlan.calico"}

    def kill(self, sandbox):
        """The kubelet notices, and sends a DEL and a new ADD."""
        self.ctr("tasks", "kill", "--signal=KILL", sandbox.id)

    def erase(self, sandbox):
        """A pod's containers and its interface, with no DEL. The kubelet must be stopped."""
        namespace, name = sandbox.pod.split("/")
        label = 'labels."io.kubernetes.pod.{}"=={}'.format
        query = f"{label('namespace', namespace)},{label('name', name)}"
        containers = self.ctr("containers", "list", "--quiet", query).split()
        for container in containers:
            with suppress(AssertionError):  # containerd's CRI may see the exit, and be first.
                self.ctr("tasks", "delete", "--force", container)
        eventually(
            lambda: not set(containers) & set(self.ctr("tasks", "list", "--quiet").split()),
            "the tasks to end",
        )
        self.ctr("containers", "delete", *containers)
        self.run("ip", "netns", "delete", sandbox.network.name)

    @contextmanager
    def stopped(self, *names):
        for name in names:
            self.daemons[name].stop()
        try:
            yield
        finally:
            self.start()

    def cut_off(self):
        """From the API server alone. It still reaches the other nodes."""
        rules = f"""table ip {self.name} {{
            chain in {{ type filter hook input priority 0; ip saddr {self.ip} drop; }}
            chain out {{ type filter hook output priority 0; ip daddr {self.ip} drop; }}
        }}"""
        run("nft", "-f", "-", input=rules)

    def reconnect(self):
        run("nft", "-f", "-", input=f"table ip {self.name}\ndelete table ip {self.name}")

    def power_off(self):
        """Every process and interface goes, with no DEL, and containerd's state is lost."""
        isolation.require_inside()
        run("ip", "link", "delete", self.name)
        self._init.stop(patience=0)
        self._pid = None
        eventually(lambda: not any(d.running for d in self.daemons.values()), "its daemons to end")
        for folder in ("containerd", "cni"):
            with suppress(FileNotFoundError):
                shutil.rmtree(self._state / "lib" / folder)
        cgroups.empty(self._groups)

    def reboot(self):
        self.power_off()
        self.start()

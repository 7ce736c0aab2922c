"""The programs of the control plane and of a node, and how each is configured."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tests.lab.processes import eventually, spawn
from tests.lab.tools import tool
from tests.node.host import LOGS
from tests.node.images import PAUSE
from tests.node.isolation import HUB, HUB_IP

# Keys and configuration. The nodes see it too.
FOLDER = Path("/tmp/cluster")
SOCKET = "/run/node/containerd.sock"
ETCD, API_SERVER = "http://127.0.0.1:2379", f"https://{HUB_IP}:6443"
_VOLUME_PLUGINS = "/var/lib/kubelet/volume-plugins"
_CONTAINERD = f"""version = 2
disabled_plugins = {
    json.dumps(
        [f"io.containerd.snapshotter.v1.{name}" for name in ("aufs", "btrfs", "devmapper", "zfs")]
    )
}
[grpc]
address = "{SOCKET}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
restrict_oom_score_adj = true  # A lower score takes CAP_SYS_RESOURCE.
disable_apparmor = true
"""


def kubeconfig(name):
    return str(FOLDER / f"{name}.kubeconfig")


class Daemon:
    """`launcher` gives the words that start it in other namespaces, as that launcher's child."""

    def __init__(self, name, command, *, on=HUB, launcher=None, env=None):
        self.name, self.command, self._launcher, self._env = name, command, launcher, env
        self.log, self._started = LOGS / on / f"{name}.log", None

    @property
    def running(self):
        return self._started is not None and self._started.poll() is None

    @property
    def process(self):
        """The program itself, and not its launcher."""
        with suppress(psutil.NoSuchProcess):
            if self.running:
                started = psutil.Process(self._started.pid)
                return next(iter(started.children()), None) if self._launcher else started
        return None

    def start(self):
        if not self.running:
            self.log.parent.mkdir(exist_ok=True)
            words = [*(self._launcher() if self._launcher else ()), *self.command]
            self._started = spawn(words, self.log, cwd=FOLDER, env=self._env)

    def stop(self, patience=2):
        def ended():
            if process := self.process:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return not self.running

        if process := self.process:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                process.terminate()
                self._started.wait(patience)
        eventually(ended, f"{self.name} to end", interval=0.05)

    def check(self):
        assert self.running, f"{self.name} has ended: {self.log.read_text()[-3000:]}"


def control_plane():
    alone = f"--kubeconfig={kubeconfig('admin')} --secure-port=0 --leader-elect=false"
    flags = {
        "etcd": f"""--data-dir=etcd --unsafe-no-fsync
            --listen-client-urls={ETCD} --advertise-client-urls={ETCD}""",
        "kube-apiserver": f"""--etcd-servers={ETCD} --bind-address={HUB_IP}
            --advertise-address={HUB_IP} --service-cluster-ip-range=198.51.100.128/25
            --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction
            --cert-dir=. --token-auth-file=tokens.csv --kubelet-preferred-address-types=InternalIP
            --kubelet-client-certificate=client.crt --kubelet-client-key=client.key
            --service-account-issuer=https://lab.invalid --service-account-key-file=sa.key
            --service-account-signing-key-file=sa.key""",
        # A silent node is NotReady in half the usual time. Its Lease keeps the usual 10 seconds.
        "kube-controller-manager": f"""{alone} --root-ca-file=apiserver.crt
            --service-account-private-key-file=sa.key --flex-volume-plugin-dir={_VOLUME_PLUGINS}
            --node-monitor-grace-period=25s --node-monitor-period=2s""",
        "kube-scheduler": alone,
    }
    # The cluster is short of CPU, not of memory.
    return {
        name: Daemon(name, [tool(name), *words.split()], env={"GOGC": "200"})
        for name, words in flags.items()
    }


def _kubelet(node):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": node.ip,
        "containerRuntimeEndpoint": f"unix://{SOCKET}",
        "authentication": {"x509": {"clientCAFile": f"{FOLDER}/client.crt"}},
        "cgroupDriver": "cgroupfs",
        "protectKernelDefaults": True,
        # The defaults of these two take CAP_SYS_RESOURCE.
        "oomScoreAdj": 0,
        "maxOpenFiles": 4096,
        "makeIPTablesUtilChains": False,
        "failSwapOn": False,
        "resolvConf": "",
        "volumePluginDir": _VOLUME_PLUGINS,
        # The disk is the machine's, and how full it is must not decide a test.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {f"{name}.available": "1Mi" for name in ("memory", "nodefs", "imagefs")},
        # A calico-node that has failed in one scenario must not wait for minutes in the next.
        "featureGates": {"KubeletCrashLoopBackOffMax": True},
        "crashLoopBackOff": {"maxContainerRestartPeriod": "10s"},
    }


def _proxy(node):
    return {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "nftables",
        "bindAddress": node.ip,
        "clientConnection": {"kubeconfig": kubeconfig("admin")},
        "healthzBindAddress": "127.0.0.1:10256",
        "oomScoreAdj": 0,
        # Zero leaves conntrack's sizes alone: they are global.
        "conntrack": {
            "maxPerCore": 0,
            "min": 0,
            "tcpEstablishedTimeout": "0s",
            "tcpCloseWaitTimeout": "0s",
        },
    }


def of_node(node):
    def saved(name, text):
        file = FOLDER / f"{node.name}-{name}"
        file.write_text(text)
        return f"--config={file}"

    commands = {
        "containerd": ["containerd", saved("containerd.toml", _CONTAINERD)],
        "kubelet": [
            tool("kubelet"),
            saved("kubelet.json", json.dumps(_kubelet(node))),
            f"--kubeconfig={kubeconfig(node.name)}",
            f"--node-ip={node.ip},{node.ip6}",
            "-v=2",
        ],
        "kube-proxy": [tool("kube-proxy"), saved("proxy.json", json.dumps(_proxy(node)))],
    }
    return {
        name: Daemon(name, command, on=node.name, launcher=node.launcher)
        for name, command in commands.items()
    }

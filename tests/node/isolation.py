"""Makes a set of namespaces a machine of its own: no link out, and no way to change the host.

The hub holds the control plane, the scenarios and a bridge. Each node is nested in it.
"""

import ctypes
import json
import os
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab.processes import ROOT
from tests.lab.tools import CACHE
from tests.node import cgroups
from tests.node.host import FOLDER, LOGS, STATE, ask
from tests.node.packages import OVERLAY

HUB, HUB_IP, HUB_IP6 = "hub", "198.51.100.1", "2001:db8:1::1"
BRIDGE = "br0"
UNSHARE = """unshare --net --mount --propagation=private --uts --ipc --pid --fork --kill-child
    --mount-proc"""
SEALED = Path("/run/sealed")
# Where a launcher leaves its own namespaces, so that what it starts can show that it shares none.
OUTSIDE = "IPAMGC_NODE_OUTSIDE"
FOLDER_VARIABLES = ("CALICO_BIN", "CALICO_CRDS", "KUBEBUILDER_ASSETS")
# The kubelet would write these. It is shown private copies that already have its values.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_NEW_CGROUP, _NEW_NET = 0x02000000, 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def enter_network(path):
    """Moves the calling thread alone."""
    with open(path) as namespace:
        _checked(_libc.setns(namespace.fileno(), _NEW_NET))


def in_a_thread(work):
    """For work that enters networks. The thread ends here, so that it keeps none alive."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def namespaces(pid="self"):
    kinds = ("net", "mnt", "pid", "uts", "ipc", "cgroup")
    return [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in kinds]


def _shares_nothing():
    return OUTSIDE in os.environ and not set(os.environ[OUTSIDE].split()) & set(namespaces())


def require_inside():
    """The scenarios remove folders and end processes that only in the hub are theirs."""
    assert _shares_nothing() and SEALED.exists(), "run this through `make node-test`"  # noqa: PT018


def seal(name, cgroup_folders):
    assert os.getpid() == 1
    cgroup_version = cgroups.version()
    cgroups.join(cgroup_folders)
    _checked(_libc.unshare(_NEW_CGROUP))
    assert _shares_nothing()
    links = json.loads(ask("ip", "-json", "link", "show", "up"))
    assert not any(links), f"the network namespace is not new: {links}"
    ask("ip", "link", "set", "lo", "up")
    socket.sethostname(name)
    _own_files(name)
    _shield_the_kernel(STATE / name)
    cgroups.mount_own(cgroup_version)
    if name == HUB:
        _dead_end_bridge()
    else:
        # New peer groups, since all was made private first: nothing reaches the mounts outside.
        ask("mount", "--make-rshared", "/")
    SEALED.touch()


def _folder(path):
    path.mkdir(parents=True, exist_ok=True)
    return path


def _own_files(name):
    """The nodes share the hub's /usr, and its /tmp with the cluster's keys."""
    state, private = STATE / name, ["/var/lib", "/opt"]
    if name == HUB:
        ask("mount", *OVERLAY)
        private.append("/tmp")
    layers = f"lowerdir=/etc,upperdir={_folder(state / 'etc')},workdir={_folder(state / 'work')}"
    ask("mount", "-t", "overlay", "overlay", "-o", layers, "/etc")
    needed = [ROOT, CACHE, sys.prefix, sys.base_prefix, *map(os.environ.get, FOLDER_VARIABLES)]
    needed = sorted({Path(path).resolve() for path in needed if path})
    for hidden in map(Path, private):
        own = _folder(state / hidden.name)
        for path in needed:
            if path.is_relative_to(hidden):
                mode = "rw" if FOLDER.resolve().is_relative_to(path) else "ro"
                ask("mount", "--rbind", "-o", mode, path, _folder(own / path.relative_to(hidden)))
        ask("mount", "--rbind", own, hidden)
    ask("mount", "--bind", _folder(LOGS / name), "/var/log")
    ask("mount", "-t", "tmpfs", "tmpfs", "/run")  # This hides every socket outside.
    texts = {"resolv.conf": "nameserver 127.0.0.1\n", "hosts": f"127.0.0.1 localhost {name}\n"}
    for file, text in texts.items():
        Path("/etc", file).unlink(missing_ok=True)
        Path("/etc", file).write_text(text)


def _shield_the_kernel(state):
    ask("umount", "--lazy", "/sys")
    ask("mount", "-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    for folder in Path("/proc/sys").iterdir():
        if folder.name != "net":  # That one belongs to the network namespace.
            ask("mount", "--bind", folder, folder)
            ask("mount", "-o", "remount,bind,ro", folder)
    for name, value in (KUBELET_SYSCTLS | {"kernel/random/boot_id": uuid.uuid4()}).items():
        copy = _folder(state / "sysctls") / Path(name).name
        copy.write_text(f"{value}\n")
        ask("mount", "--bind", copy, f"/proc/sys/{name}")
    ask("mount", "--bind", "/dev/null", "/dev/kmsg")


def _dead_end_bridge():
    """The only link between the nodes. The hub has no default route, and forwards nothing."""
    steps = f"""link add {BRIDGE} address 02:00:00:00:00:01 type bridge
        address add {HUB_IP}/25 dev {BRIDGE}
        address add {HUB_IP6}/64 dev {BRIDGE} nodad
        link set {BRIDGE} up"""
    ask("ip", "-batch", "-", input=steps)
    for setting in ("ipv4/ip_forward", "ipv6/conf/all/forwarding"):
        Path("/proc/sys/net", setting).write_text("0")

"""`make node-test`: runs the scenarios on real three-node clusters. Arguments go to pytest.

The scenarios mostly wait, so several clusters share them. CLUSTERS says how many.
"""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.lab import calico
from tests.lab.processes import ROOT
from tests.lab.tools import CACHE, tool
from tests.node import cgroups, images, isolation, packages
from tests.node.host import ALL_LOGS, CLUSTER, FOLDER, STATES, Denied, ask, run, skip

# The scenarios' files are not named test_*, and their fixtures are a plugin, so that a plain
# `pytest` never meets them.
_PYTEST = """-m pytest --noconftest -p tests.node.fixtures -p no:cacheprovider --verbose
    -o python_files=tests/node/scenarios/*.py -o testpaths=tests/node/scenarios -o timeout=900
    --dist=load --maxschedchunk=1 --max-worker-restart=0"""
_UNSHARE = f"setpriv --pdeathsig=KILL {isolation.UNSHARE}"
_CALICO = ("calico", "calico-ipam", "calico-node")
_GLOBAL_SYSCTLS = (
    *isolation.KUBELET_SYSCTLS,
    "fs/inotify/max_user_instances",
    "fs/inotify/max_user_watches",
    "kernel/unprivileged_bpf_disabled",
    "net/core/bpf_jit_enable",
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "net/netfilter/nf_conntrack_acct",
    "net/netfilter/nf_conntrack_buckets",
    "net/netfilter/nf_conntrack_max",
)


def _check_the_machine():
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Denied("it needs root on Linux")
    if not all(map(calico.program, _CALICO)):
        raise Denied(f"CALICO_BIN must name a folder that holds {', '.join(_CALICO)}")
    ask(*_UNSHARE.split(), "--cgroup", "true")
    vxlan = "ip link add probe type vxlan id 1 dstport 4789"
    ask(*_UNSHARE.split(), *vxlan.split())
    packages.unpack()
    packages.run_unpacked("true", failure=Denied)


def _sysctls():
    files = (Path("/proc/sys", name) for name in _GLOBAL_SYSCTLS)
    return {str(file): file.read_text() for file in files if file.exists()}


def _environment():
    """Nothing in it may lead to a real cluster, a proxy or the machine's own containerd."""
    folders = (name for name in isolation.FOLDER_VARIABLES if os.environ.get(name))
    return {
        **{name: str(Path(os.environ[name]).resolve()) for name in folders},
        "PATH": "/usr/sbin:/usr/bin",
        "HOME": "/tmp",
        "TERM": os.environ.get("TERM", "dumb"),
        "XDG_CACHE_HOME": str(CACHE.parent.resolve()),
        "PYTHONPATH": str(ROOT),
        "PYTHONDONTWRITEBYTECODE": "1",
        isolation.OUTSIDE: " ".join(isolation.namespaces()),
    }


def _hub(name, cgroup_folders):
    """The words that run Python in a new hub."""
    init = ["-m", "tests.node.init", isolation.HUB, *map(str, cgroup_folders), "--"]
    return ["env", f"{CLUSTER}={name}", *_UNSHARE.split(), sys.executable, *init, sys.executable]


def _run_the_scenarios():
    """Each of pytest's workers has a hub of its own, and speaks through its standard streams."""
    count = os.environ.get("CLUSTERS", "3")
    if not count.isdecimal() or int(count) < 1:
        sys.exit(f"CLUSTERS must be a number from 1, and is {count!r}.")
    names = {f"ipamgc-node-{os.getpid()}-gw{n}": f"gw{n}" for n in range(int(count))}
    trial = f"ipamgc-node-{os.getpid()}"
    options = {"env": _environment(), "cwd": ROOT}
    with cgroups.children([trial, *names]) as groups:
        ask(*_hub("trial", groups[trial]), "-c", "", **options)
        hubs = (shlex.join(_hub(name, groups[group])) for group, name in names.items())
        workers = [f"--tx=popen//python={hub}" for hub in hubs]
        signal.signal(signal.SIGINT, lambda *_: None)  # pytest gets it too, and ends the hubs.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        command = [sys.executable, *_PYTEST.split(), *workers, *sys.argv[1:]]
        return subprocess.run(command, **options).returncode


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"Another run is using {FOLDER}.")
        _check_the_machine()
        before = _sysctls()
        tool("kubelet"), tool("helm")  # The cluster itself can download nothing.
        images.build()
        run("rm", "-rf", "--one-file-system", STATES, ALL_LOGS)
        try:
            code = _run_the_scenarios()
        finally:
            run("rm", "-rf", "--one-file-system", STATES)
    changed = before.items() - _sysctls().items()
    assert not changed, f"kernel settings have changed from {changed}"
    print(f"The clusters' logs are in {ALL_LOGS}.")
    return code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Denied as reason:
        skip(reason)

"""The cluster's control group: a child of the caller's, so the machine's limits still apply."""

import os
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.node.host import Denied, ask

MOUNT = Path("/sys/fs/cgroup")
MEMORY_CAP = 4 << 30
# A group competes for the CPU as one process would. This one holds four machines.
_MACHINES = 4
_V1 = frozenset(("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids"))
_V2 = ("cpu", "cpuset", "memory", "pids")
_DELEGATE = "run it as: systemd-run --scope --same-dir -p Delegate=yes make node-test"


def memberships(text):
    """The path in each hierarchy of /proc/self/cgroup. That of v2 has the name ""."""
    rows = (line.split(":", 2) for line in text.splitlines())
    return {controllers: path.strip("/") for _, controllers, path in rows}


def _ours():
    return memberships(Path("/proc/self/cgroup").read_text())


def _v1_hierarchies(paths):
    return [name for name in paths if _V1 & set(name.split(","))]


def _words(file):
    return file.read_text().split()


def version(mount=MOUNT):
    return 2 if (mount / "cgroup.controllers").exists() else 1


@contextmanager
def child(name, mount=MOUNT, paths=None):
    """The new group's folders, one for each hierarchy. All is put back afterwards."""
    make = _child_v2 if version(mount) == 2 else _child_v1
    with ExitStack() as undo:
        try:
            folders = make(name, mount, paths or _ours(), undo)
        except OSError as error:
            raise Denied(f"cannot make a control group: {error}") from None
        yield folders


@contextmanager
def children(names):
    """Several of them, side by side. On v2 the first makes us leave our group."""
    paths = _ours()
    with ExitStack() as undo:
        yield {name: undo.enter_context(child(name, paths=paths)) for name in names}


def nested(name):
    """For the hub: the folders of a node's group. They go with the cluster's own."""
    make = _child_v2 if version() == 2 else _child_v1
    return make(name, MOUNT, dict.fromkeys(_ours(), ""), ExitStack())


def folders_of(pid):
    paths = memberships(Path(f"/proc/{pid}/cgroup").read_text())
    hierarchies = [""] if version() == 2 else _v1_hierarchies(paths)
    return [MOUNT / hierarchy / paths[hierarchy] for hierarchy in hierarchies]


def _make(folder, undo):
    folder.mkdir()
    undo.callback(_remove, folder)
    return folder


def _child_v1(name, mount, paths, undo):
    hierarchies = _v1_hierarchies(paths)
    if missing := _V1.difference(*(hierarchy.split(",") for hierarchy in hierarchies)):
        raise Denied(f"cgroup v1 has no {', '.join(sorted(missing))} controller")
    folders = [_make(mount / h / paths[h] / name, undo) for h in hierarchies]
    for hierarchy, folder in zip(hierarchies, folders, strict=True):
        if "cpuset" in hierarchy.split(","):
            for file in ("cpuset.cpus", "cpuset.mems"):
                (folder / file).write_text((folder.parent / file).read_text())
        if "memory" in hierarchy.split(","):
            (folder / "memory.limit_in_bytes").write_text(str(MEMORY_CAP))
        if "cpu" in hierarchy.split(","):
            (folder / "cpu.shares").write_text(str(1024 * _MACHINES))
    return folders


def _child_v2(name, mount, paths, undo):
    parent = mount / paths[""]
    if missing := [c for c in _V2 if c not in _words(parent / "cgroup.controllers")]:
        raise Denied(f"{parent} is not given the {', '.join(missing)} controller; {_DELEGATE}")
    if withheld := [c for c in _V2 if c not in _words(parent / "cgroup.subtree_control")]:
        # A group that holds processes cannot pass controllers on. Only we and `make` step aside.
        members = _words(parent / "cgroup.procs")
        if not set(members) <= {str(os.getpid()), str(os.getppid())}:
            raise Denied(f"{parent} holds other processes; {_DELEGATE}")
        _move(members, _make(parent / f"{name}-caller", undo))
        undo.callback(_move, members, parent)
        _pass_on(parent, "+", withheld)
        undo.callback(_pass_on, parent, "-", withheld)
    folder = _make(parent / name, undo)
    (folder / "memory.max").write_text(str(MEMORY_CAP))
    (folder / "cpu.weight").write_text(str(100 * _MACHINES))
    return [folder]


def _move(pids, folder):
    for pid in pids:
        (folder / "cgroup.procs").write_text(pid)


def _pass_on(folder, sign, controllers):
    (folder / "cgroup.subtree_control").write_text(" ".join(sign + c for c in controllers))


def _remove(folder):
    # A group drains some time after its last process has ended.
    deadline = time.monotonic() + 60
    while folder.exists():
        assert time.monotonic() < deadline, f"{folder} is still busy"
        with suppress(OSError):
            for group, _, _ in os.walk(folder, topdown=False):
                os.rmdir(group)
            return
        time.sleep(0.2)


def empty(folders):
    """Makes a node's group as new, once all its processes have ended."""
    for folder in folders:
        for group in [entry for entry in folder.iterdir() if entry.is_dir()]:
            _remove(group)
        if version() == 2:
            _pass_on(folder, "-", _words(folder / "cgroup.subtree_control"))


def join(folders):
    for folder in folders:
        _move([str(os.getpid())], Path(folder))


def mount_own(wanted_version):
    """For a PID 1, in its cgroup namespace, where only our own sub-trees can be seen."""
    if wanted_version == 2:
        ask("mount", "-t", "cgroup2", "cgroup2", MOUNT)
        # To the kernel this is no root, so it too must be empty to pass controllers on.
        (MOUNT / "init").mkdir()
        join([MOUNT / "init"])
        _pass_on(MOUNT, "+", _words(MOUNT / "cgroup.controllers"))
        return
    ask("mount", "-t", "tmpfs", "tmpfs", MOUNT)
    for hierarchy in _v1_hierarchies(_ours()):
        (MOUNT / hierarchy).mkdir()
        ask("mount", "-t", "cgroup", "-o", hierarchy, "cgroup", MOUNT / hierarchy)
        for controller in set(hierarchy.split(",")) - {hierarchy}:
            (MOUNT / controller).symlink_to(hierarchy)

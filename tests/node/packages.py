"""Debian's container tools, unpacked into the lab's cache. Nothing is installed."""

import shlex
import shutil
import sys

from tests.node.host import FOLDER, ask, run

UNPACKED = FOLDER / "packages"
# Mounted in a private mount namespace, this makes them look installed.
OVERLAY = ("-t", "overlay", "overlay", "-o", f"lowerdir={UNPACKED}/usr:/usr", "/usr")
_NAMES = (
    "buildah",
    "busybox-static",
    "conntrack",
    "containerd",
    "containernetworking-plugins",
    "debootstrap",
    "ipset",
    "iptables",
    "nftables",
    "runc",
)


def unpack():
    done = UNPACKED / "unpacked"
    if done.exists() and done.read_text().split() == list(_NAMES):
        return
    print(f"Unpacking {', '.join(_NAMES)} into {UNPACKED} (once)...", file=sys.stderr)
    shutil.rmtree(UNPACKED, ignore_errors=True)
    archives = UNPACKED / "archives"
    (archives / "partial").mkdir(parents=True)
    for name in ("bin", "sbin", "lib"):
        (UNPACKED / "usr" / name).mkdir(parents=True)
        (UNPACKED / name).symlink_to(f"usr/{name}")
    flags = "--yes --download-only --reinstall --no-install-recommends -o Debug::NoLocking=1"
    ask("apt-get", "install", *flags.split(), "-o", f"Dir::Cache::archives={archives}", *_NAMES)
    script = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink'
    for package in archives.glob("*.deb"):
        run("bash", "-o", "pipefail", "-c", script, "-", package, cwd=UNPACKED)
    shutil.rmtree(archives)
    for family in ("iptables", "ip6tables"):  # An installation would make these links.
        for suffix in ("", "-save", "-restore"):
            (UNPACKED / "usr/sbin" / (family + suffix)).symlink_to("xtables-nft-multi")
    done.write_text("\n".join(_NAMES))


def run_unpacked(*command, **options):
    """Runs one of their programs. Its mounts and its writes to /etc and /var/lib end with it."""
    script = f"""set -e; mount {shlex.join(OVERLAY)}
        mount -t tmpfs tmpfs /var/lib; mkdir /var/lib/etc /var/lib/work
        mount -t overlay overlay -o lowerdir=/etc,upperdir=/var/lib/etc,workdir=/var/lib/work /etc
        exec "$@" """
    private = "unshare --mount --propagation=private --pid --fork --kill-child --mount-proc"
    return run(*private.split(), "bash", "-c", script, "-", *command, **options)

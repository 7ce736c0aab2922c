"""Builds the nodes' images with buildah. Each is built again only when its inputs change.

BASE_IMAGE names a base to use in place of a debootstrap one. IMAGE_BUILD_FLAGS adds build flags.
"""

import hashlib
import os
import shlex
import shutil
import ssl
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.lab.processes import ROOT
from tests.node.host import FOLDER, Denied, ask, run
from tests.node.packages import UNPACKED, run_unpacked

IMAGES = FOLDER / "images"
PAUSE, IPAMGC = "localhost/pause:1", "localhost/ipamgc:test"
# The release that an upgrade starts from, with its files as Git has them.
RELEASE = "b3e0c2c"
RELEASED, RELEASED_SOURCE = f"localhost/ipamgc:{RELEASE}", FOLDER / RELEASE
ARCHIVES = {
    PAUSE: IMAGES / "pause.tar",
    IPAMGC: IMAGES / "ipamgc.tar",
    RELEASED: IMAGES / f"{RELEASE}.tar",
}
_BASE = "localhost/debian-python:bookworm"
_POLICY = f"--signature-policy={UNPACKED}/etc/containers/policy.json"
_PAUSE_RECIPE = """FROM scratch
COPY busybox /bin/busybox
RUN ["/bin/busybox", "--install", "-s", "/bin"]
ENV PATH=/bin
CMD ["sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"]
"""


def _buildah(*arguments):
    storage = (f"--root={IMAGES}/storage", f"--runroot={IMAGES}/run", "--storage-driver=overlay")
    return run_unpacked("buildah", *storage, *arguments)


def _build(tag, context, *flags):
    # buildah's default limits are above ours, and raising them takes CAP_SYS_RESOURCE.
    limits = ("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096")
    _buildah("build", _POLICY, "--isolation=chroot", *limits, f"--tag={tag}", *flags, context)


def _export(tag):
    ARCHIVES[tag].unlink(missing_ok=True)
    _buildah("push", _POLICY, "--disable-compression", tag, f"oci-archive:{ARCHIVES[tag]}:{tag}")


def _when_changed(name, inputs, build):
    stamp, digest = IMAGES / f"{name}.inputs", hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Building the {name} image...", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(dir=IMAGES) as scratch:
            build(Path(scratch))
        stamp.write_text(digest)


def _pause(scratch):
    shutil.copy(UNPACKED / "usr/bin/busybox", scratch)
    (scratch / "Dockerfile").write_text(_PAUSE_RECIPE)
    _build(PAUSE, scratch)
    _export(PAUSE)


def _base(scratch):
    root, wanted = scratch / "root", "--include=python3,python3-venv,ca-certificates"
    run_unpacked("debootstrap", "--variant=minbase", wanted, "bookworm", root)
    for unused in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
        shutil.rmtree(root / unused)
    (scratch / "Dockerfile").write_text("FROM scratch\nCOPY root /\n")
    _build(_BASE, scratch)


def build():
    IMAGES.mkdir(parents=True, exist_ok=True)
    _when_changed("pause", _PAUSE_RECIPE, _pause)
    base = os.environ.get("BASE_IMAGE") or _BASE
    if base == _BASE:
        _when_changed("base", _BASE, _base)
    flags = [f"--build-arg=BASE_IMAGE={base}", *shlex.split(os.getenv("IMAGE_BUILD_FLAGS", ""))]
    if trusted := ssl.get_default_verify_paths().cafile:
        # pip in the build trusts what this machine trusts.
        flags.append(f"--volume={Path(trusted).resolve()}:/etc/ssl/certs/ca-certificates.crt:ro")

    def product(_):
        _build(IPAMGC, ROOT, "--layers", *flags)
        _export(IPAMGC)

    def released(scratch):
        ask("git", "archive", f"--output={scratch}/source.tar", RELEASE, cwd=ROOT)
        RELEASED_SOURCE.mkdir(exist_ok=True)
        run("tar", "-xf", scratch / "source.tar", cwd=RELEASED_SOURCE)
        _build(RELEASED, RELEASED_SOURCE, "--layers", *flags)
        _export(RELEASED)

    with suppress(Denied):  # Without Git's history, the upgrade is skipped.
        _when_changed(RELEASE, flags, released)
    files = [ROOT / name for name in ("Dockerfile", "pyproject.toml", "constraints.txt")]
    files += sorted(f for f in (ROOT / "ipamgc").rglob("*") if f.is_file() and f.suffix != ".pyc")
    contents = [(str(file.relative_to(ROOT)), file.read_bytes()) for file in files]
    _when_changed("ipamgc", (flags, contents), product)

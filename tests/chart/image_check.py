"""`make image-test`: builds the image with buildah and runs it, as root on Linux.

BASE_IMAGE names another base. IMAGE_BUILD_FLAGS adds flags, such as a volume of CA certificates.
"""

import json
import os
import shlex
import subprocess

import pytest

from tests.chart.manifests import CHART
from tests.lab.processes import ROOT, eventually, free_port, spawn
from tests.lab.product import QUICK
from tests.support import LIVE, leaky_world, settles

BUILDAH = ["buildah", "--storage-driver=vfs"]
IMAGE = "localhost/ipamgc-test"


def buildah(*arguments):
    return subprocess.run(
        [*BUILDAH, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


@pytest.fixture
def container():
    base = (
        [f"--build-arg=BASE_IMAGE={os.environ['BASE_IMAGE']}"]
        if os.environ.get("BASE_IMAGE")
        else []
    )
    flags = shlex.split(os.environ.get("IMAGE_BUILD_FLAGS", ""))
    buildah("build", "--isolation=chroot", "--tag", IMAGE, *base, *flags, str(ROOT))
    name = buildah("from", "--pull-never", IMAGE)
    yield name
    buildah("rm", name)
    buildah("rmi", IMAGE)


@pytest.mark.timeout(1800)
def test_the_image_collects_as_its_own_user_on_a_read_only_root(container, lab, tmp_path):
    image = json.loads(buildah("inspect", "--type=image", IMAGE))["OCIv1"]["config"]
    root = buildah("mount", container)
    assert image["User"] == "65532:65532"
    lab.plant(leaky_world())
    lab.uninstall(["ipamgcconfigs.ipamgc.io"])
    lab.run(
        "helm",
        "install",
        "ipamgc",
        CHART,
        "-n",
        "kube-system",
        "--set-json",
        f"config={json.dumps(QUICK | {'dryRun': False})}",
    )

    # In-cluster credentials, where the kubelet would mount them.
    secrets = f"{root}/run/secrets/kubernetes.io/serviceaccount"
    os.makedirs(secrets)
    with open(lab.ca) as ca:
        files = {
            "token": lab.token_of("kube-system/ipamgc"),
            "ca.crt": ca.read(),
            "namespace": "kube-system",
        }
    for name, content in files.items():
        with open(f"{secrets}/{name}", "w") as file:
            file.write(content)
    env = dict(entry.split("=", 1) for entry in image["Env"])
    env |= {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": lab.url.rpartition(":")[2],
    }
    arguments = lab.api.get("Deployment", "kube-system/ipamgc")["spec"]["template"]["spec"][
        "containers"
    ][0]["args"]
    listeners = [f"--listen=127.0.0.1:{free_port()}", f"--debug-listen=127.0.0.1:{free_port()}"]
    # buildah run has no read-only root, so mount it so in a namespace of our own.
    script = """export PATH=/usr/sbin:/usr/bin:/sbin:/bin
        mount --bind "$ROOT" "$ROOT" && mount -t proc proc "$ROOT/proc" &&
        mount --rbind /dev "$ROOT/dev" &&
        mount -o remount,bind,ro "$ROOT" && ! touch "$ROOT/tmp/x" 2>/dev/null &&
        exec chroot --userspec="$USER_SPEC" "$ROOT" env PATH="$IMAGE_PATH" "$@" """
    env |= {"ROOT": root, "USER_SPEC": image["User"], "IMAGE_PATH": env["PATH"]}
    command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        *image["Entrypoint"],
        *arguments,
        *listeners,
    ]
    process = spawn(command, tmp_path / "log", env=env)
    try:
        eventually(lambda: process.poll() is not None or lab.status(), "the controller")
        assert process.poll() is None, (tmp_path / "log").read_text()
        settles(lab, [LIVE])
        assert os.stat(f"/proc/{process.pid}").st_uid == 65532
    finally:
        process.terminate()
    assert process.wait(10) == 0
    assert os.path.isdir(
        next(os.scandir(f"{root}/opt/ipamgc/lib")).path + "/site-packages/ipamgc/__pycache__"
    )

"""`make dist-test`: uses what `make dist` built. PYTHONS lists more interpreters to try."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from ipamgc import __version__
from tests.chart.dist import DIST, MACHINES, PYTHONS
from tests.chart.release import pod_spec
from tests.lab.product import ipamgc
from tests.support import LEAK, LIVE, leaky_world, settles

PYZ = DIST / "ipamgc.pyz"


def test_one_version_names_every_file():
    assert {file.name for file in DIST.iterdir()} == {
        f"ipamgc-{__version__}-py3-none-any.whl",
        f"ipamgc-{__version__}.tar.gz",
        f"ipamgc-{__version__}.tgz",
        "ipamgc.pyz",
    }


def test_the_pyz_has_compiled_code_for_each_platform():
    with zipfile.ZipFile(PYZ) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    assert names >= {
        f"_pydantic_core.cpython-{python.replace('.', '')}-{machine}-linux-gnu.so"
        for python in PYTHONS
        for machine in MACHINES
    }


@pytest.mark.parametrize("python", [sys.executable, *os.environ.get("PYTHONS", "").split()])
def test_the_pyz_runs_on_a_python_with_nothing_installed(lab, tmp_path, python):
    bare = tmp_path / "bare"
    subprocess.run([python, "-m", "venv", "--without-pip", bare], check=True)
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache")}
    env = {**home, "PATH": str(bare / "bin"), "PYTHONPATH": "", "KUBECONFIG": lab.kubeconfig}

    def run(*arguments):
        return ipamgc(*arguments, program=[PYZ], env=env, cwd=tmp_path)

    lab.plant(leaky_world())
    assert run("--version").stdout.split() == ["ipamgc", __version__]
    checked = run("check", "-o", "json")
    assert checked.returncode == 1, checked.stderr
    assert [finding["ip"] for finding in json.loads(checked.stdout)["findings"]] == [LEAK]
    assert run("release", "--grace=0s", "--yes").returncode == 0
    settles(lab, [LIVE])


def test_the_packaged_chart_installs(lab, helm):
    helm("install", chart=DIST / f"ipamgc-{__version__}.tgz")
    assert pod_spec(lab)["containers"][0]["image"].endswith(f":{__version__}")

"""`make dist`: the wheel, the source archive, the packaged chart and ipamgc.pyz."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ipamgc import __version__
from tests.chart.manifests import CHART
from tests.lab.processes import ROOT
from tests.lab.tools import tool

DIST = ROOT / "dist"
# ipamgc.pyz holds the compiled dependencies for each pair, on Linux with glibc 2.17 or later.
MACHINES = ("x86_64", "aarch64")
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
_CONSTRAINTS = ROOT / "constraints.txt"


def build_python_packages():
    """The wheel is built from the source archive, which proves that the archive is whole."""
    command = [sys.executable, "-m", "build", "--outdir", DIST, ROOT]
    subprocess.run(command, env=os.environ | {"PIP_CONSTRAINT": str(_CONSTRAINTS)}, check=True)
    return DIST / f"ipamgc-{__version__}-py3-none-any.whl"


def build_pyz(wheel):
    platforms = [
        f"--platform=manylinux2014_{machine}-cp-{python}-cp{python.replace('.', '')}"
        for machine in MACHINES
        for python in PYTHONS
    ]
    command = [
        *(sys.executable, "-m", "pex", wheel, *platforms),
        f"--constraints={_CONSTRAINTS}",
        "--no-build",
        "--use-pip-config",
        "--pip-version=26.2.1",
        "--console-script=ipamgc",
        "--python-shebang=/usr/bin/env python3",
        # Unpacked once, under ~/.cache/pex, so that later runs start quickly.
        "--venv",
        f"--output-file={DIST / 'ipamgc.pyz'}",
    ]
    subprocess.run(command, check=True)


def _replace(file, old, new):
    """As text, so that `helm show values` keeps its comments."""
    text = file.read_text()
    if text.count(old) != 1:
        raise SystemExit(f"{file.name} should have {old!r} exactly once")
    file.write_text(text.replace(old, new))


def package_chart(destination, repository=None):
    """With a GitHub repository, the chart names what the workflow publishes there."""
    with tempfile.TemporaryDirectory() as folder:
        chart = shutil.copytree(CHART, Path(folder) / "ipamgc")
        packaged = destination / f"ipamgc-{__version__}.tgz"
        location = packaged.name
        if repository:
            image, home = f"ghcr.io/{repository.lower()}", f"https://github.com/{repository}"
            location = f"oci://{image}/charts/ipamgc"
            values = chart / "values.yaml"
            _replace(values, "repository: ipamgc", f"repository: {image}")
            _replace(values, "runbookUrl: ", f"runbookUrl: {home}/blob/v{__version__}/")
        _replace(chart / "Chart.yaml", "location: charts/ipamgc", f"location: {location}")
        subprocess.run([tool("helm"), "package", chart, "--destination", destination], check=True)
    return packaged


def _repository(text):
    if not re.fullmatch(r"[\w-]+/[\w.-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not OWNER/NAME")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make dist", description=__doc__)
    parser.add_argument(
        "--repository", type=_repository, metavar="OWNER/NAME", help=package_chart.__doc__
    )
    parser.add_argument("--tag", choices=[f"v{__version__}"], help="Refuse any other version.")
    arguments = parser.parse_args()
    shutil.rmtree(DIST, ignore_errors=True)
    build_pyz(build_python_packages())
    package_chart(DIST, arguments.repository)

"""Keeps the benchmark working. It asserts no speed or size."""

import os
import subprocess
import sys

import pytest

from tests.bench.scenarios import ALL, OURS
from tests.lab.processes import ROOT


@pytest.mark.lab
@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_the_benchmark_runs_at_a_tiny_size():
    rows = list(ALL["churn"](0.004, 1))
    assert OURS in [collector for _, collector, _ in rows]
    assert all(figures["peak MiB"] > 0 for _, _, figures in rows)


def test_calicos_programs_without_its_crds_are_refused_at_once():
    env = os.environ | {"CALICO_BIN": "/nonexistent", "CALICO_CRDS": ""}
    command = [sys.executable, "-m", "tests.bench"]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "set CALICO_CRDS" in done.stderr) == (2, True)

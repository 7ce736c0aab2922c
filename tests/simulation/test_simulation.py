import os
import re
import subprocess
import sys

import pytest

from tests.lab.processes import ROOT
from tests.simulation.sabotage import GUARDS


def simulate(*flags):
    command = [sys.executable, "-m", "tests.simulation", "--jobs=1", *flags]
    env = os.environ | {"PYTHONHASHSEED": "0"}  # Else it would start itself a second time.
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_short_run_passes_and_a_seed_replays_exactly(tmp_path):
    record = tmp_path / "record"
    flags = "--seed=11", "--episodes=2", "--lifecycles=100", f"--record={record}"
    both = simulate(*flags)
    assert re.search(r"addresses freed: \d\d", both)
    assert "addresses booked" in both
    record.write_text(record.read_text().splitlines(keepends=True)[0])
    resumed = simulate(*flags)
    traces = re.findall(r"trace (\w+)", both)
    assert len(set(traces)) == len(record.read_text().splitlines()) == 2
    assert re.findall(r"trace (\w+)", resumed) == traces


@pytest.mark.long
def test_it_fails_without_each_guard():
    assert re.findall(r"^without (\S+), seed", simulate("--guards=replay"), re.M) == list(GUARDS)

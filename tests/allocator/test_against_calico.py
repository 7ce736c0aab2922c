import json
import subprocess
import sys

import pytest

from ipamgc.core.allocator import Reason
from tests.allocator import comparison, differential
from tests.allocator.states import State
from tests.lab import calico
from tests.lab.processes import ROOT


@pytest.mark.long
def test_the_model_gives_every_recorded_answer():
    reasons, problems = set(), {}
    for line in differential.RECORDED.read_text().splitlines():
        seed, digest, real = json.loads(line)
        state = State(seed)
        assert state.digest() == digest, "the states have changed: record Calico's answers again"
        answer = comparison.ask_model(state.world)
        reasons.add(answer.reason)
        if problem := comparison.disagreement(state.world, answer, real, state.families):
            problems[seed] = problem
    assert (problems, reasons) == ({}, {"", *Reason} - {Reason.NO_CALICO_NODE})


def test_the_comparison_notices_a_wrong_answer():
    states = (State(seed) for seed in range(100))
    state, answer = next(
        (state, answer)
        for state in states
        if state.families == (4,)
        and (answer := comparison.ask_model(state.world)).outcome == "served"
    )
    for real in ("per host block limit", ["192.0.2.1"], []):
        assert comparison.disagreement(state.world, answer, real)


@pytest.mark.lab
@calico.needs("calico", "calico-ipam")
def test_the_real_plugin_agrees_on_states_that_are_not_recorded():
    probe = subprocess.run([*differential.UNSHARE, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"cannot make a network namespace: {probe.stderr.strip()}")
    command = [sys.executable, "-m", differential.__name__, "--first=5000", "--states=20"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["agree"] == 20

"""Keeps the benchmark working. It asserts no speed or size."""

import sys

import pytest

from tests.bench.scenarios import ALL, OURS


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.parametrize("scenario", ["medium", "large", "endurance", "deletion"])
def test_the_benchmark_runs_at_a_tiny_size(scenario):
    rows = list(ALL[scenario](0.004))
    assert OURS in [collector for _, collector, _ in rows]
    assert all(figures["peak MiB"] > 0 for _, _, figures in rows)

import pytest

from ipamgc.config_status import SHUT_DOWN, parse_status, why_idle
from ipamgc.core.times import format_rfc3339

NOW = 1_800_000_000


def stored(heartbeat=None, last_pass=None, **ready):
    """Ages in seconds."""
    since = format_rfc3339(NOW - 86400)
    status = {
        "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": since} | ready]
    }
    if heartbeat is not None:
        status["heartbeat"] = format_rfc3339(NOW - heartbeat)
    if last_pass is not None:
        status["lastPass"] = {"time": format_rfc3339(NOW - last_pass)}
    return status


@pytest.mark.parametrize(
    ("status", "answer"),
    [
        (None, "no controller has reported on this cluster"),
        ({"conditions": 7}, "no controller has reported on this cluster"),
        ({"heartbeat": "soon"}, "no controller has reported on this cluster"),
        (stored(heartbeat=100, last_pass=3000), ""),
        (stored(heartbeat=-20), ""),
        (stored(heartbeat=180, last_pass=180), "the controller has not reported for 3m"),
        (stored(heartbeat=3, reason=SHUT_DOWN), "the controller shut down 3s ago"),
    ],
)
def test_a_stored_status_shows_whether_its_controller_lives(status, answer):
    assert why_idle(parse_status(status), now=NOW) == answer


def test_a_controller_that_is_not_ready_lives_but_will_not_act():
    status = parse_status(stored(heartbeat=5, status="False", message="pods cannot be listed"))
    assert why_idle(status, now=NOW) == "the controller is not ready (pods cannot be listed)"

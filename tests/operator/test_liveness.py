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
    ("status", "interval", "answer"),
    [
        (None, "5m", "no controller has reported on this cluster"),
        ({"conditions": 7}, "5m", "no controller has reported on this cluster"),
        ({"heartbeat": "soon"}, "5m", "no controller has reported on this cluster"),
        (stored(heartbeat=100, last_pass=3000), "1h", ""),
        (stored(heartbeat=-20), "5m", ""),
        (stored(heartbeat=180, last_pass=180), "1h", "the controller has not reported for 3m"),
        (stored(heartbeat=3, reason=SHUT_DOWN), "5m", "the controller shut down 3s ago"),
        # Written by a release without heartbeats.
        (stored(last_pass=330), "5m", ""),
        (stored(last_pass=600), "5m", "the controller has not reported for 10m"),
        (stored(last_pass=600), "1h", ""),
        (stored(), "5m", "the controller has not reported for 24h"),
        # After a rollback to such a release, the last heartbeat stays in the status.
        (stored(heartbeat=9000, last_pass=200), "5m", ""),
    ],
)
def test_a_stored_status_shows_whether_its_controller_lives(status, interval, answer):
    assert why_idle(parse_status(status), now=NOW, full_scan_interval=interval) == answer


def test_a_controller_that_is_not_ready_lives_but_will_not_act():
    status = parse_status(stored(heartbeat=5, status="False", message="pods cannot be listed"))
    assert why_idle(status, now=NOW) == "the controller is not ready (pods cannot be listed)"

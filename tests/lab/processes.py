"""Child processes, ports and waiting."""

import atexit
import random
import socket
import subprocess
import time
from pathlib import Path

from tests.lab.forks import Fork

ROOT = Path(__file__).parents[2]

_children = []
_random = random.SystemRandom()


def free_port():
    """Below the ephemeral range, where an outgoing connection cannot take it first."""
    while True:
        port = _random.randrange(10_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            _reserve(probe)
        return port


def _reserve(bound):
    """Leave the port in TIME_WAIT. For a minute, probes fail on it and a server can still bind."""
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.listen()
    with socket.create_connection(bound.getsockname()):
        bound.accept()[0].close()


def spawn(command, log, **options):
    # Its own session, so that Ctrl-C reaches only us and we choose the order of stopping.
    with open(log, "ab") as output:
        child = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        )
    _children.append(child)
    return child


def fork(command, log, **options):
    _children.append(child := Fork([str(word) for word in command], log, **options))
    return child


def kill(child):
    child.kill()
    child.wait()


@atexit.register
def _kill_children():
    for child in _children:
        kill(child)


def eventually(check, what="", timeout=120, interval=0.2):
    """The first true result of `check`. A long wait asks less often, to spare a busy machine."""
    began = time.monotonic()
    deadline = began + timeout
    while not (result := check()):
        if time.monotonic() > deadline:
            raise AssertionError(f"after {timeout}s, still waiting for {what or check}")
        time.sleep(max(interval, min(1, (time.monotonic() - began) / 8)))
    return result

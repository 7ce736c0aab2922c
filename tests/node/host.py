"""What the cluster takes from the machine that it runs on, and how it is refused."""

import os
import shlex
import subprocess
import sys

from tests.lab.tools import CACHE

FOLDER = CACHE / "node"
STATES, ALL_LOGS = FOLDER / "state", FOLDER / "logs"
# Several clusters run side by side. The launcher names each in this variable.
CLUSTER = "IPAMGC_NODE_CLUSTER"
STATE, LOGS = (folder / os.environ.get(CLUSTER, "") for folder in (STATES, ALL_LOGS))


class Denied(Exception):
    """The machine lacks or refuses something. The run is skipped, with this as the reason."""


def run(*command, failure=AssertionError, **options):
    """The program's output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, **options)
    except FileNotFoundError:
        raise failure(f"there is no {words[0]}") from None
    if done.returncode:
        raise failure(f"{shlex.join(words)} failed: {(done.stdout + done.stderr)[-3000:].strip()}")
    return done.stdout


def ask(*command, **options):
    """Like `run`, for what the machine may refuse."""
    return run(*command, failure=Denied, **options)


def skip(reason):
    print(f"SKIPPED, and nothing was tested: {reason}")
    sys.exit(0)

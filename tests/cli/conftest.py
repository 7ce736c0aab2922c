import json
import math
import os
import pty
import signal
import subprocess
import time
from contextlib import suppress

import pytest
from click.testing import CliRunner

from ipamgc.cli import terminal
from ipamgc.cli.main import main
from tests.lab.product import IPAMGC, environment


@pytest.fixture
def invoke(monkeypatch):
    """In this process, which is quick. For dumps only."""
    monkeypatch.setenv("KUBECONFIG", "/nonexistent/kubeconfig")
    # Or a busy machine would add lines of progress to stderr.
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", math.inf)
    return lambda *words, **options: CliRunner().invoke(
        main, list(map(str, words)), catch_exceptions=False, **options
    )


@pytest.fixture
def check(invoke, tmp_path):
    """A world's report, and its text."""

    def run(world):
        dump = world.save(tmp_path / "dump.json")
        text = invoke("check", "--from", dump).stdout
        return json.loads(invoke("check", "--from", dump, "-o", "json").stdout), text

    return run


@pytest.fixture
def on_terminal(tmp_path):
    def run(*arguments, env=None, answer=None):
        """`answer` is typed at the question; None is Ctrl-C."""
        ours, theirs = pty.openpty()
        plain = {
            k: v
            for k, v in environment(TERM="xterm", XDG_STATE_HOME=str(tmp_path)).items()
            if k != "NO_COLOR"
        }
        command = [*IPAMGC, *map(str, arguments)]
        process = subprocess.Popen(
            command,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=plain | (env or {}),
            # A background shell job starts with Ctrl-C ignored, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(theirs)
        output, asked = b"", False
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
                if b"[y/N]" in output and not asked:
                    asked = True
                    time.sleep(1)  # Python misses a signal that comes just before it reads.
                    os.write(ours, answer.encode() + b"\n") if answer else process.send_signal(
                        signal.SIGINT
                    )
        os.close(ours)
        return process.wait(), output.decode()

    return run

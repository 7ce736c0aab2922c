"""Exit 1 is an answer, so no failure gives it, and none shows a traceback."""

import asyncio
import errno
import json
import os
import subprocess
import sys

import click
import pytest

from ipamgc.cli import check
from ipamgc.cli.main import main
from ipamgc.errors import SetupError
from tests.lab.product import ipamgc
from tests.support import leaky_world


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("name", main.commands)
@pytest.mark.parametrize("stage", ["callback", "parse_args"])
def test_a_bug_in_any_command(invoke, monkeypatch, name, stage):
    monkeypatch.setattr(main.commands[name], stage, raising(KeyError("a\x1b[31m\nb")))
    done = invoke(name, *(["/n1"] if name in ("explain", "debug") else []))
    (line,) = done.stderr.splitlines()
    assert (done.exit_code, done.stdout, line.isprintable()) == (2, "", True)
    assert "Unexpected error" in line
    assert "KeyError" in line


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (ValueError("two\nlines"), 2, "(ValueError: two lines): this is a bug"),
        (ZeroDivisionError(), 2, "Unexpected error at cli/check.py:"),
        (RecursionError(), 2, "RecursionError"),
        (asyncio.CancelledError(), 2, "CancelledError"),
        (EOFError(), 2, "EOFError"),
        (MemoryError(), 2, "Out of memory"),
        (OSError(errno.EMFILE, "Too many open files", "f"), 2, "f: Too many open files"),
        (click.ClickException("plain"), 2, "ipamgc: plain\n"),
        (ExceptionGroup("", [ExceptionGroup("", [SetupError("inner")])]), 2, "ipamgc: inner\n"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_kind_of_error(invoke, monkeypatch, error, code, message):
    monkeypatch.setattr(check, "take_snapshot", raising(error))
    done = invoke("check")
    assert (done.exit_code, done.stderr.count("\n")) == (code, 1)
    assert message in done.stderr


def test_a_traceback_on_request(invoke, monkeypatch):
    monkeypatch.setattr(check, "take_snapshot", raising(ValueError()))
    done = invoke("check", env={"IPAMGC_TRACEBACK": "1"})
    assert (done.exit_code, done.stderr.startswith("Traceback")) == (2, True)


def test_a_bug_in_the_controller_is_one_log_line():
    script = "import ipamgc.kube.kubeconfig as k; k.find = None; import ipamgc.__main__"
    done = ipamgc("run", "--listen=127.0.0.1:0", program=(sys.executable, "-c", script))
    assert done.returncode == 2
    assert "Unexpected error at kube/credentials.py" in json.loads(done.stderr)["event"]


@pytest.mark.parametrize("words", ["--help", "check --from {dump} -o json", "check --from {dump}"])
def test_output_that_cannot_be_written(tmp_path, words):
    arguments = words.format(dump=leaky_world().save(tmp_path / "dump")).split()
    streams = {"capture_output": False, "stderr": subprocess.PIPE}
    with open("/dev/full", "w") as full:
        done = ipamgc(*arguments, stdout=full, **streams)
    assert (done.returncode, done.stderr) == (2, "ipamgc: No space left on device\n")
    reading, writing = os.pipe()
    os.close(reading)
    done = ipamgc(*arguments, stdout=writing, **streams)
    os.close(writing)
    assert (done.returncode, done.stderr) == (2, "")


def test_a_pool_of_all_addresses(invoke, tmp_path):
    state = leaky_world()
    state.pool("everything", "::/0")
    done = invoke("check", "--from", state.save(tmp_path / "dump"))
    assert "everything" in done.output
    assert "Unexpected" not in done.output

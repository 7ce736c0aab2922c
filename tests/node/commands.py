"""The commands, as an administrator runs them, and what they tell that person to run."""

import json
import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.lab import calico
from tests.lab.product import IPAMGC, environment, ipamgc
from tests.lab.tools import tool

_COMMAND = re.compile(r"^ +((?:ipamgc|kubectl|calicoctl|echo|for) (?:.*\\\n)*.*)", re.MULTILINE)
_QUESTION = re.compile(r"\[y/n\]\W*$", re.IGNORECASE)
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def cli(cluster, *arguments):
    done = ipamgc(*arguments, env={"KUBECONFIG": cluster.kubeconfig})
    if "json" not in arguments:
        print(f"$ ipamgc {shlex.join(arguments)}\n{done.stdout}")  # Shown if the scenario fails.
    return done


def says(cluster, *arguments):
    """What it prints, as one line."""
    return " ".join(cli(cluster, *arguments).stdout.split())


def check(cluster):
    done = cli(cluster, "check", "-o", "json")
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    print("check:", report["diagnosis"], *report["findings"], sep="\n  ")
    return report


def findings(report, kind, by="ip"):
    """The reason for each finding of this kind."""
    return {f[by]: f["reason"] for f in report["findings"] if f["kind"] == kind}


def advice(text):
    """The commands in what it has printed."""
    return _COMMAND.findall(text)


def paste(cluster, command):
    """Runs it unedited in bash, on a terminal, and answers yes. What it prints."""
    programs = cluster.folder / "bin"
    if not programs.exists():
        programs.mkdir()
        (programs / "ipamgc").write_text(f'#!/bin/sh\nexec {shlex.join(IPAMGC)} "$@"\n')
        (programs / "ipamgc").chmod(0o755)
        for program in filter(None, (Path(tool("kubectl")), calico.program("calicoctl"))):
            (programs / program.name).symlink_to(program)
    variables = {"KUBECONFIG": cluster.kubeconfig, "PATH": f"{programs}:{os.environ['PATH']}"}
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    shown = b""
    with subprocess.Popen(["bash", "-c", command], env=environment(**variables), **streams) as bash:
        os.close(theirs)
        try:
            with suppress(OSError):  # That is how a terminal ends.
                while part := os.read(ours, 4096):
                    shown += part
                    if _QUESTION.search(_plain(shown[-200:])):
                        os.write(ours, b"y\n")
                        shown += b"(answered)"
        except BaseException:
            bash.kill()
            raise
        finally:
            os.close(ours)
            print(f"$ {command}\n{_plain(shown)[-3000:]}")
    return subprocess.CompletedProcess(command, bash.returncode, _plain(shown))


def _plain(shown):
    return _ESCAPES.sub("", shown.decode(errors="replace"))

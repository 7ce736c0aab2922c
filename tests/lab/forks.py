"""Runs `python -m MODULE` as a fork of a process that has ipamgc imported.

It is a real process, which signals reach. It skips the CPU that the imports take.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import connection

_context = multiprocessing.get_context("forkserver")
# The first applies ipamgc's footprint. The last are those that it imports only when needed.
_context.set_forkserver_preload(
    [
        "tests.lab.altered",
        "ipamgc.operator.main",
        "ipamgc.cli.write",
        "ipamgc.cli.explain",
        "ipamgc.datastore.etcd.store",
        "kubernetes_asyncio.client.api_client",
        "lark",
        __name__,
    ]
)


def _run(module, arguments, logs, env, cwd):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    # The system's CAs are slow to read, and no server of a test needs them.
    os.environ.update(env, SSL_CERT_FILE=os.devnull)
    for descriptor, log in enumerate(logs, 1):
        with open(log, "ab") as output:
            os.dup2(output.fileno(), descriptor)
    sys.argv = [module, *arguments]
    # runpy warns of a module that is imported already.
    if "." in module:
        sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__")


class Fork:
    """As much of Popen as the tests use."""

    def __init__(self, command, log, *, env, cwd, error_log=None):
        assert command[:2] == [sys.executable, "-m"], command
        self.args = command
        logs = log, error_log or log
        self._process = _context.Process(
            target=_run, args=(command[2], command[3:], logs, env, cwd), daemon=True
        )
        for each in logs:
            each.touch()
        self._process.start()
        self.pid = self._process.pid
        # The exit code can be read only once, and both a test and its proxy may wait for it.
        self._reading = threading.Lock()

    def poll(self):
        with self._reading:
            return self._process.exitcode

    def wait(self, timeout=None):
        if self.poll() is None and not connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

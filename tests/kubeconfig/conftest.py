"""Gives the same kubeconfig, flags and environment to the lab's kubectl and to our client."""

import asyncio
import json
import os
import subprocess
from types import SimpleNamespace

import click
import pytest
import yaml

from ipamgc.cli.options import cluster_options
from ipamgc.errors import RequestError, SetupError
from ipamgc.kube.client import Client
from tests.kubeconfig.servers import NAMES, Certificate, Server, Tunnel
from tests.lab.tools import tool


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    ca = Certificate(folder, "ca")
    return SimpleNamespace(
        ca=ca,
        other_ca=Certificate(folder, "other-ca"),
        server=Certificate(folder, "server", ca, NAMES),
        named=Certificate(folder, "named", ca, ["api.invalid"]),
        alice=Certificate(folder, "alice", ca, ["alice.invalid"]),
        bob=Certificate(folder, "bob", ca, ["bob.invalid"]),
    )


@pytest.fixture
def server(pki):
    with Server(pki.server, pki.ca) as running:
        yield running


@pytest.fixture
def tunnel(server):
    with Tunnel(server.port) as running:
        yield running


@click.command()
@cluster_options
def _parsed(target):
    return target


class Both:
    def __init__(self, folder, server, ca, monkeypatch):
        self.folder, self.program = folder, tool("kubectl")
        self._cluster = {"server": server.url, "certificate-authority-data": ca.data}
        self.setenv = monkeypatch.setenv
        for name in [n for n in os.environ if n.upper().endswith("_PROXY") or n.startswith("KUBE")]:
            monkeypatch.delenv(name)
        self.setenv("HOME", str(folder))
        self.setenv("KUBECONFIG", str(folder / "config"))

    def document(self, name="lab", *, cluster=None, user=None):
        """None removes a default."""
        cluster = {k: v for k, v in (self._cluster | (cluster or {})).items() if v is not None}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user or {"token": name}}],
        }

    def write(self, path="config", document=None, **parts):
        path = self.folder / path
        path.parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump(self.document(**parts) if document is None else document))
        return path

    def kubectl(self, *flags):
        """What the server saw, or None."""
        command = [self.program, "get", "--raw", "/probe", *flags]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        print(done.stderr.decode())
        return None if done.returncode else json.loads(done.stdout)

    def ours(self, *flags):
        async def probe():
            async with Client.connect(_parsed(list(flags), standalone_mode=False)) as client:
                return await client.json("get", "/probe")

        return asyncio.run(probe())

    def agree(self, *flags):
        theirs = self.kubectl(*flags)
        assert theirs is not None, "kubectl fails"
        assert self.ours(*flags) == theirs
        return theirs

    def refuse(self, *flags):
        """Our message."""
        assert self.kubectl(*flags) is None
        with pytest.raises((SetupError, RequestError)) as caught:
            self.ours(*flags)
        return getattr(caught.value, "with_advice", str(caught.value))


@pytest.fixture
def both(tmp_path, server, pki, monkeypatch):
    return Both(tmp_path, server, pki.ca, monkeypatch)

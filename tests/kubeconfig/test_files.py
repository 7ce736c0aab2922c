"""Which cluster, and as whom."""

import asyncio
import json
import os
import shutil

import pytest
import yaml
from kubernetes_asyncio.config import incluster_config

from ipamgc.errors import SetupError
from ipamgc.kube import credentials
from ipamgc.kube.client import Client
from ipamgc.kube.target import Connection, Target
from tests.kubeconfig.servers import Certificate, Server


@pytest.fixture
def prod(pki):
    with Server(pki.server, pki.ca) as running:
        yield running


@pytest.mark.parametrize(
    ("files", "flags", "reached"),
    [
        ("staging:prod", [], "staging"),
        ("prod:staging", [], "prod"),
        ("staging:prod", ["--context=prod"], "prod"),
        ("staging:prod", ["--kubeconfig=prod"], "prod"),
        ("staging:no-current", [], "staging"),
        ("no-current:staging", [], "staging"),
        ("absent::empty:/dev/null:staging:staging", [], "staging"),
        ("staging:namesake", [], "staging"),
        ("only-current:staging:prod", [], "prod"),
    ],
)
def test_the_first_file_wins(both, server, prod, monkeypatch, files, flags, reached):
    monkeypatch.chdir(both.folder)
    on_prod = both.document("prod", cluster={"server": prod.url})
    both.write("staging", name="staging")
    both.write("prod", on_prod)
    both.write("no-current", on_prod | {"current-context": ""})
    both.write("namesake", name="staging", cluster={"server": prod.url}, user={"token": "other"})
    both.write("only-current", {"current-context": "prod", "clusters": None})
    (both.folder / "empty").touch()
    both.setenv("KUBECONFIG", files)
    seen = both.agree(*flags)
    assert seen["port"] == {"staging": server, "prod": prod}[reached].port
    assert seen["authorization"] == [f"Bearer {reached}"]


def test_the_default_file(both, monkeypatch):
    both.write(".kube/config", name="home")
    monkeypatch.delenv("KUBECONFIG")
    assert both.agree()["authorization"] == ["Bearer home"]


def test_paths_start_from_the_file_that_names_them(both, pki):
    cluster = {"certificate-authority-data": None, "certificate-authority": "ca.crt"}
    user = {"client-certificate": "alice.crt", "client-key": "alice.key", "tokenFile": "token"}
    document = both.document(cluster=cluster, user=user)
    first = both.write("a/config", document | {"users": []})
    second = both.write("b/config", {"users": document["users"]})
    shutil.copy(pki.ca.file, first.parent)
    shutil.copy(pki.alice.file, second.parent)
    shutil.copy(pki.alice.key_file, second.parent)
    (second.parent / "token").write_text("from-file\n")
    both.setenv("KUBECONFIG", f"{first}:{second}")
    seen = both.agree()
    assert (seen["certificate"], seen["authorization"]) == ("alice", ["Bearer from-file"])


@pytest.mark.parametrize(
    "save",
    [
        lambda document: yaml.safe_dump(document).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda document: yaml.safe_dump(document).encode("utf-16"),
        lambda document: json.dumps(document, indent="\t").encode(),
    ],
    ids=["notepad", "powershell", "json-with-tabs"],
)
def test_a_file_as_people_save_it(both, save):
    (both.folder / "config").write_bytes(save(both.document("büro", user={"token": "t"})))
    assert both.agree("--context=büro")["authorization"] == ["Bearer t"]


def test_a_pipe_serves_a_command_that_connects_twice(both):
    reading, writing = os.pipe()
    os.write(writing, json.dumps(both.document()).encode())
    os.close(writing)
    for _ in range(2):
        assert both.ours(f"--kubeconfig=/dev/fd/{reading}")["authorization"] == ["Bearer lab"]
    os.close(reading)


@pytest.mark.parametrize(
    ("user", "sent"),
    [
        ({"username": "a", "password": "b"}, "Basic YTpi"),
        ({"token": "old", "tokenFile": "token"}, "Bearer new"),
        ({"token": "t", "client-certificate-data": "", "exec": None}, "Bearer t"),
        ({"token": "", "tokenFile": "token"}, "Bearer new"),
    ],
)
def test_static_credentials(both, user, sent):
    (both.folder / "token").write_text("new")
    both.write(user=user)
    assert both.agree()["authorization"] == [sent]


def test_a_server_behind_a_path_is_reached_through_it(both, server):
    both.write(cluster={"server": f"{server.url}/k8s/clusters/c-1/"})
    assert both.ours()["path"] == "/k8s/clusters/c-1/probe"


ACTING = {"as": "jane", "as-groups": ["dev", "ops"]}


@pytest.mark.parametrize(
    ("user", "flags", "sent"),
    [
        (ACTING, [], {"user": ["jane"], "group": ["dev", "ops"]}),
        (ACTING, ["--as=joe"], {"user": ["joe"], "group": ["dev", "ops"]}),
        (ACTING, ["--as-group=audit"], {"user": ["jane"], "group": ["audit"]}),
        ({}, ["--as=joe", "--as-group=a", "--as-group=b"], {"user": ["joe"], "group": ["a", "b"]}),
        (
            {"as": "jane", "as-uid": "7", "as-user-extra": {"acme.invalid/team": ["a", "b"]}},
            [],
            {"user": ["jane"], "uid": ["7"], "extra-acme.invalid%2fteam": ["a", "b"]},
        ),
    ],
)
def test_impersonation(both, user, flags, sent):
    both.write(user={"token": "t"} | user)
    seen = both.agree(*flags)
    assert {k.removeprefix("impersonate-"): v for k, v in seen.items() if "-" in k} == sent


@pytest.mark.parametrize(
    ("parts", "flags", "cause"),
    [
        ({}, ["--context=nowhere"], "no context named 'nowhere'"),
        ({}, ["--as-group=dev"], "pass --as"),
        ({}, ["--as=a\nb"], "control character"),
        ({"cluster": {"insecure-skip-tls-verify": True}}, [], "both a CA and insecure"),
        ({"cluster": {"insecure-skip-tls-verify": "false"}}, [], "insecure-skip-tls-verify"),
        ({"cluster": {"certificate-authority-data": "bm8="}}, [], "does not load"),
        ({"user": {"tokenFile": "absent"}}, [], "absent"),
        ({"user": {"token": "two\nlines"}}, [], "line break"),
        ({"user": {"token": "t", "username": "u"}}, [], "both a token and a password"),
        ({"user": {"auth-provider": {"name": "azure"}}}, [], "'azure' is not supported"),
    ],
)
def test_what_kubectl_refuses_is_refused_before_any_request(both, server, parts, flags, cause):
    both.write(**parts)
    assert cause in both.refuse(*flags)
    assert server.seen == []


def test_two_entries_of_one_name(both):
    document = both.document()
    both.write(document=document | {"clusters": document["clusters"] * 2})
    assert "two clusters named 'lab'" in both.refuse()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no current-context"),
        ("just words", "not a kubeconfig"),
        ("{{{", "neither YAML nor JSON"),
        ("current-context: a\ncontexts: [3]", "contexts must be a list"),
        ("#" * (17 << 20), "over 16 MiB"),
        ("a: " + "[" * 200_000, "nesting"),
    ],
    ids=lambda value: value[:24],
)
def test_a_file_that_is_no_kubeconfig(both, content, cause):
    (both.folder / "config").write_text(content)
    with pytest.raises(SetupError, match=cause):
        both.ours()


def test_a_request_timeout(both, server):
    both.write()
    server.delay = 0.6
    assert "no answer within 0.2s" in both.refuse("--request-timeout=200ms")
    server.delay = 0
    for timeout in ("0", "30", "1m"):
        assert both.agree(f"--request-timeout={timeout}")


def test_a_ca_without_key_usage_is_trusted_and_no_other(both, pki):
    both.write()
    assert both.agree()
    both.write(cluster={"certificate-authority-data": pki.other_ca.data})
    assert "certificate is not trusted" in both.refuse()
    both.write(cluster={"certificate-authority-data": None})
    assert "certificate is not trusted" in both.refuse()
    both.write(cluster={"certificate-authority-data": None, "insecure-skip-tls-verify": True})
    assert both.agree()


def test_an_intermediate_ca_is_trusted(both, pki):
    middle = Certificate(both.folder, "middle", pki.ca)
    with Server(Certificate(both.folder, "leaf", middle, ["127.0.0.1"]), pki.ca) as server:
        both.write(cluster={"server": server.url, "certificate-authority-data": middle.data})
        assert both.agree()["port"] == server.port


def test_the_server_name_is_verified(both, pki):
    with Server(pki.named, pki.ca) as server:
        both.write(cluster={"server": server.url})
        assert "mismatch" in both.refuse()
        both.write(cluster={"server": server.url, "tls-server-name": "api.invalid"})
        assert both.agree()["port"] == server.port


@pytest.fixture
def rereads_at_once(monkeypatch):
    monkeypatch.setattr(credentials, "_REREAD_SECONDS", 0)
    monkeypatch.setattr(credentials, "_SHORTEST_LIFE_SECONDS", 0)


async def test_a_running_process_stays_where_and_who_it_is(both, server, prod, rereads_at_once):
    both.write(user={"token": "first", "as": "jane"})
    async with Client.connect(Target()) as client:
        first = await client.json("get", "/probe")
        for change in (
            {"name": "prod", "cluster": {"server": prod.url}},
            {"cluster": {"server": prod.url}, "user": {"token": "for-prod", "as": "jane"}},
            {"user": {"token": "unrestricted"}},
            {"document": {}},
        ):
            both.write(**change)
            assert await client.json("get", "/probe") == first
        both.write(user={"token": "second", "as": "jane"})
        assert (await client.json("get", "/probe"))["authorization"] == ["Bearer second"]
        assert client.connection == Connection("lab", server.url, "lab as jane")
    assert prod.seen == []


async def test_a_second_connection_reaches_what_the_first_did_or_nothing(both, server, prod):
    staging = both.write("staging", name="staging")
    both.setenv("KUBECONFIG", f"{both.write(document={})}:{staging}")
    async with Client.connect(Target()) as client:
        again = Target().pinned_to(client.connection)
    both.write(name="prod", cluster={"server": prod.url})
    async with Client.connect(again) as client:
        assert (await client.json("get", "/probe"))["port"] == server.port
    both.write(name="staging", cluster={"server": prod.url})
    with pytest.raises(SetupError, match="has changed since the start"):
        await Client.connect(again).__aenter__()
    assert prod.seen == []


async def test_a_pod_uses_its_rotating_token(both, server, pki, monkeypatch, rereads_at_once):
    monkeypatch.delenv("KUBECONFIG")
    both.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    both.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    (token := both.folder / "token").write_text("first")
    (namespace := both.folder / "namespace").write_text("ipam")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(pki.ca.file))
    monkeypatch.setattr(credentials, "_OWN_NAMESPACE", namespace)
    expected = Connection("", server.url, "service account as jane")
    async with Client.connect(Target(as_user="jane").pinned_to(expected)) as client:
        await client.json("get", "/probe")
        token.write_text("second")
        await client.json("get", "/probe")
        assert client.credentials.choice.namespace == "ipam"
    assert [(call["authorization"], call["impersonate-user"]) for call in server.seen] == [
        (["Bearer first"], ["jane"]),
        (["Bearer second"], ["jane"]),
    ]


async def test_a_certificate_renewed_in_place_is_used(both, pki, rereads_at_once):
    def issue(certificate):
        shutil.copy(certificate.file, both.folder / "crt")
        shutil.copy(certificate.key_file, both.folder / "key")

    issue(pki.alice)
    both.write(user={"client-certificate": "crt", "client-key": "key"})
    async with Client.connect(Target()) as client:
        assert (await client.json("get", "/probe"))["certificate"] == "alice"
        issue(pki.bob)
        assert (await client.json("get", "/probe"))["certificate"] == "bob"


async def test_the_session_that_kopf_uses_is_the_same_caller(both, server, tunnel):
    both.write(user={"token": "t"} | ACTING, cluster={"proxy-url": f"http://{tunnel.address}"})
    theirs = await asyncio.to_thread(both.kubectl)
    async with Client.connect(Target()) as client, client.session() as session:
        assert await (await session.get(f"{server.url}/probe")).json() == theirs
    assert len(tunnel.seen) == 2

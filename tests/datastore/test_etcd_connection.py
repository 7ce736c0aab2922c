"""Reaching etcd: calicoctl's options, TLS, users and fail-over, on real etcd members."""

import asyncio
import json
import subprocess
from contextlib import ExitStack, aclosing, suppress

import pytest
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from ipamgc.datastore import connect
from ipamgc.datastore.etcd import client as client_module
from ipamgc.datastore.etcd import options
from ipamgc.datastore.etcd.client import EtcdClient
from ipamgc.datastore.etcd.follower import RangeFollower
from ipamgc.datastore.etcd.keys import NODES
from ipamgc.datastore.etcd.nodes import Hosts, decode_host
from ipamgc.datastore.etcd.options import EtcdOptions
from ipamgc.datastore.etcd.wire import EtcdError, Range
from ipamgc.errors import GateShutError, SetupError
from ipamgc.timing import monotonic
from tests.kubeconfig.servers import Certificate
from tests.lab import proxy as faults
from tests.lab.calico_etcd import as_text, calico_node, split
from tests.lab.cluster import ETCD
from tests.lab.etcd import Etcd, _range
from tests.lab.processes import eventually, free_port, kill, spawn
from tests.lab.tools import tool
from tests.support import leaky_world

PASSWORD = "007 is: no secret"
URL = "https://127.0.0.1:1"


@pytest.fixture
def schema():
    return ETCD


@pytest.fixture
def members(tmp_path):
    """Starts an etcd cluster, and returns its members' processes."""

    def start(urls, *flags, name="data", **tls):
        peers = [f"http://127.0.0.1:{free_port()}" for _ in urls]
        cluster = ",".join(f"m{n}={peer}" for n, peer in enumerate(peers))
        processes = []
        for n, (url, peer) in enumerate(zip(urls, peers, strict=True)):
            own = f"""--name=m{n} --listen-client-urls={url} --advertise-client-urls={url}
                --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --unsafe-no-fsync
                --initial-cluster={cluster} --heartbeat-interval=50 --election-timeout=500"""
            command = [tool("etcd"), f"--data-dir={tmp_path / name}{n}", *own.split(), *flags]
            processes.append(spawn(command, tmp_path / "etcd.log"))
            stack.callback(kill, processes[-1])
        for url in urls:
            eventually(lambda url=url: answers(Etcd(url, **tls)), "etcd")
        return processes

    with ExitStack() as stack:
        yield start


def answers(etcd):
    with suppress(AssertionError, urllib3.exceptions.HTTPError):
        return etcd.count("/") >= 0


def new_url(scheme="http"):
    return f"{scheme}://127.0.0.1:{free_port()}"


def config_file(folder, **spec):
    document = {"apiVersion": "projectcalico.org/v3", "kind": "CalicoAPIConfig", "spec": spec}
    (folder / "calicoctl.cfg").write_text(json.dumps(document))
    return str(folder / "calicoctl.cfg")


@pytest.mark.parametrize(
    ("variables", "endpoints"),
    [
        ({}, None),
        ({"DATASTORE_TYPE": "kubernetes", "ETCD_ENDPOINTS": URL}, None),
        ({"ETCD_ENDPOINTS": f"{URL}/, 127.0.0.1:2,"}, (URL, "https://127.0.0.1:2")),
        ({"ETCD_ENDPOINTS": "x", "CALICO_ETCD_ENDPOINTS": URL, "ETCD_KEY_FILE": ""}, (URL,)),
        ({"DATASTORE_TYPE": "etcdv3"}, "ETCD_ENDPOINTS is empty"),
        ({"DATASTORE_TYPE": "etcd"}, "set it to etcdv3"),
        ({"ETCD_DISCOVERY_SRV": "lab.invalid"}, "list etcd's members"),
        ({"ETCD_ENDPOINTS": "unix:///etcd"}, "not an http or https URL"),
        ({"ETCD_ENDPOINTS": "https://me:secret@127.0.0.1"}, "no user or password"),
        ({"ETCD_ENDPOINTS": URL, "ETCD_CERT_FILE": "crt"}, "ETCD_KEY_FILE go together"),
    ],
)
def test_the_variables_are_read_as_calicoctl_reads_them(monkeypatch, variables, endpoints):
    monkeypatch.setattr(connect.os, "environ", variables)
    if isinstance(endpoints, str):
        with pytest.raises(SetupError, match=endpoints) as refused:
            connect._etcd_options(None)
        assert "secret" not in str(refused.value)
    else:
        found = connect._etcd_options(None)
        assert (found and found.endpoints) == endpoints


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(tmp_path, encoding):
    lines = ["kind: CalicoAPIConfig", "metadata:", "spec:", f"  etcdEndpoints: {URL}"]
    lines += ["  etcdUsername: me", "  etcdPassword: 0123", "  etcdKeyFile:"]
    (file := tmp_path / "cfg").write_bytes("\r\n".join(lines).encode(encoding))
    found = options.from_file(str(file))
    assert (found, "0123" in repr(found)) == (EtcdOptions((URL,), "me", "0123"), False)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ('etcdPassword: "secret', "not YAML at line"),
        ("etcdPassword:secret: x", "etcdPassword is none of"),
        ("etcdEndpoints: [secret]", "must be one string"),
        (f"etcdEndpoints: {URL}\n  etcdCACert: secret\n  etcdKeyFile: k", "not both ways"),
        ("[" * 5000, "not YAML"),
        ("x" * (1 << 20), "over 1 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_without_quoting_it(tmp_path, spec, words):
    (file := tmp_path / "cfg").write_text(f"kind: CalicoAPIConfig\nspec:\n  {spec}")
    with pytest.raises(SetupError, match=words) as refused:
        options.from_file(str(file))
    assert "secret" not in str(refused.value)


def test_calicoctls_own_file_serves_where_there_are_no_crds(lab, command, tmp_path, monkeypatch):
    lab.plant(leaky_world())
    monkeypatch.setattr(connect, "DEFAULT_CALICO_CONFIG", str(tmp_path / "calicoctl.cfg"))
    unset = {"ETCD_ENDPOINTS": None}
    assert "--calico-config" in command("check", env=unset).stderr
    config_file(tmp_path, etcdEndpoints=lab.etcd.url)
    assert command("check", env=unset).exit_code == 1


def test_tls_client_certificates_and_users(lab, members, command, start, tmp_path, monkeypatch):
    ca, other_ca = Certificate(tmp_path, "ca"), Certificate(tmp_path, "other-ca")
    server, named = (Certificate(tmp_path, name, ca, ["127.0.0.1"]) for name in ("etcd", "named"))
    with monkeypatch.context() as patch:
        patch.setattr(x509.NameOID, "COMMON_NAME", x509.NameOID.ORGANIZATION_NAME)
        client = Certificate(tmp_path, "client", ca, ["client"])
    url = new_url("https")
    tls = {"ca_certs": ca.file, "cert_file": client.file, "key_file": client.key_file}
    flags = f"""--cert-file={server.file} --key-file={server.key_file} --client-cert-auth
        --trusted-ca-file={ca.file} --bcrypt-cost=4"""
    members([url], *flags.split(), **tls)
    etcd, halves = Etcd(url, **tls), [*map(split, leaky_world())]
    lab.plant(rest for rest, _ in halves if rest)
    etcd.write(as_text(entry for _, entries in halves for entry in entries))

    def files(ca, certificate):
        return {
            "ETCD_ENDPOINTS": url,
            "ETCD_CA_CERT_FILE": str(ca.file),
            "ETCD_CERT_FILE": str(certificate.file) if certificate else "",
            "ETCD_KEY_FILE": str(certificate.key_file) if certificate else "",
        }

    def refusal(env):
        done = command("check", env=env)
        assert (done.exit_code, PASSWORD in done.output) == (2, False)
        return done.stderr

    user = {"ETCD_USERNAME": "ipamgc", "ETCD_PASSWORD": PASSWORD}
    assert command("check", env=files(ca, named) | user).exit_code == 1
    assert "certificate verify failed" in refusal(files(other_ca, client))
    assert "client certificate" in refusal(files(ca, None))
    assert "/absent" in refusal(files(ca, client) | {"ETCD_KEY_FILE": "/absent"})

    for name, password in (("root", "root"), ("ipamgc", PASSWORD), ("nobody", PASSWORD)):
        etcd.call("auth/user/add", name=name, password=password)
        etcd.call("auth/role/add", name=name)
        etcd.call("auth/user/grant", user=name, role=name)
    for prefix, access in (("/calico/ipam/", "READWRITE"), ("/calico/resources/", "READ")):
        etcd.call("auth/role/grant", name="ipamgc", perm={"permType": access, **_range(prefix)})
    etcd.call("auth/enable")
    assert "ETCD_USERNAME" in refusal(files(ca, client))
    assert "permission denied" in refusal(files(ca, named))
    assert command("check", env=files(ca, named) | user).exit_code == 1
    assert (
        command("check", env=files(ca, Certificate(tmp_path, "ipamgc", ca, ["x"]))).exit_code == 1
    )
    assert "authentication failed" in refusal(files(ca, client) | user | {"ETCD_PASSWORD": "x"})
    assert "permission denied" in refusal(files(ca, client) | user | {"ETCD_USERNAME": "nobody"})
    inline = config_file(
        tmp_path,
        etcdEndpoints=url,
        etcdUsername="ipamgc",
        etcdPassword=PASSWORD,
        etcdCACert=ca.file.read_text(),
        etcdCert=client.file.read_text(),
        etcdKey=client.key_file.read_text(),
    )
    assert command("check", "--calico-config", inline).exit_code == 1

    lab.configure(dryRun=True, leakGracePeriod="100ms", sync={"minInterval": "100ms"})
    controller = start("--log-level=debug", env=files(ca, client) | user)
    # This voids the controller's token.
    etcd.headers["Authorization"] = etcd.call("auth/authenticate", name="root", password="root")[
        "token"
    ]
    etcd.call("auth/user/changepw", name="ipamgc", password=PASSWORD)
    lab.configure(dryRun=False)
    eventually(lambda: controller.logged("released address"))
    ((_, block, _),) = etcd.under("/calico/ipam/v2/assignment/")
    assert len(json.loads(block)["attributes"]) == 1
    assert PASSWORD not in controller.log.read_text() + json.dumps(lab.status())


async def until_current(follower):
    while True:
        moment = monotonic()
        await follower.current(moment)
        if follower.current_as_of >= moment:
            return
        await asyncio.sleep(0.05)


@pytest.mark.lab
async def test_another_member_takes_over_and_a_replaced_etcd_is_listed_anew(members):
    urls, hosts = [new_url() for _ in range(3)], Hosts()
    processes = members(urls)
    client = EtcdClient(EtcdOptions((new_url(), *urls)))
    follower = RangeFollower(client, Range.under(NODES), decode_host, hosts)
    async with aclosing(client), asyncio.timeout(120), asyncio.TaskGroup() as group:
        ((key, value),) = as_text([calico_node("first")])
        await client.write(key, value.encode(), 0, lambda: None)
        running = group.create_task(follower.run())
        await until_current(follower)

        kill(processes[0])
        await asyncio.to_thread(eventually, lambda: answers(Etcd(urls[2])))
        Etcd(urls[2]).write(as_text([calico_node("second")]))
        await until_current(follower)
        assert hosts.records.keys() == {"first", "second"}
        await client.write(key, None, (await client.get(key)).mod_revision, lambda: None)

        for process in processes:
            kill(process)
        # With the loop held up, the follower sees no outage.
        members(urls[1:2], name="replaced")
        for _ in range(9):
            Etcd(urls[1]).write(as_text([calico_node("third")]))
        await until_current(follower)
        assert hosts.records.keys() == {"third"}
        running.cancel()


async def test_a_write_whose_reply_is_lost_goes_to_no_other_member(lab, proxy):
    proxy.on(faults.WRITES, None, faults.drop_connection)
    sent = []
    async with aclosing(EtcdClient(EtcdOptions((proxy.url, lab.etcd.url)))) as client:
        with pytest.raises(EtcdError) as lost:
            await client.write("/calico/key", b"1", 0, lambda: sent.append(1))
        assert (lost.value.may_have_happened, sent) == (True, [1])
        assert (await client.get("/calico/key")).value == b"1"
    assert len(proxy.calls) == 1


async def first_answer(options):
    async with aclosing(EtcdClient(options)) as client, asyncio.timeout(60):
        while True:
            with suppress(EtcdError):
                await client.write("/calico/key", b"1", 0, lambda: None)
                return (await client.get("/calico/key")).value
            await asyncio.sleep(0.1)


@pytest.mark.lab
@pytest.mark.parametrize("setup", ["no-gateway", "server-only-certificate", "http-elsewhere"])
async def test_etcd_as_people_run_it(tmp_path, setup):
    url, files, flags = new_url(), ("", "", ""), "--enable-grpc-gateway=false"
    if setup == "server-only-certificate":
        ca = Certificate(tmp_path, "ca")
        server, client = (Certificate(tmp_path, name, ca, ["127.0.0.1"]) for name in "sc")
        for_servers_only(server, ca)
        url, files = new_url("https"), (str(ca.file), str(client.file), str(client.key_file))
        flags = f"""--cert-file={server.file} --key-file={server.key_file} --client-cert-auth
            --trusted-ca-file={ca.file}"""
    elif setup == "http-elsewhere":
        usage = subprocess.run([tool("etcd"), "--help"], capture_output=True, text=True)
        if "listen-client-http-urls" not in usage.stdout + usage.stderr:
            pytest.skip("this etcd is older than that flag")
        flags = f"--listen-client-http-urls={new_url()}"
    flags += f""" --listen-client-urls={url} --advertise-client-urls={url} --unsafe-no-fsync
        --listen-peer-urls={new_url()} --data-dir={tmp_path}/data"""
    process = spawn([tool("etcd"), *flags.split()], tmp_path / "etcd.log")
    try:
        assert await first_answer(EtcdOptions((url,), files=files)) == b"1"
    finally:
        kill(process)


def for_servers_only(certificate, ca):
    old = x509.load_pem_x509_certificate(certificate.file.read_bytes())
    usage = x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH])
    builder = x509.CertificateBuilder(
        old.issuer, old.subject, old.public_key(), old.serial_number,
        old.not_valid_before_utc, old.not_valid_after_utc,
    ).add_extension(usage, critical=False)  # fmt: skip
    for extension in old.extensions:
        builder = builder.add_extension(extension.value, extension.critical)
    certificate.file.write_bytes(builder.sign(ca._key, SHA256()).public_bytes(Encoding.PEM))


async def test_a_page_over_the_size_limit_is_asked_for_in_smaller_parts(lab, monkeypatch):
    lab.etcd.write(as_text(calico_node(f"n{n}", padding="x" * 20_000) for n in range(30)))
    monkeypatch.setattr(client_module, "MAX_REPLY_BYTES", 200_000)
    async with aclosing(EtcdClient(EtcdOptions((lab.etcd.url,)))) as client:
        with pytest.raises(EtcdError, match="MiB"):
            await client.range(Range.under(NODES))
        await RangeFollower(client, Range.under(NODES), decode_host, hosts := Hosts()).list_once()
    assert len(hosts.records) == 30


async def test_a_write_that_is_stopped_as_it_leaves_is_not_sent(lab):
    def refuse():
        raise GateShutError

    async with aclosing(EtcdClient(EtcdOptions((lab.etcd.url,)))) as client:
        with pytest.raises(GateShutError):
            await client.write("/calico/key", b"1", 0, refuse)
        assert await client.get("/calico/key") is None


async def test_a_member_that_never_answers_gives_way_to_the_next(lab, proxy):
    proxy.on(None, None, faults.never_answer)
    async with aclosing(EtcdClient(EtcdOptions((proxy.url, lab.etcd.url)), 0.5)) as client:
        assert [await client.get("/calico/key") for _ in range(2)] == [None, None]
    assert len(proxy.calls) == 1

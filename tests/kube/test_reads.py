"""No failed read is ever taken for an absence."""

import asyncio
import json
import subprocess
import sys
import time

import pytest

from ipamgc import timing
from ipamgc.core.model import ObjectKind
from ipamgc.datastore import kubernetes
from ipamgc.datastore.api_objects import VMIS, VMS
from ipamgc.datastore.kubernetes import KubernetesDatastore
from ipamgc.errors import ApiError, ReplyTooLargeError
from ipamgc.kube import client as client_module
from ipamgc.kube import wire
from ipamgc.kube.client import Client
from ipamgc.kube.resources import CONFIGS, LEASES, PODS
from ipamgc.kube.target import Target
from tests.lab import proxy as faults
from tests.lab import world
from tests.support import cache_of, leaky_world

BLOCKS = kubernetes.V1.resources[ObjectKind.BLOCK]


@pytest.fixture
async def client(proxy):
    async with Client.connect(Target(proxy.kubeconfig)) as connected:
        yield connected


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(timing.Backoff, "next_delay", lambda self: 0.001)


async def list_pods(client, cache):
    await KubernetesDatastore(client, kubernetes.V1).load(ObjectKind.POD, cache.pod_table)


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("fault", faults.READ_FAULTS)
async def test_a_fault_on_any_list_or_get_is_an_error(lab, proxy, client, fault):
    state = leaky_world()
    lab.plant(state)
    cache = cache_of(state)
    counts = [table.count for table in cache.tables]
    proxy.on(("list", "get"), None, faults.READ_FAULTS[fault])
    store = KubernetesDatastore(client, kubernetes.V1)
    for kind in store.kinds:
        with pytest.raises(ApiError):
            await store.load(kind, cache.table(kind))
    assert [table.count for table in cache.tables] == counts
    for resource in (*kubernetes.V1.resources.values(), VMS, VMIS, CONFIGS, LEASES):
        for name in ("web", "default", "absent"):
            with pytest.raises(ApiError):
                await client.get(resource, f"shop/{name}" if resource.namespaced else name)


async def test_only_a_404_that_names_the_object_proves_absence(lab, proxy, client):
    assert await client.get(PODS, "no-such-namespace/absent") is None
    assert await client.get(BLOCKS, "absent") is None
    with pytest.raises(ApiError):
        await client.get(VMS, "not/installed")
    for details in ({"name": "other", "kind": "pods"}, {"name": "web", "kind": "namespaces"}):
        proxy.on(
            "get",
            "pods",
            faults.answer(404, faults.status(404, reason="NotFound", details=details)),
            times=1,
        )
        with pytest.raises(ApiError):
            await client.get(PODS, "web/web")


async def test_names_stay_names_in_urls(proxy, client):
    assert await client.get(PODS, "a/b?watch=1#c d") is None
    assert (proxy.calls[-1].name, proxy.calls[-1].query) == ("b?watch=1#c d", {})
    for key in ("a/..", "../b", "a/b/status", "a/", "/b", "a/%2e%2e"):
        with pytest.raises(ApiError, match="cannot be the name"):
            await client.get(PODS, key)
    assert len(proxy.calls) == 1


@pytest.mark.usefixtures("no_backoff")
async def test_an_expired_continue_token_starts_again_and_sees_deletions_in_the_gap(
    lab, proxy, client
):
    lab.plant(world.pod(f"a/p{number:03}") for number in range(120))
    cache = cache_of([])

    async def expire(proxy, call):
        await asyncio.to_thread(lab.api.delete, "Pod", "a/p000")
        return await faults.answer(410)(proxy, call)

    rule = proxy.on("list", "pods", expire, times=1, when=lambda call: "continue" in call.query)
    await list_pods(client, cache)
    assert (rule.hits, cache.pod_table.count, cache.pod("a/p000")) == (1, 119, None)
    assert all(
        "limit" in call.query and "resourceVersion" not in call.query for call in proxy.calls
    )


async def test_json_is_the_fallback_when_protobuf_is_not_served(lab, proxy, client):
    lab.plant([world.pod("a/b", ips=["10.0.0.1"])])
    proxy.on("list", "pods", faults.answer(200, lab.api.request("GET", "/api/v1/pods")))
    cache = cache_of([])
    await list_pods(client, cache)
    assert len(cache.pod("a/b").claims) == 1


async def test_a_page_over_the_size_limit_is_asked_for_in_smaller_parts(lab, client, monkeypatch):
    lab.plant(world.pod(f"a/p{n}", annotations={"large": "x" * 20_000}) for n in range(30))
    monkeypatch.setattr(client_module, "MAX_REPLY_BYTES", 200_000)
    cache = cache_of([])
    await list_pods(client, cache)
    assert cache.pod_table.count == 30


@pytest.mark.parametrize(
    ("protobuf", "chunk"),
    [(True, b"\x7f\0\0\0"), (False, b"x" * (17 << 20))],
    ids=["protobuf", "json"],
)
def test_a_watch_event_over_the_size_limit_is_refused(protobuf, chunk):
    with pytest.raises(ReplyTooLargeError):
        list(wire.Framer(protobuf=protobuf).feed(chunk))


@pytest.mark.parametrize(
    ("protobuf", "stream"), [(True, b"\0\0\0\2a\n\0\0\0\2b\n"), (False, b"a\nb\n")]
)
def test_events_may_arrive_a_byte_at_a_time(protobuf, stream):
    framer = wire.Framer(protobuf=protobuf)
    assert [frame for byte in stream for frame in framer.feed(bytes([byte]))] == [b"a\n", b"b\n"]


async def test_a_request_that_gets_no_answer_times_out(proxy, client):
    proxy.on("get", "pods", faults.never_answer)
    with pytest.raises(ApiError, match="no answer within"):
        await client.get(PODS, "a/b", timeout=0.2)


async def test_retry_after_holds_back_every_request(proxy, client):
    proxy.on("get", "pods", faults.answer(429, **{"Retry-After": "2"}), times=1)
    with pytest.raises(ApiError):
        await client.get(PODS, "a/b")
    await client.get(BLOCKS, "other")
    assert proxy.calls[1].at - proxy.calls[0].at >= 2


async def test_no_more_than_eight_requests_are_in_flight(proxy, client):
    proxy.on("get", "pods", faults.never_answer)
    tasks = [asyncio.create_task(client.get(PODS, f"a/p{number}")) for number in range(30)]
    while len(proxy.calls) < 8:
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.3)
    assert len(proxy.calls) == 8
    for task in tasks:
        task.cancel()


@pytest.mark.parametrize("source", ["token-file", "exec-plugin"])
async def test_a_rotated_token_is_picked_up(lab, proxy, tmp_path, source):
    file = tmp_path / "token"
    reply = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
    plugin = {"apiVersion": reply["apiVersion"], "command": "cat", "args": [str(file)]}

    def issue(token):
        as_file = source == "token-file"
        file.write_text(
            token + "\n" if as_file else json.dumps({**reply, "status": {"token": token}})
        )

    issue("expired")
    user = {"tokenFile": str(file)} if source == "token-file" else {"exec": plugin}
    async with Client.connect(
        Target(lab.write_kubeconfig(source, server=proxy.url, user=user))
    ) as client:
        with pytest.raises(ApiError, match="401"):
            await client.get(PODS, "a/b")
        issue(lab.token)
        await asyncio.sleep(1.1)
        assert await client.get(PODS, "a/b") is None


async def test_an_exec_plugin_runs_again_before_its_token_expires(lab, proxy, tmp_path):
    file, version = tmp_path / "reply", "client.authentication.k8s.io/v1"

    def issue(token):
        status = {"token": token, "expirationTimestamp": world.rfc3339(-2)}
        file.write_text(
            json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
        )

    issue("first")
    user = {"exec": {"apiVersion": version, "command": "cat", "args": [str(file)]}}
    async with Client.connect(
        Target(lab.write_kubeconfig("expiry", server=proxy.url, user=user))
    ) as client:
        issue(lab.token)
        time.sleep(1.1)
        await client.get(PODS, "a/b")
    assert [call.token for call in proxy.calls] == [lab.token]


def test_the_generated_models_are_not_imported_but_still_work():
    script = """
import sys, ipamgc.cli.main, ipamgc.footprint
ipamgc.footprint.apply()
import ipamgc.operator.main
assert "kubernetes_asyncio.client.models.v1_pod" not in sys.modules
from kubernetes_asyncio import client
assert client.V1Pod(kind="Pod").kind == "Pod" and client.CoreV1Api and client.models.V1Node
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


async def test_a_refusal_is_an_absence_only_where_the_resource_is_not_served(proxy, client):
    proxy.on("get", (VMS.plural, CONFIGS.plural), faults.answer(403))
    assert await client.get_if_served(VMS, "not/installed") is None
    with pytest.raises(ApiError, match="403"):
        await client_module.read_config(client)

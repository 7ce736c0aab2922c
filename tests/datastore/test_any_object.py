"""No object that the API server accepts can stop a pass."""

import copy
import json
import random
from unittest.mock import Mock

import msgspec
import pytest
import urllib3
from structlog.testing import capture_logs

from ipamgc.cache import usability
from ipamgc.cache.changes import Changes
from ipamgc.core.catalogue import REPORTED
from ipamgc.core.diagnosis import Relief, diagnose
from ipamgc.core.model import ObjectKind
from ipamgc.datastore.decoders import codecs
from ipamgc.engine.survey import Surveyor
from tests.lab import world
from tests.lab.product import QUICK, Controller, ipamgc
from tests.support import LIVE, cache_of, leaky_world, routes, settles

ANNOTATIONS = sorted(codecs.READ_ANNOTATIONS)
TEXTS = [
    *("", " ", "\0", "ü\n\x1b[2J", "x" * 5000, "[" * 2000, "(" * 300, "null", '{"a":1}', "-1"),
    *("10.0.0.1", "10.0.0.1/32,::", "::ffff:10.0.0.1", "fe80::1%eth0", "255.255.255.255"),
    *("::/0", "0.0.0.0/0", "::/64", "10.0.0.5/26", "10.0.0.0/8", "10.0.0.0/32", "fd00::/128"),
    *("ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff", "ffff::/16", "::ffff:10.0.0.0/120", "10.0.0.0/33"),
    *('["10.0.0.1"]', '["pool"]', '["::/0", 7]', '["IPv6"]', '[{"ips":["\\ud800"]}]', "[[]]"),
    *('["\\ud800"]', '["::1", "0.0.0.0"]', "has(a) && !", "a == 'b'", "host:", "virtual:x"),
    *("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", "1969-12-31T23:59:59Z"),
    *("9999-12-31 23:59:59 -2359 UTC", "0001-01-01 00:00:00 +0100 X", "v3.99999999999999999999"),
    *("LoadBalancer", "vxlanTunnelAddress", "n.vmi.a.b", "False", "Manual", "pending", "n1"),
]
NUMBERS = [0, -1, 1, 20, 31, 32, 33, 116, 128, 129, 2**31, 2**63 - 1, -(2**63), 2**64, 1e300]
OTHERS = [None, True, False, [], {}, [None], {"": None}]


def rich_world():
    state = leaky_world()
    state.namespace("shop", labels={"a": "b"})
    state.node("n1", labels={"a": "b"}, ready=True)["spec"] = {"podCIDRs": ["10.0.0.0/24"]}
    state.settings(maxBlocksPerHost=2, ipCooldownSeconds=5)
    state.pool(
        "six",
        "fd00::/124",
        blockSize=126,
        namespaceSelector="a == 'b'",
        allowedUses=["Workload"],
        assignmentMode="Automatic",
    )
    state.block("fd00::/126", "n1")["spec"]["affinityClaimTime"] = world.rfc3339()
    state.block("fd00::4/126", "n2")
    state.tunnel("fd00::1", "n1")
    state.vm("vms/one", "fd00::2")
    state.allocate("fd00::3", releasedAt=world.rfc3339())
    state.add(world.calico("IPReservation", "r", reservedCIDRs=["10.0.1.0/24"]))
    world.sandbox_down(state.running("shop/down", "10.0.0.2"), 0)
    state.pod("shop/waiting")
    return state


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value[:6]):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


def mutated(chance, body):
    body = copy.deepcopy(body)
    for _ in range(chance.randint(1, 3)):
        if body["apiVersion"] == "v1" and chance.random() < 0.5:
            body["metadata"]["annotations"][chance.choice(ANNOTATIONS)] = chance.choice(TEXTS)
            continue
        parts = [body[key] for key in ("spec", "status") if key in body]
        if found := [place for part in parts for place in places(part)]:
            holder, key = chance.choice(found)
            alike = {str: TEXTS, int: NUMBERS}.get(type(holder[key]), OTHERS)
            values = alike if chance.random() < 0.8 else [*TEXTS, *NUMBERS, *OTHERS]
            holder[key] = copy.deepcopy(chance.choice(values))
    return body


async def a_pass(surveyor, changes):
    await surveyor.survey(changes.take())
    usability.datastore_problem(surveyor.cache)
    found = [entry.finding for entry in surveyor.ledger]
    said = [(f.as_json(), f.traits.advice) for f in found if f.kind in REPORTED]
    diagnosis = msgspec.to_builtins(diagnose(found, surveyor.uses, Relief(), []))
    json.dumps([said, diagnosis], ensure_ascii=False).encode()


@pytest.mark.parametrize("seed", range(4))
async def test_odd_values_anywhere_reach_the_cache_and_a_pass(seed):
    chance, state, changes = random.Random(seed), rich_world(), Changes(Mock())
    cache = cache_of(state, changes.cache)
    surveyor, tables = Surveyor(cache), routes(cache)
    kinds = sorted(tables) + ["Pod", "IPAMBlock", "IPPool"] * 3
    with capture_logs():
        for _ in range(300):
            body = chance.choice(state.of_kind(chance.choice(kinds)))
            table, codec = tables[body["kind"]]
            record = codec.from_json(json.dumps(mutated(chance, body)).encode())
            table.put(record)
            assert table.get(record.name) == record
            await a_pass(surveyor, changes)
            if chance.random() < 0.7:
                table.put(codec.from_body(body))


def field(number, data):
    size, head = len(data), bytes([number << 3 | 2])
    while size > 127:
        head, size = head + bytes([size & 127 | 128]), size >> 7
    return head + bytes([size]) + data


def protobuf_object(name, annotations, rest=b"", namespace=b"shop"):
    entries = (field(12, field(1, k.encode()) + field(2, v)) for k, v in annotations.items())
    return field(1, field(1, name) + field(3, namespace) + b"".join(entries)) + rest


SCHEDULED = field(2, field(2, field(1, b"c") + field(2, b"image")) + field(10, b"n1"))


@pytest.mark.parametrize("kind", [k for k, codec in codecs.CODECS.items() if codec.has_protobuf])
async def test_any_bytes_in_protobuf_reach_the_cache_and_a_pass(kind):
    chance, changes = random.Random(kind), Changes(Mock())
    cache = cache_of(rich_world(), changes.cache)
    surveyor, table = Surveyor(cache), cache.table(kind)

    def junk():
        text = chance.choice(TEXTS).encode()
        cut = chance.randint(0, len(text))
        return (
            text[:cut] + chance.choice([b"\xe9", b"\xed\xa0\x80", chance.randbytes(3)]) + text[cut:]
        )

    with capture_logs():
        for _ in range(150):
            annotations = {key: junk() for key in chance.sample(ANNOTATIONS, 3)}
            down = field(2, field(1, b"PodReadyToStartContainers") + field(2, b"False"))
            status = field(3, down + field(chance.choice([1, 2, 4, 6, 8, 12]), junk()))
            rest = SCHEDULED * (kind is ObjectKind.POD) + status * (chance.random() < 0.5)
            name = {ObjectKind.NODE: b"n1"}.get(kind, b"shop")
            record = codecs.CODECS[kind].from_protobuf(protobuf_object(name, annotations, rest))
            table.put(record)
            assert table.get(record.name) == record
            await a_pass(surveyor, changes)


def test_pods_with_annotations_that_are_not_utf_8_stop_nothing(lab):
    lab.plant(leaky_world())
    lab.configure(**QUICK, dryRun=False)
    http = urllib3.PoolManager(ca_certs=lab.ca)
    for number, key in enumerate(ANNOTATIONS):
        pod = protobuf_object(b"odd-%d" % number, {key: b'[{"ips":["caf\xe9"]}]'}, SCHEDULED)
        reply = http.request(
            "POST",
            f"{lab.url}/api/v1/namespaces/shop/pods",
            body=b"k8s\0" + field(1, field(1, b"v1") + field(2, b"Pod")) + field(2, pod),
            headers={
                "Authorization": f"Bearer {lab.token}",
                "Content-Type": "application/vnd.kubernetes.protobuf",
            },
        )
        assert reply.status == 201
    done = ipamgc("check", "--kubeconfig", lab.kubeconfig, "-o", "json")
    assert (done.returncode, json.loads(done.stdout)["summary"]["leaked"]) == (1, 1)
    with Controller(lab.folder, lab.kubeconfig, "--no-leader-elect"):
        settles(lab, [LIVE])

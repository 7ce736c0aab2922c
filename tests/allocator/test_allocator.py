"""What the real v3.32.1 plugin on Linux cannot show: other versions, Windows, and the unseen."""

import time

import pytest

from ipamgc.core.allocator import Allocator
from ipamgc.core.model import ObjectKind
from ipamgc.core.shortages import pool_problem
from tests.allocator.states import namespace
from tests.lab import world
from tests.support import cache_of

STRICT = {"strictAffinity": True}


class Cluster(world.World):
    """Pool `a` is 10.1.0.0/29 in blocks of four. Pod app/new waits on n1."""

    def __init__(self, version="v3.32.1", *, asks=None, config=None, namespaces=True, **pool):
        super().__init__(bare=True)
        self.info["spec"]["calicoVersion"] = version
        self.a = self.pool("a", "10.1.0.0/29", **{"blockSize": 30} | pool)
        self.node("n1"), self.node("n2")
        if namespaces:
            self.add(namespace("app"))
        if config:
            self.add(world.calico("IPAMConfig", "default", **config))
        self.pod("app/new", annotations={world.ANNOTATION + k: v for k, v in (asks or {}).items()})

    def fill(self, owner="n1", prefix="10.1.0.", starts=(0, 4)):
        for start in starts:
            self.block(f"{prefix}{start}/{126 if ':' in prefix else 30}", owner)
            for host in range(start, start + 4):
                self.booked(f"app/p{host}", f"{prefix}{host}", owner, age=9000)
        return self

    def allocator(self):
        self.cache = cache_of(self)
        return Allocator(self.cache, time.time())

    def for_pod(self):
        return self.allocator().for_pod(self.cache.pod("app/new"))

    def for_node(self, name="n1"):
        return self.allocator().for_node(self.cache.node(name))


def brief(answer):
    return f"{answer.outcome} {answer.reason}".strip()


def deleting(version):
    cluster = Cluster(version)
    cluster.a["metadata"]["deletionTimestamp"] = world.rfc3339()
    return cluster


def unallocatable(version):
    cluster = Cluster(version)
    cluster.a["status"] = {"conditions": [{"type": "Allocatable", "status": "False"}]}
    return cluster


def empty_block_of_another(version):
    cluster = Cluster(version, config=STRICT).fill(starts=[0])
    cluster.block("10.1.0.4/30", "n2")
    return cluster


def cooled(version, age=100):
    cluster = Cluster(version, config={"ipCooldownSeconds": 60}).fill(starts=[0])
    cluster.block("10.1.0.4/30", "n1")
    for host in range(4, 8):
        cluster.allocate(f"10.1.0.{host}", releasedAt=world.rfc3339(age))
    return cluster


@pytest.mark.parametrize(
    ("build", "first", "before", "since"),
    [
        (lambda v: Cluster(v, assignmentMode="Manual"), 30, "", "no-matching-pool"),
        (lambda v: Cluster(v, asks={"ipFamilies": '["IPv6"]'}), 30, "", "no-enabled-pool"),
        (lambda v: Cluster(v, namespaceSelector="has(team)"), 31, "", "no-matching-pool"),
        (deleting, 31, "", "no-enabled-pool"),
        (unallocatable, 32, "", "no-enabled-pool"),
        (empty_block_of_another, 32, "no-free-block", ""),
        (cooled, 33, "no-free-address", ""),
        (
            lambda v: Cluster(v, asks={"ipAddrs": '["10.1.0.1"]'}, allowedUses=["Tunnel"]),
            *(33, "", "no-matching-pool"),
        ),
    ],
)
def test_each_version_is_followed(build, first, before, since):
    answers = [build(v).for_pod() for v in (f"v3.{first - 1}.7", f"v3.{first}.0-0.dev-12")]
    assert [brief(a) for a in answers] == [
        f"refused {r}" if r else "served" for r in (before, since)
    ]


def test_addresses_still_in_cooldown_are_named():
    assert cooled("v3.33.0", age=5).for_pod().detail.endswith("; 4 in cooldown")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"blockSize": 29}, "refused strict-affinity"),
        ({"blockSize": 29, "asks": {"ipAddrs": '["10.1.0.4"]'}}, "refused strict-affinity"),
        ({"blockSize": 29, "config": STRICT}, "served"),
        ({"blockSize": 30, "config": STRICT}, "refused no-matching-pool"),
    ],
)
def test_windows(options, expected):
    cluster = Cluster(**options)
    cluster.node("n1", labels={"kubernetes.io/os": "windows"})
    assert brief(cluster.for_pod()) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "served"),
        ({"namespaceSelector": "has(team)"}, "unknown no-matching-pool"),
        ({"namespaceSelector": "!has(team)"}, "unknown"),
        ({"namespaceSelector": "kubernetes.io/metadata.name == 'app'"}, "served"),
        ({"assignmentMode": "Manual"}, "unknown no-matching-pool"),
        ({"assignmentMode": "Manual", "asks": {"ipv4pools": '["a"]'}}, "served"),
        ({"asks": {"ipv4pools": '["b"]'}}, "refused requested-pool-unusable"),
        ({"disabled": True}, "refused no-enabled-pool"),
        ({"allowedUses": ["Tunnel"]}, "refused no-matching-pool"),
    ],
)
def test_without_namespaces_only_what_none_could_change_is_said(options, expected):
    answer = Cluster(namespaces=False, **options).for_pod()
    assert (brief(answer), "Namespaces" in answer.unseen) == (expected, "unknown" in expected)


def test_a_full_pool_refuses_in_any_namespace():
    cluster = Cluster(namespaces=False, namespaceSelector="!has(team)").fill()
    assert brief(cluster.for_pod()) == brief(cluster.for_node()) == "refused no-free-address"


@pytest.mark.parametrize(
    ("options", "unseen"),
    [
        ({"asks": {"ipAddrsNoIpam": '["10.9.0.1"]'}}, "ip_addrs_no_ipam"),
        ({"asks": {"ipv4pools": f'["{"a" * 5000}"]'}}, "4,096 characters"),
        ({"nodeSelector": "(" * 65 + "all()" + ")" * 65}, "64 levels"),
        ({"blockSize": "many"}, "IPPool a"),
    ],
)
def test_what_cannot_be_read_is_not_guessed(options, unseen):
    answer = Cluster(**options).for_pod()
    assert (brief(answer), unseen in answer.unseen) == ("unknown", True)


@pytest.mark.parametrize("text", ["[" * 4000, '["\\ud800"]', '["a", ["b"]]', "\x00"])
def test_a_hostile_annotation_is_an_invalid_request(text):
    answer = Cluster(asks={"ipAddrs": text}).for_pod()
    assert (brief(answer), len(answer.detail) < 200) == ("refused invalid-request", True)


def test_a_dump_without_pools_or_with_a_malformed_block_proves_nothing():
    cluster = Cluster().fill()
    cluster.of_kind("IPAMBlock")[0]["spec"]["unallocated"] = [1]
    assert "malformed block 10-1-0-0-30" in cluster.for_pod().unseen
    cluster.cache.unseen.add(ObjectKind.POOL)
    assert Allocator(cluster.cache, 0).for_node(cluster.cache.node("n1")).unseen == "the IPPools"


def with_full_ipv6_pool():
    cluster = Cluster()
    cluster.pool("six", "fd00::/125", blockSize=126)
    return cluster.fill(starts=[0]).fill(prefix="fd00::")


def test_the_families_are_those_that_other_pods_were_given():
    answer = with_full_ipv6_pool().for_pod()
    assert (brief(answer), answer.family) == ("refused no-free-address", 6)


def test_pods_that_chose_a_family_say_nothing_of_the_cni_file():
    cluster = with_full_ipv6_pool()
    cluster.block("10.1.0.4/30", "n1")
    cluster.booked("app/plain", "10.1.0.4", age=9000)
    for host in range(8):
        asks = {world.ANNOTATION + "ipFamilies": '["IPv4", "IPv6"]'}
        cluster.pod(f"app/p{host}", ips=[f"fd00::{host}"], annotations=asks)
    assert cluster.for_pod().unseen == "whether the node's CNI file asks for IPv6"


def test_a_family_that_newer_pods_lack_may_have_been_dropped():
    cluster = with_full_ipv6_pool()
    cluster.block("10.1.0.4/30", "n1")
    cluster.running("app/recent", "10.1.0.4")
    assert brief(cluster.for_pod()) == "unknown no-free-address"


def test_a_load_balancer_pool_of_the_other_family_changes_nothing():
    cluster = Cluster()
    cluster.pool("six", "fd00::/125", blockSize=126, allowedUses=["LoadBalancer"])
    answer = cluster.for_pod()
    assert (brief(answer), answer.pools, answer.unseen) == ("served", ("a",), "")


@pytest.mark.parametrize(("age", "expected"), [(5, "unknown"), (600, "refused address-taken")])
def test_a_pod_is_not_in_its_own_way_while_calico_adds_it(age, expected):
    cluster = Cluster()
    cluster.pod("app/new", annotations={world.ANNOTATION + "ipAddrs": '["10.1.0.1"]'}, age=900)
    cluster.block("10.1.0.0/30", "n1")
    cluster.booked("app/new", "10.1.0.1", age=age)
    assert brief(cluster.for_pod()) == expected


def test_a_vms_pod_is_not_refused_while_its_vm_keeps_an_address():
    cluster = Cluster().fill(starts=[0])
    cluster.block("10.1.0.4/30", "n1")
    for host in range(4, 8):
        cluster.vm(f"app/db-{host}", f"10.1.0.{host}")
    names = ["app/virt-launcher-db-4-x7k2p", "app/virt-launcher-db-9-x7k2p"]
    for name in names:
        cluster.pod(name)
    allocator = cluster.allocator()
    answers = [brief(allocator.for_pod(cluster.cache.pod(name))) for name in names]
    assert answers == ["unknown", "refused no-free-address"]


def test_a_node_is_starved_only_if_every_namespace_is():
    cluster = Cluster(namespaceSelector="has(team)")
    assert brief(cluster.for_node()) == "refused no-matching-pool"
    cluster.add(namespace("red", {"team": "red"}))
    assert brief(cluster.for_node()) == "served"
    assert brief(cluster.fill().for_node()) == "refused no-free-address"


def test_a_node_is_not_starved_where_namespaces_or_its_pods_name_their_pools():
    cluster = Cluster(assignmentMode="Manual").fill(starts=[0])
    cluster.pod("app/p0", ips=["10.1.0.0"], annotations={world.ANNOTATION + "ipv4pools": '["a"]'})
    assert [cluster.for_node(name).outcome for name in ("n1", "n2")] == ["unknown", "refused"]
    cluster.add(namespace("red", annotations={"ipv4pools": '["a"]'}))
    assert brief(cluster.for_node("n2")) == "served"


def test_only_blocks_of_pools_that_may_be_used_count_against_the_limit():
    cluster = Cluster().fill()
    cluster.pool("b", "10.2.0.0/29", blockSize=30, nodeSelector="!all()")
    allocator = cluster.fill(prefix="10.2.0.").allocator()
    assert [allocator.blocks_counted(cluster.cache.node("n1"), f) for f in (4, 6)] == [2, 0]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"nodeSelector": "zone == 'a'"}, "kubectl label node n1 zone=a"),
        ({"namespaceSelector": "team in {'b'}"}, "kubectl label namespace app team=b"),
        ({"nodeSelector": "zone == '$(reboot)'"}, ""),
        ({"nodeSelector": "--all == 'a'"}, ""),
        ({"nodeSelector": "zone == 'a'", "namespaceSelector": "has(team)"}, ""),
        ({"disabled": True}, """calicoctl patch ippool a -p '{"spec":{"disabled":false}}'"""),
    ],
)
def test_a_fix_is_offered_only_where_it_is_enough_and_plain(options, fix):
    assert Cluster(**options).for_pod().fix == fix


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, None),
        ({"blockSize": 26}, "block-size"),
        ({"nodeSelector": "zone = 'a'"}, "selector"),
        ({"namespaceSelector": "has("}, "selector"),
        ({"nodeSelector": "(" * 65 + "all()" + ")" * 65}, None),
    ],
)
def test_invalid_pools(options, reason):
    cluster = Cluster(**options)
    (pool,) = cache_of(cluster).pools()
    assert (pool_problem(pool, [pool]) or [None])[0] == reason


def test_overlapping_pools_are_both_invalid():
    cluster = Cluster()
    cluster.pool("wide", "10.0.0.0/8")
    pools = cache_of(cluster).pools()
    assert [pool_problem(pool, pools)[0] for pool in pools] == ["overlap", "overlap"]


def test_the_widest_pool_is_answered_without_walking_it():
    cluster = Cluster(asks={"ipFamilies": '["IPv6"]'})
    cluster.pool("all", "::/0")
    cluster.add(world.calico("IPReservation", "half", reservedCIDRs=["::/1"]))
    assert cluster.for_pod().pools == ("all",)

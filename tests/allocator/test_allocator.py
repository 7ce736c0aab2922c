"""What the real v3.32.1 plugin on Linux cannot show: other versions, Windows, and the unseen."""

import time

import pytest
from msgspec.structs import replace

from ipamgc.core.allocator import Allocator
from ipamgc.core.model import ObjectKind
from ipamgc.core.shortages import invalid_pools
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
    ("options", "disabled"),
    [
        ({}, ("a",)),
        ({"asks": {"ipv4pools": '["a"]'}, "assignmentMode": "Manual"}, ("a",)),
        ({"asks": {"ipAddrs": '["10.1.0.1"]'}}, ("a",)),
        ({"assignmentMode": "Manual"}, ()),
        ({"nodeSelector": "zone == 'a'"}, ()),
        ({"allowedUses": ["Tunnel"]}, ()),
    ],
)
def test_a_disabled_pool_is_named_only_where_enabling_it_would_serve(options, disabled):
    assert Cluster(disabled=True, **options).for_pod().disabled == disabled
    assert (brief(Cluster(**options).for_pod()) == "served") == bool(disabled)


def test_a_mismatch_is_stated_with_the_likeliest_pool_first():
    cluster = Cluster(disabled=True)
    cluster.node("n1", labels={"role": "gpu"})
    cluster.pool("both", "10.2.0.0/24", nodeSelector="has(x)", namespaceSelector="has(y)")
    cluster.pool("dmz", "10.3.0.0/24", namespaceSelector="pci == 'true'")
    cluster.pool("general", "10.4.0.0/24", nodeSelector="role == 'web'")
    answer = cluster.for_pod()
    assert answer.detail.split("; ") == [
        "pool general selects only nodes with role == 'web', and the node has role=gpu",
        "pool dmz selects only namespaces with pci == 'true', and the namespace has no label pci",
        "pool both selects only nodes with has(x), and the node has no label x",
        "and 1 more",
    ]
    assert [v.pool for v in answer.excluded] == ["a", "both", "dmz", "general"]


def test_eligible_pools_follow_selectors_and_the_namespace_and_not_what_is_left():
    cluster = Cluster().fill()
    cluster.pool("red", "10.2.0.0/24", namespaceSelector="team == 'red'")
    cluster.pool("six", "fd00::/120")
    cluster.add(namespace("red", {"team": "red"}))
    cluster.add(namespace("picky", annotations={"ipv4pools": '["red"]'}))
    allocator, node = cluster.allocator(), cluster.cache.node("n1")
    assert [allocator.eligible_pools(node, name) for name in ("app", "red", "picky")] == [
        ("a", "six"),
        ("a", "red", "six"),
        ("red", "six"),
    ]


def waiting(cluster, nodes, asks=None):
    annotations = {world.ANNOTATION + key: value for key, value in (asks or {}).items()}
    for number, node in enumerate(nodes):
        cluster.node(node)
        cluster.pod(f"app/w{number}", node, annotations=annotations)
    allocator = cluster.allocator()
    pods = [cluster.cache.pod(f"app/w{number}") for number in range(len(nodes))]
    # Asking must change nothing.
    (count,) = {allocator.how_many_start(pods), allocator.how_many_start(pods)}
    return count


def with_small_ipv6_pool():
    cluster = Cluster()
    cluster.pool("six", "fd00::/127", blockSize=127)
    return cluster


def with_reservation(*entries, **options):
    cluster = Cluster(**options)
    cluster.add(world.calico("IPReservation", "printers", reservedCIDRs=list(entries)))
    return cluster


@pytest.mark.parametrize(
    ("cluster", "nodes", "asks", "started"),
    [
        (Cluster(), ["n1"] * 10, None, 8),
        (Cluster(), ["n1", "n2", "n3"] * 4, None, 8),
        (Cluster().fill(starts=[0]), ["n1"] * 10, None, 4),
        (Cluster(config=STRICT), ["n1", "n2", "n3"] * 2, None, 4),
        (Cluster(config=STRICT | {"maxBlocksPerHost": 1}), ["n1"] * 10, None, 4),
        (empty_block_of_another("v3.32.1"), ["n1", "n2", "n3", "n1"], None, 2),
        (with_reservation("10.1.0.0/30", "10.1.0.5"), ["n1"] * 10, None, 3),
        (Cluster(), ["n1"] * 3, {"ipAddrs": '["10.1.0.1"]'}, 1),
        (with_small_ipv6_pool(), ["n1"] * 10, {"ipFamilies": '["IPv4", "IPv6"]'}, 2),
        (with_small_ipv6_pool(), ["n1"] * 10, None, 8),
    ],
)
def test_pods_start_until_they_have_taken_all_that_they_can_reach(cluster, nodes, asks, started):
    assert waiting(cluster, nodes, asks) == started


def test_an_invalid_reservation_stops_every_search_but_no_fixed_address():
    answer = with_reservation("10.9.0.1", "10.9.0.5-10.9.0.9").for_pod()
    assert brief(answer) == "refused invalid-reservation"
    assert "printers has '10.9.0.5-10.9.0.9'" in answer.detail
    assert brief(with_reservation("x", asks={"ipAddrs": '["10.1.0.1"]'}).for_pod()) == "served"


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        ({"unregistered": True}, "refused no-calico-node"),
        ({"unregistered": True, "other_network": True}, "unknown"),
    ],
)
def test_a_node_that_calico_does_not_know(traits, expected):
    cluster = Cluster()
    allocator, cache = cluster.allocator(), cluster.cache
    cache.node_table.put(replace(cache.node("n1"), **traits))
    answers = allocator.for_node(cache.node("n1")), allocator.for_pod(cache.pod("app/new"))
    assert {*map(brief, answers)} == {expected}


@pytest.mark.parametrize(("version", "serves"), [("v3.30.0", True), ("v3.31.0", False)])
def test_the_use_of_a_pool_that_is_being_deleted_agrees_with_the_answer(version, serves):
    cluster = deleting(version)
    (use,) = cluster.allocator().stock.uses.values()
    assert use.enabled == use.serves_pods == (brief(cluster.for_pod()) == "served") == serves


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
    (found,) = invalid_pools(cache_of(cluster).pools())
    assert (found and found.reason) == reason


def test_overlapping_pools_are_both_invalid():
    cluster = Cluster()
    cluster.pool("wide", "10.0.0.0/8")
    pools = cache_of(cluster).pools()
    assert [found.reason for found in invalid_pools(pools)] == ["overlap", "overlap"]


def test_the_widest_pool_is_answered_without_walking_it():
    cluster = Cluster(asks={"ipFamilies": '["IPv6"]'})
    cluster.pool("all", "::/0")
    cluster.add(world.calico("IPReservation", "half", reservedCIDRs=["::/1"]))
    assert cluster.for_pod().pools == ("all",)

"""Holds IPAM to the addresses that are really on interfaces."""

import ipaddress
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import urllib3

from tests.lab.api import ApiFailure
from tests.lab.checker import Ipam, allocations_of
from tests.node.cluster import nothing_left


def booked(api):
    """The attributes of each booked address."""
    specs = (block["spec"] for block in api.list("IPAMBlock"))
    return {ip: held for spec in specs for ip, (held, _) in allocations_of(spec).items()}


def owners(api):
    """The node that each block is affine to."""
    specs = (block["spec"] for block in api.list("IPAMBlock"))
    return {spec["cidr"]: spec.get("affinity", "").partition(":")[2] for spec in specs}


def block_of(api, ip):
    address = ipaddress.ip_address(ip)
    return next(cidr for cidr in owners(api) if address in ipaddress.ip_network(cidr))


def holder(secondary):
    """As a sandbox's identity has it."""
    pod = "{namespace}/{pod}".format(**secondary) if "pod" in secondary else "tunnel"
    return f"{pod}@{secondary['node']}"


def settles(cluster, *, leaked=(), timeout=120):
    """Waits until IPAM adds up, and books only `leaked` and what is held, each to its holder."""

    def problems():
        ipam = Ipam(cluster.api)
        books = {ip: holder(held["secondary"]) for ip, (held, _) in ipam.allocations.items()}
        holders = [(ip, box.identity) for box in cluster.sandboxes() for ip in box.addresses]
        holders += [(ip, f"tunnel@{node.name}") for node in cluster.nodes for ip in node.tunnels()]
        wanted = cluster.in_use() | {ip for ip, _ in holders} | set(leaked)
        return [
            *(f"{ip} is not booked" for ip in wanted - books.keys()),
            *(f"{ip} is leaked by {books[ip]}" for ip in books.keys() - wanted),
            *(
                f"{ip} is booked to {books[ip]} and held by {real}"
                for ip, real in holders
                if books.get(ip, real) != real
            ),
            *ipam.problems(),
        ]

    nothing_left(problems, timeout)


class Watchdog:
    """Each second: no address is on two pods' interfaces, and each one that is on any is booked."""

    def __init__(self, cluster):
        self._cluster, self._over = cluster, threading.Event()
        self._looking, self._unbooked_allowed = threading.Lock(), False
        self._thread = threading.Thread(target=self._watch)
        self.violations = set()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        assert self._thread.is_alive(), "the watchdog has died"
        self._over.set()
        self._thread.join()
        self._look()

    @contextmanager
    def allowing_unbooked(self):
        """For a scenario that takes bookings away on purpose."""
        with self._looking:
            self._unbooked_allowed = True
        yield
        with self._looking:
            self._unbooked_allowed = False

    def excuse(self, *addresses):
        """For a scenario that has made Calico hand these out twice, and has ended that."""
        with self._looking:
            self.violations -= {f"{ip} was on 2 interfaces" for ip in addresses}

    def _watch(self):
        while not self._over.wait(1):
            with self._looking, suppress(ApiFailure, urllib3.exceptions.HTTPError):
                self._look()

    def _look(self):
        # ADD books before it makes the interface, and DEL frees after it has removed it. So an
        # address that is on one interface both before and after this read must be in it.
        before = self._cluster.interfaces()
        known = booked(self._cluster.api)
        held = Counter(address for address, _ in before & self._cluster.interfaces())
        self.violations |= {f"{ip} was on {n} interfaces" for ip, n in held.items() if n > 1}
        if not self._unbooked_allowed:
            self.violations |= {f"{ip} was in use and not booked" for ip in held.keys() - known}

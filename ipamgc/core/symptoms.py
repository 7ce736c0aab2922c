"""What Events and Services show of waiting pods and LoadBalancers. Only the commands read them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import msgspec
from msgspec import Struct

from ipamgc.core.addresses import span_of_cidr
from ipamgc.core.allocator import PoolUse
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.core.model import Pod
from ipamgc.core.times import parse_duration, parse_rfc3339
from ipamgc.core.view import Lookups, View
from ipamgc.core.words import named, shortened

SANDBOX_FAILED = "FailedCreatePodSandBox"
# An ADD may take this long, and so may a LoadBalancer's address.
PATIENCE_SECONDS = 120
_LONGEST_MESSAGE = 1000
# Whatever containerd puts before the plugin's own words.
_PREAMBLE = re.compile(r'.{0,300}? network for sandbox "\w+": ')
# The first that matches wins. Multus quotes Calico's message inside its own, so Calico's go first.
_CAUSES = (
    (
        r"[Uu]nauthorized|is forbidden: User|x509: ",
        "cni-credentials",
        "the API server refuses the credentials of Calico's CNI",
    ),
    (r"/var/lib/calico/nodename", "no-nodename", "calico-node has not written the nodename file"),
    (
        r"the given pool \((\S{1,50})\) does not|error parsing pool \W*([\w.-]{1,253})",
        "cni-file-pool",
        "the node's CNI file names {}",
    ),
    (
        r"no IP addresses available in range set",
        "host-local-full",
        "host-local's own range is full",
    ),
    (
        r"Assigned \d+ out of|No IPs available|no configured Calico pools|already assigned in",
        "plugin-refuses",
        "Calico's plugin says that it has no address to give",
    ),
    (r"failed to find plugin \W*([\w.-]{1,64})", "plugin-missing", "the CNI plugin {} is missing"),
    (
        r"error getting ClusterInformation|dial tcp|[Tt]oo many requests|rate limiter|etcdserver: ",
        "api-unreachable",
        "the API server is unreachable from the node, or overloaded",
    ),
    (r"to network \W*(?!k8s-pod-network)(\w[\w./-]{0,127})", "other-plugin", "network {} fails"),
    (r"plugin type=\W*(?!calico)(\w[\w.-]{0,63})", "other-plugin", "the CNI plugin {} fails"),
)


class _Reference(Struct):
    name: str = ""
    namespace: str = ""
    uid: str = ""


class _Series(Struct):
    lastObservedTime: str | None = None


class Event(Struct):
    involvedObject: _Reference = msgspec.field(default_factory=_Reference)
    reason: str = ""
    message: str = ""
    lastTimestamp: str | None = None
    eventTime: str | None = None
    series: _Series | None = None

    @property
    def seen_at(self) -> int:
        times = self.lastTimestamp, self.eventTime, self.series and self.series.lastObservedTime
        return max(parse_rfc3339(time or "") or 0 for time in times)


class _ServiceAnnotations(Struct, omit_defaults=True):
    ipv4_pools: str = msgspec.field(default="", name="projectcalico.org/ipv4pools")
    ipv6_pools: str = msgspec.field(default="", name="projectcalico.org/ipv6pools")
    addresses: str = msgspec.field(default="", name="projectcalico.org/loadBalancerIPs")


class _ServiceMeta(_Reference):
    creationTimestamp: str | None = None
    annotations: _ServiceAnnotations | None = None


class _ServiceSpec(Struct):
    type: str = ""
    clusterIP: str = ""
    loadBalancerClass: str | None = None
    ipFamilies: list[str] | None = None


class _ServiceStatus(TypedDict, total=False):
    loadBalancer: dict[str, Any] | None


class _Settings(TypedDict, total=False):
    cidrs: list[str]
    controllers: dict[str, dict[str, Any] | None] | None


class Service(Struct):
    metadata: _ServiceMeta
    spec: _ServiceSpec
    status: _ServiceStatus | None = None


class _SpecOnly(Struct):
    metadata: _Reference
    spec: _Settings = {}


# What is read of each kind, and so what a dump keeps.
SHAPES: dict[str, type[Struct]] = {
    "Event": Event,
    "Service": Service,
    "ServiceCIDR": _SpecOnly,
    "KubeControllersConfiguration": _SpecOnly,
}


@dataclass
class Symptoms:
    # The latest failure of each pod's sandbox.
    events: dict[str, Event] = field(default_factory=dict)
    pending_services: list[Service] = field(default_factory=list)
    # Ranges and single addresses that are Services'.
    service_cidrs: set[str] = field(default_factory=set)
    # Those that calico-kube-controllers is told to run. None if that is not known.
    controllers: dict[str, Any] | None = None

    def add(self, body: dict[str, Any]) -> None:
        """Raises ValueError if the object does not have the shape of its kind."""
        match msgspec.convert(body, SHAPES[body["kind"]]):
            case Event() as event if event.reason == SANDBOX_FAILED:
                pod = f"{event.involvedObject.namespace}/{event.involvedObject.name}"
                event.message = event.message[:_LONGEST_MESSAGE]
                self.events[pod] = max(event, self.events.get(pod, event), key=lambda e: e.seen_at)
            case Service(spec=spec, status=status) as service:
                served = ((status or {}).get("loadBalancer") or {}).get("ingress")
                if spec.type == "LoadBalancer" and not served:
                    self.pending_services.append(service)
                if service.metadata.name == "kubernetes" and span_of_cidr(spec.clusterIP):
                    self.service_cidrs.add(spec.clusterIP)
            case _SpecOnly(spec=ranges) if body["kind"] == "ServiceCIDR":
                self.service_cidrs.update(ranges.get("cidrs", []))
            case _SpecOnly(metadata=_Reference(name="default"), spec=settings):
                self.controllers = settings.get("controllers") or {}

    @property
    def collector_grace(self) -> float | None:
        """After how long Calico's own collector frees a leak: 0 for never, None if not known."""
        if self.controllers is None:
            return None
        if (node := self.controllers.get("node")) is None:
            return 0
        try:
            return parse_duration(str(node.get("leakGracePeriod", "15m")))
        except ValueError:
            return None


def has_waited(pod: Pod, now: float) -> bool:
    return now - max(pod.created or 0, pod.down_since or 0) > PATIENCE_SECONDS


def stuck_pod(
    lookups: Lookups, pod: Pod, event: Event | None, *, calico_node_down: bool
) -> Finding | None:
    """For a waiting pod that IPAM would serve. With no evidence, as for a volume, there is none."""
    uids = {event and event.involvedObject.uid, pod.request and pod.request.uid} - {"", None}
    # A pod that has an address may be pulling an image, or a chained plugin may have failed since.
    own = (b.allocation for b in lookups.pod_bookings(pod.name) if b.address in pod.annotated)
    since = max([(pod.down_since or 0) - PATIENCE_SECONDS, *(a.booked_at or 0 for a in own)])
    if event and (len(uids) > 1 or 0 < event.seen_at < since):
        event = None  # It is of an earlier pod of this name, or of an earlier sandbox.
    message = _PREAMBLE.sub("", event.message, count=1) if event else ""
    reason, detail = _cause(lookups.view, message)
    if calico_node_down and reason == "other":
        reason, detail = "calico-node-not-ready", "calico-node is not ready"
    elif calico_node_down:
        detail += ", and calico-node is not ready"
    elif not event:
        return None
    return Finding(
        kind=Kind.CANNOT_ALLOCATE if reason == "plugin-refuses" else Kind.POD_STUCK,
        reason=reason,
        name=pod.name,
        pod=pod.name,
        node=pod.node,
        detail=detail,
        event=message,
    )


def _cause(view: View, message: str) -> tuple[str, str]:
    for pattern, reason, words in _CAUSES:
        if found := re.search(pattern, message):
            name = next(filter(None, found.groups()), "")
            name = _named_pool(view, name) if reason == "cni-file-pool" else name
            return reason, words.format(name)
    return "other", "the sandbox fails"


def _named_pool(view: View, text: str) -> str:
    span, pools = span_of_cidr(text), view.index.pools()
    pool = next((p for p in pools if p.name == text or (span and p.span == span)), None)
    if pool is None:
        return f"{text}, which is no pool"
    return f"pool {pool.name}, which {'is disabled' if pool.retired else 'Calico does not take'}"


def pending_services(symptoms: Symptoms, uses: Sequence[PoolUse], now: float) -> Iterator[Finding]:
    """Those that are Calico's to serve: they ask for it, or it has a pool for all of them."""
    free = {use.pool: use.free for use in uses if use.pool and use.enabled}
    pools = [pool for pool in free if "LoadBalancer" in pool.allowed_uses]
    controllers = symptoms.controllers
    settings = (controllers or {}).get("loadBalancer")
    on_request = (settings or {}).get("assignIPs") == "RequestedServicesOnly"
    serves_all = not on_request and any(not pool.manual for pool in pools)
    for service in symptoms.pending_services:
        meta, spec = service.metadata, service.spec
        asked = "".join(msgspec.structs.astuple(meta.annotations or _ServiceAnnotations()))
        ours = spec.loadBalancerClass == "calico" if spec.loadBalancerClass else asked or serves_all
        if not ours or now - (parse_rfc3339(meta.creationTimestamp or "") or 0) <= PATIENCE_SECONDS:
            continue
        families = spec.ipFamilies or ["IPv4"]
        of_family = [pool for pool in pools if pool.span and f"IPv{pool.span.family}" in families]
        usable = [pool for pool in of_family if asked or not pool.manual]
        if controllers is not None and settings is None:
            reason, why = "controller-off", "the KubeControllersConfiguration has no loadBalancer"
        elif not usable:
            reason, why = "no-pool", f"no enabled {' or '.join(families)} pool is there for it"
        elif not any(map(free.get, usable)):
            reason = "no-free-address"
            why = f"nothing is free in {named('pool', [p.name for p in usable])}"
        else:
            reason = "not-assigned"
            why = f"it asks for {shortened(asked)}" if asked else "its pool has room"
        name = f"{meta.namespace}/{meta.name}"
        yield Finding(kind=Kind.SERVICE_PENDING, reason=reason, name=name, detail=why)

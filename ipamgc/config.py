"""The spec of the IPAMGCConfig. Its CRD is generated from these models."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from ipamgc.core.addresses import parse_cidr
from ipamgc.core.disposition import NEVER, Breaker, Scope, WritePolicy
from ipamgc.core.repairs import RepairOptions
from ipamgc.core.times import DURATION_PATTERN, parse_duration

GROUP = "ipamgc.io"
VERSION = "v1alpha1"
KIND = "IPAMGCConfig"
PLURAL = "ipamgcconfigs"
NAME = "default"
NETWORK_NAME_PATTERN = "^([A-Za-z0-9]([-A-Za-z0-9.]*[A-Za-z0-9])?)?$"


def _readable(text: str) -> str:
    parse_duration(text)
    return text


def _above_zero(text: str) -> str:
    if parse_duration(text) <= 0:
        raise ValueError("must be longer than 0s")
    return text


def _network(text: str) -> str:
    parse_cidr(text, strict=False)
    return text


Duration = Annotated[
    str,
    Field(max_length=32, json_schema_extra={"pattern": DURATION_PATTERN}),
    AfterValidator(_readable),
]
Interval = Annotated[
    Duration,
    # The last pattern says that some digit is not 0.
    Field(json_schema_extra={"pattern": DURATION_PATTERN, "allOf": [{"pattern": "[1-9]"}]}),
    AfterValidator(_above_zero),
]
PoolName = Annotated[str, Field(min_length=1, max_length=253)]
NamespaceName = Annotated[str, Field(max_length=63, pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
Cidr = Annotated[
    str, Field(max_length=49, pattern="^[0-9a-fA-F.:]+(/[0-9]{1,3})?$"), AfterValidator(_network)
]


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, extra="forbid", strict=True)


class Sync(Model):
    min_interval: Interval = Field("5s", description="The shortest time between two passes.")
    full_scan_interval: Interval = Field(
        "5m", description="How often everything is judged, changed or not."
    )


class Limits(Model):
    writes_per_second: float = Field(50, gt=0, description="The most IPAM writes in a second.")
    max_suspect_pods_percent: float = Field(
        10,
        ge=0,
        le=100,
        description="Releases pause if over this share of the pods in scope would lose an address.",
    )


class Repair(Model):
    enabled: bool = Field(False, description="Book the addresses that running pods hold.")
    grace_period: Duration = Field("10s", description="How long a fault stands before its repair.")
    network_name: str = Field(
        "",
        max_length=128,
        pattern=NETWORK_NAME_PATTERN,
        description="The name in the nodes' CNI configuration, for when the bookings do not show "
        "it. Empty means Calico's default.",
    )
    trust_status: bool = Field(
        False,
        description="Book on the kubelet's word where Calico's annotation is out of date, as it is "
        "after a restore of all etcd.",
    )


class Keep(Model):
    namespaces: list[NamespaceName] = Field([], description="Never write for pods of these.")
    cidrs: list[Cidr] = Field([], description="Never write an address or block in these.")

    def narrow(self, scope: Scope) -> Scope:
        spans = tuple(parse_cidr(cidr, strict=False) for cidr in self.cidrs)
        return replace(scope, kept_namespaces=frozenset(self.namespaces), kept_spans=spans)


class Spec(Model):
    dry_run: bool = Field(True, description="Decide and log, but write nothing to IPAM.")
    leak_grace_period: Duration = Field(
        "15m", description="How long a leaked address or empty block waits. 0s turns this off."
    )
    deleted_node_grace_period: Duration = Field(
        "1m", description="How long a deleted node's garbage waits. 0s turns this off."
    )
    orphan_grace_period: Duration = Field(
        "15m",
        description="How long an orphan handle, stale affinity or tombstone waits. "
        "0s turns this off.",
    )
    unsafe_short_grace: bool = Field(
        False, description="Lift the 3-minute floor on grace periods. For test clusters only."
    )
    pools: list[PoolName] = Field(
        [], description="Write only in these IPPools. Empty means everywhere."
    )
    namespaces: list[NamespaceName] = Field(
        [], description="Write only for pods of these namespaces. Empty means everywhere."
    )
    keep: Keep = Field(
        Keep(), description="Judged and reported, but never written, by the CLI either."
    )
    repair: Repair = Field(
        Repair(), description="Off by default. Dry-run and the scope hold for it too."
    )
    pod_source: Literal["watch", "poll"] = Field(
        "watch", description="With poll there is no pod watch: pods are paged once a full scan."
    )
    sync: Sync = Field(Sync(), description="When passes run.")
    limits: Limits = Field(Limits(), description="Bounds on what a pass may do.")

    @cached_property
    def policy(self) -> WritePolicy:
        scope = Scope(pools=frozenset(self.pools), namespaces=frozenset(self.namespaces))
        return WritePolicy(
            leak=parse_duration(self.leak_grace_period) or NEVER,
            deleted_node=parse_duration(self.deleted_node_grace_period) or NEVER,
            orphan=parse_duration(self.orphan_grace_period) or NEVER,
            repair=parse_duration(self.repair.grace_period) if self.repair.enabled else NEVER,
            unsafe_short_grace=self.unsafe_short_grace,
            scope=self.keep.narrow(scope),
            dry_run=self.dry_run,
            repair_options=RepairOptions(
                network_name=self.repair.network_name, trust_status=self.repair.trust_status
            ),
            writes_per_second=self.limits.writes_per_second,
            breaker=Breaker(self.limits.max_suspect_pods_percent),
        )


class InvalidConfigError(Exception):
    """The message names each bad field."""


def parse_spec(raw: Any) -> Spec:
    try:
        return Spec.model_validate({} if raw is None else raw)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, ('spec', *e['loc'])))}: {e['msg'].removeprefix('Value error, ')}"
            for e in error.errors()
        )
        raise InvalidConfigError("; ".join(problems)) from None

"""What the cache and the executor ask of a datastore.

A read that fails raises RequestError, and never passes for an absence. Every write is conditional
on the read that it rests on, and raises ConflictError if that is out of date.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple, NoReturn, Protocol

from ipamgc.core.addresses import Address
from ipamgc.core.edits import Spec
from ipamgc.core.model import Heartbeat, Installation, ObjectKind, Pod
from ipamgc.errors import RequestError
from ipamgc.kube.resources import Resource
from ipamgc.tables import Table

# Called after all waiting, just as a write leaves. It may raise, and then nothing is sent.
BeforeSend = Callable[[], None]
# Only diagnosis needs these, and a Role may keep them from us.
OPTIONAL_KINDS = frozenset({ObjectKind.NAMESPACE})


class Stored(NamedTuple):
    """One object, as it was read or written."""

    kind: ObjectKind
    record: Any
    # An IPAM object's fields, under the names that Calico's CRDs give them.
    spec: Spec = {}
    # Differs when an object is deleted and made anew.
    incarnation: str = ""
    # Whatever the datastore needs for a conditional write. Nobody else looks inside.
    revision: Any = None
    # The program that changed it last, where the datastore records that.
    last_writer: str = ""


class Feed(Protocol):
    """Keeps a sink equal to one kind of object."""

    @property
    def problem(self) -> str:
        """Empty while the sink is complete and the watch is in order."""

    @property
    def error(self) -> RequestError | None:
        """What caused the problem, if a request did."""

    @property
    def lists(self) -> int:
        """Complete lists so far."""

    @property
    def current_as_of(self) -> float:
        """The sink holds every change made before this monotonic moment."""

    async def run(self) -> NoReturn: ...

    async def list_once(self) -> None:
        """In place of `run`: make the sink equal to the cluster, and no more."""

    async def current(self, moment: float) -> None:
        """Wait until `current_as_of` reaches the moment, or there is a problem."""


class Datastore(Protocol):
    """Calico's objects, with the pods and Nodes that use them. Names are the records' own."""

    name: str
    # Those that it serves, in the order of listing.
    kinds: list[ObjectKind]
    # As of the last `look_again`.
    installation: Installation

    @property
    def problem(self) -> str:
        """Why its IPAM may not be judged by this cluster's pods, if there is a reason."""

    @property
    def needs(self) -> list[tuple[str, Resource]]:
        """The verbs on Kubernetes resources without which it cannot be followed."""

    async def look_again(self) -> "Datastore":
        """Itself, or the datastore that Calico has moved to."""

    def feed(self, kind: ObjectKind, sink: Table[Any], health_changed: asyncio.Event) -> Feed: ...

    async def load(self, kind: ObjectKind, sink: Table[Any]) -> None:
        """Make the sink equal to the cluster, once."""

    def bodies(self, kind: ObjectKind) -> AsyncIterator[dict[str, Any]]:
        """Every object in its Kubernetes form, for a dump."""

    async def pods_on(self, node: str) -> list[Pod]:
        """No older than the last `load` of pods."""

    async def get(self, kind: ObjectKind, name: str) -> Stored | None:
        """A fresh read. None is proof of absence."""

    async def vm_is_gone(self, name: str) -> bool:
        """True only when both the VM and the VMI are proven absent."""

    async def heartbeat(self, node: str) -> Heartbeat | None:
        """A fresh read of the node's Lease. None if it is absent or was never renewed."""

    async def controllers_config(self) -> Spec | None:
        """The spec of KubeControllersConfiguration default, if there is one."""

    def stray_endpoints(self) -> Mapping[str, tuple[Address, ...]]:
        """By namespace/name, the addresses of WorkloadEndpoints whose pod is not on their node."""

    def handle_name(self, handle_id: str) -> str: ...

    def affinity_name(self, node: str, cidr: str) -> str: ...

    async def create(
        self, kind: ObjectKind, name: str, spec: Spec, before_send: BeforeSend
    ) -> Stored: ...

    async def update(self, stored: Stored, spec: Spec, before_send: BeforeSend) -> Stored: ...

    async def delete(self, stored: Stored, before_send: BeforeSend) -> None: ...

    async def forget_sandbox(self, pod: Stored, before_send: BeforeSend) -> None:
        """Clear Calico's record of the pod's addresses, as the CNI's DEL would have."""

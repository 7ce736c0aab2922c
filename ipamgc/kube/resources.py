"""API resources, their URLs, and the body of an Event."""

from typing import Any, NamedTuple
from urllib.parse import quote

from ipamgc import config
from ipamgc.core.times import format_rfc3339
from ipamgc.errors import ApiError
from ipamgc.telemetry.logs import printable
from ipamgc.timing import wall_clock

LONGEST_MESSAGE = 1024


class Resource(NamedTuple):
    group: str
    version: str
    plural: str
    kind: str
    namespaced: bool = False

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def qualified(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if self.group else f"/api/{self.version}"

    def body(self, **fields: Any) -> dict[str, Any]:
        return {"apiVersion": self.api_version, "kind": self.kind, **fields}

    def collection(self, namespace: str | None = None) -> str:
        scope = "" if namespace is None else f"/namespaces/{_segment(namespace)}"
        return f"{self.root}{scope}/{self.plural}"

    def path(self, key: str) -> str:
        """`key` is a name, or namespace/name for a namespaced resource."""
        if not self.namespaced:
            return f"{self.collection()}/{_segment(key)}"
        namespace, _, name = key.partition("/")
        return f"{self.collection(namespace)}/{_segment(name)}"


def _segment(name: str) -> str:
    # No object can have such a name, and a URL that held one might address something else.
    if name in ("", ".", "..") or "/" in name or "%" in name:
        raise ApiError(f"{name!r} cannot be the name of an object", code=400)
    return quote(name, safe="")


PODS = Resource("", "v1", "pods", "Pod", namespaced=True)
NODES = Resource("", "v1", "nodes", "Node")
NAMESPACES = Resource("", "v1", "namespaces", "Namespace")
CONFIGS = Resource(config.GROUP, config.VERSION, config.PLURAL, config.KIND)
EVENTS = Resource("", "v1", "events", "Event", namespaced=True)
LEASES = Resource("coordination.k8s.io", "v1", "leases", "Lease", namespaced=True)
ACCESS_REVIEWS = Resource(
    "authorization.k8s.io", "v1", "selfsubjectaccessreviews", "SelfSubjectAccessReview"
)


def event_about(
    subject: dict[str, Any], level: str, reason: str, message: str, component: str
) -> dict[str, Any]:
    now = format_rfc3339(wall_clock())
    return {
        "metadata": {"generateName": "ipamgc-"},
        "involvedObject": subject,
        "type": level,
        "reason": reason,
        "message": printable(message)[:LONGEST_MESSAGE],
        "source": {"component": component},
        "reportingComponent": component,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }

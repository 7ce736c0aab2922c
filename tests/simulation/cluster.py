"""Every object of a cluster, in memory. Bodies are never changed in place."""

import itertools
from typing import NamedTuple

from ipamgc.core.model import Heartbeat, ObjectKind
from ipamgc.core.times import format_rfc3339
from ipamgc.datastore.decoders.codecs import CODECS
from ipamgc.errors import ConflictError, GoneError
from ipamgc.timing import monotonic
from tests.lab.api import key_of, plural
from tests.lab.world import ANNOTATION
from tests.simulation.loop import EPOCH

IPAM = (ObjectKind.BLOCK, ObjectKind.HANDLE, ObjectKind.AFFINITY)
LEASE_SECONDS = 40
BLANK = {ANNOTATION + "podIP": "", ANNOTATION + "podIPs": ""}
_FIELDS_OF = {
    "kubelet": {"f:status": {"f:conditions": {'k:{"type":"PodReadyToStartContainers"}': {}}}},
    "calico": {"f:metadata": {"f:annotations": {f"f:{ANNOTATION}containerID": {}}}},
}


class Item(NamedTuple):
    body: dict
    record: object

    @property
    def spec(self):
        return self.body["spec"]

    @property
    def uid(self):
        return self.body["metadata"]["uid"]


def merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    new = dict(old) if isinstance(old, dict) else {}
    for key, value in patch.items():
        if value is None:
            new.pop(key, None)
        else:
            new[key] = merged(new.get(key), value)
    return new


class Cluster:
    def __init__(self):
        self.items = {kind: {} for kind in ObjectKind}
        # Called with the name, the old item and the new.
        self.watchers = {kind: [] for kind in ObjectKind}
        # By node, a function that gives its Lease. A Node that has none here is always renewing.
        self.leases = {}
        self._revisions = itertools.count(1)

    def plant(self, bodies):
        for body in bodies:
            self.put(ObjectKind(plural(body["kind"])), body)

    def read(self, kind, name):
        return self.items[kind].get(name)

    def heartbeat(self, node):
        if node not in self.items[ObjectKind.NODE]:
            return None
        if node in self.leases:
            return self.leases[node]()
        return Heartbeat(EPOCH + monotonic(), LEASE_SECONDS)

    def put(self, kind, body):
        revision = str(next(self._revisions))
        metadata = {"uid": revision, **body["metadata"], "resourceVersion": revision}
        body = {**body, "metadata": metadata}
        item = Item(body, CODECS[kind].from_body(body))
        self.set(kind, key_of(body), item)
        return item

    def set(self, kind, name, item):
        old = self.items[kind].get(name)
        if item is not old:
            self.items[kind].update({name: item}) if item else self.items[kind].pop(name)
            for watcher in self.watchers[kind]:
                watcher(name, old, item)

    def create(self, kind, name, spec):
        if name in self.items[kind]:
            raise ConflictError(f"{name} exists")
        return self.put(kind, {"metadata": {"name": name}, "spec": spec})

    def require_current(self, kind, item):
        name = item.record.name
        if (present := self.read(kind, name)) is not item:
            raise ConflictError(f"{name} has changed") if present else GoneError(f"{name} is gone")

    def replace(self, kind, item, spec):
        """On condition that it is still this item. A spec of None deletes it."""
        self.require_current(kind, item)
        name = item.record.name
        return self.put(kind, {**item.body, "spec": spec}) if spec else self.set(kind, name, None)

    def snapshot(self, kinds):
        return {kind: dict(self.items[kind]) for kind in kinds}

    def restore(self, snapshot):
        for kind, items in snapshot.items():
            for name in sorted(items.keys() | self.items[kind].keys()):
                self.set(kind, name, items.get(name))

    # What the lab's kubelet asks of an API server.

    def get(self, kind, key):
        item = self.read(ObjectKind(plural(kind)), key)
        return item and item.body

    def patch(self, kind, key, patch, subresource=""):
        before = self.get(kind, key)
        after = merged(before, patch)
        if after != before:
            if subresource:
                _note_writer(after, "kubelet" if "status" in patch else "calico")
            self.put(ObjectKind(plural(kind)), after)


def _note_writer(pod, manager):
    """In managedFields, by the API server's clock."""
    entry = {"manager": manager, "subresource": "status", "fieldsV1": _FIELDS_OF[manager]}
    others = [e for e in pod["metadata"].get("managedFields", ()) if e["manager"] != manager]
    entries = [*others, entry | {"time": format_rfc3339(EPOCH + monotonic())}]
    pod["metadata"] = {**pod["metadata"], "managedFields": entries}

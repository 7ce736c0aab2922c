"""Writes straight into etcd: many times quicker than the API, and past its validation."""

import json
import uuid
from base64 import b64decode, b64encode
from datetime import UTC, datetime

import urllib3

from tests.lab.api import key_of, plural

# Under etcd's limits of 128 operations and 1.5 MiB a transaction.
_BATCH, _BATCH_BYTES = 128, 1 << 20
_BUILT_IN = {"Node": "minions"}


def _text(value):
    return b64encode(value if isinstance(value, bytes) else value.encode()).decode()


def _range(prefix):
    return {"key": _text(prefix), "range_end": _text(prefix[:-1] + chr(ord(prefix[-1]) + 1))}


def _operation(key, value):
    if value is None:
        return {"requestDeleteRange": {"key": _text(key)}}
    return {"requestPut": {"key": _text(key), "value": _text(value)}}


def storage_prefix(kind, version):
    group = version.rpartition("/")[0]
    name = _BUILT_IN.get(kind, plural(kind))
    return (
        f"/registry/{group}/{name}/"
        if "." in group and "k8s.io" not in group
        else f"/registry/{name}/"
    )


class Etcd:
    def __init__(self, url, **tls):
        self.url, self.headers = url, {}
        self._http = urllib3.PoolManager(retries=False, timeout=120, maxsize=8, **tls)

    def call(self, method, **body):
        url = f"{self.url}/v3/{method}"
        response = self._http.request("POST", url, body=json.dumps(body), headers=self.headers)
        assert response.status == 200, response.data
        return json.loads(response.data)

    def read(self, key):
        return b64decode(self.call("kv/range", key=_text(key))["kvs"][0]["value"])

    def under(self, prefix, *, only=False):
        """Each (key, value, revision) with this prefix, or `only` with this key."""
        found = self.call("kv/range", **{"key": _text(prefix)} if only else _range(prefix))
        return [
            (b64decode(kv["key"]).decode(), b64decode(kv.get("value", "")), kv["mod_revision"])
            for kv in found.get("kvs", ())
        ]

    def keys(self, prefix):
        found = self.call("kv/range", keys_only=True, **_range(prefix))
        return [b64decode(kv["key"]).decode() for kv in found.get("kvs", ())]

    def swap(self, key, value, revision):
        """Writes if the key is at this revision, 0 for absent. The new revision, or None."""
        unchanged = {"key": _text(key), "target": "MOD", "mod_revision": revision}
        reply = self.call("kv/txn", compare=[unchanged], success=[_operation(key, value)])
        return reply["header"]["revision"] if reply.get("succeeded") else None

    def compact(self):
        """Drops all history, with a write first so that there always is some."""
        written = self.call("kv/put", key=_text("/lab/compacted"))
        self.call("kv/compaction", revision=written["header"]["revision"])

    def write(self, pairs):
        """(key, value) pairs. A value of None deletes."""
        batch, size = [], 0
        for key, value in pairs:
            if len(batch) == _BATCH or (batch and size + len(value or "") > _BATCH_BYTES):
                self.call("kv/txn", success=batch)
                batch, size = [], 0
            batch.append(_operation(key, value))
            size += len(value or "")
        if batch:
            self.call("kv/txn", success=batch)

    def delete_prefix(self, prefix):
        self.call("kv/deleterange", **_range(prefix))

    def count(self, prefix):
        return int(self.call("kv/range", count_only=True, **_range(prefix)).get("count", 0))

    def plant(self, bodies):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

        def pair(body):
            stamps = {"uid": str(uuid.uuid4()), "creationTimestamp": now, "generation": 1}
            stored = {**body, "metadata": stamps | body["metadata"]}
            return storage_key(body), json.dumps(stored, separators=(",", ":"))

        self.write(map(pair, bodies))

    def uproot(self, bodies):
        self.write((storage_key(body), None) for body in bodies)


def storage_key(body):
    return storage_prefix(body["kind"], body["apiVersion"]) + key_of(body)

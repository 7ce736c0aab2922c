"""The IPAMGCConfig as this process last read it, kept in being and true to the chart's values."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ipamgc import config
from ipamgc.errors import ApiError
from ipamgc.kube.client import Body, Client
from ipamgc.kube.resources import CONFIGS, LEASES, Resource
from ipamgc.telemetry.logs import log
from ipamgc.timing import Backoff, monotonic, wait_and_clear

LEASE_NAME = "ipamgc"
CONFIG_MAPS = Resource("", "v1", "configmaps", "ConfigMap", namespaced=True)
# Annotations: digests of the ConfigMap that was last applied, and of the spec in it.
APPLIED = f"{config.GROUP}/applied-values"
APPLIED_SPEC = f"{config.GROUP}/applied-spec"
# Field managers. We write as the second when we stop writes for a person who deleted the resource.
_US, _STOPPER = "ipamgc", "ipamgc-stop"


@dataclass(frozen=True)
class ManagedValues:
    spec: dict[str, Any]
    revision: str
    # Differs after each upgrade or rollback, and for nothing else.
    stamp: str
    created_at: str
    written_at: str

    @classmethod
    def of(cls, config_map: Body) -> "ManagedValues":
        data, metadata = config_map.get("data") or {}, config_map["metadata"]
        if "spec" not in data:
            raise config.InvalidConfigError("it has no key named spec")
        try:
            spec = config.parse_spec(json.loads(data["spec"]))
        except (ValueError, RecursionError) as error:
            raise config.InvalidConfigError(f"its spec is not JSON: {error}") from None
        return cls(
            spec=spec.model_dump(by_alias=True, exclude_unset=True),
            revision=data.get("revision", ""),
            stamp=_digest([metadata.get("uid"), data]),
            created_at=metadata["creationTimestamp"],
            written_at=max((at for _, at in _writers(config_map)), default=""),
        )

    def keeps_stop_in(self, body: Body, *, just_edited: bool) -> bool:
        """A stop holds until the chart's config changes after it."""
        if body.get("spec", {}).get("dryRun") is not True:
            return False
        annotations, stoppers = _annotations(body), _writers(body, of="dryRun")
        if APPLIED_SPEC not in annotations:
            # kubectl replace drops annotations. Only a seed of our own is surely no stop.
            return APPLIED in annotations or {writer for writer, _ in stoppers} != {_US}
        if annotations[APPLIED_SPEC] == _digest(self.spec):
            return True
        return just_edited and any(
            at >= self.written_at for writer, at in stoppers if writer != _US
        )

    def applied_to(self, body: Body, spec: dict[str, Any]) -> Body:
        record = {**_annotations(body), APPLIED: self.stamp, APPLIED_SPEC: _digest(self.spec)}
        return {**body, "metadata": {**body["metadata"], "annotations": record}, "spec": spec}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _writers(body: Body, *, of: str = "") -> list[tuple[str, str]]:
    """Who owns any field, or this one of the spec, and when each wrote, by the server's clock."""
    return [
        (entry.get("manager", ""), entry.get("time", ""))
        for entry in body["metadata"].get("managedFields", ())
        if not of or f"f:{of}" in entry.get("fieldsV1", {}).get("f:spec", ())
    ]


def _annotations(body: Body | None) -> dict[str, str]:
    return (body and body["metadata"].get("annotations")) or {}


def differences(wanted: dict[str, Any], live: dict[str, Any], path: str = "") -> Iterator[str]:
    """A phrase for each field of `wanted` that has another value in `live`."""
    for name, value in wanted.items():
        if isinstance(value, dict):
            yield from differences(value, live[name], f"{path}{name}.")
        elif value != live[name]:
            yield f"{path}{name} is {json.dumps(live[name])}, not {json.dumps(value)}"


_MISSING = f"There is no {config.KIND} named {config.NAME}"
# The watch on the configuration is kopf's, which can miss a deletion.
_REREAD_SECONDS = 60
# The ConfigMap is not watched. Each write reads it too, so this delays no stop.
_MANAGED_REREAD_SECONDS = 5
_CONFLICT_TRIES = 3
_STOP = {"dryRun": True}


class LiveConfig:
    """Only fresh reads change it. The watch is a reason to read, so it can never set it back."""

    def __init__(
        self,
        client: Client,
        *,
        seed: dict[str, Any],
        config_map: str | None,
        on_change: Callable[[], None],
    ) -> None:
        """`config_map` is the namespace/name of a ConfigMap that manages the spec."""
        self._client, self._seed, self._on_change = client, seed, on_change
        self._config_map = config_map
        self._lock = asyncio.Lock()
        self._stale = asyncio.Event()
        self._read_at = float("-inf")
        self._has_existed = False
        self._values: ManagedValues | None = None
        self._values_problem = ""
        self._own_problem = "The configuration has not been read yet"
        self.spec = config.Spec()
        self.body: Body | None = None
        # What this process last took from the ConfigMap, as a sentence.
        self.last_applied = ""

    @property
    def problem(self) -> str:
        return self._values_problem or self._own_problem

    @property
    def drift(self) -> str:
        """Where the spec differs from the chart's values. A seed speaks only of what it names."""
        wanted = self._seed
        if self._values:
            wanted = config.parse_spec(self._values.spec).model_dump(by_alias=True)
        found = "; ".join(differences(wanted, self.spec.model_dump(by_alias=True)))
        if self.problem or not found:
            return ""
        remedy = (
            "The next upgrade or rollback restores them, but ends a stop only if it changes config"
            if self._config_map
            else "They are used only to create this resource, unless manageConfig is true"
        )
        return f"The spec differs from the chart's values: {found}. {remedy}"

    def noticed(self, body: Body | None) -> None:
        if body is None or _identity(body) != _identity(self.body):
            self._stale.set()

    async def follow(self, may_create: Callable[[], bool]) -> NoReturn:
        backoff = Backoff()
        while True:
            self._stale.clear()
            try:
                await self.reread()
                if self.body is None and may_create():
                    await self._create()
            except ApiError as error:
                log.warning("cannot read or create the configuration", error=error.with_advice)
                await asyncio.sleep(backoff.next_delay())
                continue
            backoff.reset()
            seconds = _MANAGED_REREAD_SECONDS if self._config_map else _REREAD_SECONDS
            await wait_and_clear(self._stale, seconds)

    async def reread(self) -> None:
        asked = monotonic()
        async with self._lock:
            # A read that began after we asked is as good as our own.
            if self._read_at <= asked:
                began = monotonic()
                if self._config_map:
                    self._take(*await self._read_managed(self._config_map))
                else:
                    self._take(await self._client.get(CONFIGS, config.NAME), "")
                self._read_at = began

    async def _read_managed(self, key: str) -> tuple[Body | None, str]:
        """The resource, with new values applied. If they cannot be, also why not."""
        tries_left = _CONFLICT_TRIES
        while True:
            # In this order, a replica that read older values can only lose its write to a 409.
            body = await self._client.get(CONFIGS, config.NAME)
            try:
                return await self._with_values(body, await self._client.get(CONFIG_MAPS, key)), ""
            except config.InvalidConfigError as error:
                cause = str(error)
            except ApiError as error:
                tries_left -= 1
                if error.code == 409 and tries_left:
                    continue
                if error.code == 409 or error.is_transient:
                    raise
                cause = error.with_advice
            self._values = None
            return body, f"Cannot apply the values in ConfigMap {key}: {cause}"

    async def _with_values(self, body: Body | None, config_map: Body | None) -> Body | None:
        if config_map is None:
            raise config.InvalidConfigError("it does not exist")
        self._values = values = ManagedValues.of(config_map)
        if body is None:
            return None
        path = CONFIGS.path(config.NAME)
        if _annotations(body).get(APPLIED) == values.stamp:
            recorded = values.applied_to(body, body["spec"])
            return body if recorded == body else await self._write("update", path, recorded)
        # A spec that we saw beside the former values is older than these, whatever the clock says.
        edited = _identity(body) != _identity(self.body) or bool(self._values_problem)
        stop = _STOP if values.keeps_stop_in(body, just_edited=edited) else {}
        body = await self._write("update", path, values.applied_to(body, values.spec | stop))
        kept = values.spec.get("dryRun") is False and bool(stop)
        log.info("applied the chart's values", revision=values.revision, kept_dry_run=kept)
        self.last_applied = (
            f"Applied the chart's values (revision {values.revision}, {values.stamp})"
        )
        if kept:
            self.last_applied += ", but dry-run stays on until you end it or their config changes"
        return body

    async def _was_deleted(self) -> bool:
        """If we never saw the resource, an earlier leader of this installation has made it."""
        if self._has_existed or not (self._config_map and self._values):
            return self._has_existed
        namespace = self._config_map.partition("/")[0]
        try:
            lease = await self._client.get(LEASES, f"{namespace}/{LEASE_NAME}")
        except ApiError as error:
            if error.code != 403:  # Without leader election, it needs no such permission.
                raise
            lease = None
        if lease is None:
            return False
        # The Lease outlives an uninstall.
        left_over = lease["metadata"]["creationTimestamp"] < self._values.created_at
        reinstalled = left_over and self._values.revision == "1"
        return bool(lease["spec"].get("leaseTransitions")) and not reinstalled

    async def _create(self) -> None:
        # Deleting the resource must never be a way into enforcement.
        stop = _STOP if await self._was_deleted() else {}
        body = CONFIGS.body(metadata={"name": config.NAME}, spec=_STOP | self._seed | stop)
        if self._values:
            body = self._values.applied_to(body, self._values.spec | stop)
        try:
            await self._write("create", CONFIGS.collection(), body, _STOPPER if stop else _US)
            log.info("created the configuration", spec=body["spec"])
        except ApiError as error:
            if error.code != 409:
                raise
        await self.reread()

    async def _write(self, verb: str, path: str, body: Body, writer: str = _US) -> Body:
        # An older CRD would drop a field such as `namespaces` in silence, and so widen the scope.
        query = {"fieldValidation": "Strict", "fieldManager": writer}
        try:
            return await self._client.json(verb, path, body=body, query=query)
        except ApiError as error:
            if error.code == 400 and "unknown field" in str(error):
                advice = "upgrade the CRD (ipamgc crd | kubectl apply -f -)"
                raise ApiError(f"{error}: {advice}", code=400) from None
            raise

    def _take(self, body: Body | None, values_problem: str) -> None:
        before = self.problem, _identity(self.body), _annotations(self.body)
        if values_problem and values_problem != self._values_problem:
            log.error("invalid configuration; writes have stopped", error=values_problem)
        if body is None:
            self._own_problem = _MISSING
        elif _identity(body) != _identity(self.body):
            self._has_existed = True
            try:
                self.spec, self._own_problem = config.parse_spec(body.get("spec")), ""
                log.info("configuration applied", spec=self.spec.model_dump(by_alias=True))
            except config.InvalidConfigError as error:
                self._own_problem = f"Invalid configuration: {error}"
                log.error("invalid configuration; writes have stopped", error=str(error))
        self.body, self._values_problem = body, values_problem
        if before != (self.problem, _identity(body), _annotations(body)):
            if body is None:
                self._stale.set()
            self._on_change()


def _identity(body: Body | None) -> tuple[Any, ...] | None:
    if not body:
        return None
    # With the spec, since an etcd restore can give one generation two meanings.
    return body["metadata"].get("uid"), body["metadata"].get("generation"), body.get("spec")

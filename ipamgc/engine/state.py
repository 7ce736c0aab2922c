"""All that the operator may know of the engine, as one read-only value."""

from dataclasses import dataclass, field

from ipamgc.cache.mirror import Mirror
from ipamgc.core.disposition import Breaker
from ipamgc.core.model import ObjectKind
from ipamgc.core.scope import Scope
from ipamgc.errors import RequestError
from ipamgc.telemetry.metrics import PassResult


@dataclass(frozen=True, kw_only=True)
class EngineState:
    """The defaults describe an engine that has not started."""

    # Why the cache is not whole. A routine list of the pods, in poll mode, is no such thing.
    view_problem: str = "starting"
    # The next two are empty until the first pass.
    datastore_problem: str = ""
    foreign_ipam: str = ""
    gates_open: bool = False
    # ClusterInformation is there, and whether it is locked; None if it is not there.
    locked: bool | None = None
    breaker: Breaker = field(default_factory=Breaker)
    write_error: str = ""
    pass_began: float | None = None
    result: PassResult | None = None
    # By resource.
    cached: dict[str, int] = field(default_factory=dict)
    unreadable: dict[str, int] = field(default_factory=dict)
    lists: dict[str, int] = field(default_factory=dict)
    unknown_pools: list[str] = field(default_factory=list)
    unknown_namespaces: list[str] = field(default_factory=list)
    unknown_kept_namespaces: list[str] = field(default_factory=list)
    namespaces_denied: bool = False
    strict_affinity: bool = False
    findings: int = 0
    blocks_judged: int = 0


def describe_cache(mirror: Mirror, scope: Scope) -> EngineState:
    """The part of the state that the cache knows."""
    cache = mirror.cache

    def unknown(namespaces: frozenset[str]) -> list[str]:
        seen = cache.namespaces() is not None
        return sorted(name for name in namespaces if seen and not cache.namespace(name))

    return EngineState(
        view_problem="" if mirror.is_ready else mirror.problem,
        locked=cache.info.locked if cache.info else None,
        cached={table.label: table.count for table in cache.tables},
        unreadable={table.label: table.unreadable for table in cache.tables},
        lists=mirror.lists,
        unknown_pools=sorted(name for name in scope.pools if not cache.pool_table.get(name)),
        unknown_namespaces=unknown(scope.namespaces),
        unknown_kept_namespaces=unknown(scope.kept_namespaces),
        namespaces_denied=mirror.is_ready and ObjectKind.NAMESPACE in cache.unseen,
        strict_affinity=cache.ipam_config.strict_affinity,
    )


def explain_write_error(error: Exception | None) -> str:
    if isinstance(error, RequestError) and error.is_denied:
        return f"{error}: grant that permission (rbac.readOnly must be false), or turn dry-run on"
    return str(error or "")

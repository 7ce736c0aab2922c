"""What a dump shows of its own completeness, so that a missing part never passes for leaks."""

from collections import Counter
from typing import NamedTuple

from ipamgc.cache.cache import Cache
from ipamgc.core.model import ObjectKind, Owner, Pod
from ipamgc.core.times import parse_rfc3339
from ipamgc.core.words import listed
from ipamgc.dumps.limits import DumpError
from ipamgc.kube.client import Body

# The key under which `ipamgc dump` ends its List with a count of each kind.
RECEIPT = "ipamgc"

# All that `kubectl cluster-info dump` saves by default.
_DEFAULT_NAMESPACES = {"default", "kube-system"}
_CALICO_PODS = ("calico-node", "canal", "rke2-canal")
_SMALL_SHARE = 0.1


class _Page(NamedTuple):
    file: str
    kind: ObjectKind
    items: int
    is_last: bool
    remaining: int | None


class Coverage:
    def __init__(self) -> None:
        self.seen: set[ObjectKind] = set()
        # Kinds of which every object is known to be here, even if that is none.
        self.whole: set[ObjectKind] = set()
        self.saved_at: int | None = None
        self._pages: list[_Page] = []
        self._in_list: Counter[ObjectKind] = Counter()
        self._namespaces_in_list: set[str] = set()
        self._pod_lists = self._empty_pod_lists = 0
        self._has_list_of_many_namespaces = self._has_calico_pods = False

    def add(self, kind: ObjectKind, record: object) -> None:
        self.seen.add(kind)
        self._in_list[kind] += 1
        if isinstance(record, Pod):
            self._namespaces_in_list.add(record.namespace)
            self._has_calico_pods |= record.name.partition("/")[2].startswith(_CALICO_PODS)

    def add_whole(self, kind: ObjectKind) -> None:
        self.seen.add(kind)
        self.whole.add(kind)

    def end_list(self, file: str, body: Body, of_kind: ObjectKind | None = None) -> None:
        """`of_kind` is a typed list's. A file's end is the end of a list too."""
        counts, self._in_list = self._in_list, Counter()
        namespaces, self._namespaces_in_list = self._namespaces_in_list, set()
        if len(namespaces) > 1 and namespaces != _DEFAULT_NAMESPACES:
            self._has_list_of_many_namespaces = True
        if of_kind is ObjectKind.POD:
            self._pod_lists += 1
            self._empty_pod_lists += not namespaces
        metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
        is_last, remaining = not metadata.get("continue"), metadata.get("remainingItemCount")
        remaining = 0 if is_last else remaining if isinstance(remaining, int) else None
        for kind in [of_kind] if of_kind else counts:
            self.seen.add(kind)
            if of_kind or not is_last or metadata.get("resourceVersion"):
                self._pages.append(_Page(file, kind, counts[kind], is_last, remaining))
        match body.get(RECEIPT):
            case {"objects": dict(written), "savedAt": str(saved_at)}:
                self.saved_at = parse_rfc3339(saved_at)
                self._check_receipt(file, written, counts)

    def _check_receipt(self, file: str, written: Body, counts: Counter[ObjectKind]) -> None:
        for kind in ObjectKind:
            if not isinstance(count := written.get(kind), int):
                continue
            if counts[kind] < count:
                raise DumpError(
                    f"{file}: `ipamgc dump` wrote {count} {kind}, and "
                    f"{counts[kind]} are left. To read it even so, remove its key `{RECEIPT}`"
                )
            self.add_whole(kind)

    def refuse_missing_pages(self) -> None:
        """Each page but the last says how many items follow, so the next one can be recognised."""
        ended = {page.kind for page in self._pages if page.is_last}
        starts = {
            (page.kind, None if page.remaining is None else page.items + page.remaining)
            for page in self._pages
        }
        for page in self._pages:
            counted = page.remaining is not None and (page.kind, None) not in starts
            follows = (page.kind, page.remaining) in starts if counted else page.kind in ended
            if not page.is_last and not (follows and page.kind in ended):
                raise DumpError(
                    f"{page.file}: its {page.kind} are one page of several, and a later one is "
                    "missing: fetch it again without a limit"
                )

    def judge_namespaces(self, cache: Cache) -> list[str]:
        """Marks those whose pods may just be left out of the dump, and returns the warnings."""
        if ObjectKind.POD in self.whole:
            return []
        podless, total = _podless_namespaces(cache)
        if not podless:
            return []
        one_deleted = len(podless) == 1 and not cache.namespace(next(iter(podless)))
        # With -A, cluster-info dump lists kube-public and kube-node-lease, which have no pods.
        looks_whole = self._has_list_of_many_namespaces or (
            self._pod_lists > 3 and self._empty_pod_lists > 1
        )
        # Nothing shows that a first page is missing.
        paged = any(page.kind is ObjectKind.POD and not page.is_last for page in self._pages)
        plausible = self._has_calico_pods or one_deleted or podless.total() <= total * _SMALL_SHARE
        names = [name for name, _ in podless.most_common()]
        lacks = f"The dump has no pod in these namespaces: {listed(names)}."
        advice = "`ipamgc dump` saves one that leaves no doubt"
        if looks_whole and plausible and not paged:
            return [f"{lacks} It looks complete, so they are taken to have none; {advice}"]
        cache.unseen_namespaces = set(podless)
        return [
            f"{lacks} Their {podless.total():,} allocations are not judged: was it made without "
            f"--all-namespaces (-A), or is a part missing? {advice}"
        ]


def _podless_namespaces(cache: Cache) -> tuple[Counter[str], int]:
    """Allocations that only a missing pod accuses, by namespace; and all pods' allocations."""
    with_pods = cache.pod_table.count_by_namespace()
    # Every cluster has kube-system, so a list without it cannot show that a namespace is gone.
    lists_namespaces = cache.namespace("kube-system") is not None
    podless, total = Counter[str](), 0
    for block in cache.blocks():
        for allocation in block.allocations:
            if allocation.owner is Owner.POD:
                total += 1
                namespace, node = allocation.pod.partition("/")[0], allocation.node
                if namespace not in with_pods and (not node or cache.node(node)):
                    podless[namespace] += 1
    if lists_namespaces:
        podless = Counter({name: n for name, n in podless.items() if cache.namespace(name)})
    return podless, total

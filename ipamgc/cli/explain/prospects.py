"""What Calico would give a pod, or a node's next pod, and from which pool."""

from collections.abc import Iterator

from msgspec import field

from ipamgc.cli.snapshot import Snapshot
from ipamgc.cli.terminal import Screen
from ipamgc.core.addresses import format_address
from ipamgc.core.allocator import Answer, PoolVerdict, Prospect
from ipamgc.core.catalogue import CATALOGUE, Kind
from ipamgc.core.model import ASSUMED_VERSION, Node
from ipamgc.core.report import Json

# Rows of a list that can be as long as the cluster is large.
ROWS = 20
IN_JSON = "-o json lists them all"


class _Answered(Json):
    outcome: Prospect
    reason: str
    detail: str
    unseen: str


def _said(answer: Answer) -> tuple[Prospect, str, str, str]:
    return answer.outcome, answer.reason, answer.detail, answer.unseen


class FamilyReport(_Answered):
    family: str
    pools: list[PoolVerdict]


class ProspectReport(_Answered):
    asker: str = field(name="for")
    advice: str
    fix: str
    families: list[FamilyReport]
    assumes: list[str]

    @classmethod
    def of(
        cls, snapshot: Snapshot, answer: Answer, node: Node | None, asker: str, fix: str
    ) -> "ProspectReport":
        families = []
        for part in answer.families:
            pools = _verdicts(snapshot, part, node)
            families.append(FamilyReport(*_said(part), f"IPv{part.family}", pools))
        advice = CATALOGUE[Kind.CANNOT_ALLOCATE, answer.reason].advice if answer.reason else ""
        return cls(*_said(answer), asker, advice, fix, families, [*_assumptions(snapshot, answer)])

    def show(self, screen: Screen) -> None:
        refusal = f"({self.reason}): {self.detail}."
        if self.outcome is Prospect.SERVED:
            screen.paragraph(f"Calico would give {self.asker} an address.", "bold")
        elif self.outcome is Prospect.REFUSED:
            screen.paragraph(f"Calico would refuse {self.asker} {refusal}", "bold yellow")
        else:
            doubt = f"Cannot tell whether {self.asker} gets an address."
            screen.paragraph(f"{doubt} It rests on {self.unseen}.", "bold")
            if self.reason:
                screen.say(f"It may be refused {refusal}", indent=2)
        if self.advice:
            screen.say(self.advice, indent=2)
        if self.fix:
            screen.verbatim(self.fix, indent=4)
        for family in self.families:
            headings = [f"{family.family} POOL", "VERDICT", "WHY"]
            screen.section(headings, family.pools[:ROWS], indent=2)
            screen.more(len(family.pools) - ROWS, IN_JSON, indent=2)
            if family.unseen not in ("", self.unseen):
                screen.say(f"This rests on {family.unseen}.", "dim", indent=2)
        if self.assumes:
            screen.say(f"This assumes that {', and that '.join(self.assumes)}.", "dim", indent=2)


def _verdicts(snapshot: Snapshot, answer: Answer, node: Node | None) -> list[PoolVerdict]:
    """Every pool of the family, those that may be used first."""
    allocator = snapshot.allocator
    if answer.address is not None:
        why = f"holds {format_address(answer.address)}"
        return [PoolVerdict(name, answer.reason or "serves", why) for name in answer.pools]
    verdicts = []
    for name in answer.eligible:
        alone = allocator.alone(node, allocator.pools.by_name[name]) if node else answer
        if name in answer.pools and not answer.reason:
            verdicts.append(PoolVerdict(name, "serves", f"would give one {alone.detail}"))
        elif alone.outcome is not Prospect.SERVED:
            verdicts.append(PoolVerdict(name, alone.reason, f"gives none: {alone.detail}"))
        elif answer.reason:
            verdicts.append(PoolVerdict(name, answer.reason, "has room that the node cannot reach"))
        else:
            verdicts.append(PoolVerdict(name, "spare", "has room too"))
    return [*verdicts, *answer.excluded]


def _assumptions(snapshot: Snapshot, answer: Answer) -> Iterator[str]:
    if any(part.address is None for part in answer.families):
        yield "the node's CNI file names no pools"
        if snapshot.cache.namespaces() is None and answer.outcome is Prospect.SERVED:
            yield "the namespace asks for nothing (Namespaces were not seen)"
    if answer.families and not snapshot.allocator.features.version_known:
        yield "Calico is v{}.{} (the cluster does not say)".format(*ASSUMED_VERSION)

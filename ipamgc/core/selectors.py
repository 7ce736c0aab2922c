"""Calico's selector language, as a pool's nodeSelector and namespaceSelector use it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from lark import Lark

MAX_NESTING = 64
MAX_LENGTH = 65_536
# Past this the allocator's model answers nothing.
MOST_POOLS = 10_000

Test = Callable[[Mapping[str, str]], bool]
Needs = tuple[frozenset[str], ...]

# A word is an operator only after a label, so `in` and `has` are good labels too.
_GRAMMAR = r"""
    ?start: either
    ?either: both ("||" both)*
    ?both: term ("&&" term)*
    ?term: atom | NOT+ atom -> negation
    ?atom: "(" either ")"
        | _EVERYTHING -> everything
        | _HAS LABEL ")" -> has
        | LABEL "==" STRING -> equal
        | LABEL "!=" STRING -> not_in
        | LABEL (CONTAINS | STARTS_WITH | ENDS_WITH) STRING -> part
        | LABEL "in" _set -> equal
        | LABEL _NOT_IN _set -> not_in
    _set: "{" (STRING ("," STRING)* ","?)? "}"

    NOT: "!"
    _EVERYTHING.2: /(all|global)\([ \t]*\)/
    _HAS.2: "has("
    CONTAINS: "contains"
    STARTS_WITH: /starts[ \t]*with/
    ENDS_WITH: /ends[ \t]*with/
    _NOT_IN: /not[ \t]*in/
    LABEL: /[a-zA-Z0-9_.\/-]{1,512}(?![a-zA-Z0-9_.\/-])/
    STRING: /"[^"]*"|'[^']*'/
    %ignore /[ \t]+/
"""


class Selector(NamedTuple):
    matches: Test
    # The labels that it looks at.
    keys: frozenset[str] = frozenset()
    # It matches only labels that have an entry of each of these sets: "key", or "key=value".
    needs: Needs = ()


class BadSelector(NamedTuple):
    why: str
    # Too long or too deep for us, though Calico may accept it. Otherwise Calico would not either.
    over_limit: bool = False


EVERYTHING = Selector(lambda labels: True)


def _on_value(label: str, test: Callable[[str], bool], values: Iterable[str] = ()) -> Selector:
    key = str(label)
    need = frozenset([f"{key}={value}" for value in values] or [key])
    return Selector(lambda labels: key in labels and test(labels[key]), frozenset({key}), (need,))


def _opposite(selector: Selector) -> Selector:
    return Selector(lambda labels: not selector.matches(labels), selector.keys)


def _joined(join: Callable[[list[bool]], bool], parts: list[Selector], needs: Needs) -> Selector:
    keys = frozenset().union(*(part.keys for part in parts))
    return Selector(lambda labels: join([part.matches(labels) for part in parts]), keys, needs)


class _Builder:
    """The parser calls the method named after each rule that it completes."""

    def either(self, parts: list[Selector]) -> Selector:
        if not all(part.needs for part in parts):
            return _joined(any, parts, ())
        return _joined(any, parts, (frozenset().union(*(part.needs[0] for part in parts)),))

    def both(self, parts: list[Selector]) -> Selector:
        return _joined(all, parts, tuple(need for part in parts for need in part.needs))

    def negation(self, parts: list[Any]) -> Selector:
        operand: Selector = parts.pop()
        return _opposite(operand) if len(parts) % 2 else operand

    def everything(self, _: list[str]) -> Selector:
        return EVERYTHING

    def has(self, words: list[str]) -> Selector:
        return _on_value(words[0], lambda value: True)

    def equal(self, words: list[str]) -> Selector:
        values = frozenset(word[1:-1] for word in words[1:])
        return _on_value(words[0], values.__contains__, values)

    def not_in(self, words: list[str]) -> Selector:
        return _opposite(self.equal(words))

    def part(self, words: list[Any]) -> Selector:
        tests = {"STARTS_WITH": str.startswith, "ENDS_WITH": str.endswith}
        test: Callable[[str, str], bool] = tests.get(words[1].type, str.__contains__)
        return _on_value(words[0], lambda value: test(value, words[2][1:-1]))


@cache
def _parser() -> "Lark":
    # Most clusters have no selector but all(), and never pay for this import.
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr", transformer=_Builder())


@lru_cache(maxsize=2 * MOST_POOLS)
def parse_selector(text: str) -> Selector | BadSelector:
    if text.strip(" \t") in ("", "all()"):
        return EVERYTHING
    if len(text) > MAX_LENGTH:
        return BadSelector(f"it is longer than {MAX_LENGTH:,} characters", over_limit=True)
    from lark import UnexpectedInput

    parsing, depth = _parser().parse_interactive(text), 0
    try:
        for token in parsing.iter_parse():
            depth += {"(": 1, "has(": 1, ")": -1}.get(token, 0)
            if token == "(" and depth > MAX_NESTING:
                return BadSelector(f"it nests more than {MAX_NESTING} levels deep", over_limit=True)
        selector: Selector = parsing.feed_eof()  # type: ignore[no-untyped-call]
    except UnexpectedInput as error:
        if getattr(getattr(error, "token", None), "type", "") == "$END":
            return BadSelector("it ends too soon")
        place = (error.pos_in_stream or 0) + 1
        return BadSelector(f"it makes no sense from character {place} on")
    return selector


class SelectorIndex:
    """Finds which of many selectors match, trying few. Bit N of a mask stands for the Nth."""

    def __init__(self, texts: Iterable[str]) -> None:
        masks: Counter[Selector] = Counter()
        # Those that cannot be evaluated, and those that read each label.
        self.broken = 0
        self.reading: dict[str, int] = defaultdict(int)
        for position, selector in enumerate(map(parse_selector, texts)):
            if isinstance(selector, Selector):
                masks[selector] |= 1 << position
            else:
                self.broken |= 1 << position
        demand = Counter(entry for each in masks for need in each.needs for entry in need)
        self._by_need: dict[str, list[tuple[Test, int]]] = defaultdict(list)
        for each, mask in masks.items():
            rarest = min(each.needs, key=lambda need: sum(demand[e] for e in need), default=None)
            for entry in rarest or [""]:
                self._by_need[entry].append((each.matches, mask))
            for key in each.keys:
                self.reading[key] |= mask

    def matching(self, labels: Mapping[str, str]) -> int:
        entries = ["", *labels, *map("=".join, labels.items())]
        candidates = {candidate for entry in entries for candidate in self._by_need.get(entry, ())}
        return sum(mask for matches, mask in candidates if matches(labels))

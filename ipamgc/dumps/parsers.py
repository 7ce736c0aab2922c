"""JSON through ijson, and YAML through PyYAML's composer, one item of a list at a time."""

from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NamedTuple

import ijson  # type: ignore[import-untyped]
import yaml
from yaml.composer import Composer, ComposerError

from ipamgc.dumps import limits
from ipamgc.dumps.files import Text
from ipamgc.dumps.limits import MAX_DEPTH, MAX_OBJECT_VALUES, TOO_DEEP, TOO_LARGE, DumpError

_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_TAG = "tag:yaml.org,2002:"
_LONGEST_NUMBER = 64
_MAX_UNFOLDED_CHARS = 1 << 30
# So that one limit bounds both the text and the number of values.
_CHARS_A_VALUE = limits.MAX_OBJECT_CHARS // MAX_OBJECT_VALUES


class Piece(NamedTuple):
    """An item of the list at `key`; or, after its items, a whole document, with no key."""

    value: Any
    key: str | None
    # The document's other keys, as far as they have been read.
    document: dict[str, Any]


def _json_events(text: Text) -> Iterator[list[tuple[str, Any]]]:
    events = ijson.sendable_list()
    # With use_float, ijson would refuse the sequence numbers above 2**63.
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    line, column, chunk = 1, 1, ""

    def after(part: str) -> tuple[int, int]:
        lines = part.count("\n")
        return line + lines, len(part) - part.rfind("\n") if lines else column + len(part)

    try:
        while chunk := text.read():
            parser.send(chunk.encode())
            yield events
            events.clear()
            line, column = after(chunk)
        parser.close()
    except ijson.JSONError as error:
        # ijson gives no position, but quotes the text around the fault, which is in column 40.
        problem, quote, *_ = *str(error).splitlines(), ""
        start = chunk.replace("\n", " ").find(quote.strip())
        at = start + len(quote[:40].lstrip()) - 1 if start >= 0 else 0
        problem = problem if chunk else "the file ends here: was it cut short?"
        raise text.error(*after(chunk[:at]), f"not valid JSON: {problem}") from None
    except (SystemError, ValueError, ArithmeticError):
        raise DumpError(f"{text.name}: a number or a \\u escape in it is out of range") from None


def _number(value: Decimal) -> float:
    number = float(value)
    return int(number) if number.is_integer() else number


def json_pieces(text: Text, lists: Collection[str] = ("items",)) -> Iterator[Piece]:
    """Where one of `lists` is a mapping, its items are (name, value)."""
    events = chain.from_iterable(_json_events(text))
    left = MAX_OBJECT_VALUES

    def build(first: tuple[str, Any]) -> Any:
        nonlocal left
        # ijson has a builder, which takes twice as long.
        top: Any = {}
        current, key, outer = top, None, list[Any]()
        for event, value in islice(chain([first], events), max(left, 0)):
            left -= 1
            if event == "map_key":
                key = value
                continue
            if (step := _NESTING.get(event, 0)) < 0:
                current = outer.pop()
            else:
                if step:
                    value = {} if event == "start_map" else []
                elif type(value) is Decimal:
                    value = _number(value)
                if type(current) is dict:
                    current[key] = value
                else:
                    current.append(value)
                if step:
                    outer.append(current)
                    current = value
                    if len(outer) > MAX_DEPTH:
                        raise DumpError(f"{text.name}: {TOO_DEEP}")
            if not outer:
                return top[None]
        raise DumpError(f"{text.name}: {TOO_LARGE}")

    def items(key: str, document: dict[str, Any]) -> Iterator[Piece]:
        nonlocal left
        document[key], outer = [], left
        while _NESTING.get((first := next(events))[0]) != -1:
            text.object_chars, left = 0, MAX_OBJECT_VALUES
            item = (first[1], build(next(events))) if first[0] == "map_key" else build(first)
            yield Piece(item, key, document)
        left = outer

    for event, _ in events:
        document: dict[str, Any] = {}
        text.object_chars, left = 0, MAX_OBJECT_VALUES
        if event == "start_array":
            yield from items("items", document)
        elif event == "start_map":
            while (key := next(events)[1]) is not None:
                first = next(events)
                if first[0] in _NESTING and key in lists and key not in document:
                    yield from items(key, document)
                else:
                    document[key] = build(first)
        else:
            raise text.not_kubectl()
        yield Piece(document, None, document)


def _refuse(event: Any, problem: str) -> None:
    raise ComposerError(problem=problem, problem_mark=event.start_mark)


class _Yaml(Composer, yaml.CSafeLoader):
    """An alias counts as all that it stands for, so a small file cannot unfold into a huge one."""

    def __init__(self, text: Text) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._text = text
        self._sizes: dict[str, int] = {}
        self._size = self._depth = self._unfolded = self._anchored = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        before, is_alias = self._size, isinstance(event, yaml.AliasEvent)
        if is_alias:
            if event.anchor not in self._sizes:
                _refuse(event, "an alias has no finished anchor")
            self._size += self._sizes[event.anchor]
            self._unfolded += self._sizes[event.anchor]
            if self._unfolded > _MAX_UNFOLDED_CHARS:
                _refuse(event, "its aliases unfold to over the limit of 1 GiB")
        elif event.anchor:
            self.anchors.pop(event.anchor, None)
            self._sizes.pop(event.anchor, None)
        self._size += len(getattr(event, "value", "")) + _CHARS_A_VALUE
        self._depth += 1
        if self._size > limits.MAX_OBJECT_CHARS or self._depth > MAX_DEPTH:
            _refuse(event, TOO_DEEP if self._depth > MAX_DEPTH else TOO_LARGE)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor and not is_alias:
            self._sizes[event.anchor] = self._size - before
            self._anchored += self._size - before + len(event.anchor)
            if self._anchored > limits.MAX_OBJECT_CHARS:
                _refuse(event, "its anchors are over the limit of 16 MiB")
        return node

    def _take(self, event: type) -> bool:
        return bool(self.check_event(event) and self.get_event())

    def _items(self, document: dict[str, Any]) -> Iterator[Piece]:
        document["items"], outer = [], self._size
        while not self._take(yaml.SequenceEndEvent):
            self._size = self._text.object_chars = 0
            yield Piece(self.construct_document(self.compose_node(None, None)), "items", document)
        self._size = outer

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """The patterns for numbers take many times the memory of the text that they match."""
        if value and len(value) > _LONGEST_NUMBER:
            return f"{_TAG}str"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_yaml_int(self, node: Any) -> Any:
        """Some forms of a long number take quadratic time."""
        return node.value if len(node.value) > _LONGEST_NUMBER else super().construct_yaml_int(node)

    def pieces(self) -> Iterator[Piece]:
        self.get_event()
        while self._take(yaml.DocumentStartEvent):
            document: dict[str, Any] = {}
            self.anchors, self._sizes = {}, {}
            self._size = self._anchored = self._text.object_chars = 0
            if self._take(yaml.SequenceStartEvent):
                yield from self._items(document)
            elif self._take(yaml.MappingStartEvent):
                while not self._take(yaml.MappingEndEvent):
                    key = self.compose_node(None, None)
                    if key.value == "apiVersion" and key.value in document:
                        # Two outputs in a row, as in a pasted terminal, have no `---` between.
                        yield Piece(document, None, document)
                        document, self._size, self._text.object_chars = {}, 0, 0
                    if key.value == "items" and self._take(yaml.SequenceStartEvent):
                        yield from self._items(document)
                    else:
                        pair = [(key, self.compose_node(None, None))]
                        document |= self.construct_document(yaml.MappingNode(f"{_TAG}map", pair))
            elif self.construct_document(self.compose_node(None, None)) is not None:
                raise self._text.not_kubectl()
            self.get_event()
            yield Piece(document, None, document)


_Yaml.add_constructor(f"{_TAG}int", _Yaml.construct_yaml_int)
# Kubernetes takes these for text.
for _name in ("timestamp", "binary", "value", "merge"):
    _Yaml.add_constructor(_TAG + _name, _Yaml.construct_yaml_str)  # type: ignore[type-var]


def yaml_pieces(text: Text) -> Iterator[Piece]:
    try:
        yield from _Yaml(text).pieces()
    except yaml.MarkedYAMLError as error:
        # A line that is no key shows as a fault only at the next.
        at: Any = error.context_mark if "simple key" in str(error.context) else error.problem_mark
        # libyaml looks ahead, and may meet its own limit before we meet ours.
        problem = TOO_DEEP if "nesting" in str(error.problem) else error.problem
        raise text.error(at.line + 1, at.column + 1, f"not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, OverflowError) as error:
        raise DumpError(f"{text.name}: not JSON or YAML: {str(error).splitlines()[0]}") from None

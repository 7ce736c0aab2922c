"""JSON through json's scanner, and YAML through PyYAML's composer, an item of a list at a time."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import yaml
from yaml.composer import Composer, ComposerError

from ipamgc.dumps import limits
from ipamgc.dumps.files import Text
from ipamgc.dumps.limits import MAX_DEPTH, MAX_OBJECT_VALUES, TOO_DEEP, TOO_LARGE, DumpError

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
# Turns each bracket into 1 or -1, and drops all else.
_STEPS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff"), bytes({*range(256)} - {*b"[{]}"})
# A fault this near the end of what has been read may only be a token that goes on.
_LONGEST_TOKEN = 12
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


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


_scan = json.JSONDecoder(parse_float=_number).raw_decode


def _excess(source: str) -> str:
    steps = memoryview(source.encode().translate(*_STEPS)).cast("b")
    too_deep = max(accumulate(steps), default=0) > MAX_DEPTH
    return TOO_DEEP if too_deep else TOO_LARGE * (source.count(",") > MAX_OBJECT_VALUES)


class _Json:
    """Steps through a document and its lists. Anything inside those is scanned whole."""

    def __init__(self, text: Text) -> None:
        self._text, self._buffer, self._at = text, "", 0
        # Where the buffer begins.
        self._line = self._column = 1

    def _place(self, at: int) -> tuple[int, int]:
        lines = self._buffer.count("\n", 0, at)
        column = at - self._buffer.rfind("\n", 0, at) if lines else self._column + at
        return self._line + lines, column

    def _read_more(self) -> bool:
        self._line, self._column = self._place(self._at)
        more = self._text.read()
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        # Brackets and commas inside strings do not count, but taking strings out is slow.
        if _excess(self._buffer) and (problem := _excess(_STRING.sub("", self._buffer))):
            raise DumpError(f"{self._text.name}: {problem}")
        return bool(more)

    def _fault(self, at: int, problem: str) -> DumpError:
        problem = problem if at < len(self._buffer) else "the file ends here: was it cut short?"
        return self._text.error(*self._place(at), f"not valid JSON: {problem}")

    def peek(self) -> str:
        """The next character but white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def expect(self, marks: str) -> str:
        if (mark := self.peek()) not in [*marks]:
            raise self._fault(self._at, f"expecting {' or '.join(marks)}")
        self._at += 1
        return mark

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _scan(self._buffer, self._at)
            except json.JSONDecodeError as error:
                left, in_string = len(self._buffer) - error.pos, error.msg.startswith("Unterm")
                if not ((in_string or left < _LONGEST_TOKEN) and self._read_more()):
                    at = len(self._buffer) - (0 if in_string else left)
                    raise self._fault(at, error.msg) from None
            except ValueError:
                raise DumpError(f"{self._text.name}: a number in it is out of range") from None
            else:
                # A number may go on in the next chunk.
                length, may_go_on = end - self._at, len(self._buffer) - end < _LONGEST_TOKEN
                if not (may_go_on and type(value) in (int, float) and self._read_more()):
                    self._at += length
                    return value

    def members(self) -> Iterator[str | None]:
        """The keys of a mapping, or None for each item of a list. The caller takes each value."""
        closing = "}" if self.expect("{[") == "{" else "]"
        mark = self.expect(closing) if self.peek() == closing else ","
        while mark == ",":
            key = str(self.value()) if closing == "}" else None
            if key is not None:
                self.expect(":")
            yield key
            mark = self.expect("," + closing)


def json_pieces(text: Text, lists: Collection[str] = ("items",)) -> Iterator[Piece]:
    """Where one of `lists` is a mapping, its items are (name, value)."""
    reader = _Json(text)

    def items(key: str, document: dict[str, Any]) -> Iterator[Piece]:
        document[key] = []
        for name in reader.members():
            text.object_chars, value = 0, reader.value()
            yield Piece(value if name is None else (name, value), key, document)

    while opening := reader.peek():
        document: dict[str, Any] = {}
        text.object_chars = 0
        if opening == "[":
            yield from items("items", document)
        for key in map(str, reader.members()) if opening != "[" else ():
            if key in lists and key not in document and reader.peek() in ("[", "{"):
                yield from items(key, document)
            else:
                document[key] = reader.value()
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
                advice = f"use -o json or -o yaml (it begins {self._text.head.lstrip()[:40]!a})"
                raise DumpError(f"{self._text.name}: this is not kubectl's output: {advice}")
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

"""YAML through PyYAML's composer and safe constructor, one item of a list at a time."""

from collections.abc import Iterator
from typing import Any

import yaml
from yaml.composer import Composer, ComposerError

from ipamgc.dumps.files import Piece, Text
from ipamgc.dumps.limits import (
    MAX_DEPTH,
    MAX_OBJECT_CHARS,
    MAX_OBJECT_VALUES,
    TOO_DEEP,
    TOO_LARGE,
    DumpError,
)

_TAG = "tag:yaml.org,2002:"
_LONGEST_NUMBER = 64
_MAX_UNFOLDED_CHARS = 1 << 30
# So that one limit bounds both the text and the number of values.
_CHARS_A_VALUE = MAX_OBJECT_CHARS // MAX_OBJECT_VALUES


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
            self._require(event.anchor in self._sizes, "an alias has no finished anchor", event)
            self._size += self._sizes[event.anchor]
            self._unfolded += self._sizes[event.anchor]
            few = self._unfolded <= _MAX_UNFOLDED_CHARS
            self._require(few, "its aliases unfold to over the limit of 1 GiB", event)
        elif event.anchor:
            self.anchors.pop(event.anchor, None)
            self._sizes.pop(event.anchor, None)
        self._size += len(getattr(event, "value", "")) + _CHARS_A_VALUE
        self._depth += 1
        if self._size > MAX_OBJECT_CHARS or self._depth > MAX_DEPTH:
            self._require(False, TOO_DEEP if self._depth > MAX_DEPTH else TOO_LARGE, event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor and not is_alias:
            self._sizes[event.anchor] = self._size - before
            self._anchored += self._size - before + len(event.anchor)
            few = self._anchored <= MAX_OBJECT_CHARS
            self._require(few, "its anchors are over the limit of 16 MiB", event)
        return node

    def _require(self, holds: bool, problem: str, event: Any) -> None:
        if not holds:
            raise ComposerError(problem=problem, problem_mark=event.start_mark)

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
        at: Any = error.problem_mark
        # libyaml looks ahead, and may meet its own limit before we meet ours.
        problem = TOO_DEEP if "nesting" in str(error.problem) else error.problem
        raise text.error(at.line + 1, at.column + 1, f"not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, OverflowError) as error:
        raise DumpError(f"{text.name}: not JSON or YAML: {str(error).splitlines()[0]}") from None

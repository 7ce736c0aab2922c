"""JSON through ijson, one item of a list at a time."""

from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import chain
from typing import Any

import ijson  # type: ignore[import-untyped]

from ipamgc.dumps.files import Piece, Text
from ipamgc.dumps.limits import MAX_DEPTH, MAX_OBJECT_VALUES, TOO_DEEP, TOO_LARGE, DumpError

_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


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
        builder, depth = ijson.ObjectBuilder(), 0
        for event, value in chain([first], events):
            builder.event(event, _number(value) if type(value) is Decimal else value)
            left -= 1
            if event in _NESTING:
                depth += _NESTING[event]
            if not depth or depth > MAX_DEPTH or left < 0:
                break
        if depth or left < 0:
            raise DumpError(f"{text.name}: {TOO_LARGE if left < 0 else TOO_DEEP}")
        return builder.value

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

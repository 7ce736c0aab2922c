"""Counts and lists in sentences."""

from collections.abc import Mapping, Sequence

_LISTED = 3
_QUOTED = 80


def counted(number: int, noun: str) -> str:
    if number != 1:
        ending = "es" if noun.endswith(("s", "ch")) else "s"
        noun = f"{noun[:-1]}ies" if noun.endswith("ty") else noun + ending
    return f"{number:,} {noun}"


def tallied(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def listed(items: Sequence[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _LISTED:,} more"] if len(items) > _LISTED else []
    return separator.join([*items[:_LISTED], *more])


def named(noun: str, names: Sequence[str]) -> str:
    return f"{noun}{'s' * (len(names) > 1)} {listed(names)}"


def shortened(text: str, longest: int = _QUOTED) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."

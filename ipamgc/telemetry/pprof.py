"""Profiles in the format that `go tool pprof` reads, or as text."""

import gzip
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ipamgc.protobuf import declare

_PB = declare(
    "pprof",
    ValueType={"type": (1, "int"), "unit": (2, "int")},
    Sample={"location_id": (1, "[]int"), "value": (2, "[]int")},
    Line={"function_id": (1, "int"), "line": (2, "int")},
    Location={"id": (1, "int"), "line": (4, "[]Line")},
    Function={"id": (1, "int"), "name": (2, "int"), "filename": (4, "int")},
    Profile={
        "sample_type": (1, "[]ValueType"),
        "sample": (2, "[]Sample"),
        "location": (4, "[]Location"),
        "function": (5, "[]Function"),
        "string_table": (6, "[]string"),
        "time_nanos": (9, "int"),
        "duration_nanos": (10, "int"),
        "comment": (13, "[]int"),
    },
)


class Frame(NamedTuple):
    function: str
    file: str
    line: int


# Innermost frame first.
Stack = tuple[Frame, ...]


@dataclass
class Profile:
    # (type, unit) of each value; the last is the one that pprof shows.
    types: list[tuple[str, str]]
    samples: dict[Stack, list[int]] = field(default_factory=dict)
    seconds: float = 0
    comment: str = ""

    def add(self, stack: Stack, *values: int) -> None:
        before = self.samples.get(stack, [0] * len(values))
        self.samples[stack] = [a + b for a, b in zip(before, values, strict=True)]

    def as_pprof(self) -> bytes:
        strings = {"": 0}
        functions: dict[tuple[str, str], int] = {}
        locations: dict[Frame, int] = {}

        def string(text: str) -> int:
            return strings.setdefault(text, len(strings))

        message = _PB["Profile"](time_nanos=time.time_ns(), duration_nanos=int(self.seconds * 1e9))
        for kind, unit in self.types:
            message.sample_type.add(type=string(kind), unit=string(unit))
        for stack, values in self.samples.items():
            ids = [locations.setdefault(frame, len(locations) + 1) for frame in stack]
            message.sample.add(location_id=ids, value=values)
        for frame, location_id in locations.items():
            function_id = functions.setdefault((frame.function, frame.file), len(functions) + 1)
            message.location.add(id=location_id).line.add(function_id=function_id, line=frame.line)
        for (name, file), function_id in functions.items():
            # pprof would strip <module> and the like, taking them for C++ templates.
            name = name.replace("<", "[").replace(">", "]")
            message.function.add(id=function_id, name=string(name), filename=string(file))
        if self.comment:
            message.comment.append(string(self.comment))
        message.string_table.extend(strings)
        return gzip.compress(message.SerializeToString())

    def as_text(self) -> str:
        kind, unit = self.types[-1]
        total = sum(values[-1] for values in self.samples.values())
        lines = [f"{kind}: {total} {unit} in all", *([self.comment] if self.comment else [])]
        for stack, values in sorted(self.samples.items(), key=lambda item: -item[1][-1]):
            lines += ["", f"{values[-1]} {unit}"]
            lines += [f"    {frame.function}  {frame.file}:{frame.line}" for frame in stack]
        return "\n".join(lines) + "\n"

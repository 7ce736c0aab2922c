"""Opens a file as text, however it was compressed and encoded, without kubectl's chatter."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any, TypeAlias

from xopen import xopen

from ipamgc.dumps import limits
from ipamgc.dumps.limits import DumpError

_CHUNK_CHARS = 1 << 17
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*(\{\s*"|\[|\]|$))')
# What `2>&1`, `cluster-info dump` and pasting into a ticket put between the objects.
_NOT_DATA = re.compile(
    r"\n(?=[^\s\"{}-])(?:==== START (?P<logs>logs for container .* ====)"
    r"|(?P<failure>(?:Error from server|error: |Unable to connect to|The connection to the).*)"
    r"|(?:Warning: |WARNING: |[IWE]\d{4} \d\d:\d\d:\d\d|No resources found|Cluster info dumped).*"
    r"|(?:```|//|[\u276f\u279c] |(?:PS )?\w:\\).*"
    # A shell's prompt, with or without a command. It is no YAML key, and has none of JSON's marks.
    r"|(?![^\s@]+:\s)[^\"{\n]{0,200}?[#$%>\u276f](?: .*|(?=\n|$)))"
)
_SEPARATOR = re.compile(r"^---$", re.MULTILINE)


class Limited(io.RawIOBase):
    """Bytes up to a limit, with errors that name the file."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self._name, self._stream = name, stream
        self.count, self.limit = 0, limits.MAX_FILE_BYTES
        self.problem = f"it is over the limit of {self.limit >> 30} GiB"

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        try:
            data = self._stream.read(len(target))
        except DumpError:
            raise
        except Exception as error:  # Each decompressor has errors of its own.
            raise DumpError(f"{self._name}: it is damaged or cut short ({error})") from None
        self.count += len(data)
        if self.count > self.limit:
            raise DumpError(f"{self._name}: {self.problem}")
        target[: len(data)] = data
        return len(data)


Content: TypeAlias = "io.BufferedReader[Limited]"


def unpacked(name: str, stream: IO[bytes]) -> Content:
    plain = xopen(io.BufferedReader(Limited(name, stream)), "rb", threads=0)
    return io.BufferedReader(Limited(name, plain), _CHUNK_CHARS)


class Text:
    """A file's text. Parsers gather a whole value before we see it, so its limit is kept here."""

    def __init__(self, name: str, binary: Content) -> None:
        self._stream = io.TextIOWrapper(binary, json.detect_encoding(binary.peek()), "replace")
        self.name, self.object_chars = name, 0
        # The first error message of kubectl's so far.
        self.failure = ""
        self._end_of_logs, self._last_char = "", "\n"
        self.head = self._next_chunk()
        while self.head.isspace() and (more := self._next_chunk()):
            self.head += more
        self.is_json = bool(_LOOKS_LIKE_JSON.match(self.head))
        self._unread = self.head

    def read(self, size: int = 0) -> str:
        """Some more of it, whatever the size; nothing only at the end."""
        chunk, self._unread = self._unread or self._next_chunk(), ""
        if self.failure:
            raise DumpError(f"{self.name}: kubectl failed while saving it: {self.failure}")
        return _SEPARATOR.sub(" ", chunk) if self.is_json and "---\n" in chunk else chunk

    def error(self, line: int, column: int, problem: str) -> DumpError:
        return DumpError(f"{self.name}:{line}:{column}: {problem}")

    def _next_chunk(self) -> str:
        # The JSON parser scans an unfinished value again with each chunk, so they grow with it.
        size = max(_CHUNK_CHARS, self.object_chars // 4)
        while raw := self._stream.read(size) + self._stream.readline(_CHUNK_CHARS):
            # Files that were joined with `cat` each bring their byte order mark.
            lines = ("\n" if self._last_char == "\n" else " ") + raw.replace("\ufeff", "")
            self._last_char = raw[-1]
            chunk = self._data_in(lines).removeprefix(lines[0])
            self.object_chars += len(chunk)
            if self.object_chars > limits.MAX_OBJECT_CHARS:
                raise DumpError(f"{self.name}: {limits.TOO_LARGE}")
            if chunk:
                return chunk
        if self._end_of_logs:
            raise DumpError(f"{self.name}: it ends inside a container's logs: was it cut short?")
        return ""

    def _data_in(self, lines: str) -> str:
        """Messages leave their line ends, so that positions hold. Logs, of any size, do not."""
        kept, at = list[str](), 0
        while True:
            if self._end_of_logs:
                if (end := lines.find(self._end_of_logs, at)) < 0:
                    return "".join(kept)
                at, self._end_of_logs = end + len(self._end_of_logs), ""
            if not (found := _NOT_DATA.search(lines, at)):
                return "".join(kept) + lines[at:]
            kept.append(lines[at : found.start() + 1])
            self.failure = self.failure or (found["failure"] or "")[:300]
            at, self._end_of_logs = found.end(), f"==== END {found['logs']}" * bool(found["logs"])


@contextmanager
def open_bytes(path: str) -> Iterator[tuple[str, IO[bytes]]]:
    """Its name for messages, and its content. `-` is standard input."""
    name = "standard input" if path == "-" else path
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
            yield name, stream
    except OSError as error:
        raise DumpError(f"{name}: {error.strerror or error}") from None

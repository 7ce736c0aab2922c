"""Finds the dumps among the files, folders and archives that the user named."""

import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple, Self, cast

from ipamgc import config
from ipamgc.core.model import ObjectKind
from ipamgc.datastore import kubernetes
from ipamgc.dumps import limits
from ipamgc.dumps.files import Content, Limited, Text, open_bytes, unpacked
from ipamgc.dumps.limits import DumpError

MAX_FILES = 200_000
MAX_ARCHIVE_NESTING = 2
# A zip's index is at its end, so one that cannot be sought in is held in memory.
MAX_HELD_ZIP_BYTES = 128 << 20
_MAX_INDEX_BYTES = 32 << 20
_MAX_HEADER_BYTES = 1 << 20

_DUMP_NAME = re.compile(r"\.(json|ya?ml|jsonl|ndjson)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
# A container may log anything, saved objects and kubectl's errors among it.
_LOG_NAME = re.compile(r"^logs\.txt$|\.log(\.|$)")
_LOOKS_LIKE_A_DUMP = re.compile(
    r'(?:\s|---|#.*+)*+(?:[\[{][\s\S]*?"(?:apiVersion|kind|items)"\s*:|(?:apiVersion|kind|items):)'
)
_DIAGS_FOLDER = re.compile(r"calico-diagnostics-\d{8}_\d{6}")
# `calicoctl cluster diags` saves each kind with --all-namespaces, and with kubectl's errors.
_DIAGS_FILES: dict[str, ObjectKind | None] = {
    f"{resource.qualified}.yaml": kind
    for api in (kubernetes.V1, kubernetes.V3)
    for kind, resource in api.resources.items()
} | {f"{config.PLURAL}.{config.GROUP}.yaml": None}

# Its path in the archive, which is empty for a folder or a link, and its content.
Member = tuple[str, IO[bytes]]


def members(name: str, content: Content, file: IO[bytes] | None) -> Iterator[Member] | None:
    """None if it is no archive. `file` is where it came from, if that can be sought in."""
    head = content.peek()
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zip(name, content, file)
    return _tar(name, content) if head[257:263] in (b"ustar\0", b"ustar ") else None


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile takes a missing or broken header for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def _tar(name: str, content: Content) -> Iterator[Member]:
    # tarfile reads a long name or an extended header whole, whatever size it claims.
    stream = Limited(name, content)
    stream.limit, stream.problem = _MAX_HEADER_BYTES, "a tar header is over the limit of 1 MiB"
    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header) as opened:
            archive: Any = opened
            while member := archive.next():
                stream.limit = archive.offset + _MAX_HEADER_BYTES
                archive.members.clear()
                archive.pax_headers.clear()
                file = archive.extractfile(member) if member.isfile() else io.BytesIO()
                yield member.name if member.isfile() else "", file
    except (tarfile.TarError, ValueError, LookupError, RecursionError) as error:
        raise DumpError(f"{name}: this tar archive is damaged or cut short ({error})") from None
    while content.read(1 << 20):
        pass  # The checksum of compressed data comes last.


class _IndexLimited(io.BufferedReader):
    """zipfile reads the index in one call, and then holds ten times as much."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > _MAX_INDEX_BYTES:
            raise zipfile.BadZipFile("its index is over the limit of 32 MiB")
        return super().read(size)


def _zip(name: str, content: Content, file: IO[bytes] | None) -> Iterator[Member]:
    if file is None:
        held = content.read(MAX_HELD_ZIP_BYTES + 1)
        if len(held) > MAX_HELD_ZIP_BYTES:
            raise DumpError(
                f"{name}: it is over the limit of {MAX_HELD_ZIP_BYTES >> 20} MiB for a zip in a "
                "pipe or in another archive: save it as a file"
            )
        file = io.BytesIO(held)
    try:
        with zipfile.ZipFile(_IndexLimited(cast(io.RawIOBase, file))) as archive:
            for member in archive.infolist():
                # zipfile puts no bound on what one read of the other methods unpacks to.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise NotImplementedError("only deflate is read")
                if member.flag_bits & 1:
                    raise NotImplementedError("it is encrypted")
                is_link = member.external_attr >> 28 == 0o12
                with archive.open(member) as opened:
                    is_file = not (is_link or member.is_dir())
                    yield member.filename if is_file else "", opened
    except NotImplementedError as error:
        raise DumpError(f"{name}: unpack this zip archive first ({error})") from None
    except (zipfile.BadZipFile, ValueError, LookupError, OverflowError) as error:
        raise DumpError(f"{name}: this zip archive is damaged or cut short ({error})") from None


class Found(NamedTuple):
    text: Text
    # The kind of which this file is known to hold every object, if any.
    all_of: ObjectKind | None = None


class Walk:
    def __init__(self, warnings: list[str]) -> None:
        self._warnings = warnings
        self._files = self._archived_bytes = 0

    def dumps_in(self, path: str) -> Iterator[Found]:
        self._archived_bytes, nothing = 0, True
        for file, inside in _files_in(path):
            with open_bytes(file) as (name, stream):
                for found in self._content(name, stream, inside, 0):
                    nothing = False
                    yield found
        if nothing:
            raise DumpError(f"{path}: it holds no JSON or YAML files")

    def _content(
        self, name: str, stream: IO[bytes], inside: PurePath | None, nesting: int
    ) -> Iterator[Found]:
        """`inside` is its path in a folder or an archive. Without one, it must be a dump."""
        file = stream if not nesting and stream.seekable() else None
        content = unpacked(name, stream)
        if (packed := members(name, content, file)) is None:
            yield from self._chosen(Text(name, content), inside)
            self._archived_bytes += content.raw.count if nesting else 0
            return
        if nesting == MAX_ARCHIVE_NESTING:
            raise DumpError(f"{name}: archives are nested over the limit of {nesting} levels")
        for path, member in packed:
            self._files += 1
            if self._files > MAX_FILES or self._archived_bytes > limits.MAX_FILE_BYTES:
                raise DumpError(
                    f"{name}: it is over the limit of {MAX_FILES:,} files or "
                    f"{limits.MAX_FILE_BYTES >> 30} GiB for archives"
                )
            if path and _may_be_a_dump(inside := PurePosixPath(path)):
                yield from self._content(f"{name}/{path[-300:]}", member, inside, nesting + 1)

    def _chosen(self, text: Text, inside: PurePath | None) -> Iterator[Found]:
        only_failure = "" if text.head.strip() else text.failure
        if inside is None:
            yield Found(text)
        elif "the server doesn't have a resource type" in only_failure:
            return
        elif not _is_in_diags(inside):
            is_named_so = _DUMP_NAME.search(inside.name)
            if is_named_so or only_failure or _LOOKS_LIKE_A_DUMP.match(text.head):
                yield Found(text)
        elif not text.failure:
            yield Found(text, _DIAGS_FILES[inside.name])
        elif len(self._warnings) < len(_DIAGS_FILES):
            self._warnings.append(f"{text.name} is left out, since kubectl failed: {text.failure}")


def _files_in(path: str) -> Iterator[tuple[str, PurePath | None]]:
    if path == "-" or not (folder := Path(path)).is_dir():
        yield path, None
        return
    for file in sorted(folder.rglob("*")):
        inside = PurePath(folder.resolve().name.lstrip("."), file.relative_to(folder))
        if file.is_file() and _may_be_a_dump(inside):
            yield str(file), inside


def _is_in_diags(path: PurePath) -> bool:
    return any(map(_DIAGS_FOLDER.fullmatch, path.parts[:-1]))


def _may_be_a_dump(path: PurePath) -> bool:
    if any(part.startswith(".") and part != ".." for part in path.parts):
        return False
    if _is_in_diags(path):
        return path.name in _DIAGS_FILES and "cluster" in path.parts
    return bool(_DUMP_NAME.search(path.name)) or not _LOG_NAME.search(path.name)

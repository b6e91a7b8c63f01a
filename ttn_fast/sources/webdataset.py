"""WebDataset: tars in which a sample's files share their name up to its first dot. Nothing is unpacked to disk."""

import gzip
import io
import itertools
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.sources.base import (
    MAX_EXPANSION,
    MAX_RECORD,
    Dropped,
    Item,
    ReadOptions,
    Source,
    Stored,
    expands_too_far,
    in_pieces,
)
from ttn_fast.sources.file_names import shards
from ttn_fast.sources.groups import open_groups
from ttn_fast.sources.pairs import File, sample
from ttn_fast.utils.files import fingerprint_files

SUFFIXES = (".tar", ".tar.gz", ".tgz")

_Member = tuple[str, str, tuple[int, int], bytes]  # its sample's key, its name, its span, and its bytes if compressed
_Sample = tuple[str, list[File]]


def recognises(path: Path, start: bytes) -> bool:
    if path.is_dir():
        return bool(shards(path, SUFFIXES))
    return start[257:262] == b"ustar" or path.name.lower().endswith(SUFFIXES)


def source(path: Path, options: ReadOptions, scratch: Path) -> Source:
    if not (tars := shards(path, SUFFIXES)):
        raise InputError(f"{path} is not a folder of tars. Name the tars themselves.")
    return Source(
        fingerprint_files(path if path.is_dir() else path.parent, tars),
        ((tar.name, piece) for tar in tars for piece in in_pieces(samples(tar, scratch), _size)),
        partial(_read_piece, options),
        advice="A sample is <key>.jpg with <key>.txt or <key>.json. In a compressed tar they must follow one another.",
    )


def samples(tar: Path, scratch: Path) -> Iterator[_Sample | Dropped]:
    with tar.open("rb") as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
    members = _members(tar, is_compressed)
    if is_compressed:  # it can only be read in order
        for key, run in itertools.groupby(members, lambda member: isinstance(member, tuple) and member[0]):
            together: list[Any] = list(run)
            yield from [(key, [File(name, content, span) for _, name, span, content in together])] if key else together
        return
    with open_groups(scratch) as groups:  # `tar` itself writes a folder's files in any order
        for member in members:
            if isinstance(member, Dropped):
                yield member
            else:
                groups.add(member[0], member[1:3])
        for key, files in groups:
            yield key, [File(name, _stored(tar, span), span) for name, span in files]


def _members(path: Path, is_compressed: bool) -> Iterator[_Member | Dropped]:
    size, name = path.stat().st_size, ""
    try:
        with (
            _Bounded(gzip.GzipFile(path) if is_compressed else io.FileIO(path), tarfile.BLOCKSIZE) as file,
            tarfile.open(fileobj=file, mode="r:") as tar,
        ):
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # or it would remember them all
                name = member.name.removeprefix("./")
                folder, slash, base = name.rpartition("/")
                if is_compressed and expands_too_far(size, tar.offset):
                    raise InputError(f"{path} expands over {MAX_EXPANSION} times. If that is right, gunzip it first.")
                if member.size < 0:  # tarfile would go back, and round for ever
                    raise tarfile.ReadError("its size is negative")
                if member.isdir() or base.startswith("."):
                    continue
                if not member.isreg() or member.issparse() or member.size > MAX_RECORD:
                    yield Dropped(
                        "file", name, path.name, "other_file", f"not a plain file of at most {MAX_RECORD:,} bytes"
                    )
                    continue
                content = file.read(member.size) if is_compressed else b""
                if (file.tell() if is_compressed else size) >= member.offset_data + member.size:
                    yield folder + slash + base.partition(".")[0], name, (member.offset_data, member.size), content
            file.seek(tar.offset)  # tarfile takes a damaged header for the end
            if not (rest := file.read(2**20)) or rest.strip(b"\0"):
                raise tarfile.ReadError("no header follows, nor the mark of its end")
    except InputError:  # which is a ValueError too
        raise
    except (tarfile.TarError, EOFError, OSError, zlib.error, RecursionError, ValueError) as error:
        detail = f"it is cut off or damaged {f'at {name}' if name else 'at its start'} ({error}), and the rest is lost"
        yield Dropped("file", path.name, path.name, "malformed_archive", detail)


class _Bounded(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        """tarfile reads an extended header whole, whatever length it claims."""
        if size is None or not 0 <= size <= MAX_RECORD:
            raise tarfile.ReadError(f"a header is over {MAX_RECORD:,} bytes long")
        return super().read(size)


def _size(record: _Sample | Dropped) -> int:
    files = [] if isinstance(record, Dropped) else record[1]
    return sum(len(file.content) for file in files if isinstance(file.content, bytes))


def _stored(tar: Path, span: Sequence[int]) -> Stored:
    return Stored(f"{tar.resolve()} {span}", partial(_fetch, tar, *span))


def _fetch(tar: Path, offset: int, size: int) -> bytes:
    with tar.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _read_piece(options: ReadOptions, piece: tuple[str, list[_Sample | Dropped]]) -> Iterator[Item]:
    def text_of(file: File) -> str:
        with options.decoding(file.name) as encoding:
            return io.TextIOWrapper(io.BytesIO(file.read()), encoding).read()

    source, records = piece
    for record in records:
        if isinstance(record, Dropped):
            yield record
            continue
        try:
            yield from sample(*record, source, text_of, options)
        except InputError as error:  # nobody can mend one caption inside a tar
            yield Dropped("article", record[0], source, "malformed_text", str(error).rstrip("."))

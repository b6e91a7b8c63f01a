"""From a row of an INDEX back to its picture: a loose file, a member of a tar, a corpus's image or a video's frame."""

import gzip
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.index.format import file_stamp
from ttn_fast.index.video import frame_at
from ttn_fast.sources.pictures import Unusable, open_picture
from ttn_fast.storage.artefact import Artefact


def row_picture(index: Path, row: Mapping[str, Any], longest: int = 512) -> Image.Image:
    """Upright RGB in its own shape, of at most `longest` pixels a side. Raises `InputError` if it is gone.

    A corpus's image whose original file is not at hand is the stored square.
    """
    try:
        if "corpus" in row:
            return _from_corpus(index, row, longest)
        path = row_path(row)
        if "time" in row:
            (frame := frame_at(path, row["time"])).thumbnail((longest, longest))
            return frame
        return open_picture(_member(path, row) if "place" in row else path, longest=longest)
    except Unusable as why:
        raise InputError(f"{row['name']}: {why}. Run `ttn embed` again to bring the index up to date.") from None


def row_path(row: Mapping[str, Any]) -> Path:
    """The row's file. The table escapes the bytes of a name that are not UTF-8, so this undoes that."""
    return Path(re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda match: chr(int(match[1], 16)), row.get("path", "")))


def _from_corpus(index: Path, row: Mapping[str, Any], longest: int) -> Image.Image:
    if (original := row_path(row)).is_absolute():
        with suppress(Unusable):
            return open_picture(original, longest=longest)
    return open_picture(open_corpus(index, row["corpus"], row["stamp"]).peek(row["place"]), longest=longest)


def open_corpus(index: Path, link: str, fingerprint: str) -> Corpus:
    """From a row's `corpus` and `stamp`. It is cheap enough to do for every thumbnail."""
    corpus = Artefact.open(index.resolve() / link, "corpus", "size")
    if corpus.fingerprint != fingerprint:
        raise Unusable("missing_image", f"the corpus {corpus.path.resolve()} has changed")
    return Corpus(corpus)


def _member(tar: Path, row: Mapping[str, Any]) -> bytes:
    if file_stamp(tar) != row["stamp"]:
        raise Unusable("missing_image", f"{tar} has changed or is gone")
    try:
        with tar.open("rb") as file:
            return read_member(file, row)
    except OSError as error:
        raise Unusable("unreadable_image", str(error)) from None


def read_member(tar: BinaryIO, row: Mapping[str, Any]) -> bytes:
    try:
        content = gzip.GzipFile(fileobj=tar) if os.pread(tar.fileno(), 2, 0) == b"\x1f\x8b" else tar
        content.seek(row["place"])
        return content.read(row["length"])
    except (OSError, EOFError, zlib.error) as error:
        raise Unusable("unreadable_image", str(error)) from None

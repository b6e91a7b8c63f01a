"""Sends a video's file to a browser's player, in the ranges that it asks for, and without its tags.

Phones write where a video was filmed into its tags. They are overwritten on the way with padding of the same length,
so every offset in the file stays right and nothing is encoded again.
"""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

_BLOCK = 2**18
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_MP4_PARENTS, _MP4_TAGS = (b"moov", b"trak"), (b"udta", b"meta", b"uuid")
_MATROSKA, _SEGMENT, _VOID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\xec"
_MATROSKA_TAGS = (b"\x12\x54\xc3\x67", b"\x19\x41\xa4\x69")  # and attachments


class _Blank(NamedTuple):
    """These bytes are sent as `header` and then zeros."""

    start: int
    stop: int
    header: bytes


class VideoResponse(StreamingResponse):
    """It closes `file`. The type comes from the content, and is never one that a browser would run."""

    def __init__(self, file: BinaryIO, asked_range: str) -> None:
        self._file, size = file, os.fstat(file.fileno()).st_size
        try:
            media_type, self._blanks = _container(file, size)
            part = _range(asked_range, size)
        except BaseException:
            file.close()
            raise
        sent = part or range(size)
        headers = {"Accept-Ranges": "bytes", "Content-Length": str(len(sent))}
        headers |= {"Content-Range": f"bytes {part[0]}-{part[-1]}/{size}"} if part else {}
        super().__init__(self._blocks(sent), 206 if part else 200, headers, media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)

    def _blocks(self, sent: range) -> Iterator[bytes]:
        for start in sent[::_BLOCK]:
            block = bytearray(_read(self._file, start, min(_BLOCK, sent.stop - start)))
            for blank in self._blanks:
                if (first := max(blank.start, start)) < (stop := min(blank.stop, start + len(block))):
                    header = blank.header[first - blank.start : stop - blank.start]
                    block[first - start : stop - start] = header.ljust(stop - first, b"\0")
            yield bytes(block)


def _range(header: str, size: int) -> range | None:
    """None for the whole file, which is also a right answer to several ranges or to a malformed one."""
    if not (found := _RANGE.fullmatch(header)) or not any(found.groups()):
        return None
    first, last = found.groups()
    part = range(int(first), min(int(last or size) + 1, size)) if first else range(max(size - int(last), 0), size)
    if not part:
        raise HTTPException(416, f"The video has {size:,} bytes.", {"Content-Range": f"bytes */{size}"})
    return part


def _container(file: BinaryIO, size: int) -> tuple[str, list[_Blank]]:
    if (start := _read(file, 0, 8))[4:] in _MP4_FIRST_BOXES:
        return "video/mp4", list(_mp4_tags(file, 0, size))
    if start.startswith(_MATROSKA):
        return "video/webm", list(_matroska_tags(file, size))
    raise HTTPException(415, "Browsers play only MP4, MOV, WebM and Matroska files.")


def _mp4_tags(file: BinaryIO, start: int, stop: int, depth: int = 0) -> Iterator[_Blank]:
    """A box starts with its length and type. A length of 1 means that a longer one follows, and 0 means the rest."""
    while start + 8 <= stop:
        header = _read(file, start, 16)
        length, kind, header_length = int.from_bytes(header[:4]) or stop - start, header[4:8], 8
        if length == 1:
            length, header_length = int.from_bytes(header[8:]), 16
        end = min(start + max(length, header_length), stop)
        if kind in _MP4_TAGS:
            yield _Blank(start + 4, end, b"free" + header[8:header_length])
        elif kind in _MP4_PARENTS[depth : depth + 1]:
            yield from _mp4_tags(file, start + header_length, end, depth + 1)
        start = end


def _matroska_tags(file: BinaryIO, size: int) -> Iterator[_Blank]:
    """An element starts with its id and length. In each of those, the first set bit tells how many bytes it has."""
    start = 0
    while len(header := _read(file, start, 12)) > 1 and 0 < (id_bytes := 9 - header[0].bit_length()) < len(header):
        length_bytes = 9 - header[id_bytes].bit_length()
        unknown = 2 ** (7 * length_bytes) - 1  # as a live recording has it
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown
        start += id_bytes + length_bytes
        if header[:id_bytes] in _MATROSKA_TAGS and length >= 9:
            yield _Blank(start, start + length, _VOID + (2**56 | length - 9).to_bytes(8))
        if header[:id_bytes] != _SEGMENT and length != unknown:  # otherwise its children come next
            start = min(start + length, size)


def _read(file: BinaryIO, start: int, length: int) -> bytes:
    return os.pread(file.fileno(), length, start)

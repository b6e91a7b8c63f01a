"""Sends a video's file to a browser's player, in the ranges that it asks for, and without where it was filmed.

Phones write that into a video's tags, and action cameras and drones into a track of data or subtitles. Those are
overwritten on the way with padding of the same length, so every offset stays right and nothing is encoded again.
A file whose container does not list such a track's places is not sent.
"""

import itertools
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import BinaryIO, NamedTuple

import numpy as np
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

_BLOCK = 2**18
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_MP4_TAGS, _MP4_PLAYED = (b"udta", b"meta", b"uuid"), (b"vide", b"soun")
_MP4_CHUNK_TABLES = {b"stco": ">u4", b"co64": ">u8"}
_MATROSKA, _SEGMENT, _VOID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\xec"
_MATROSKA_TAGS = (b"\x12\x54\xc3\x67", b"\x19\x41\xa4\x69")  # and attachments
_MATROSKA_PARENTS = (_SEGMENT, b"\x16\x54\xae\x6b", b"\xae")  # and the tracks, and each of those
_TRACK_TYPE, _MATROSKA_PLAYED = b"\x83", (1, 2)
_MAY_HOLD_GPS = "This video has a track of data or subtitles, which may say where it was filmed, so it is not sent."


class _Blank(NamedTuple):
    """These bytes are sent as `header` and then zeros."""

    start: int
    stop: int
    header: bytes = b""


class _Box(NamedTuple):
    """A part of an MP4. Its `body` starts after its header."""

    kind: bytes
    start: int
    body: int
    stop: int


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
            before = bisect_right(self._blanks, start, key=attrgetter("stop"))
            after = bisect_left(self._blanks, start + len(block), key=attrgetter("start"))
            for blank in self._blanks[before:after]:
                first, stop = max(blank.start, start), min(blank.stop, start + len(block))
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
    """The media type, and the blanks in order."""
    if (start := _read(file, 0, 8))[4:] in _MP4_FIRST_BOXES:
        whole = _Box(b"", 0, 0, size)
        return "video/mp4", sorted([*_mp4_tags(file, whole), *_mp4_data_tracks(file, whole)])
    if start.startswith(_MATROSKA):
        return "video/webm", list(_matroska_tags(file, size))
    raise HTTPException(415, "Browsers play only MP4, MOV, WebM and Matroska files.")


def _mp4_tags(file: BinaryIO, whole: _Box) -> Iterator[_Blank]:
    for parent in whole, *_find(file, whole, b"moov"), *_find(file, whole, b"moov", b"trak"):
        for box in _children(file, parent):
            if box.kind in _MP4_TAGS:
                yield _Blank(box.start + 4, box.stop, b"free" + _read(file, box.start + 8, box.body - box.start - 8))


def _mp4_data_tracks(file: BinaryIO, whole: _Box) -> Iterator[_Blank]:
    """The chunks of all but the pictures and the sound. A chunk reaches to the next one of any track."""
    played, others = set[int](), set[int]()
    for media in _find(file, whole, b"moov", b"trak", b"mdia"):
        is_played = any(_read(file, handler.body + 8, 4) in _MP4_PLAYED for handler in _find(file, media, b"hdlr"))
        if not is_played and any(_find(file, whole, b"moov", b"mvex")):  # in fragments
            raise HTTPException(415, _MAY_HOLD_GPS)
        (played if is_played else others).update(_chunk_starts(file, media))
    if not (others := others - played):
        return
    starts = sorted(played | others)
    for data in _find(file, whole, b"mdat"):
        inside = starts[bisect_left(starts, data.body) : bisect_left(starts, data.stop)]
        yield from (_Blank(*chunk) for chunk in itertools.pairwise([*inside, data.stop]) if chunk[0] in others)


def _chunk_starts(file: BinaryIO, media: _Box) -> Iterator[int]:
    for kind, dtype in _MP4_CHUNK_TABLES.items():
        for table in _find(file, media, b"minf", b"stbl", kind):
            entries = _read(file, table.body, table.stop - table.body)[8:]  # after a version and their number
            yield from np.frombuffer(entries, dtype, len(entries) // np.dtype(dtype).itemsize).tolist()


def _find(file: BinaryIO, parent: _Box, kind: bytes, *below: bytes) -> Iterator[_Box]:
    for box in _children(file, parent):
        if box.kind == kind:
            yield from _find(file, box, *below) if below else [box]


def _children(file: BinaryIO, parent: _Box) -> Iterator[_Box]:
    """A box starts with its length and kind. A length of 1 means that a longer one follows, and 0 means the rest."""
    start = parent.body
    while start + 8 <= parent.stop:
        header = _read(file, start, 16)
        length, header_length = int.from_bytes(header[:4]) or parent.stop - start, 8
        if length == 1:
            length, header_length = int.from_bytes(header[8:]), 16
        stop = min(start + max(length, header_length), parent.stop)
        yield _Box(header[4:8], start, min(start + header_length, stop), stop)
        start = stop


def _matroska_tags(file: BinaryIO, size: int) -> Iterator[_Blank]:
    """An element starts with its id and length. In each of those, the first set bit tells how many bytes it has."""
    start = 0
    while len(header := _read(file, start, 12)) > 1 and 0 < (id_bytes := 9 - header[0].bit_length()) < len(header):
        kind, length_bytes = header[:id_bytes], 9 - header[id_bytes].bit_length()
        unknown = 2 ** (7 * length_bytes) - 1  # as a live recording has it
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown
        start += id_bytes + length_bytes
        if kind in _MATROSKA_TAGS and length >= 9:
            yield _Blank(start, start + length, _VOID + (2**56 | length - 9).to_bytes(8))
        if kind == _TRACK_TYPE and int.from_bytes(_read(file, start, min(length, 8))) not in _MATROSKA_PLAYED:
            raise HTTPException(415, _MAY_HOLD_GPS)
        if kind not in _MATROSKA_PARENTS and length != unknown:  # otherwise its children come next
            start = min(start + length, size)


def _read(file: BinaryIO, start: int, length: int) -> bytes:
    return os.pread(file.fileno(), length, start)

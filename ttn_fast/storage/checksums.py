"""Checksums of files: those that a manifest lists, and the CRC-32 that a file of work in progress ends with."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

CHECKSUM_BYTES = 4
_END_BYTES, _SUMMED_BYTES, _BLOCK_BYTES = 4096, 4096, 2**20


def content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(path: Path) -> tuple[str, int]:
    """Its SHA-256 and its checksum of sums, from one reading."""
    sha256, sums = hashlib.sha256(), 0
    for block in read_blocks(path):
        sha256.update(block)
        sums = add_sums(sums, block)
    return sha256.hexdigest(), sums


def add_sums(checksum: int, block: bytes | memoryview) -> int:
    """The CRC-32 of each 4 KiB's sum of 64-bit words, and then of the odd bytes at the end.

    It runs at the speed of memory. SHA-256, or a CRC of every byte, would take much of a search's time.
    """
    import numpy as np

    end = len(block) - len(block) % _SUMMED_BYTES
    sums = np.frombuffer(block, "<u8", end // 8).reshape(-1, _SUMMED_BYTES // 8).sum(axis=1)
    return zlib.crc32(block[end:], zlib.crc32(sums.astype("<u8").data, checksum))


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _BLOCK_BYTES), b"")


def ends_checksum(path: Path) -> int:
    """The CRC-32 of its two ends. It shows a changed header, and a preallocated copy that was never finished."""
    with path.open("rb") as file:
        head = file.read(_END_BYTES)
        file.seek(-len(head), os.SEEK_END)
        return zlib.crc32(head + file.read())


def append_checksum(path: Path) -> None:
    """Inside the file, so that one rename publishes both."""
    checksum = _checksum(path, path.stat().st_size)
    with path.open("ab") as file:
        file.write(checksum)


def is_whole(path: Path) -> bool:
    """Whether it is there, and as `append_checksum` left it."""
    try:
        with path.open("rb") as file:
            size = file.seek(-CHECKSUM_BYTES, os.SEEK_END)
            return file.read() == _checksum(path, size)
    except OSError:
        return False


def _checksum(path: Path, size: int) -> bytes:
    crc = 1  # from 0, four zero bytes would pass for an empty file
    with path.open("rb") as file:
        for start in range(0, size, _BLOCK_BYTES):
            crc = zlib.crc32(file.read(min(_BLOCK_BYTES, size - start)), crc)
    return crc.to_bytes(CHECKSUM_BYTES)

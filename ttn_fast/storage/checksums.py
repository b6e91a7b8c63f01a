"""Files of work in progress that end with their own CRC-32, so that one rename publishes both."""

import os
import zlib
from pathlib import Path

CHECKSUM_BYTES = 4
_CHUNK = 2**20


def append_checksum(path: Path) -> None:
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
        for start in range(0, size, _CHUNK):
            crc = zlib.crc32(file.read(min(_CHUNK, size - start)), crc)
    return crc.to_bytes(CHECKSUM_BYTES)

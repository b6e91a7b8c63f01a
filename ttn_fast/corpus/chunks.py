"""A part is a finished piece on disk: its articles and drops, and the pictures that no earlier part had packed."""

import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ttn_fast.corpus.store import jpeg_key
from ttn_fast.errors import InputError
from ttn_fast.sources.base import Dropped
from ttn_fast.storage.checksums import CHECKSUM_BYTES, append_checksum, is_whole
from ttn_fast.utils.files import atomic


class Entry(NamedTuple):
    """An article whose pictures are known by their keys."""

    row: dict[str, str]
    images: list[tuple[str, dict[str, str]]]  # a key, and a row
    site: int | None  # the number of its source, if that is a site


class Outcome(NamedTuple):
    """What became of a picture: its JPEG's place in this part, or why it has none."""

    key: str
    jpeg_key: str = ""
    start: int = 0
    length: int = 0
    reason: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Part:
    folder: Path
    number: int
    source: int = 0  # the number of the one that its piece is from

    @property
    def jpegs(self) -> Path:
        return self.folder / f"{self.number}.jpegs"

    @property
    def _listing(self) -> Path:
        return self.folder / f"{self.number}.jsonl.zst"

    def is_done(self) -> bool:
        return self._listing.exists()

    def write(self, entries: Iterable[Entry | Dropped], pictures: Iterable[tuple[str, bytes | Dropped]]) -> None:
        outcomes = []
        with atomic(self.jpegs) as temporary, temporary.open("wb") as file:
            for key, jpeg in pictures:
                if isinstance(jpeg, Dropped):
                    outcomes.append(Outcome(key, reason=jpeg.reason, detail=jpeg.detail))
                else:
                    outcomes.append(Outcome(key, jpeg_key(jpeg), file.tell(), len(jpeg)))
                    file.write(jpeg)
        with atomic(self._listing) as temporary:
            with pa.output_stream(temporary.open("wb"), "zstd") as listing:
                for line in (outcomes, *entries):
                    listing.write(json.dumps(line, default=vars).encode() + b"\n")
            append_checksum(temporary)

    def discard(self) -> None:
        self._listing.unlink(missing_ok=True)

    def is_readable(self) -> bool:
        """Whether its listing is whole. Its JPEGs are checked as they are read."""
        return is_whole(self._listing)

    def outcomes(self) -> list[Outcome]:
        return [Outcome(*outcome) for outcome in next(self._lines())]

    def entries(self) -> Iterator[Entry | Dropped]:
        lines = self._lines()
        next(lines)
        return (Dropped(**line) if isinstance(line, dict) else Entry(*line) for line in lines)

    def jpeg(self, start: int, length: int, key: str) -> bytes:
        if self.jpegs.exists():
            with self.jpegs.open("rb") as file:
                file.seek(start)
                if jpeg_key(jpeg := file.read(length)) == key:
                    return jpeg
        raise DamagedParts({self})

    def _lines(self) -> Iterator[Any]:
        if not self.is_readable():
            raise DamagedParts({self})
        with pa.input_stream(pa.py_buffer(self._listing.read_bytes()[:-CHECKSUM_BYTES]), "zstd") as listing:
            yield from map(json.loads, io.BufferedReader(listing))


class DamagedParts(InputError):
    """Ingest packs them again. A user meets this only if that does not help."""

    def __init__(self, parts: set[Part]) -> None:
        super().__init__(f"What ingest writes into {next(iter(parts)).folder} comes back damaged. Check the disk.")
        self.parts = parts


def done_parts(folder: Path) -> Iterator[Part]:
    return (Part(folder, int(file.name.partition(".")[0])) for file in folder.glob("[0-9]*.zst"))

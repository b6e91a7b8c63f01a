"""Embedding one rank's shard as chunks. A chunk is 10 s of work, in an index's own files, and splits no input."""

import fnmatch
import itertools
import json
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.index.format import CollectionWriter, input_table
from ttn_fast.index.inputs import Input
from ttn_fast.index.readers import Entry
from ttn_fast.sources.pictures import Unusable
from ttn_fast.storage.artefact import DamagedRecord, read_sealed, write_sealed
from ttn_fast.storage.checksums import content_hash
from ttn_fast.utils.files import sync
from ttn_fast.utils.log import Progress

SECONDS = 10.0
_HASHES = "hashes.json"


def is_damaged(chunk: Path, pattern: str) -> bool:
    """Checks its size, which its name ends with, and the hashes of its files that match `pattern`."""
    try:
        hashes = read_sealed(chunk / _HASHES, "")["sha256"]
    except (FileNotFoundError, DamagedRecord):  # format 1 wrote no hashes, so its chunks cannot be trusted
        return True
    changed = (content_hash(chunk / name) != hashes[name] for name in fnmatch.filter(hashes, pattern))
    return not chunk.name.endswith(f"-{_size(chunk)}") or any(changed)


def _size(chunk: Path) -> int:
    return sum(file.stat().st_size for file in chunk.iterdir())


@dataclass(eq=False)
class _Tally:
    """What one input has given so far."""

    item: Input
    rows: int = 0
    skipped: list[dict[str, str]] = field(default_factory=list)


class ChunkWriter:
    """Saves the encoder's vectors as chunks. The encoder reads ahead, so an input ends when a later one's rows come."""

    def __init__(self, folder: Path, scratch: Path, layers: Sequence[str], dtype: str, progress: Progress) -> None:
        self._folder, self._scratch, self._layers, self._dtype = folder, scratch / "part", layers, dtype
        self._progress, self._rows = progress, 0
        self._begun: deque[_Tally] = deque()
        self._open()

    def track(self, inputs: Iterable[Input], read: Callable[[Input], Iterable[Entry]]) -> Generator[Entry, None, None]:
        """The entries to encode, each tagged with its input."""
        for item in inputs:
            self._begun.append(tally := _Tally(item))
            yield from (Entry(row | {"tally": tally}, jpeg) for row, jpeg in read(item))

    def skip(self, entry: Entry, why: Unusable) -> None:
        entry.row["tally"].skipped.append({"name": entry.row["name"], "reason": why.reason, "detail": why.detail})

    def write(self, batches: Iterable[tuple[list[Entry], Mapping[str, np.ndarray]]]) -> None:
        try:
            for entries, vectors in batches:
                self._add(entries, {layer: self._stored(entries, layer, vectors[layer]) for layer in self._layers})
            self._complete_until(None)
            self._seal()
        finally:
            self._files.close()

    def _add(self, entries: list[Entry], vectors: Mapping[str, np.ndarray]) -> None:
        start = 0
        for tally, run in itertools.groupby((entry.row for entry in entries), lambda row: row["tally"]):
            self._complete_until(tally)
            stop = start + len(rows := list(run))
            self._images.add(rows, {layer: values[start:stop] for layer, values in vectors.items()})
            tally.rows, start = tally.rows + len(rows), stop
        self._rows += len(entries)
        self._progress.note = f"{self._rows:,} rows"
        self._progress.advance(0)

    def _stored(self, entries: list[Entry], layer: str, vectors: np.ndarray) -> np.ndarray:
        fits = (np.abs(vectors) <= np.finfo(self._dtype).max).all(axis=1)  # false of NaN too
        if not fits.all():
            raise InputError(
                f"{entries[fits.argmin()].row['name']}: {layer} holds a value that is NaN or beyond {self._dtype}. "
                "Embed with --precision fp32, and without --float16."
            )
        return vectors.astype(self._dtype, copy=False)

    def _complete_until(self, current: _Tally | None) -> None:
        while self._begun and self._begun[0] is not current:
            tally = self._begun.popleft()
            skipped = json.dumps(tally.skipped) if tally.skipped else ""
            self._inputs.add(tally.item._asdict() | {"rows": tally.rows, "skipped": skipped})
            self._progress.advance(tally.item.size)
            if time.monotonic() - self._opened >= SECONDS:
                self._seal()
                self._open()

    def _open(self) -> None:
        self._scratch.mkdir()
        self._files, self._opened = ExitStack(), time.monotonic()
        self._images = self._files.enter_context(CollectionWriter(self._scratch, "images", self._layers))
        self._inputs = self._files.enter_context(input_table(self._scratch))

    def _seal(self) -> None:
        self._files.close()
        for file in (files := list(self._scratch.iterdir())):
            sync(file)
        write_sealed(self._scratch / _HASHES, {"sha256": {file.name: content_hash(file) for file in files}})
        self._scratch.rename(self._folder / f"part-{uuid.uuid4().hex}-{_size(self._scratch)}")

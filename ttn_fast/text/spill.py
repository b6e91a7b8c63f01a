"""What is too large for memory: runs of int32 in a scratch file, behind an offset table."""

import threading
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from ttn_fast.text.tokens import Tokens

_BATCH_WORDS, _BATCH_TEXTS = 2**20, 4096


class Spill:
    """It is read, not mapped, so that only what was asked for is resident."""

    def __init__(self, file: IO[bytes], batches: Iterable[Tokens]) -> None:
        self._file, self._lock, starts = file, threading.Lock(), array("q", [0])
        for batch in batches:
            file.write(batch.words.data)
            starts.frombytes((starts[-1] + batch.starts[1:]).tobytes())
        self._starts = np.asarray(starts)
        self.lengths: np.ndarray = np.diff(self._starts)

    def take(self, rows: Iterable[int]) -> Tokens:
        rows = np.fromiter(rows, np.int64)
        starts = np.concatenate([[0], np.cumsum(self.lengths[rows])])
        taken = Tokens(starts, np.empty(starts[-1], np.int32))
        for row, words in zip(rows, taken.texts(), strict=True):
            self._read(self._starts[row], words)
        return taken

    def batches(self) -> Iterator[Tokens]:
        """Every row, in order."""
        first = 0
        while first < len(self.lengths):
            starts = self._starts[first : first + _BATCH_TEXTS + 1] - self._starts[first]
            starts = starts[: np.searchsorted(starts, _BATCH_WORDS) + 1]
            self._read(self._starts[first], words := np.empty(starts[-1], np.int32))
            yield Tokens(starts, words)
            first += len(starts) - 1

    def _read(self, start: int, words: np.ndarray) -> None:
        with self._lock:
            self._file.seek(start * words.itemsize)
            self._file.readinto(words.data)  # type: ignore[attr-defined]


@contextmanager
def spilled(batches: Iterable[Tokens], folder: Path | None) -> Iterator[Spill]:
    """The file has no name, so not even a kill leaves it behind."""
    with TemporaryFile(dir=folder) as file:
        yield Spill(file, batches)

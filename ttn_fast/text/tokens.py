"""Texts as word numbers: a batch in memory, its word counts, and a whole corpus in a scratch file."""

import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple, Self

import numpy as np

from ttn_fast.kernels.simd import LANES, fma, kernel, load, splat, store
from ttn_fast.utils.parallel import map_ranges, thread_count

_FEWEST_ROWS = 256  # that are worth a thread
_BATCH_WORDS, _BATCH_TEXTS = 2**20, 4096


class Counts(NamedTuple):
    """Sparse rows: text i has `counts[starts[i]:starts[i + 1]]` of the words at the same places in `words`."""

    starts: np.ndarray  # int64
    words: np.ndarray  # int32
    counts: np.ndarray  # float32

    def times(self, matrix_VK: np.ndarray) -> np.ndarray:
        """The product with a float32 matrix. A row's result depends on neither the other rows nor the threads."""
        matrix_VK = matrix_VK.astype(np.float32, "C", copy=False)
        product = np.empty((len(self.starts) - 1, matrix_VK.shape[1]), np.float32)
        size = max(_FEWEST_ROWS, len(product) // (2 * thread_count()) + 1)
        map_ranges(partial(_multiply, self, matrix_VK, product), len(product), size)
        return product


class Tokens(NamedTuple):
    """Text i is `words[starts[i]:starts[i + 1]]`."""

    starts: np.ndarray  # int64
    words: np.ndarray  # int32

    @classmethod
    def of(cls, texts: Sequence[Sequence[int]]) -> Self:
        starts = np.cumsum([0, *map(len, texts)], dtype=np.int64)
        return cls(starts, np.fromiter((word for text in texts for word in text), np.int32, starts[-1]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    def texts(self) -> Iterator[np.ndarray]:
        return (self.words[start:stop] for start, stop in zip(self.starts, self.starts[1:], strict=False))

    def renumbered(self, numbers: np.ndarray) -> "Tokens":
        """Without the words whose new number is -1."""
        kept = np.flatnonzero((words := numbers[self.words]) >= 0)
        return Tokens(np.searchsorted(kept, self.starts), words[kept])

    def counted(self) -> Counts:
        """Each text's distinct words, in the order of their first use, with their counts."""
        return Counts(*_count(self.starts, self.words, np.zeros(self.words.max(initial=0) + 1, np.int32)))


@kernel
def _count(starts: np.ndarray, words: np.ndarray, tally: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    new_starts, distinct, counts = np.zeros_like(starts), np.empty_like(words), np.empty(len(words), np.float32)
    end = 0
    for text in range(len(starts) - 1):
        for word in words[starts[text] : starts[text + 1]]:
            distinct[end] = word
            end += tally[word] == 0
            tally[word] += 1
        for place in range(new_starts[text], end):
            counts[place], tally[distinct[place]] = tally[distinct[place]], 0
        new_starts[text + 1] = end
    return new_starts, distinct[:end], counts[:end]


@kernel
def _multiply(rows: Counts, matrix: np.ndarray, product: np.ndarray, start: int, stop: int) -> None:
    (starts, words, counts), width = rows, matrix.shape[1]
    for row in range(start, stop):
        for column in range(0, width, 3 * LANES):  # three vectors cover the usual 40 columns in one sweep
            a = b = c = splat(0)
            left = width - column
            for place in range(starts[row], starts[row + 1]):
                at, count = words[place] * width + column, counts[place]
                a = fma(count, load(matrix, at, left), a)
                b = fma(count, load(matrix, at + LANES, left - LANES), b)
                c = fma(count, load(matrix, at + 2 * LANES, left - 2 * LANES), c)
            for part, total in enumerate((a, b, c)):
                store(product, row * width + column + part * LANES, left - part * LANES, total)


class TextBatch(NamedTuple):
    """What a text encoder is given."""

    tokens: Tokens  # the words that the vocabulary knows
    strings: Iterable[str]  # the texts as written, for an encoder with its own tokeniser. Read all of them or none
    unknown: Sequence[Sequence[str]] = ()  # only for queries: each one's words that the vocabulary lacks


class Spill:
    """Rows of int32 in a scratch file. They are read, not mapped, so that only the requested ones take memory."""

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
    """Writes the batches to a file without a name, so that not even a kill leaves it behind."""
    with TemporaryFile(dir=folder) as file:
        yield Spill(file, batches)

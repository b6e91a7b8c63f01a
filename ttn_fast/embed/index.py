"""The INDEX on disk. It has a collection of images and, if it was made from a corpus, one of articles.

A collection is `<name>-00000.npy` shards of vectors, and `<name>.parquet` with a row for each vector.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from ttn_fast.artefact import Artefact
from ttn_fast.tables import TableWriter, take_rows

SHARD_BYTES = 2**26
SKIP_LOG = "skipped.jsonl"


class Collection:
    def __init__(self, index: Artefact, name: str) -> None:
        self._table = index.path / f"{name}.parquet"
        self._shards = sorted(index.path / file for file in index.files if file.startswith(f"{name}-"))

    def __bool__(self) -> bool:
        return bool(self._shards)

    def shards(self) -> Iterator[np.ndarray]:
        return (np.load(path, mmap_mode="r") for path in self._shards)

    def rows(self, numbers: Sequence[int]) -> list[dict[str, str]]:
        return take_rows(self._table, numbers)


class CollectionWriter:
    def __init__(self, folder: Path, name: str, columns: Sequence[str]) -> None:
        self._folder, self._name = folder, name
        self._table = TableWriter(folder / f"{name}.parquet", columns)
        self._waiting: list[np.ndarray] = []
        self._waiting_bytes = self._shards = self.rows = self.dimensions = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._flush()
        self._table.__exit__(*failure)

    def add(self, rows: Iterable[Mapping[str, str]], vectors: np.ndarray) -> None:
        for row in rows:
            self._table.add(row)
        self._waiting.append(vectors)
        self._waiting_bytes += vectors.nbytes
        self.rows, self.dimensions = self.rows + len(vectors), vectors.shape[1]
        if self._waiting_bytes >= SHARD_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting_bytes:
            np.save(self._folder / f"{self._name}-{self._shards:05}.npy", np.concatenate(self._waiting))
            self._shards += 1
        self._waiting, self._waiting_bytes = [], 0

"""STL-10's binary files: 96×96 pictures stored column by column, labels from 1, and folds of rows from 0."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import find_root, read_rows, wrong_line
from ttn_fast.utils.files import PathLike

SIDE, CLASSES = 96, 10

_FILES = ["train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin", "fold_indices.txt"]
_OFFICIAL_SIZES, _OFFICIAL_FOLDS = (5000, 8000), [1000] * 10


@dataclass(frozen=True)
class Split:
    file: Path
    pixels: np.ndarray  # uint8 RGB [pictures, height, width, 3], memory-mapped
    labels: np.ndarray  # int64 [pictures], from 0


class Stl10:
    def __init__(self, data: PathLike) -> None:
        self.root = find_root(data, "STL-10's binary version", _FILES, ["stl10_binary"])
        self.train, self.test = _split(self.root, "train"), _split(self.root, "test")
        self.folds = _folds(self.root / "fold_indices.txt", len(self.train.labels))  # each holds rows of `train`
        sizes = len(self.train.labels), len(self.test.labels)
        self.is_official = sizes == _OFFICIAL_SIZES and list(map(len, self.folds)) == _OFFICIAL_FOLDS


def _split(root: Path, name: str) -> Split:
    pictures, listing = root / f"{name}_X.bin", root / f"{name}_y.bin"
    count, size = listing.stat().st_size, pictures.stat().st_size
    if not count or size != count * 3 * SIDE**2:
        raise InputError(
            f"Expected {3 * SIDE**2:,} bytes in {pictures} for each of the {count:,} labels in {listing.name}. "
            f"Found {size:,} bytes. Unpack the set again."
        )
    labels = np.fromfile(listing, np.uint8).astype(np.int64)
    if labels.min() < 1 or labels.max() > CLASSES:
        raise InputError(
            f"Expected labels from 1 to {CLASSES} in {listing}. Found {labels.min()} to {labels.max()}. "
            "Unpack the set again."
        )
    stored = np.memmap(pictures, np.uint8, "r", shape=(count, 3, SIDE, SIDE))
    return Split(pictures, stored.transpose(0, 3, 2, 1), labels - 1)


def _folds(listing: Path, pictures: int) -> list[np.ndarray]:
    rows = read_rows(listing)
    for number, words in rows:
        if not all(word.isdecimal() and len(word) < 10 and int(word) < pictures for word in words):
            raise wrong_line(listing, number, words, f"numbers from 0 to {pictures - 1}")
    return [np.array(list(map(int, words))) for _, words in rows]

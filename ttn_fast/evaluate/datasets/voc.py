"""PASCAL VOC 2007: `JPEGImages/<id>.jpg`, and `ImageSets/Main/<class>_<split>.txt` with an id and a label a line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import contents, find_root, read_rows, require_files, some, wrong_line
from ttn_fast.sources.file_names import as_on_disk
from ttn_fast.utils.files import PathLike

SplitName = Literal["train", "val", "trainval", "test"]

_OFFICIAL_CLASSES, _OFFICIAL_SIZES = 20, {"train": 2501, "val": 2510, "trainval": 5011, "test": 4952}
_WAY_OUT = "Unpack both archives, trainval and test, into one folder."


@dataclass(frozen=True)
class Split:
    ids: list[str]
    pictures: list[Path]
    labels: np.ndarray  # int8 [pictures, classes]: 1 present, -1 absent, 0 only as a difficult object
    is_official: bool  # by its numbers of pictures and classes


class Voc:
    def __init__(self, data: PathLike) -> None:
        self.root = find_root(data, "VOC 2007", ["JPEGImages/", "ImageSets/Main/"], ["VOC2007", "VOCdevkit/VOC2007"])
        self._lists = self.root / "ImageSets" / "Main"
        names = (path.stem.rpartition("_") for path in self._lists.glob("[!.]*_*.txt"))
        self.classes = sorted({name for name, _, split in names if split in get_args(SplitName)})
        if not self.classes:
            raise InputError(
                f"Expected lists such as cat_trainval.txt in {self._lists}. Found {contents(self._lists)}. {_WAY_OUT}"
            )

    def annotations(self) -> Path:
        """Only detection needs them."""
        return find_root(self.root, "VOC 2007 for detection", ["Annotations/"]) / "Annotations"

    def split(self, name: SplitName) -> Split:
        listings = [self._lists / f"{each}_{name}.txt" for each in self.classes]
        columns = list(map(_labels, listings))
        ids = list(columns[0])
        for listing, column in zip(listings, columns, strict=True):
            if odd := column.keys() ^ columns[0].keys():
                raise InputError(
                    f"{listing} and {listings[0].name} must list the same pictures, but only one has "
                    f"{some(sorted(odd))}. Unpack the set again."
                )
        pictures = [as_on_disk(self.root / "JPEGImages", f"{id}.jpg") for id in ids]
        require_files(pictures, f"the {name} split")
        labels = np.array([[column[id] for column in columns] for id in ids], np.int8)
        return Split(ids, pictures, labels, labels.shape == (_OFFICIAL_SIZES[name], _OFFICIAL_CLASSES))


def _labels(listing: Path) -> dict[str, int]:
    labels = {}
    for number, words in read_rows(listing, _WAY_OUT):
        match words:
            case [id, "1" | "0" | "-1" as label] if id not in labels:
                labels[id] = int(label)
            case _:
                raise wrong_line(listing, number, words, "a new picture's id and 1, 0 or -1")
    return labels

"""SUN397: pictures under `<letter>/<class>/`, and the partitions' lists of their paths, which start with a slash."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import contents, find_root, read_rows, require_files, some, wrong_line
from ttn_fast.utils.files import PathLike, stamp

_LISTS = ["ClassName.txt", "Training_01.txt", "Testing_01.txt"]
_OFFICIAL_CLASSES, _OFFICIAL_EACH = 397, 50
_WAY_OUT = "Unpack SUN397.tar.gz and Partitions.zip into one folder."


@dataclass(frozen=True)
class Split:
    pictures: list[Path]
    labels: np.ndarray  # int64 [pictures], from 0
    is_official: bool  # by its numbers of pictures and classes


class Sun397:
    def __init__(self, data: PathLike) -> None:
        self._lists = find_root(
            data, "SUN397 with its partitions", _LISTS, ["SUN397", "Partitions", "SUN397/Partitions"]
        )
        self.classes = [_path(words) for _, words in read_rows(self._lists / _LISTS[0], _WAY_OUT)]
        roots = [root for root in (Path(data), Path(data, "SUN397")) if stamp(root / self.classes[0])]
        if not roots:
            raise InputError(
                f"Expected folders of pictures such as {self.classes[0]}/ in {data}. "
                f"Found {contents(Path(data))}. {_WAY_OUT}"
            )
        self._root = roots[0]

    def partition(self, number: int) -> tuple[Split, Split]:
        """For training and for testing. Numbers start at 1."""
        return self._split(f"Training_{number:02}.txt"), self._split(f"Testing_{number:02}.txt")

    def _split(self, name: str) -> Split:
        listing, numbers = self._lists / name, {each: number for number, each in enumerate(self.classes)}
        labels: dict[Path, int] = {}
        for line, words in read_rows(listing, _WAY_OUT):
            folder, _, file = _path(words).rpartition("/")
            if folder not in numbers or (picture := self._root / folder / file) in labels:
                raise wrong_line(listing, line, words, "the path of a new picture, in a class of ClassName.txt")
            labels[picture] = numbers[folder]
        require_files(list(labels), name)
        counts = np.bincount(list(labels.values()), minlength=len(self.classes))
        if absent := [each for each, count in zip(self.classes, counts, strict=True) if not count]:
            raise InputError(f"Expected every class in {listing}. Found no picture of {some(absent)}. {_WAY_OUT}")
        is_official = counts.tolist() == [_OFFICIAL_EACH] * _OFFICIAL_CLASSES
        return Split(list(labels), np.array(list(labels.values())), is_official)


def _path(words: list[str]) -> str:
    return " ".join(words).replace("\\", "/").strip("/")

"""A user's own classes: a sub-folder of pictures for each."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import contents, some
from ttn_fast.sources.pictures import SUFFIXES, Unusable, open_picture
from ttn_fast.storage.artefact import content_hash
from ttn_fast.utils.files import PathLike, existing, storable, walk
from ttn_fast.utils.parallel import map_ahead

_EXPECTED = "Expected a sub-folder of pictures for each of two or more classes"
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class Folder:
    def __init__(self, data: PathLike) -> None:
        if not (root := existing(data)).is_dir():
            raise InputError(f"{_EXPECTED}. Found the file {root}. Give the folder that holds them.")
        files = sorted((file for files in walk(root) for file in files), key=Path.as_posix)
        self.pictures = list(filter(_is_picture, files))
        self.other_files = len(files) - len(self.pictures)
        names = [storable(picture.relative_to(root).parts[0]) for picture in self.pictures]
        self.classes = sorted(set(names))
        loose = [picture.name for picture in self.pictures if picture.parent == root]
        if loose or len(self.classes) < 2:
            stray = f" These pictures are in no class: {some(loose)}." if loose else ""
            raise InputError(f"{_EXPECTED} in {root}. Found {contents(root)}.{stray} Sort them into sub-folders.")
        if {name.lower() for name in self.classes} <= _SPLITS:
            raise InputError(f"{_EXPECTED} in {root}. Found {contents(root)}, which are splits. Give one of them.")
        self.labels = np.searchsorted(self.classes, names)
        firsts: dict[tuple[str, str], int] = {}
        for number, key in enumerate(zip(names, map_ahead(_content, self.pictures), strict=True)):
            firsts.setdefault(key, number)
        self.distinct = np.array(list(firsts.values()))  # a copy could otherwise be fitted while its original is scored
        sizes = np.bincount(self.labels[self.distinct])
        if single := [name for name, count in zip(self.classes, sizes, strict=True) if count < 2]:
            raise InputError(f"Each class needs two pictures or more, and {root} has one of {some(single)}. Add some.")
        folders = (path for path in sorted(root.iterdir()) if path.is_dir() and not path.name.startswith("."))
        self.empty_folders = [name for path in folders if (name := storable(path.name)) not in self.classes]


def _content(file: Path) -> str:
    with suppress(OSError):  # an unreadable file is reported later, when its features are extracted
        if file.is_file():
            return content_hash(file)
    return str(file)


def _is_picture(file: Path) -> bool:
    if file.suffix.lower() in SUFFIXES:
        return True
    with suppress(Unusable):  # a download may lack its suffix
        return bool(open_picture(file))
    return False

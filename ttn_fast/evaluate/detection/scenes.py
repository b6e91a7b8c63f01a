"""A split's pictures with their objects."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ttn_fast.corpus.pictures import MAX_PIXELS, open_picture
from ttn_fast.evaluate.datasets.layout import require_files
from ttn_fast.evaluate.datasets.voc import Split
from ttn_fast.evaluate.detection.annotations import Objects, read_objects
from ttn_fast.evaluate.tuning.reading import read_all


class Scene(NamedTuple):
    file: Path
    checksum: str
    size: tuple[int, int]  # width, height
    objects: Objects


def open_whole(file: Path) -> Image.Image:
    return open_picture(file, longest=MAX_PIXELS)


def read_scenes(split: Split, folder: Path, classes: Sequence[str]) -> list[Scene]:
    """`folder` holds the annotations."""
    annotations = [folder / f"{id}.xml" for id in split.ids]
    require_files(annotations, "the annotations")

    def scene(row: int) -> Scene:
        size = open_whole(file := split.pictures[row]).size
        checksum = hashlib.sha256(file.read_bytes()).hexdigest()[:32]
        return Scene(file, checksum, size, read_objects(annotations[row], classes, size))

    return list(read_all("read", scene, range(len(annotations)), split.pictures))

"""A split's pictures, with their objects from VOC's `Annotations/<id>.xml`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch
from PIL import Image
from torch import Tensor

from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import require_files, some
from ttn_fast.evaluate.datasets.voc import Split
from ttn_fast.evaluate.detection.boxes import clipped, from_voc
from ttn_fast.evaluate.pictures import read_all
from ttn_fast.sources.pictures import MAX_PIXELS, open_picture

MAX_BYTES = 2**22


class Objects(NamedTuple):
    boxes: Tensor
    classes: Tensor  # from 0
    difficult: Tensor


def read_objects(file: Path, classes: Sequence[str], size: tuple[int, int]) -> Objects:
    """`size` is the picture's width and height."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES:,} bytes")
        if (root := ElementTree.parse(file).getroot()).tag != "annotation":
            raise ValueError(f"it holds <{root.tag}>")
        stated = tuple(float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
        if all(stated) and stated != size:
            raise ValueError("it is for a picture of {:g}×{:g}, and the picture is {}×{}".format(*stated, *size))
        found = root.findall("object")  # not their parts, such as hands, which have boxes too
        boxes = clipped(from_voc(torch.tensor(list(map(_corners, found))).view(-1, 4)), size)
        for place in (~(boxes[:, 2:] > boxes[:, :2]).all(1)).nonzero()[:, 0].tolist():
            raise ValueError(f"the box of object {place + 1} covers none of the picture")
        numbers = torch.tensor([_class_number(each, classes) for each in found], dtype=torch.int64)
        return Objects(boxes, numbers, torch.tensor(list(map(_is_difficult, found)), dtype=torch.bool))
    except (ElementTree.ParseError, ValueError, LookupError) as why:
        raise InputError(
            f"Expected a VOC <annotation> in {file}, but {why}. Mend it, or unpack the set again."
        ) from None


def _corners(element: ElementTree.Element) -> list[float]:
    texts = {name: element.findtext(f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax")}
    if absent := [name for name, text in texts.items() if not text]:
        raise ValueError(f"an object's <bndbox> lacks {some(absent)}")
    return [float(text) for text in texts.values() if text]


def _class_number(element: ElementTree.Element, classes: Sequence[str]) -> int:
    if (name := element.findtext("name", "").strip()) not in classes:
        raise ValueError(f"the class {name!r} has no list in ImageSets/Main, which has {some(classes)}")
    return classes.index(name)


def _is_difficult(element: ElementTree.Element) -> bool:
    if (flag := element.findtext("difficult", "").strip() or "0") not in ("0", "1"):
        raise ValueError(f"<difficult> is {flag!r}, not 0 or 1")
    return flag == "1"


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

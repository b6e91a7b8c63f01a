"""A split's pictures, their objects from VOC's annotations, and region proposals from OpenCV or from .mat files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image
from scipy.io import loadmat
from torch import Tensor

from ttn_fast.errors import InputError, extra_command
from ttn_fast.evaluate.datasets import Split, find_root, require_files, some
from ttn_fast.evaluate.detection.boxes import Objects, clipped, from_voc
from ttn_fast.evaluate.features import cached_array, read_all
from ttn_fast.sources.pictures import MAX_PIXELS, open_picture
from ttn_fast.storage.artefact import FORMAT
from ttn_fast.utils.files import PathLike

MAX_BYTES = 2**22  # of an annotation

_MAT_FILES = ["voc_2007_trainval.mat", "voc_2007_test.mat"]
_LONGEST = 500  # side for selective search, whose time grows faster than the pixels. It is VOC's own limit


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


def searched(scenes: Sequence[Scene], cache: Path) -> list[Tensor]:
    """Proposals by selective search. They are cached by picture, so a stopped search resumes and splits share it."""
    (folder := cache / f"proposals-{FORMAT}").mkdir(exist_ok=True)

    def boxes(scene: Scene) -> Tensor:
        return torch.from_numpy(cached_array(folder / f"{scene.checksum}.npy", lambda: _selective_search(scene)))

    return list(read_all("selective search", boxes, scenes, [scene.file for scene in scenes]))


def find_mat_files(proposals: PathLike) -> list[Path]:
    root = find_root(proposals, "Fast R-CNN's proposals", _MAT_FILES, ["selective_search_data"])
    return [root / name for name in _MAT_FILES]


def from_mat(file: Path, scenes: Sequence[Scene]) -> list[Tensor]:
    """`boxes` has a cell for each picture, with rows of y1, x1, y2, x2 from 1. `images`, if there, names them."""
    ids, way_out = [scene.file.stem for scene in scenes], "Give the proposals of this data, as Fast R-CNN saves them."
    try:
        stored = loadmat(file, variable_names=["boxes", "images"])
        cells = [np.asarray(cell, np.float32) for cell in stored["boxes"].ravel()]
        names = (
            [str(np.asarray(name).item()).strip() for name in stored["images"].ravel()] if "images" in stored else ids
        )
    except Exception as error:  # on damaged data, SciPy raises almost any type
        raise InputError(
            f"Expected a MATLAB file of version 7 or earlier, with the cell array `boxes`, in {file}. "
            f"Found other content ({error!r}). {way_out}"
        ) from None
    if len(cells) != len(names):
        raise InputError(f"Expected boxes for {len(names):,} pictures in {file}. Found {len(cells):,}. {way_out}")
    by_id = dict(zip(names, cells, strict=True))
    if absent := [id for id in ids if id not in by_id]:
        raise InputError(f"Expected boxes for every picture in {file}. Found none for {some(absent)}. {way_out}")

    def boxes(id: str, size: tuple[int, int]) -> Tensor:
        if not (cell := by_id[id]).size or cell.shape[1:] == (4,):
            found = from_voc(torch.from_numpy(cell.reshape(-1, 4)[:, [1, 0, 3, 2]]))
            first, last = found.chunk(2, 1)
            if ((first >= 0) & (first < last) & (last <= torch.tensor(size))).all():
                return found
        raise InputError(
            f"Expected rows of y1, x1, y2, x2, from 1 and within the {size[0]}×{size[1]} pixels of {id}, in {file}. "
            f"Found {list(cell.shape)} numbers from {cell.min():g} to {cell.max():g}. {way_out}"
        )

    return [boxes(id, scene.size) for id, scene in zip(ids, scenes, strict=True)]


def _selective_search(scene: Scene) -> np.ndarray:
    """The "fast" mode. OpenCV's order is random and its set is not, so the boxes are sorted."""
    try:
        from cv2.ximgproc.segmentation import createSelectiveSearchSegmentation
    except ImportError:
        raise InputError(
            "Selective search needs OpenCV's contrib build, which takes the place of any other. Run `pip uninstall "
            f"opencv-python opencv-python-headless opencv-contrib-python-headless`, then {extra_command('detect')}. "
            "Or give --proposals."
        ) from None
    picture, search = open_picture(scene.file, longest=_LONGEST), createSelectiveSearchSegmentation()
    search.setBaseImage(np.ascontiguousarray(np.asarray(picture)[..., ::-1]))
    search.switchToSelectiveSearchFast()
    corners, sides = np.split(np.unique(search.process(), axis=0), 2, axis=1)
    return (np.hstack([corners, corners + sides]) * np.tile(np.divide(scene.size, picture.size), 2)).astype(np.float32)

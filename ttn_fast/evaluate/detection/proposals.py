"""Where objects may be, from the pixels alone: OpenCV's selective search, or the files that came with Fast R-CNN."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.io import loadmat
from torch import Tensor

from ttn_fast.errors import InputError
from ttn_fast.evaluate.cache import cached_array
from ttn_fast.evaluate.datasets import find_root, some
from ttn_fast.evaluate.detection.boxes import from_voc
from ttn_fast.evaluate.detection.scenes import Scene
from ttn_fast.evaluate.pictures import read_all
from ttn_fast.sources.pictures import open_picture
from ttn_fast.storage.artefact import FORMAT
from ttn_fast.utils.extras import extra_command
from ttn_fast.utils.files import PathLike

_MAT_FILES = ["voc_2007_trainval.mat", "voc_2007_test.mat"]

_LONGEST = 500  # VOC's own limit. The search's time grows faster than the pixels


def searched(scenes: Sequence[Scene], cache: Path) -> list[Tensor]:
    """Each picture's boxes are kept under its checksum, so a stopped search goes on, and splits share the work."""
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

"""Which rows of an index lie in a folder, by their stored paths and names."""

import os
import posixpath
import threading
import unicodedata
from collections import Counter
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ttn_fast.errors import InputError
from ttn_fast.index.format import OpenIndex
from ttn_fast.utils.files import PathLike, storable

_TABLE = "images.parquet"
_CACHED_FOLDERS = 8


class StoredFolder(str):
    """A folder that is only compared with the rows, and never looked up on the disk, as a server needs."""


class Folders:
    """A tar or a video counts as a folder, and an article lies wherever one of its pictures does.

    Threads may share it.
    """

    def __init__(self, index: OpenIndex) -> None:
        self._index, self._table = index, np.memmap(index.artefact.file(_TABLE), mode="r")
        self._images, self._lock = lru_cache(_CACHED_FOLDERS)(self._find_images), threading.Lock()

    def rows(self, folder: PathLike, of: str) -> np.ndarray:
        """Sorted. If the folder that the path leads to holds no row, it is taken as the start of the rows' names."""
        if not (spelled := os.fspath(folder)) or "\0" in spelled:
            raise InputError("The folder to search in has no usable name. Leave it out to search everywhere.")
        on_disk = () if isinstance(folder, StoredFolder) else (os.path.abspath(spelled), os.path.realpath(spelled))  # noqa: PTH100  (it folds "..")
        if not len(images := self._images(on_disk)) and not len(images := self._images((spelled,))):
            example = self._index.rows([0])[0]["name"]
            raise InputError(f"The index has no picture in {spelled[:200]}. Its pictures have names such as {example}.")
        if of == "images":
            return images
        if not (keywords := self._index.keywords):
            raise InputError("This index is too old to know where its articles lie. Embed into a new --out.")
        if not len(articles := np.setdiff1d(keywords.article_of_image[images], [-1])):
            raise InputError(f"No article has a picture in {spelled[:200]}. Search for images there.")
        return articles

    def largest(self, count: int) -> dict[str, int]:
        """Folders as the rows' names spell them, in order, with their numbers of rows. None holds every row."""
        with self._lock:
            homes, home_of_row = self._homes
        sizes = Counter[str]()
        for (named, _), size in zip(homes, np.bincount(home_of_row).tolist(), strict=True):
            folder = named.rstrip("/")
            while folder not in ("", "."):
                sizes[folder] += size
                folder = folder.rpartition("/")[0]
        narrower = Counter({folder: size for folder, size in sizes.items() if size < len(home_of_row)})
        return dict(sorted(narrower.most_common(count), key=lambda pair: pair[0].casefold().split("/")))

    def _find_images(self, folders: tuple[str, ...]) -> np.ndarray:
        with self._lock:
            homes, home_of_row = self._homes
        starts = tuple(_plain(storable(folder)) for folder in folders)
        is_inside = np.array([named.startswith(starts) or found.startswith(starts) for named, found in homes])
        return np.flatnonzero(is_inside[home_of_row])

    @cached_property
    def _homes(self) -> tuple[list[tuple[str, str]], np.ndarray]:
        """The distinct folders, each as it was named and as an absolute path, and which of them each row is in."""
        import pyarrow.compute as pc

        self._index.artefact.check_content(_TABLE, self._table.data)
        table = pq.ParquetFile(pa.py_buffer(self._table.data))
        numbers, home_of_row = dict[str, int](), []
        for rows in table.iter_batches(columns=["name", "path", "time", "length"], use_threads=False):
            is_frame = rows["time"].is_valid()
            named = pc.if_else(is_frame, rows["name"], _parents(rows["name"]))
            found = pc.if_else(pc.or_(is_frame, rows["length"].is_valid()), rows["path"], _parents(rows["path"]))
            homes = pc.binary_join_element_wise(named, found, "\0").dictionary_encode()
            own = [numbers.setdefault(home, len(numbers)) for home in homes.dictionary.to_pylist()]
            home_of_row.append(np.array(own, np.int32)[homes.indices.to_numpy()])
        return [_spellings(*home.rsplit("\0", 1)) for home in numbers], np.concatenate(home_of_row)


def _parents(paths: pa.Array) -> pa.Array:
    """Each ends with a slash, or is empty."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(paths, "[^/]*$", "", max_replacements=1)


def _spellings(named: str, found: str) -> tuple[str, str]:
    if found and not found.endswith("/"):  # a tar, whose members' names go on with the folders inside it
        found += "/" + f"/{named}".partition(f"/{posixpath.basename(found)}/")[2]
    return _plain(named), _plain(found)


def _plain(folder: str) -> str:
    """One spelling, with a slash at its end so that `a/b` does not start `a/bc`. macOS stores accents apart."""
    return folder and unicodedata.normalize("NFC", posixpath.normpath(folder)).rstrip("/") + "/"

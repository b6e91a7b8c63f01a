"""The CORPUS on disk: JPEGs packed in shards behind an offset table, and Parquet tables for the rest."""

import copy
import hashlib
import mmap
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ttn_fast.artefact import MANIFEST, Artefact
from ttn_fast.errors import InputError
from ttn_fast.folders import MARKER
from ttn_fast.tables import TableReader, TableWriter, read_rows

SHARD_BYTES = 2**30
DROP_LOG = "dropped.jsonl"
ARTICLE_COLUMNS = ["name", "url", "source", "text"]
IMAGE_COLUMNS = ["name", "path", "title", "url", "image_url", "license", "artist"]

_ARTICLES, _IMAGES, _OFFSETS = "articles.parquet", "images.parquet", "offsets.npy"
_OFFSET_ROW = np.dtype([("article", "<i8"), ("shard", "<i8"), ("start", "<i8"), ("length", "<i8")])


class Place(NamedTuple):
    """Images with the same content have the same place."""

    shard: int
    start: int
    length: int


def shard_name(number: int) -> str:
    return f"images-{number:05}.bin"


def content_key(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def is_artefact(path: Path) -> bool:
    """A user's folder may hold a manifest.json of its own."""
    files = (MANIFEST, _OFFSETS, shard_name(0))  # a copy may have lost the hidden marker, and one of these
    return (path / MARKER).exists() or sum((path / name).exists() for name in files) >= 2


class Corpus:
    def __init__(self, artefact: Artefact) -> None:
        self.artefact = artefact
        self.article_count: int = artefact.summary["articles"]
        self.offsets = np.load(artefact.path / _OFFSETS, mmap_mode="r")
        self.article_of_image: np.ndarray = self.offsets["article"]

    def __len__(self) -> int:
        return len(self.offsets)

    def first(self, count: int) -> Self:
        """A view that has only these images."""
        view = copy.copy(self)
        view.offsets, view.article_of_image = self.offsets[:count], self.article_of_image[:count]
        vars(view).pop("shards", None)
        return view

    def require_images(self) -> Self:
        if not len(self):
            raise InputError(f"{self.artefact.path} was ingested with --text-only, so only `ttn topics` can use it.")
        return self

    def jpeg(self, image: int) -> bytes:
        _, shard, start, length = self.offsets[image].item()
        return self.shards[shard][start : start + length]

    def read_jpeg(self, image: int) -> bytes:
        """For one pass: what `jpeg` has mapped counts as the process's memory from then on."""
        _, shard, start, length = self.offsets[image].item()
        with (self.artefact.path / shard_name(shard)).open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(length)

    def will_need(self, images: np.ndarray) -> None:
        """Have the system start reading these. A corpus larger than memory would otherwise stall on each in turn."""
        for _, shard, start, length in self.offsets[images].tolist() if hasattr(mmap, "MADV_WILLNEED") else ():
            self.shards[shard].madvise(
                mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, length + start % mmap.PAGESIZE
            )

    def articles(self, *columns: str) -> Iterator[dict[str, str]]:
        return read_rows(self.artefact.path / _ARTICLES, columns)

    def texts(self) -> Iterator[str]:
        return (article["text"] for article in self.articles("text"))

    def images(self) -> Iterator[dict[str, str]]:
        return read_rows(self.artefact.path / _IMAGES, IMAGE_COLUMNS)

    @cached_property
    def image_table(self) -> TableReader:
        return TableReader(self.artefact.path / _IMAGES)

    @cached_property
    def shards(self) -> list[mmap.mmap]:
        shards = []
        for number in range(int(self.offsets["shard"].max()) + 1):
            with (self.artefact.path / shard_name(number)).open("rb") as file:
                shards.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return shards


class CorpusWriter:
    """Writes the tables, and decides where in the shards each JPEG is to lie."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, ExitStack()
        self._articles = self._files.enter_context(TableWriter(folder / _ARTICLES, ARTICLE_COLUMNS))
        self._images = self._files.enter_context(TableWriter(folder / _IMAGES, IMAGE_COLUMNS))
        self._offsets = array("q")
        self._last = Place(0, 0, 0)
        self.article_count = self.image_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._files.close()
        if failure is None:
            np.save(self._folder / _OFFSETS, np.frombuffer(self._offsets, _OFFSET_ROW))

    def reserve(self, length: int) -> Place:
        shard, end = self._last.shard, self._last.start + self._last.length
        self._last = Place(shard + 1, 0, length) if end and end + length > SHARD_BYTES else Place(shard, end, length)
        return self._last

    def add(self, article: dict[str, str], images: Iterable[tuple[dict[str, str], Place]]) -> None:
        for row, place in images:
            self._offsets.extend([self.article_count, *place])
            self._images.add({"title": article["name"], "url": article["url"], **row})
            self.image_count += 1
        self._articles.add(article)
        self.article_count += 1

"""The CORPUS on disk: JPEGs packed in shards behind an offset table, and Parquet tables for the rest."""

import mmap
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from ttn_fast.artefact import Artefact
from ttn_fast.corpus.sources.base import Article, Picture
from ttn_fast.errors import InputError
from ttn_fast.tables import TableWriter, read_rows

SHARD_BYTES = 2**30
DROP_LOG = "dropped.jsonl"
ARTICLE_COLUMNS = ["name", "url", "source", "text"]
IMAGE_COLUMNS = ["name", "path", "title", "url", "image_url", "license", "artist"]

_ARTICLES, _IMAGES, _OFFSETS = "articles.parquet", "images.parquet", "offsets.npy"
_OFFSET_ROW = np.dtype([("article", "<i8"), ("shard", "<i8"), ("start", "<i8"), ("length", "<i8")])


def _shard_name(number: int) -> str:
    return f"images-{number:05}.bin"


class Corpus:
    def __init__(self, artefact: Artefact) -> None:
        self.artefact = artefact
        self.article_count: int = artefact.summary["articles"]
        self._offsets = np.load(artefact.path / _OFFSETS, mmap_mode="r")
        self.article_of_image: np.ndarray = self._offsets["article"]

    def __len__(self) -> int:
        return len(self._offsets)

    def require_images(self) -> Self:
        if not len(self):
            raise InputError(f"{self.artefact.path} was ingested with --text-only, so only `ttn topics` can use it.")
        return self

    def jpeg(self, image: int) -> bytes:
        _, shard, start, length = self._offsets[image].item()
        return self._shards[shard][start : start + length]

    def will_need(self, images: np.ndarray) -> None:
        """Have the system start reading these. A corpus larger than memory would otherwise stall on each in turn."""
        for _, shard, start, length in self._offsets[images].tolist() if hasattr(mmap, "MADV_WILLNEED") else ():
            self._shards[shard].madvise(
                mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, length + start % mmap.PAGESIZE
            )

    def articles(self, *columns: str) -> Iterator[dict[str, str]]:
        return read_rows(self.artefact.path / _ARTICLES, columns)

    def texts(self) -> Iterator[str]:
        return (article["text"] for article in self.articles("text"))

    def images(self) -> Iterator[dict[str, str]]:
        return read_rows(self.artefact.path / _IMAGES, IMAGE_COLUMNS)

    @cached_property
    def _shards(self) -> list[mmap.mmap]:
        shards = []
        for number in range(int(self._offsets["shard"].max()) + 1):
            with (self.artefact.path / _shard_name(number)).open("rb") as file:
                shards.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return shards


class CorpusWriter:
    """Add an article's images, then the article."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, ExitStack()
        self._articles = self._files.enter_context(TableWriter(folder / _ARTICLES, ARTICLE_COLUMNS))
        self._images = self._files.enter_context(TableWriter(folder / _IMAGES, IMAGE_COLUMNS))
        self._offsets = array("q")
        self._shard: BinaryIO | None = None
        self._shard_number = -1
        self.article_count = self.image_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._files.close()
        if failure is None:
            np.save(self._folder / _OFFSETS, np.frombuffer(self._offsets, _OFFSET_ROW))

    def add_image(self, article: Article, picture: Picture, jpeg: bytes) -> None:
        if self._shard is None or self._shard.tell() + len(jpeg) > SHARD_BYTES:
            if self._shard:
                self._shard.close()
            self._shard_number += 1
            self._shard = self._files.enter_context((self._folder / _shard_name(self._shard_number)).open("wb"))
        self._offsets.extend([self.article_count, self._shard_number, self._shard.tell(), len(jpeg)])
        self._shard.write(jpeg)
        path = str(picture.content) if isinstance(picture.content, Path) else ""
        self._images.add(
            {"name": picture.name, "path": path, "title": article.name, "url": article.url, **picture.credit}
        )
        self.image_count += 1

    def add_article(self, article: Article) -> None:
        self._articles.add({column: getattr(article, column) for column in ARTICLE_COLUMNS})
        self.article_count += 1

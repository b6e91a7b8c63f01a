"""TARGETS on disk: what the network should predict for each article, as one memory-mapped array."""

import itertools
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ttn_fast.corpus.store import Corpus
from ttn_fast.storage.arrays import ArrayWriter
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text import TextEncoder
from ttn_fast.text.tokens import Spill, TextBatch
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import Progress

TARGETS, HAS_WORDS = "targets.npy", "has_words.npy"


class Targets:
    """`has_words` says which articles have a target. Given targets may have `rows` for the images in their place."""

    def __init__(self, path: PathLike) -> None:
        self.artefact = Artefact.open(path, "targets")
        self.rows: np.ndarray = np.asarray(self.artefact.load(TARGETS, partial(np.load, mmap_mode="r")))
        self.has_words: np.ndarray = self.artefact.load(HAS_WORDS, np.load)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.artefact.input("corpus")).require_images()

    def row_numbers(self, images: np.ndarray) -> np.ndarray:
        is_per_image = self.artefact.settings.get("per") == "image"
        return images if is_per_image else self.corpus.article_of_image[images]

    def of_images(self, images: np.ndarray) -> np.ndarray:
        return self.rows[self.row_numbers(images)]


def save_targets(encoder: TextEncoder, articles: Spill, strings: Iterator[str], folder: Path) -> None:
    with ArrayWriter(folder / TARGETS, "<f4") as targets, Progress("targets", len(articles.lengths)) as progress:
        for tokens in articles.batches():
            vectors = encoder.embed(TextBatch(tokens, itertools.islice(strings, len(tokens.lengths))))
            targets.add(encoder.targets(vectors))
            progress.advance(len(vectors))
    np.save(folder / HAS_WORDS, articles.lengths > 0)

"""TARGETS on disk: what the network should predict for each article, as one memory-mapped array."""

import itertools
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ttn_fast.corpus.store import Corpus
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text import TextEncoder
from ttn_fast.text.tokens import Spill, TextBatch
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import Progress

TARGETS, HAS_WORDS = "targets.npy", "has_words.npy"


class Targets:
    def __init__(self, path: PathLike) -> None:
        self.artefact = Artefact.open(path, "targets")
        self.rows: np.ndarray = np.asarray(self.artefact.load(TARGETS, partial(np.load, mmap_mode="r")))
        self.has_words: np.ndarray = self.artefact.load(HAS_WORDS, np.load)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.artefact.input("corpus")).require_images()

    def of_images(self, images: np.ndarray) -> np.ndarray:
        return self.rows[self.corpus.article_of_image[images]]


def save_targets(encoder: TextEncoder, articles: Spill, strings: Iterator[str], folder: Path) -> None:
    """The rows are appended to the file, not written to a mapping, so that they don't stay in memory."""
    shape = len(articles.lengths), encoder.dimensions
    with (folder / TARGETS).open("wb") as file, Progress("targets", shape[0]) as progress:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for tokens in articles.batches():
            vectors = encoder.embed(TextBatch(tokens, itertools.islice(strings, len(tokens.lengths))))
            file.write(encoder.targets(vectors).astype("<f4").tobytes())
            progress.advance(len(vectors))
    np.save(folder / HAS_WORDS, articles.lengths > 0)

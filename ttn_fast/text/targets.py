"""TARGETS on disk: every article's topics, memory-mapped, and the text model that gave them."""

from functools import cached_property, partial

import numpy as np

from ttn_fast.corpus.store import Corpus
from ttn_fast.storage.artefact import Artefact
from ttn_fast.utils.files import PathLike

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

"""Texts as bags of tf-idf weighted words, which the joint head reads.

Its vocabulary is wider than the topics': it has the captions' words, and the corpus's commonest.
"""

import dataclasses
import json
from pathlib import Path
from typing import Self

import numpy as np

from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.tokens import Spill, Tokens
from ttn_fast.text.words import Vocabulary

FILE = "joint_words.json"
SIZE = 32  # words in a bag: those of the highest weight
BAG = np.dtype([("words", "<i4", SIZE), ("weights", "<f4", SIZE)])  # the weights have length 1, and pad with zeros


@dataclasses.dataclass(frozen=True)
class TfIdf:
    vocabulary: Vocabulary
    idf: np.ndarray

    @classmethod
    def fit(cls, vocabulary: Vocabulary, texts: Spill) -> Self:
        frequency = sum(
            np.bincount(batch.counted().words, minlength=len(vocabulary.words)) for batch in texts.batches()
        )
        return cls(vocabulary, np.round(1 + np.log((1 + len(texts.lengths)) / (1 + frequency)), 4))

    @classmethod
    def of(cls, model: Artefact) -> Self:
        stored = json.loads(model.load(FILE, Path.read_bytes))
        idf, stop_words = np.array(stored.pop("idf")), frozenset(stored.pop("stop_words"))
        return cls(Vocabulary(**stored, stop_words=stop_words), idf)

    def save(self, folder: Path) -> None:
        stored = dataclasses.asdict(self.vocabulary) | {"stop_words": sorted(self.vocabulary.stop_words)}
        (folder / FILE).write_text(json.dumps(stored | {"idf": self.idf.tolist()}))

    def bags(self, tokens: Tokens) -> np.ndarray:
        """A `BAG` for each text."""
        starts, words, counts = tokens.counted()
        texts, weights = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), (1 + np.log(counts)) * self.idf[words]
        order, ranks = np.lexsort([-weights, texts]), np.arange(len(words)) - starts[texts]
        kept, places = order[ranks < SIZE], (texts[ranks < SIZE], ranks[ranks < SIZE])
        bags = np.zeros(len(starts) - 1, BAG)
        bags["words"][places], bags["weights"][places] = words[kept], weights[kept]
        bags["weights"] /= np.maximum(np.linalg.norm(bags["weights"], axis=1, keepdims=True), 1)
        return bags

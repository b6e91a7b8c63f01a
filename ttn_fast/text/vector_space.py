"""Fitted word or document vectors: a text is a point in [-1, 1]ᵈ, compared by cosine.

A text's raw vector is centred, turned, scaled to a mean square of 1, and taken as the logits of its target. Its
embedding is 2 · target - 1, which is what the network's 2 · sigmoid - 1 learns to be.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from ttn_fast.text.document_vectors import infer_documents
from ttn_fast.text.tokens import Tokens

SHORTEST_SUBWORD, LONGEST_SUBWORD = 3, 6

_SUBWORDS_NEEDED = 1 / 3  # of a form's own, to guess at it


@dataclass(frozen=True)
class VectorSpace(ABC):
    measure: ClassVar[str] = "cosine"

    word_vectors: np.ndarray  # [words, dimensions]
    word_counts: np.ndarray  # in the corpus
    centre: np.ndarray
    rotation: np.ndarray

    @property
    def dimensions(self) -> int:
        return len(self.centre)

    @abstractmethod
    def raw(self, tokens: Tokens) -> np.ndarray:
        """The method's own vector for each text."""

    def embed(self, tokens: Tokens) -> np.ndarray:
        """A text with no known word gets zeros."""
        return self.placed(self.raw(tokens)) * (tokens.lengths > 0)[:, None]

    def targets(self, tokens: Tokens) -> np.ndarray:
        return (1 + self.embed(tokens)) / 2

    def placed(self, raw_ND: np.ndarray) -> np.ndarray:
        turned = np.einsum("nd,de->ne", raw_ND - self.centre, self.rotation)  # BLAS would round by the batch's size
        return np.tanh(unit(turned) * (self.dimensions**0.5 / 2))

    def nearest_words(self, vector: np.ndarray, count: int) -> np.ndarray:
        words, directions = self._common_words
        return words[np.argsort(-(directions @ vector), kind="stable")[:count]]

    @cached_property
    def _common_words(self) -> tuple[np.ndarray, np.ndarray]:
        """Those that make up 90% of the corpus, up to 5,000, each as a text. A rarer word describes little."""
        words = np.argsort(-self.word_counts, kind="stable")[:5000].astype(np.int32)
        words = words[: max(100, np.searchsorted(np.cumsum(self.word_counts[words]), 0.9 * self.word_counts.sum()))]
        return words, unit(self.embed(Tokens(np.arange(len(words) + 1), words)))


@dataclass(frozen=True)
class WordSpace(VectorSpace):
    """Word2Vec and GloVe: the mean of a text's word vectors, which have length 1."""

    def raw(self, tokens: Tokens) -> np.ndarray:
        return tokens.counted().times(self.word_vectors) / np.maximum(1, tokens.lengths, dtype=np.float32)[:, None]


@dataclass(frozen=True)
class SubwordSpace(WordSpace):
    """FastText, which also guesses at a query's unknown forms from their character n-grams."""

    subwords: np.ndarray  # sorted strings
    subword_vectors: np.ndarray

    def guess(self, form: str) -> np.ndarray | None:
        own = np.array(subwords_of(form))
        places = np.searchsorted(self.subwords, own).clip(max=len(self.subwords) - 1)
        found = places[self.subwords[places] == own]
        if len(found) < _SUBWORDS_NEEDED * len(own):
            return None
        return unit(self.subword_vectors[found].sum(axis=0, dtype=np.float32))

    def embed_guessing(self, tokens: Tokens, unknown: Sequence[Sequence[str]]) -> np.ndarray:
        """As `embed`, with each text's unknown forms in its mean."""
        means = self.raw(tokens)
        for mean, known, forms in zip(means, tokens.lengths, unknown, strict=True):
            if guesses := [vector for vector in map(self.guess, forms) if vector is not None]:
                mean[:] = (known * mean + sum(guesses)) / (known + len(guesses))
        return self.placed(means)


@dataclass(frozen=True)
class DocumentSpace(VectorSpace):
    """Doc2Vec: the vector that best predicts a text's words. `word_vectors` are the model's output weights."""

    def raw(self, tokens: Tokens) -> np.ndarray:
        return unit(infer_documents(tokens, self.word_vectors, self.word_counts))


def subwords_of(word: str) -> list[str]:
    marked, sizes = f"<{word}>", range(SHORTEST_SUBWORD, LONGEST_SUBWORD + 1)
    return [marked[start : start + size] for size in sizes for start in range(len(marked) - size + 1)]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-20)

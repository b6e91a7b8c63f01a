"""A fitted LDA model: a text is a distribution over topics."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ttn_fast.text.estep import infer
from ttn_fast.text.tokens import Tokens


@dataclass(frozen=True)
class TopicSpace:
    measure: ClassVar[str] = "kl"

    topic_words: np.ndarray  # [topics, words]: P(word | topic)
    word_weights: np.ndarray  # [words, topics]: what the E-step reads
    alpha: float
    # A shorter text is read as if repeated to this many known words. Otherwise the prior drowns a query of two, and
    # every search returns the same vague pictures.
    shortest: int = 32

    @property
    def dimensions(self) -> int:
        return len(self.topic_words)

    def embed(self, tokens: Tokens) -> np.ndarray:
        """Dense rows that sum to 1. A text with no known word gets equal topics."""
        counts, repeats = tokens.counted(), np.maximum(1, self.shortest / np.maximum(1, tokens.lengths))
        lengthened = counts.counts * np.repeat(repeats.astype(np.float32), np.diff(counts.starts))
        gamma = infer(counts._replace(counts=lengthened), self.word_weights, self.alpha).gamma
        return gamma / gamma.sum(axis=1, keepdims=True)

    def targets(self, tokens: Tokens) -> np.ndarray:
        return self.embed(tokens)

    def nearest_words(self, vector: np.ndarray, count: int) -> np.ndarray:
        """By Σ P(word | topic) · P(topic)."""
        chances, count = np.einsum("k,kv->v", vector, self.topic_words), min(count, self.topic_words.shape[1])
        likeliest = np.flatnonzero(chances >= np.partition(chances, -count)[-count])
        return likeliest[np.argsort(-chances[likeliest], kind="stable")[:count]]

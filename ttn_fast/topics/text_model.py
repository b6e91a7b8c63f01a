"""The text side of a model, as plain arrays and JSON. It needs neither gensim nor torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.topics.estep import infer
from ttn_fast.topics.vocabulary import Counts, Vocabulary

_DESCRIPTION, _TOPIC_WORDS, _WORD_WEIGHTS = FILES = "text_model.json", "topic_words.npy", "word_weights.npy"


@dataclass(frozen=True)
class TextModel:
    vocabulary: Vocabulary
    topic_words_KV: np.ndarray  # P(word | topic)
    word_weights_VK: np.ndarray  # what the E-step reads
    alpha: float
    # A shorter text is read as if repeated to this many known words. Otherwise the prior drowns a query of two, and
    # every search returns the same vague pictures.
    shortest: int = 32

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = json.loads((folder / _DESCRIPTION).read_text(encoding="utf-8"))
        vocabulary = Vocabulary(stored["language"], frozenset(stored["stop_words"]), stored["words"], stored["forms"])
        return cls(
            vocabulary,
            np.load(folder / _TOPIC_WORDS),
            np.load(folder / _WORD_WEIGHTS),
            stored["alpha"],
            stored["shortest"],
        )

    def save(self, folder: Path) -> None:
        words = self.vocabulary
        stored = {
            "method": "lda",
            "alpha": self.alpha,
            "shortest": self.shortest,
            "language": words.language,
            "stop_words": sorted(words.stop_words),
        }
        (folder / _DESCRIPTION).write_text(
            json.dumps(stored | {"words": words.words, "forms": words.forms}), encoding="utf-8"
        )
        np.save(folder / _TOPIC_WORDS, self.topic_words_KV)
        np.save(folder / _WORD_WEIGHTS, self.word_weights_VK)

    def topics(self, counts: Counts) -> np.ndarray:
        """Dense rows that sum to 1. A text with no known word gets equal topics."""
        totals = np.concatenate([[0], np.cumsum(counts.counts, dtype=np.float64)])
        repeats = np.maximum(1, self.shortest / np.maximum(1, np.diff(totals[counts.starts]))).astype(np.float32)
        lengthened = counts._replace(counts=counts.counts * np.repeat(repeats, np.diff(counts.starts)))
        gamma = infer(lengthened, self.word_weights_VK, self.alpha).gamma
        return gamma / gamma.sum(axis=1, keepdims=True)

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        """As `topics`, but a text with no known word is refused."""
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"A text must be a string, not {type(text).__name__}: {text!r:.80}.")
        counts = self.vocabulary.count(texts)
        for row in np.flatnonzero(~counts.has_words).tolist():
            unknown = self.vocabulary.unknown(texts[row])
            cause = (
                f"does not know {', '.join(unknown[:20])}"
                if unknown
                else "ignores stop words, numbers and single letters"
            )
            examples = ", ".join(dict.fromkeys(words[0] for words in self.top_words(self.topic_words_KV[:8], 1)))
            raise InputError(
                f"No known word in {texts[row][:80]!r}: the model {cause}. "
                f"Use words from its articles, such as {examples}."
            )
        return self.topics(counts)

    def top_words(self, probabilities_NV: np.ndarray, count: int = 10) -> list[list[str]]:
        return [[self.vocabulary.words[i] for i in np.argsort(-row, kind="stable")[:count]] for row in probabilities_NV]

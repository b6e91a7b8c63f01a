"""Texts → word counts, and which words are kept."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ttn_fast.topics.words import count_forms, lemma


class Counts(NamedTuple):
    """Sparse rows: text i has `counts[starts[i]:starts[i + 1]]` of the words at the same places in `words`."""

    starts: np.ndarray
    words: np.ndarray
    counts: np.ndarray

    @property
    def has_words(self) -> np.ndarray:
        return np.diff(self.starts) > 0


@dataclass(frozen=True)
class Vocabulary:
    language: str
    stop_words: frozenset[str]
    words: list[str]
    # Every form met in the corpus, so that a new version of the lemmatiser cannot change what they mean.
    forms: dict[str, int]

    def number(self, form: str) -> int | None:
        if form in self.forms:
            return self.forms[form]
        return self._numbers.get(lemma(form, self.language, self.stop_words) or "")

    def unknown(self, text: str) -> list[str]:
        return [form for form in count_forms(text) if form not in self.stop_words and self.number(form) is None]

    def count(self, texts: Iterable[str]) -> Counts:
        starts, words, counts = array("q", [0]), array("i"), array("f")
        for text in texts:
            totals: dict[int, int] = {}
            for form, count in count_forms(text).items():
                if (number := self.number(form)) is not None:
                    totals[number] = totals.get(number, 0) + count
            words.extend(ordered := sorted(totals))
            counts.extend(totals[number] for number in ordered)
            starts.append(len(words))
        return Counts(np.asarray(starts), np.asarray(words), np.asarray(counts))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words)}

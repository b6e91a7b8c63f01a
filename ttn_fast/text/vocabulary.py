"""The words that a model knows, and the forms that count as each."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ttn_fast.text.tokens import Tokens
from ttn_fast.text.words import lemma, split_forms


@dataclass(frozen=True)
class Vocabulary:
    language: str
    stop_words: frozenset[str]
    words: list[str]
    # "form<tab>number" for every form that the corpus had of these words, so that a new lemmatiser cannot change
    # what they mean. They are sorted and searched as they are: a dict of a million takes too long to build.
    forms: list[str]

    def number(self, form: str) -> int | None:
        place = bisect.bisect(self.forms, key := f"{form}\t")
        if place < len(self.forms) and self.forms[place].startswith(key):
            return int(self.forms[place].removeprefix(key))
        return self._numbers.get(lemma(form, self.language, self.stop_words) or "")

    def unknown(self, text: str) -> list[str]:
        """The forms that are neither known nor stop words, as often as they occur."""
        return [form for form in split_forms(text) if form not in self.stop_words and self.number(form) is None]

    def tokens(self, texts: Iterable[str]) -> Tokens:
        """For a few texts. `Tokeniser` gives the same for many."""
        return Tokens.of([[word for word in map(self.number, split_forms(text)) if word is not None] for text in texts])

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words)}

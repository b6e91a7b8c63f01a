"""One pass over a corpus: its vocabulary, and every article's words on disk."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from ttn_fast.config.settings import TopicSettings
from ttn_fast.errors import InputError
from ttn_fast.text.spill import Spill, spilled
from ttn_fast.text.tokeniser import Tokeniser
from ttn_fast.text.tokens import Tokens
from ttn_fast.text.vocabulary import Vocabulary
from ttn_fast.text.words import lemma, stop_words
from ttn_fast.utils.log import Progress


@contextmanager
def count_corpus(
    texts: Iterable[str], articles: int, settings: TopicSettings, scratch: Path | None = None
) -> Iterator[tuple[Vocabulary, Spill]]:
    with ExitStack() as files:
        census = _Census(settings.language)
        with spilled(census.read(texts, articles), scratch) as every_word:
            vocabulary, numbers = census.choose(articles, settings)
            kept = files.enter_context(spilled((batch.renumbered(numbers) for batch in every_word.batches()), scratch))
        del census  # most of its words occur once
        yield vocabulary, kept


class _Census:
    """Every form and word met."""

    def __init__(self, language: str) -> None:
        self._language, self._stop_words = language, stop_words(language)
        self._forms: dict[str, int | None] = {}
        self._words: dict[str, int] = {}
        self._spread = np.zeros(0, np.int32)  # the number of articles that have each word

    def read(self, texts: Iterable[str], articles: int) -> Iterator[Tokens]:
        with Progress("words", articles) as progress:
            for batch in Tokeniser(self._number).batches(texts):
                if (needed := len(self._words)) > len(self._spread):
                    self._spread = np.pad(self._spread, (0, needed))
                np.add.at(self._spread, batch.counted().words, np.int32(1))
                progress.advance(len(batch.lengths))
                yield batch

    def choose(self, articles: int, settings: TopicSettings) -> tuple[Vocabulary, np.ndarray]:
        """The vocabulary, and each word's number in it or -1."""
        names, spread = list(self._words), self._spread[: len(self._words)]
        allowed = sorted(_within_limits(spread, articles, settings).tolist(), key=names.__getitem__)
        kept = np.take(allowed, np.sort(np.argsort(-spread[allowed], kind="stable")[: settings.max_words])).tolist()
        new, numbers = {old: new for new, old in enumerate(kept)}, np.full(len(names), -1, np.int32)
        numbers[kept] = range(len(kept))
        forms = sorted(f"{form}\t{new[old]}" for form, old in self._forms.items() if old in new)
        return Vocabulary(self._language, self._stop_words, [names[old] for old in kept], forms), numbers

    def _number(self, form: str) -> int | None:
        if form not in self._forms:
            word = lemma(form, self._language, self._stop_words)
            self._forms[form] = self._words.setdefault(word, len(self._words)) if word else None
        return self._forms[form]


def _within_limits(spread: np.ndarray, articles: int, settings: TopicSettings) -> np.ndarray:
    fewest = min(max(articles // 1000, 2), 20) if settings.min_articles == "auto" else settings.min_articles
    most = int(settings.max_share * articles)
    allowed = np.flatnonzero((spread >= fewest) & (spread <= most))
    if len(allowed) < 2:
        raise InputError(
            f"Too few words for a topic model: {len(allowed)} of {len(spread):,} are in at least {fewest} and at most "
            f"{most} of the {articles:,} articles. Add articles, lower topics.min_articles or raise topics.max_share."
        )
    return allowed

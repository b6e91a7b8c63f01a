"""One pass over a corpus: its vocabulary, and every article's counts of those words."""

from array import array
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from ttn_fast.errors import InputError
from ttn_fast.progress import Progress
from ttn_fast.topics.settings import TopicSettings
from ttn_fast.topics.vocabulary import Vocabulary
from ttn_fast.topics.words import count_forms, lemma, stop_words


def count_corpus(texts: Iterable[str], articles: int, settings: TopicSettings) -> tuple[Vocabulary, sparse.csr_array]:
    stopped = stop_words(settings.language)
    forms, by_form = _count_forms(texts, articles)
    lemmas = [lemma(form, settings.language, stopped) for form in forms]  # once for each distinct form
    words = sorted(set(filter(None, lemmas)))
    by_word = by_form @ _merging(lemmas, words)

    kept = _within_limits(np.bincount(by_word.indices, minlength=len(words)), articles, settings)
    numbers = {words[old]: new for new, old in enumerate(kept)}
    known_forms = {form: numbers[word] for form, word in zip(forms, lemmas, strict=True) if word in numbers}
    return Vocabulary(settings.language, stopped, list(numbers), known_forms), by_word[:, kept].sorted_indices()


def _count_forms(texts: Iterable[str], articles: int) -> tuple[list[str], sparse.csr_array]:
    numbers: dict[str, int] = defaultdict(lambda: len(numbers))
    starts, columns, counts = array("q", [0]), array("i"), array("f")
    with Progress("words", articles) as progress:
        for text in texts:
            forms = count_forms(text)
            columns.extend(map(numbers.__getitem__, forms))
            counts.extend(forms.values())
            starts.append(len(columns))
            progress.advance()
    return list(numbers), sparse.csr_array((counts, columns, starts), shape=(articles, len(numbers)))


def _merging(lemmas: list[str | None], words: list[str]) -> sparse.csr_array:
    """The matrix that adds each form's column to its word's."""
    numbers = {word: number for number, word in enumerate(words)}
    pairs = np.array([(form, numbers[word]) for form, word in enumerate(lemmas) if word], np.int32).reshape(-1, 2)
    return sparse.csr_array((np.ones(len(pairs), np.float32), tuple(pairs.T)), shape=(len(lemmas), len(words)))


def _within_limits(spread: np.ndarray, articles: int, settings: TopicSettings) -> np.ndarray:
    fewest = min(max(articles // 1000, 2), 20) if settings.min_articles == "auto" else settings.min_articles
    most = int(settings.max_share * articles)
    allowed = np.flatnonzero((spread >= fewest) & (spread <= most))
    if len(allowed) < 2:
        raise InputError(
            f"Too few words for a topic model: {len(allowed)} of {len(spread):,} are in at least {fewest} and at most "
            f"{most} of the {articles:,} articles. Add articles, lower topics.min_articles or raise topics.max_share."
        )
    return np.sort(allowed[np.argsort(-spread[allowed], kind="stable")[: settings.max_words]])

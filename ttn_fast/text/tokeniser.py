"""Tokenising many texts on every core, and choosing a corpus's vocabulary in the same pass.

The result is that of `split_forms`. Arrow splits a batch at ASCII separators and finds its distinct pieces, without
the GIL, and only those pieces reach Python.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ttn_fast.config.settings import TopicSettings
from ttn_fast.errors import InputError
from ttn_fast.text.tokens import Spill, Tokens, spilled
from ttn_fast.text.words import Vocabulary, lemma, split_forms, stop_words
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import map_ahead, thread_count

_BATCH_CHARACTERS, _BATCH_TEXTS = 2**22, 4096
_PIECES_REMEMBERED, _LONGEST_REMEMBERED = 2**20, 32  # in Chinese, a piece can be a paragraph
_FOLDED = bytes(byte if byte > 127 or chr(byte).isalpha() else ord(" ") for byte in range(256)).lower()


class _Cut(NamedTuple):
    starts: np.ndarray  # each text's first place in `pieces`
    pieces: pa.Array  # places in `distinct`
    distinct: pa.Array  # as text, and once numbered as the bytes of int32 words


class Tokeniser:
    """`number` gives a form's word, or None to leave it out. It runs on the calling thread."""

    def __init__(self, number: Callable[[str], int | None]) -> None:
        self._numbers = _Pieces(number).__getitem__

    def batches(self, texts: Iterable[str]) -> Iterator[Tokens]:
        """A pipeline: other threads split later batches and expand earlier ones, while Python looks up words."""
        cut = map_ahead(_cut, _batched(texts), ahead=thread_count())
        return map_ahead(_expanded, map(self._numbered, cut), ahead=thread_count())

    def _numbered(self, batch: _Cut) -> _Cut:
        words = list(map(self._numbers, batch.distinct.to_pylist()))
        return batch._replace(distinct=pa.array(words, pa.large_binary()))


def _cut(texts: list[str]) -> _Cut:
    folded = pa.array([text.encode().translate(_FOLDED) for text in texts], pa.large_binary())
    pieces = pc.ascii_split_whitespace(folded.view(pa.large_string()))
    encoded = pieces.values.dictionary_encode()
    return _Cut(pieces.offsets.to_numpy(), encoded.indices, encoded.dictionary)


def _expanded(batch: _Cut) -> Tokens:
    _, ends, words = batch.distinct.take(batch.pieces).buffers()
    starts = np.frombuffer(ends, np.int64)[batch.starts] // 4
    return Tokens(starts, np.frombuffer(words, np.int32, starts[-1]).copy())


class _Pieces(dict[str, bytes]):
    """Each piece's words, as int32. It remembers the first pieces that it meets, which include the common ones."""

    def __init__(self, number: Callable[[str], int | None]) -> None:
        self._number = number

    def __missing__(self, piece: str) -> bytes:
        words = array("i", [word for word in map(self._number, split_forms(piece)) if word is not None]).tobytes()
        if len(self) < _PIECES_REMEMBERED and len(piece) <= _LONGEST_REMEMBERED:
            self[piece] = words
        return words


def _batched(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_TEXTS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


@contextmanager
def count_corpus(
    texts: Iterable[str], articles: int, settings: TopicSettings, scratch: Path | None = None
) -> Iterator[tuple[Vocabulary, Spill]]:
    """One pass over a corpus: its vocabulary, and every article's words on disk."""
    with ExitStack() as files:
        counter = _WordCounter(settings.language)
        with spilled(counter.read(texts, articles), scratch) as every_word:
            vocabulary, numbers = counter.choose(articles, settings)
            kept = files.enter_context(spilled((batch.renumbered(numbers) for batch in every_word.batches()), scratch))
        del counter  # it is large, as it holds every word that occurs only once
        yield vocabulary, kept


class _WordCounter:
    """Numbers every word of the corpus, and counts the articles that have it."""

    def __init__(self, language: str) -> None:
        self._language, self._stop_words = language, stop_words(language)
        self._forms: dict[str, int | None] = {}
        self._words: dict[str, int] = {}
        self._document_frequency = np.zeros(0, np.int32)

    def read(self, texts: Iterable[str], articles: int) -> Iterator[Tokens]:
        with Progress("words", articles) as progress:
            for batch in Tokeniser(self._number).batches(texts):
                if (needed := len(self._words)) > len(self._document_frequency):
                    self._document_frequency = np.pad(self._document_frequency, (0, needed))
                np.add.at(self._document_frequency, batch.counted().words, np.int32(1))
                progress.advance(len(batch.lengths))
                yield batch

    def choose(self, articles: int, settings: TopicSettings) -> tuple[Vocabulary, np.ndarray]:
        """The vocabulary, and each word's number in it or -1."""
        names, frequency = list(self._words), self._document_frequency[: len(self._words)]
        allowed = sorted(_within_limits(frequency, articles, settings).tolist(), key=names.__getitem__)
        kept = np.take(allowed, np.sort(np.argsort(-frequency[allowed], kind="stable")[: settings.max_words])).tolist()
        new, numbers = {old: new for new, old in enumerate(kept)}, np.full(len(names), -1, np.int32)
        numbers[kept] = range(len(kept))
        forms = sorted(f"{form}\t{new[old]}" for form, old in self._forms.items() if old in new)
        return Vocabulary(self._language, self._stop_words, [names[old] for old in kept], forms), numbers

    def _number(self, form: str) -> int | None:
        if form not in self._forms:
            word = lemma(form, self._language, self._stop_words)
            self._forms[form] = self._words.setdefault(word, len(self._words)) if word else None
        return self._forms[form]


def _within_limits(frequency: np.ndarray, articles: int, settings: TopicSettings) -> np.ndarray:
    fewest = min(max(articles // 1000, 2), 20) if settings.min_articles == "auto" else settings.min_articles
    most = int(settings.max_share * articles)
    allowed = np.flatnonzero((frequency >= fewest) & (frequency <= most))
    if len(allowed) < 2:
        raise InputError(
            f"Too few words for a topic model: {len(allowed)} of {len(frequency):,} are in at least {fewest} "
            f"and at most {most} of the {articles:,} articles. "
            "Add articles, lower topics.min_articles or raise topics.max_share."
        )
    return allowed

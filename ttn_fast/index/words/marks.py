"""Where a query's words stand in a text. The text goes through the analyzers that indexed it, so "dogs" marks "dog"."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ttn_fast.index.words.keywords import Terms
from ttn_fast.index.words.terms import KINDS, analyzers, prepared
from ttn_fast.text.words import HAN, HIRAGANA, KATAKANA

Marked = list[str]  # a text cut into pieces, of which the second, fourth and so on are matches

_SEARCHED_FOR_A_PASSAGE = 200_000  # characters
_CACHED_PIECES = 2**16
_PIECE = re.compile(r"\S+")
_SENTENCE_END = re.compile(r"[.!?]\s+|[。！？\n]\s*")


class _Match(NamedTuple):
    start: int
    stop: int
    word: str  # of the query


class Marker:
    """Marks one query's words, each of which comes with its terms. Without any, it only shortens texts."""

    def __init__(self, words: Mapping[str, Terms], language: str) -> None:
        self._word_of = {term: word for word, terms in reversed(list(words.items())) for term in terms}
        self._language = language

    def words_in(self, text: str) -> set[str]:
        return {match.word for match in self._matches(text)}

    def marked(self, text: str) -> Marked:
        edges = [0]
        for start, stop, _ in self._matches(text):
            if len(edges) > 1 and start <= edges[-1]:
                edges[-1] = stop
            else:
                edges += [start, stop]
        return [text[start:stop] for start, stop in itertools.pairwise([*edges, len(text)])]

    def best_line(self, text: str) -> str:
        """The first of those with the most of the query's words."""
        return max(text.split("\n"), key=lambda line: len(self.words_in(line)))

    def passage(self, text: str, length: int) -> Marked:
        """About `length` characters on one line, from the first place with the most of the query's words."""
        lead = length // 3  # before the first match
        first = self._densest(text[:_SEARCHED_FOR_A_PASSAGE], length - lead) if len(text) > length else 0
        start, before = max(min(first - lead, len(text) - length), 0), ""
        if start and (end := _SENTENCE_END.search(text, start, first)):
            start = end.end()
        elif start:
            start, before = text.find(" ", start, first) + 1 or start, "…"
        stop, after = start + length, ""
        if stop < len(text):
            stop, after = space if (space := text.rfind(" ", stop - lead, stop)) > first else stop, "…"
        return self.marked(f"{before}{' '.join(text[start:stop].split())}{after}")

    def _densest(self, text: str, length: int) -> int:
        matches, seen, best, most, ahead = list(self._matches(text)), Counter[str](), 0, 0, 0
        for match in matches:
            while ahead < len(matches) and matches[ahead].start < match.start + length:
                seen[matches[ahead].word] += 1
                ahead += 1
            if len(seen) > most:
                best, most = match.start, len(seen)
            seen -= Counter([match.word])
        return best

    def _matches(self, text: str) -> Iterator[_Match]:
        """Between two spaces, the whole piece decides whether there is a match, so that none is found in a URL."""
        for piece in _PIECE.finditer(text) if self._word_of else ():
            if words := self._words_of(piece[0]):
                parts = _word_pattern().finditer(text, *piece.span())
                found = [_Match(*part.span(), word) for part in parts for word in self._words_of(part[0])]
                yield from found or (_Match(*piece.span(), word) for word in words)

    def _words_of(self, piece: str) -> set[str]:
        return {self._word_of[term] for term in _terms(piece, self._language) if term in self._word_of}


@functools.lru_cache(_CACHED_PIECES)
def _terms(piece: str, language: str) -> tuple[tuple[str, str], ...]:
    return tuple((kind, term) for kind in KINDS for term in analyzers(language)[kind].analyze(prepared(piece)))


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    """A word with its accents and invisible marks, or one character of a script that has no spaces."""
    inside = "".join(char for char in map(chr, range(0xAD, 0xFE30)) if unicodedata.category(char) in ("Mn", "Mc", "Cf"))
    unspaced = HAN + HIRAGANA + KATAKANA
    return re.compile(rf"[{unspaced}]|(?:[^\W_{unspaced}]|[{inside}])+")

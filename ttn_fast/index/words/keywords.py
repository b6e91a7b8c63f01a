"""Scoring an index's images and articles by a query's words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ttn_fast.index.words.store import Documents
from ttn_fast.index.words.terms import analyzers, query_words
from ttn_fast.storage.artefact import Artefact

ARTICLE_OF_IMAGE = "words-images.npy"  # for each row of images, its row of articles or -1

# Each field's weight, tuned as docs/results.md describes.
FIELDS = {"images": {"caption": 1.0, "title": 0.5}, "articles": {"title": 0.1, "text": 0.5}}
_STEM_OF_A_NAME = 0.2  # "Vikings" still finds "Viking", and "Mars" finds "mar" last
_CAPITALS_FOR_A_NAME = 10  # for each time that it is written in lower case
_CAPTIONS_FOR_AN_ARTICLE = 0.3
_SPELLINGS = 20_000

Terms = dict[tuple[str, str], float]  # a weight for each kind of field and term


class Query(NamedTuple):
    terms: Terms
    unknown: list[str]  # the words that no caption, title or article has


class Matches(NamedTuple):
    terms: Terms
    depth: int
    captions: dict[int, float]  # BM25 by row
    articles: dict[int, float]


class Keywords:
    """The words of one INDEX. Threads may share it."""

    def __init__(self, index: Artefact) -> None:
        self.language: str = index.summary["words"]
        self._documents = {name: Documents(index, f"words-{name}") for name in FIELDS}
        self._index, self._mapped = index, np.load(index.file(ARTICLE_OF_IMAGE), mmap_mode="r")

    def parse(self, text: str) -> Query:
        terms: Terms = {}
        unknown = []
        for word, own in self.terms_by_word(text).items():
            terms |= {term: max(weight, terms.get(term, 0)) for term, weight in own.items()}
            unknown += [word.lower()] * (not own)
        return Query(terms, list(dict.fromkeys(unknown)))

    def terms_by_word(self, text: str) -> dict[str, Terms]:
        """A word that nothing here has gets none."""
        words: dict[str, Terms] = {}
        for word, folded in query_words(text, self.language).items():
            stem = next(iter(analyzers(self.language)["stems"].analyze(word)), "")
            forms = folded.lower(), folded.capitalize(), folded.upper(), folded
            counts, stemmed = {form: self._frequency("written", form) for form in forms}, self._frequency("stems", stem)
            usual = max(counts, key=counts.__getitem__)  # alone, as BM25 would favour a rarer spelling
            is_name = sum(counts.values()) > (_CAPITALS_FOR_A_NAME + 1) * counts[folded.lower()]
            if is_name or counts[usual] > stemmed:  # or else its accents have changed its stem
                words[word] = {("written", usual): 1 - _STEM_OF_A_NAME, ("stems", stem): _STEM_OF_A_NAME}
            else:
                words[word] = {("stems", stem): 1} if stemmed else {}
        return words

    def articles_with(self, terms: Terms, among: Sequence[int]) -> set[int]:
        """Those of these articles whose title or text has one of the terms."""
        return set(self._search("articles", terms, len(among), np.array(among)))

    def best(self, terms: Terms, depth: int, find: str, among: np.ndarray | None) -> Matches:
        """The best `depth` captions, and as many articles, of those that belong with the rows `among`."""
        images = articles = among
        if among is not None and find == "images":
            articles = np.setdiff1d(self.article_of_image[among], [-1])
        elif among is not None:
            images = np.flatnonzero(np.isin(self.article_of_image, among))
        captions = self._search("images", terms, depth, images)
        return Matches(terms, depth, captions, self._search("articles", terms, depth, articles))

    def scores(
        self, matches: Matches, find: str, also: np.ndarray, among: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their BM25: those that the `matches` lead to, and the rows `also`."""
        if find == "images":
            rows = np.unique(np.concatenate([also, _rows(matches.captions), *map(self.images_of, matches.articles)]))
            rows = rows if among is None else rows[np.isin(rows, among)]  # an article may have pictures elsewhere too
            of_articles = self._at("articles", self.article_of_image[rows], matches)
            return rows, self._at("images", rows, matches) + of_articles
        illustrated: dict[int, float] = defaultdict(float)
        for image, score in matches.captions.items():
            if (article := self.article_of_image.item(image)) >= 0:
                illustrated[article] = max(illustrated[article], _CAPTIONS_FOR_AN_ARTICLE * score)
        rows = np.unique(np.concatenate([also, _rows(matches.articles), _rows(illustrated)]))
        return rows, self._at("articles", rows, matches) + [illustrated[row] for row in rows.tolist()]

    @cached_property
    def article_of_image(self) -> np.ndarray:
        self._index.check_content(ARTICLE_OF_IMAGE, memoryview(self._mapped.base))
        return np.asarray(self._mapped)

    def images_of(self, article: int) -> np.ndarray:
        order, starts = self._by_article
        return order[starts[article] : starts[article + 1]]

    def spellings(self, word: str) -> list[str]:
        """The commonest words with the same first letter, in lower case, the commonest first."""
        counts: dict[str, int] = defaultdict(int)
        for documents, field in self._fields("written"):
            for letter in {word[0].lower(), word[0].upper()}:
                for spelling, count in documents.commonest(field, letter, _SPELLINGS):
                    counts[spelling.lower()] += count
        return sorted(counts, key=lambda spelling: (-counts[spelling], spelling))

    def _frequency(self, kind: str, term: str) -> int:
        return sum(documents.frequency(field, term) for documents, field in self._fields(kind))

    def _fields(self, kind: str) -> Iterator[tuple[Documents, str]]:
        return ((self._documents[name], f"{field}_{kind}") for name in FIELDS for field in FIELDS[name])

    def _search(self, name: str, terms: Terms, count: int, among: np.ndarray | None) -> dict[int, float]:
        if among is not None and not len(among):
            return {}
        fields = FIELDS[name]
        weighted = {
            (f"{field}_{kind}", term): fields[field] * terms[kind, term] for kind, term in terms for field in fields
        }
        return self._documents[name].search(weighted, count, () if among is None else among.tolist())

    def _at(self, name: str, numbers: np.ndarray, matches: Matches) -> np.ndarray:
        """The scores of these documents. If the best fall short of the depth, no other matches."""
        wanted, best = numbers.tolist(), matches.captions if name == "images" else matches.articles
        if len(best) == matches.depth and (others := sorted(set(wanted) - best.keys() - {-1})):
            best = best | self._search(name, matches.terms, len(others), np.array(others))
        return np.array([best.get(number, 0) for number in wanted], np.float64)

    @cached_property
    def _by_article(self) -> tuple[np.ndarray, np.ndarray]:
        """The images in their articles' order, and where each article's start. Those of none come first."""
        starts = np.bincount(self.article_of_image + 1, minlength=self._index.summary["articles"] + 1).cumsum()
        return np.argsort(self.article_of_image, kind="stable"), starts


def _rows(scores: dict[int, float]) -> np.ndarray:
    return np.fromiter(scores, np.int64, len(scores))

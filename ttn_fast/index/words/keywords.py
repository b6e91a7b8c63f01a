"""Scoring an index's images and articles by a query's words."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ttn_fast.index.words.store import Documents
from ttn_fast.index.words.terms import analyzers, query_words
from ttn_fast.storage.artefact import Artefact

ARTICLE_OF_IMAGE = "words-images.npy"  # for each row of images, its article's number or -1
ROW_OF_ARTICLE = "words-articles.npy"  # for each article's number, its row or -1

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
    best: dict[str, dict[int, float]]  # for images and for articles, the BM25 by number


class Keywords:
    """The words of one INDEX. Threads may share it."""

    def __init__(self, index: Artefact) -> None:
        self.language: str = index.summary["words"]
        self._documents = {name: Documents(index, f"words-{name}") for name in FIELDS}
        self._index = index
        self._maps = {name: np.load(index.file(name), mmap_mode="r") for name in (ARTICLE_OF_IMAGE, ROW_OF_ARTICLE)}

    def parse(self, text: str) -> Query:
        terms: Terms = {}
        unknown = []
        for word in query_words(text, self.language):
            stems = analyzers(self.language)["stems"].analyze(word)
            if not stems or not self._frequency("stems", stems[0]):
                unknown.append(word.lower())
            elif name := self._as_a_name(word):
                terms["written", name] = 1 - _STEM_OF_A_NAME
                terms.setdefault(("stems", stems[0]), _STEM_OF_A_NAME)
            else:
                terms["stems", stems[0]] = 1
        return Query(terms, list(dict.fromkeys(unknown)))

    def best(self, terms: Terms, depth: int) -> Matches:
        """The best `depth` captions, and as many articles."""
        return Matches(terms, depth, {name: self._search(name, terms, depth) for name in FIELDS})

    def scores(self, matches: Matches, find: str, also: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their BM25: those that the `matches` lead to, and the rows `also`."""
        (captions, articles), (article_of_image, row_of_article) = matches.best.values(), self._links
        if find == "images":
            rows = np.unique(np.concatenate([also, _numbers(captions), *map(self._images_of, articles)]))
            return rows, self._at("images", rows, matches) + self._at("articles", article_of_image[rows], matches)
        illustrated: dict[int, float] = defaultdict(float)
        for image, score in captions.items():
            article = article_of_image.item(image)
            illustrated[article] = max(illustrated[article], _CAPTIONS_FOR_AN_ARTICLE * score)
        numbers = np.unique(np.concatenate([self._article_of_row[also], _numbers(articles), _numbers(illustrated)]))
        numbers = numbers[(numbers >= 0) & (row_of_article[numbers] >= 0)]
        own = self._at("articles", numbers, matches)
        return row_of_article[numbers], own + [illustrated[number] for number in numbers.tolist()]

    def article_row(self, image: int) -> int | None:
        """None for a picture with no article, or with one that the table of articles leaves out."""
        article_of_image, row_of_article = self._links
        article = article_of_image.item(image)
        return row if article >= 0 and (row := row_of_article.item(article)) >= 0 else None

    def spellings(self, word: str) -> list[str]:
        """The commonest words with the same first letter, in lower case, the commonest first."""
        counts: dict[str, int] = defaultdict(int)
        for documents, field in self._fields("written"):
            for letter in {word[0].lower(), word[0].upper()}:
                for spelling, count in documents.commonest(field, letter, _SPELLINGS):
                    counts[spelling.lower()] += count
        return sorted(counts, key=lambda spelling: (-counts[spelling], spelling))

    def _as_a_name(self, word: str) -> str | None:
        """Its usual spelling, if the collection nearly always capitalises it. BM25 would favour a rarer one."""
        counts = {
            form: self._frequency("written", form) for form in (word.lower(), word.capitalize(), word.upper(), word)
        }
        is_name = sum(counts.values()) > (_CAPITALS_FOR_A_NAME + 1) * counts[word.lower()]
        return max(counts, key=counts.__getitem__) if is_name else None

    def _frequency(self, kind: str, term: str) -> int:
        return sum(documents.frequency(field, term) for documents, field in self._fields(kind))

    def _fields(self, kind: str) -> Iterator[tuple[Documents, str]]:
        return ((self._documents[name], f"{field}_{kind}") for name in FIELDS for field in FIELDS[name])

    def _search(self, name: str, terms: Terms, count: int, among: list[int] | None = None) -> dict[int, float]:
        fields = FIELDS[name]
        weighted = {
            (f"{field}_{kind}", term): fields[field] * terms[kind, term] for kind, term in terms for field in fields
        }
        return self._documents[name].search(weighted, count, among or ())

    def _at(self, name: str, numbers: np.ndarray, matches: Matches) -> np.ndarray:
        """The scores of these documents. If the best fall short of the depth, no other matches."""
        wanted, best = numbers.tolist(), matches.best[name]
        if len(best) == matches.depth and (others := sorted(set(wanted) - best.keys() - {-1})):
            best = best | self._search(name, matches.terms, len(others), others)
        return np.array([best.get(number, 0) for number in wanted], np.float64)

    def _images_of(self, article: int) -> np.ndarray:
        order, starts = self._by_article
        return order[starts[article] : starts[article + 1]]

    @cached_property
    def _links(self) -> tuple[np.ndarray, np.ndarray]:
        for name, array in self._maps.items():
            self._index.check_content(name, memoryview(array.base))
        return np.asarray(self._maps[ARTICLE_OF_IMAGE]), np.asarray(self._maps[ROW_OF_ARTICLE])

    @cached_property
    def _by_article(self) -> tuple[np.ndarray, np.ndarray]:
        article_of_image, row_of_article = self._links
        ends = np.bincount(article_of_image + 1, minlength=len(row_of_article) + 1).cumsum()
        return np.argsort(article_of_image, kind="stable"), ends

    @cached_property
    def _article_of_row(self) -> np.ndarray:
        return np.flatnonzero(self._links[1] >= 0)


def _numbers(scores: dict[int, float]) -> np.ndarray:
    return np.fromiter(scores, np.int64, len(scores))

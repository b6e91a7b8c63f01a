"""Which of a user's vectors belongs to each article, or each image: by a column that names them, or by position."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from ttn_fast.corpus.store import ARTICLES, IMAGES, Corpus
from ttn_fast.errors import InputError
from ttn_fast.storage.tables import read_rows
from ttn_fast.text.vector_files import ROW, Vectors

BY_POSITION = "none"  # as a key
_NO_KEY = 0  # in the place of an empty cell's hash
_SAME_COLUMNS = {"article": ("text", "url"), "image": ("path", "image_url")}  # any other is compared with `name`
_ROUNDING = 0.01  # of a vector's length. An encoder rounds one text differently in another batch


class Match(NamedTuple):
    key: str | None
    rows: np.ndarray  # for each article or image, its row of the vectors, or -1


class _Keys(NamedTuple):
    """Hashes of a column of the vectors, and of the corpus's column that it is compared with."""

    column: str
    given: np.ndarray
    wanted: np.ndarray

    @property
    def is_found(self) -> np.ndarray:
        return np.isin(self.wanted, self.given) & (self.wanted != _NO_KEY)

    @property
    def is_shared(self) -> np.ndarray:
        """Whether several have that key. Articles with one text may well have one vector."""
        _, places, counts = np.unique(self.wanted, return_inverse=True, return_counts=True)
        return (counts[places] > 1) & (self.column.lower() != "text")

    def merit(self) -> tuple[int, int]:
        return int(self.is_found.sum()), -int((self.is_found & self.is_shared).sum())


class Matcher:
    """`per` is "article" or "image"."""

    def __init__(self, vectors: Vectors, corpus: Corpus, per: str) -> None:
        self._vectors, self._corpus, self._per = vectors, corpus, per
        self._table = corpus.artefact.file(ARTICLES if per == "article" else IMAGES)
        self._count = corpus.article_count if per == "article" else len(corpus)

    def match(self, key: str | None) -> Match:
        """Without a `key`, the column that tells most of them apart is taken."""
        vectors = self._vectors
        if key == BY_POSITION:
            return self._by_position()
        if key and key not in vectors.labels:
            columns = f"Choose from {', '.join(vectors.labels)}" if vectors.labels else "Leave it out"
            raise InputError(
                f"{vectors.name} has no column of text or whole numbers named {key!r} for --key. {columns}."
            )
        if key == ROW:
            return self._by_row()
        keys = max(map(self._keys, [key] if key else vectors.identifiers), key=_Keys.merit, default=None)
        found, shared = keys.merit() if keys else (0, 0)
        is_enough = found > (0 if key else self._count // 2)  # a few may match by accident
        if keys and is_enough and (not shared or np.array_equal(keys.given, keys.wanted)):
            return self._by_keys(keys)
        if not key and ROW in vectors.labels:
            return self._by_row()
        if keys:
            raise self._shared_name(keys) if is_enough else self._too_few(keys)
        if vectors.is_reordered:
            raise InputError(
                f"{vectors.name} has no column that names the {self._per}s, and its pandas index shows that its rows "
                f"were reordered. Add a column `name`; or, if they are in the order of {self._table}, --key none."
            )
        return self._by_position()

    def name(self, number: int) -> str:
        """An article or image, for messages."""
        return f"the {self._per} {_quoted(self._column('name'), number)}"

    def _by_position(self) -> Match:
        (count, width), corpus = self._vectors.rows.shape, self._corpus
        if count != self._count:
            guesses = {
                len(corpus): "For a vector for each image, add --per image. ",
                corpus.article_count: "For a vector for each article, leave out --per. ",
            }
            guess = "It may be transposed. " if width == self._count else guesses.get(count, "")
            raise InputError(
                f"{self._vectors.name} has {count:,} rows, and the corpus has {self._count:,} {self._per}s. {guess}"
                f"Give one for each row of {self._table}, in that order: ingest joins and drops rows of a source."
            )
        return Match(None, np.arange(count))

    def _by_row(self) -> Match:
        numbers = list(self._vectors.labels[ROW]())
        for place, number in enumerate(numbers):
            if not (isinstance(number, int) and 0 <= number < self._count):
                raise InputError(
                    f"{self._vectors.name}: row {place:,} has {number!r:.80} in its column `{ROW}`, which must number "
                    f"the rows of {self._table}, from 0 to {self._count - 1:,}."
                )
        return self._by_keys(_Keys(ROW, np.array(numbers) + 1, np.arange(self._count) + 1))

    def _by_keys(self, keys: _Keys) -> Match:
        if np.array_equal(keys.given, keys.wanted):
            return Match(keys.column, np.arange(self._count))
        distinct, firsts, places = np.unique(keys.given, return_index=True, return_inverse=True)
        is_repeat = (firsts[places] != np.arange(len(places))) & np.isin(keys.given, keys.wanted[keys.is_found])
        for row in np.flatnonzero(is_repeat):
            one, other = self._vectors.rows[[first := firsts[places[row]], row]].astype(np.float64)
            if not np.linalg.norm(one - other) <= _ROUNDING * np.linalg.norm(one):
                raise InputError(
                    f"{self._vectors.name}: rows {first:,} and {row:,} have different vectors for the {keys.column} "
                    f"{_quoted(self._vectors.labels[keys.column](), row)}. Keep one, or take their mean."
                )
        nearest = np.searchsorted(distinct, keys.wanted).clip(max=len(distinct) - 1)
        return Match(keys.column, np.where(keys.is_found, firsts[nearest], -1))

    def _keys(self, column: str) -> _Keys:
        return _Keys(column, _hashes(self._vectors.labels[column]()), _hashes(self._column(column)))

    def _column(self, given: str) -> Iterator[str]:
        """The corpus's counterpart of a column of the vectors."""
        own = given.lower() if given.lower() in _SAME_COLUMNS[self._per] else "name"
        return (row[own] for row in read_rows(self._table, [own]))

    def _too_few(self, keys: _Keys) -> InputError:
        found, column = int(keys.is_found.sum()), keys.column
        given, wanted = (
            _quoted(self._vectors.labels[column](), 0),
            _quoted(self._column(column), keys.is_found.argmin()),
        )
        return InputError(
            f"{self._vectors.name} names {found:,} of the {self._count:,} {self._per}s: its column {column!r} has "
            f"values such as {given}, and {self._table} such as {wanted}. "
            + (f"To train on those alone, add --key {column}. " if found else "Name them as that table does. ")
            + "If the rows are in that table's order, add --key none."
        )

    def _shared_name(self, keys: _Keys) -> InputError:
        name = _quoted(self._column(keys.column), (keys.is_found & keys.is_shared).argmax())
        return InputError(
            f"Several {self._per}s are called {name}, so the column {keys.column!r} of {self._vectors.name} cannot say "
            f"whose a vector is. Keep the order of {self._table}, or add a column `{ROW}` with its row numbers."
        )


def _hashes(cells: Iterable[object]) -> np.ndarray:
    """A number counts as its digits, as in ingest. Outer spaces and the encoding of accents don't count."""
    texts = ("" if cell is None else unicodedata.normalize("NFC", str(cell).strip()) for cell in cells)
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) if text else _NO_KEY for text in texts), np.uint64)


def _quoted(cells: Iterable[object], number: int | np.integer) -> str:
    return repr(str(next(itertools.islice(cells, int(number), None)))[:80])

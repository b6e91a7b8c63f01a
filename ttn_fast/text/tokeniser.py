"""Many texts → word numbers, on every core, with the result of `split_forms`.

Arrow cuts a batch at ASCII separators and finds its distinct pieces, without the GIL. Only those reach Python.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ttn_fast.text.tokens import Tokens
from ttn_fast.text.words import split_forms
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
        """A pipeline: other threads cut the next batches and spell out the earlier ones, while Python numbers."""
        cut = map_ahead(_cut, _batched(texts), ahead=thread_count())
        return map_ahead(_spelt_out, map(self._numbered, cut), ahead=thread_count())

    def _numbered(self, batch: _Cut) -> _Cut:
        words = list(map(self._numbers, batch.distinct.to_pylist()))
        return batch._replace(distinct=pa.array(words, pa.large_binary()))


def _cut(texts: list[str]) -> _Cut:
    folded = pa.array([text.encode().translate(_FOLDED) for text in texts], pa.large_binary())
    pieces = pc.ascii_split_whitespace(folded.view(pa.large_string()))
    encoded = pieces.values.dictionary_encode()
    return _Cut(pieces.offsets.to_numpy(), encoded.indices, encoded.dictionary)


def _spelt_out(batch: _Cut) -> Tokens:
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

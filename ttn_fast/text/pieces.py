"""Cutting a batch of texts into pieces at ASCII separators, without the GIL. Most pieces are one word."""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ttn_fast.kernels.simd import kernel

_LOWER, _CAPITAL = 1, 2  # bits, for the letters that a piece has
_SEPARATOR, _FULL_STOP = 4, 8
_TO_LOWER = np.frombuffer(bytes(range(256)).lower(), np.uint8)


class Cut(NamedTuple):
    starts: np.ndarray  # each text's first place in `pieces`
    pieces: pa.Array  # places in `distinct`
    distinct: pa.Array  # as text with its ASCII in lower case, and once numbered as the bytes of int32 words
    cases: np.ndarray  # [distinct, 2]: how often each is in lower case, and how often capitalised within a sentence


def cut(texts: list[str]) -> Cut:
    encoded = [text.encode() for text in texts]
    text_ends = np.cumsum([len(text) for text in encoded])
    starts, ends, letters, cases = _split(np.frombuffer(b"".join(encoded), np.uint8), text_ends, _kinds(), _TO_LOWER)
    pieces = pa.LargeStringArray.from_buffers(len(cases), pa.py_buffer(ends), pa.py_buffer(letters)).dictionary_encode()
    counts = _count_cases(pieces.indices.to_numpy(), cases, len(pieces.dictionary))
    return Cut(starts, pieces.indices, pieces.dictionary, counts[:, _LOWER:])


@functools.cache
def _kinds() -> np.ndarray:
    """Of each character of up to two bytes in UTF-8, which covers the Latin, Greek, Cyrillic and Armenian letters."""

    def kind(char: str) -> int:
        if char.isascii() and not char.isalpha():
            return _SEPARATOR | _FULL_STOP * (char in ".!?:\n")
        return _LOWER * char.islower() | _CAPITAL * char.isupper()

    return np.array([kind(chr(code)) for code in range(0x800)], np.uint8)


@kernel
def _split(
    utf8: np.ndarray, text_ends: np.ndarray, kinds: np.ndarray, to_lower: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each text's first piece, the pieces as Arrow's offsets and bytes, and each one's case.

    A capital counts only after a lower-case word of its sentence: so not at the start, nor in a Title Like This.
    """
    most = len(utf8) // 2 + len(text_ends)
    starts, ends = np.zeros(len(text_ends) + 1, np.int64), np.empty(most + 1, np.int64)
    letters, cases = np.empty(len(utf8), np.uint8), np.empty(most, np.uint8)
    ends[0] = at = length = count = 0
    for text, end in enumerate(text_ends):
        within_sentence = False
        while at < end:
            first, case = at, 0
            while at < end:
                byte = utf8[at]
                if byte < 0x80:
                    if kinds[byte] & _SEPARATOR:
                        break
                    case |= kinds[byte]
                elif 0xC0 <= byte < 0xE0:
                    case |= kinds[(byte & 0x1F) << 6 | utf8[at + 1] & 0x3F]
                letters[length] = to_lower[byte]
                at, length = at + 1, length + 1
            if at > first:
                cases[count] = _CAPITAL * within_sentence if case & _CAPITAL else case
                within_sentence |= case == _LOWER and at > first + 1  # the "a" of "(a) Dogs" starts none
                count += 1
                ends[count] = length
            if at < end:
                within_sentence &= not kinds[utf8[at]] & _FULL_STOP
                at += 1
        starts[text + 1] = count
    return starts, ends[: count + 1], letters[:length], cases[:count]


@kernel
def _count_cases(pieces: np.ndarray, cases: np.ndarray, distinct: int) -> np.ndarray:
    counts = np.zeros((distinct, _CAPITAL + 1), np.int32)
    for place, piece in enumerate(pieces):
        counts[piece, cases[place]] += 1
    return counts

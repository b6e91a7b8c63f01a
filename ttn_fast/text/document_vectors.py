"""Doc2Vec's inference (PV-DBOW with negative sampling; Le and Mikolov 2014), in Numba and on every core.

gensim's starts from Python's string hash and draws on the model's generator, so it never answers twice alike. This
starts from zero, and gives every text the same draws.
"""

from functools import partial

import numpy as np

from ttn_fast.kernels.jit import jit
from ttn_fast.text.tokens import Tokens
from ttn_fast.utils.parallel import map_ranges

NEGATIVES = 5
RATE = 0.025

_FEWEST_PASSES, _FEWEST_STEPS = 5, 500  # a short text is read more often
_NOISE_WORDS = 2**20
_TEXTS_PER_PIECE = 32


def infer_documents(tokens: Tokens, outputs_VD: np.ndarray, word_counts: np.ndarray) -> np.ndarray:
    vectors, noise = np.zeros((len(tokens.lengths), outputs_VD.shape[1]), np.float32), _noise(word_counts)
    map_ranges(partial(_infer, tokens, outputs_VD, noise, vectors), len(vectors), _TEXTS_PER_PIECE)
    return vectors


def _noise(word_counts: np.ndarray) -> np.ndarray:
    """Each word, as often as word2vec draws it for a negative."""
    ends = np.cumsum(word_counts**0.75)
    repeats = np.diff(np.round(ends / ends[-1] * _NOISE_WORDS), prepend=0).astype(np.int64)
    return np.repeat(np.arange(len(ends), dtype=np.int32), repeats)


@jit(fastmath={"reassoc", "contract"})
def _infer(texts: Tokens, outputs: np.ndarray, noise: np.ndarray, vectors: np.ndarray, start: int, stop: int) -> None:
    starts, words = texts
    for text in range(start, stop):
        own, vector, draw = words[starts[text] : starts[text + 1]], vectors[text], 1
        steps = len(own) * max(_FEWEST_PASSES, _FEWEST_STEPS // max(len(own), 1))
        for step in range(steps):
            word, rate = own[step % len(own)], RATE * (1 - step / steps)
            for sample in range(1 + NEGATIVES):
                draw = draw * 48271 % 2147483647
                other = noise[draw % _NOISE_WORDS] if sample else word
                if sample and other == word:
                    continue
                score = np.float32(0)
                for d in range(len(vector)):
                    score += vector[d] * outputs[other, d]
                push = np.float32(rate * ((sample == 0) - 1 / (1 + np.exp(-score))))
                for d in range(len(vector)):
                    vector[d] += push * outputs[other, d]

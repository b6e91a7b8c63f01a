"""LDA's variational E-step (Hoffman, Blei and Bach 2010), as gensim computes it, in Numba and on every core.

It starts from equal topics where gensim starts from random ones, so a text always gets the same answer.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from ttn_fast.threads import map_ranges
from ttn_fast.topics.vocabulary import Counts

ITERATIONS = 100
TOLERANCE = 1e-3  # on the mean change of gamma

_TEXTS_PER_PIECE = 128
_NEGLIGIBLE = 1e-15  # smaller factors are zeroed, because their products would be subnormal, and slow

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Posterior(NamedTuple):
    """Word w of text t gives topic k the count `topic_factors[t, k] · word_factors[place of w] · weights[w, k]`."""

    gamma: np.ndarray
    topic_factors: np.ndarray
    word_factors: np.ndarray


def word_weights(expected_log_beta_KV: np.ndarray) -> np.ndarray:
    """exp(E[log β]) as `[words, topics]`. A word's scale cancels, so its largest is made 1, against underflow."""
    weights = np.exp(expected_log_beta_KV - expected_log_beta_KV.max(axis=0)).T
    return np.ascontiguousarray(np.where(weights < _NEGLIGIBLE, 0, weights), np.float32)


def infer(counts: Counts, weights_VK: np.ndarray, alpha: float) -> Posterior:
    shape = len(counts.starts) - 1, weights_VK.shape[1]
    posterior = Posterior(
        np.ones(shape, np.float32), np.ones(shape, np.float32), np.empty(len(counts.words), np.float32)
    )
    rows = counts.starts.astype(np.int64, copy=False), counts.words.astype(np.int32, copy=False), counts.counts
    map_ranges(
        lambda start, stop: _infer(start, stop, *rows, weights_VK, alpha, *posterior), shape[0], _TEXTS_PER_PIECE
    )
    return posterior


@_compiled
def _infer(
    start: int,
    stop: int,
    starts: np.ndarray,
    words: np.ndarray,
    counts: np.ndarray,
    weights: np.ndarray,
    alpha: float,
    gammas: np.ndarray,
    topic_factors: np.ndarray,
    word_factors: np.ndarray,
) -> None:
    topics = weights.shape[1]
    evidence = np.empty(topics, np.float32)
    for text in range(start, stop):
        gamma, factors, settled = gammas[text], topic_factors[text], False
        for iteration in range(ITERATIONS + 1):
            evidence[:] = 0
            for place in range(starts[text], starts[text + 1]):
                word, total = np.uint32(words[place]), np.float32(1e-25)
                for k in range(topics):
                    total += factors[k] * weights[word, k]
                word_factors[place] = share = counts[place] / total
                for k in range(topics):
                    evidence[k] += share * weights[word, k]
            if settled or iteration == ITERATIONS:  # the word factors now belong to the final gamma
                break
            change = 0.0
            for k in range(topics):
                updated = alpha + factors[k] * evidence[k]
                change += abs(updated - gamma[k])
                gamma[k] = updated
            largest = _digamma(gamma.max())  # this scale cancels too
            for k in range(topics):
                factor = math.exp(_digamma(gamma[k]) - largest)
                factors[k] = factor if factor > _NEGLIGIBLE else 0
            settled = change < TOLERANCE * topics


@_compiled
def _digamma(value: float) -> float:
    x, result = np.float64(value), 0.0
    while x < 6:
        result -= 1 / x
        x += 1
    f = 1 / (x * x)
    return result + math.log(x) - 0.5 / x - f * (1 / 12 - f * (1 / 120 - f * (1 / 252 - f / 240)))

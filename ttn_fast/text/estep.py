"""LDA's variational E-step (Hoffman, Blei and Bach 2010), as gensim computes it, in Numba and on every core.

It starts from equal topics where gensim starts from random ones, so a text always gets the same answer.
A text's word weights are gathered once into tiles of `[topics, 32 words]`, which every iteration then streams through.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ttn_fast.kernels.jit import jit
from ttn_fast.kernels.simd import LANES, aligned_zeros, fma, load, splat, store, where
from ttn_fast.text.tokens import Counts
from ttn_fast.utils.parallel import map_ranges

ITERATIONS = 100
TOLERANCE = 1e-3  # on the mean change of gamma

_TEXTS_PER_PIECE = 64
_TILE = 2 * LANES
_NEGLIGIBLE = 1e-15  # smaller factors are zeroed, because their products would be subnormal, and slow

_compiled = jit(fastmath={"reassoc", "contract"})


class Posterior(NamedTuple):
    """Word w of text t gives topic k the count `topic_factors[t, k] · word_factors[place of w] · weights[w, k]`."""

    gamma: np.ndarray
    topic_factors: np.ndarray
    word_factors: np.ndarray


def word_weights(expected_log_beta_KV: np.ndarray) -> np.ndarray:
    """exp(E[log β]) as `[words, topics]`. A word's scale cancels, so its largest is made 1, against underflow."""
    weights = np.exp(expected_log_beta_KV - expected_log_beta_KV.max(axis=0), dtype=np.float32).T
    return np.ascontiguousarray(np.where(weights < _NEGLIGIBLE, 0, weights))


def infer(counts: Counts, weights_VK: np.ndarray, alpha: float) -> Posterior:
    shape = len(counts.starts) - 1, weights_VK.shape[1]
    posterior = Posterior(
        np.ones(shape, np.float32), np.ones(shape, np.float32), np.empty(len(counts.words), np.float32)
    )
    map_ranges(partial(_infer, counts, weights_VK, alpha, posterior), shape[0], _TEXTS_PER_PIECE)
    return posterior


@_compiled
def _infer(batch: Counts, weights: np.ndarray, alpha: float, posterior: Posterior, start: int, stop: int) -> None:
    (starts, words, counts), (gammas, topic_factors, word_factors) = batch, posterior
    topics = weights.shape[1]
    evidence = aligned_zeros(topics * LANES).reshape(topics, LANES)
    for text in range(start, stop):
        gamma, factors, own = gammas[text], topic_factors[text], slice(starts[text], starts[text + 1])
        tiles, own_counts, shares = _gather(words[own], weights), counts[own], word_factors[own]
        for _ in range(ITERATIONS):
            _weigh(tiles, own_counts, factors, shares, evidence)
            change = 0.0
            for k in range(topics):
                total = np.float32(0)
                for lane in range(LANES):
                    total += evidence[k, lane]
                updated = alpha + factors[k] * total
                change += abs(updated - gamma[k])
                gamma[k] = updated
            _exp_digamma(gamma, factors)
            if change < TOLERANCE * topics:
                break
        _weigh(tiles, own_counts, factors, shares, evidence)  # the word factors now belong to the final gamma


@_compiled
def _gather(words: np.ndarray, weights: np.ndarray) -> np.ndarray:
    topics, count = weights.shape[1], -(-len(words) // _TILE)
    tiles = aligned_zeros(count * topics * _TILE).reshape(count, topics, _TILE)
    for place in range(len(words)):
        tile, lane, word = np.uint32(place // _TILE), np.uint32(place % _TILE), np.uint32(words[place])
        for k in range(topics):
            tiles[tile, k, lane] = weights[word, k]
    return tiles


@_compiled
def _weigh(
    tiles: np.ndarray, counts: np.ndarray, factors: np.ndarray, shares: np.ndarray, evidence: np.ndarray
) -> None:
    """Each word's count over its probability, and each topic's weighted sum of those, which is left in 16 parts."""
    topics = len(factors)
    evidence[:] = 0
    for first in range(0, len(counts), _TILE):
        low = high = splat(1e-25)
        for k in range(topics):
            at = first * topics + k * _TILE
            low, high = (
                fma(factors[k], load(tiles, at, LANES), low),
                fma(factors[k], load(tiles, at + LANES, LANES), high),
            )
        left = len(counts) - first
        low, high = load(counts, first, left) / low, load(counts, first + LANES, left - LANES) / high
        store(shares, first, left, low)
        store(shares, first + LANES, left - LANES, high)
        for k in range(topics):
            at = first * topics + k * _TILE
            total = fma(low, load(tiles, at, LANES), load(evidence, k * LANES, LANES))
            store(evidence, k * LANES, LANES, fma(high, load(tiles, at + LANES, LANES), total))


@_compiled
def _exp_digamma(gamma: np.ndarray, factors: np.ndarray) -> None:
    """Up to a scale, which cancels. ψ(x) = ψ(x + 6) - Σ 1 / (x + i), and exp ψ(x + 6) has a short series."""
    topics, least = len(gamma), np.float32(np.inf)
    for first in range(0, topics, LANES):
        x, harmonic = load(gamma, first, topics - first), splat(0)
        for i in range(6):
            harmonic = harmonic + 1 / (x + i)
        store(factors, first, topics - first, harmonic)
    for k in range(topics):
        least = min(least, factors[k])
    for k in range(topics):
        factors[k] = np.exp(least - factors[k])
    for first in range(0, topics, LANES):
        z, falloff = load(gamma, first, topics - first) + 5.5, load(factors, first, topics - first)
        series = z + (1 / 24 - 37 / 5760 / (z * z)) / z
        store(factors, first, topics - first, where(falloff > _NEGLIGIBLE, falloff * series, 0))

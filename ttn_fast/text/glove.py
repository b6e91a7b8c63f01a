"""GloVe (Pennington, Socher and Manning 2014), in Numba and on every core.

The co-occurrence matrix is counted a dense band of rows at a time, and lies on disk as a grid of sparse cells. The
cells of one diagonal share no word, so they train at once (Gemulla et al. 2011) and threads cannot change the result.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ttn_fast.kernels.jit import jit
from ttn_fast.kernels.simd import LANES, counting, fma, inlined, lane, load, splat, sqrt, store, where
from ttn_fast.text.tokens import Spill, Tokens, spilled
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import map_ahead, thread_count

WINDOW, RATE, FULL_WEIGHT_AT = 10, 0.05, 10.0

_GRID = 16
_BAND_BYTES = 2**26
_PAIR = np.dtype([("word", "i4"), ("context", "i4"), ("count", "f4")])

_compiled = jit(fastmath={"reassoc", "contract"})


def fit_glove(words: int, articles: Spill, dimensions: int, passes: int, seed: int, scratch: Path | None) -> np.ndarray:
    """`[words, dimensions]`: the sum of each word's two vectors."""
    # For a word and for a context: its vector and then its bias, and AdaGrad's sum of squared gradients for each.
    weights = (np.random.default_rng(seed).random((2, words, dimensions + 1), np.float32) - 0.5) / dimensions
    squares = np.ones_like(weights)
    with spilled(cooccurrences(words, articles), scratch) as cells, Progress("glove", passes * _GRID) as progress:
        rows = np.arange(len(cells.lengths)).reshape(_GRID, -1, _GRID)  # by row of the grid, band and column

        def train(diagonal: int, row: int) -> None:
            pairs = cells.take(rows[row, :, (row + diagonal) % _GRID]).words.view(_PAIR)
            descend(pairs.take(np.random.default_rng([seed, diagonal, row]).permutation(len(pairs))), weights, squares)

        for diagonal in range(passes * _GRID):
            list(map_ahead(partial(train, diagonal), range(_GRID)))
            progress.advance()
    return weights[:, :, :-1].sum(axis=0)


def cooccurrences(words: int, articles: Spill) -> Iterator[Tokens]:
    """For each band, its pairs in each column of the grid. Words d places apart count 1 / d."""
    bands = _GRID * -(-4 * words**2 // (_BAND_BYTES * _GRID))
    tops, lefts = (np.arange(count + 1) * words // count for count in (bands, _GRID))

    def count_band(band: int) -> Tokens:
        dense = np.zeros((tops[band + 1] - tops[band], words), np.float32)
        for batch in articles.batches():
            _count(*batch, tops[band], dense)
        cells = [_pairs(dense[:, lefts[i] : lefts[i + 1]], tops[band], lefts[i]).view(np.int32) for i in range(_GRID)]
        return Tokens(np.cumsum([0, *map(len, cells)]), np.concatenate(cells))

    with Progress("pairs", bands) as progress:
        for cells in map_ahead(count_band, range(bands), ahead=thread_count()):
            progress.advance()
            yield cells


def _pairs(dense: np.ndarray, top: int, left: int) -> np.ndarray:
    rows, columns = np.divmod(np.flatnonzero(dense > 0), dense.shape[1])
    pairs = np.empty(len(rows), _PAIR)
    pairs["word"], pairs["context"], pairs["count"] = top + rows, left + columns, dense[rows, columns]
    return pairs


@_compiled
def _count(starts: np.ndarray, words: np.ndarray, top: int, dense: np.ndarray) -> None:
    for text in range(len(starts) - 1):
        for place in range(starts[text], starts[text + 1]):
            row = words[place] - top
            if 0 <= row < len(dense):
                for other in range(max(starts[text], place - WINDOW), min(starts[text + 1], place + WINDOW + 1)):
                    if other != place:
                        dense[row, words[other]] += 1 / abs(other - place)


@_compiled
def descend(pairs: np.ndarray, weights: np.ndarray, squares: np.ndarray) -> None:
    """AdaGrad on ½ f(count) · (word · context + their biases - log count)², a pair at a time.

    As in the authors' program, the rate is inside the sum of squares, so steps shrink later than in textbook AdaGrad.
    """
    words, bias = weights.shape[1], weights.shape[2] - 1
    for place in range(len(pairs)):
        i, j, count = pairs[place]["word"], pairs[place]["context"], pairs[place]["count"]
        word, context, products = i * (bias + 1), (words + j) * (bias + 1), splat(0)
        for d in range(0, bias, LANES):
            products = fma(load(weights, word + d, bias - d), load(weights, context + d, bias - d), products)
        error = weights[0, i, bias] + weights[1, j, bias] - np.log(count)
        for part in range(LANES):
            error += lane(products, part)
        weight = np.sqrt(min(count / np.float32(FULL_WEIGHT_AT), np.float32(1)))
        error *= np.float32(RATE) * weight * np.sqrt(weight)  # to the power of ¾
        for d in range(0, bias + 1, LANES):
            ones = where(counting(d) == bias, 1, 0)  # what a bias is multiplied by
            for_word, for_context = load(weights, context + d, bias - d), load(weights, word + d, bias - d)
            _step(weights, squares, word + d, bias + 1 - d, error * (for_word + ones))
            _step(weights, squares, context + d, bias + 1 - d, error * (for_context + ones))


@inlined
def _step(weights: np.ndarray, squares: np.ndarray, at: int, count: int, gradient: Any) -> None:
    total = fma(gradient, gradient, load(squares, at, count))
    store(squares, at, count, total)
    store(weights, at, count, load(weights, at, count) - gradient / sqrt(total))

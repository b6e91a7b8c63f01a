"""Where LDA starts: a non-negative factorisation of the tf-idf matrix.

From a random start, variational LDA settles early on topics that mix subjects, and long articles outweigh the rest.
This is scikit-learn's NMF (NNDSVDa, then coordinate descent), in float32 and on every core.
"""

import numpy as np
from scipy import linalg, sparse
from threadpoolctl import threadpool_limits

from ttn_fast.kernels.jit import jit
from ttn_fast.kernels.simd import LANES, fma, load, store, where
from ttn_fast.text.tokens import Counts
from ttn_fast.utils.parallel import map_ranges

ITERATIONS = 60

_OVERSAMPLING = 10
_ROWS_PER_PIECE = 4096

_compiled = jit(fastmath={"reassoc", "contract"})


def topic_counts(counts: Counts, words: int, topics: int, seed: int) -> np.ndarray:
    """`[topics, words]`: the words' counts, shared among topics as the factorisation suggests."""
    with threadpool_limits(1):  # BLAS rounds by its number of threads
        articles_NK, words_VK = factorise(_tf_idf(counts, words), words, topics, seed)
    ratios = counts._replace(
        counts=counts.counts / (_predicted(counts.starts, counts.words, articles_NK, words_VK) + 1e-12)
    )
    return (_transposed(ratios, words).times(articles_NK) * words_VK).T


def factorise(rows: Counts, words: int, topics: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """`rows ≈ articles_NK @ words_VK.T`."""
    columns, random, articles = _transposed(rows, words), np.random.RandomState(seed), len(rows.starts) - 1
    mean = rows.counts.sum(dtype=np.float64) / (articles * words)
    if topics > min(articles, words):
        start = [np.sqrt(mean / topics) * np.abs(random.normal(size=(size, topics))) for size in (articles, words)]
    else:
        start = [
            np.where(factor < 1e-6, mean, factor) for factor in _larger_signs(*_svd(rows, columns, topics, random))
        ]
    articles_NK, words_VK = (np.ascontiguousarray(factor, np.float32) for factor in start)
    for _ in range(ITERATIONS):
        _improve(articles_NK, rows, words_VK)
        _improve(words_VK, columns, articles_NK)
    return articles_NK, words_VK


def _tf_idf(counts: Counts, words: int) -> Counts:
    """With logarithmic counts, in rows of length 1."""
    idf = 1 + np.log(len(counts.starts) / (1 + np.bincount(counts.words, minlength=words)), dtype=np.float32)
    values = (1 + np.log(counts.counts)) * idf[counts.words]
    lengths = np.sqrt(np.add.reduceat(values**2, counts.starts[:-1]))
    return counts._replace(counts=values / np.repeat(lengths, np.diff(counts.starts)))


def _transposed(rows: Counts, words: int) -> Counts:
    matrix = sparse.csr_array((rows.counts, rows.words, rows.starts), (len(rows.starts) - 1, words)).tocsc()
    return Counts(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data)


def _svd(rows: Counts, columns: Counts, rank: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """The leading singular vectors, each times the root of its value (Halko, Martinsson and Tropp 2011)."""
    if len(rows.starts) < len(columns.starts):
        return _svd(columns, rows, rank, random)[::-1]
    basis = random.normal(size=(len(columns.starts) - 1, rank + _OVERSAMPLING))
    for _ in range(7 if 10 * rank < len(basis) else 4):
        basis = linalg.qr(columns.times(rows.times(basis)), mode="economic")[0]
    basis = linalg.qr(rows.times(basis), mode="economic")[0]
    right, values, left = linalg.svd(columns.times(basis), full_matrices=False)
    return basis @ left[:rank].T * np.sqrt(values[:rank]), right[:, :rank] * np.sqrt(values[:rank])


def _larger_signs(left: np.ndarray, right: np.ndarray) -> list[np.ndarray]:
    """Of each pair of columns, the positive or the negative part, at equal lengths (Boutsidis and Gallopoulos 2008)."""

    def length(factor: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.maximum(factor, 0), axis=0) + 1e-12

    signs = np.where(length(left) * length(right) > length(-left) * length(-right), 1, -1).astype(np.float32)
    balance = np.sqrt(length(signs * right) / length(signs * left))
    return [np.maximum(signs * left, 0) * balance, np.maximum(signs * right, 0) / balance]


def _improve(factor: np.ndarray, matrix: Counts, other: np.ndarray) -> None:
    wanted, gram = matrix.times(other), other.T @ other
    map_ranges(lambda start, stop: _descend(factor[start:stop], wanted[start:stop], gram), len(factor), _ROWS_PER_PIECE)


@_compiled
def _descend(factor: np.ndarray, wanted: np.ndarray, gram: np.ndarray) -> None:
    """Each coordinate in turn moves to its best value that is not negative, in 16 rows at once."""
    block, aims = np.zeros((2, len(gram), LANES), np.float32)
    for first in range(0, len(factor), LANES):
        rows = min(LANES, len(factor) - first)
        for row in range(rows):
            for k in range(len(gram)):
                block[k, row], aims[k, row] = factor[first + row, k], wanted[first + row, k]
        for k in range(len(gram)):
            if gram[k, k] > 1e-20:
                shortfall = load(aims, k * LANES, LANES)
                for other in range(len(gram)):
                    shortfall = fma(-gram[k, other], load(block, other * LANES, LANES), shortfall)
                best = load(block, k * LANES, LANES) + shortfall / gram[k, k]
                store(block, k * LANES, LANES, where(best > 0, best, 0))
        for row in range(rows):
            for k in range(len(gram)):
                factor[first + row, k] = block[k, row]


@_compiled
def _predicted(starts: np.ndarray, words: np.ndarray, articles_NK: np.ndarray, words_VK: np.ndarray) -> np.ndarray:
    predicted = np.zeros(len(words), np.float32)
    for article in range(len(articles_NK)):
        for place in range(starts[article], starts[article + 1]):
            for k in range(articles_NK.shape[1]):
                predicted[place] += articles_NK[article, k] * words_VK[words[place], k]
    return predicted

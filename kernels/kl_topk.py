"""The k rows nearest to each query by KL divergence. NumPy and Numba only: torch is never imported for arrays.

KL(p ‖ q) = Σ p log p - p · log q, so either direction is a matrix product plus a term per row. Each tile of the product
is compared with its queries' k-th best while it is in registers, so the distance matrix is never stored.
"""

import operator
from typing import Any

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.kernels.kl_reference import FLOOR
from ttn_fast.kernels.simd import LANES, any_lane, fma, inlined, kernel, lane, load, splat
from ttn_fast.threads import map_ranges, thread_count

_TILE_ROWS = 2 * LANES
_TILE_QUERIES = 4
_ROWS_PER_PIECE = 2048 * _TILE_ROWS  # less is not worth a thread


def kl_topk(queries: Any, database: Any, k: int, reverse: bool = False) -> tuple[Any, Any]:
    """`(distances, indices)` of each query's `k` nearest rows by KL(query ‖ row), or KL(row ‖ query) if `reverse`.

    Takes arrays or tensors, and returns what the queries are. Ties go to the lower row. If either is on a GPU the
    search runs there, and a database in host memory streams through it.
    """
    return KLIndex(database).search(queries, k, reverse=reverse)


class KLIndex:
    """A database of distributions, prepared once per direction. It keeps `database`, which must not change."""

    def __init__(self, database: Any) -> None:
        self._rows = _matrix(database, "database")
        self._prepared: dict[bool, tuple[np.ndarray, np.ndarray]] = {}
        self._on_gpu: dict[tuple[Any, bool], Any] = {}

    def search(self, queries: Any, k: int, reverse: bool = False) -> tuple[Any, Any]:
        """As `kl_topk`."""
        if (k := operator.index(k)) < 1:
            raise InputError(f"k must be 1 or more, not {k}.")
        k, checked = min(k, len(self._rows)), _matrix(queries, "queries")
        if checked.shape[1] != self._rows.shape[1]:
            raise InputError(f"The queries have {checked.shape[1]} columns, and the database {self._rows.shape[1]}.")
        found: tuple[Any, Any]
        if k == 0 or len(checked) == 0:
            found = np.empty((len(checked), k), np.float32), np.empty((len(checked), k), np.int64)
        elif device := _gpu_of(self._rows, checked):
            from ttn_fast.kernels.kl_topk_gpu import GpuSearch

            found = self._on_gpu.setdefault((device, reverse), GpuSearch(self._rows, device, reverse)).search(
                checked, k
            )
        else:
            found = self._search_cpu(checked, k, reverse)
        return _like(queries, found[0]), _like(queries, found[1])

    def _search_cpu(self, queries: np.ndarray, k: int, reverse: bool) -> tuple[np.ndarray, np.ndarray]:
        rows = self._rows
        if reverse not in self._prepared:
            self._prepared[reverse] = _prepare(rows, reverse)
        tiles, offsets = self._prepared[reverse]
        weights = -np.log(np.maximum(queries, FLOOR)) if reverse else -queries

        def best_of(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
            kept = min(k, stop - start)
            scores, found = np.full((len(queries), kept), np.inf, np.float32), np.zeros((len(queries), kept), np.int64)
            _scan(weights, tiles, offsets, start, stop, scores, found)
            return _distances(queries, rows, found, reverse), found

        share = -(-len(rows) // (thread_count() * _TILE_ROWS)) * _TILE_ROWS
        pieces = map_ranges(best_of, len(rows), max(share, _ROWS_PER_PIECE if len(queries) < 64 else 0))
        return nearest_first(pieces, k)


def nearest_first(pieces: list[tuple[np.ndarray, np.ndarray]], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Merge `(distances, indices)` candidates into each query's best `k`. Ties go to the lower index."""
    distances, indices = (np.concatenate(part, axis=1) for part in zip(*pieces, strict=True))
    order = np.lexsort((indices, distances))[:, :k]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)


def _matrix(values: Any, name: str) -> Any:
    """A checked float32 matrix: an array, or a tensor if it is on a GPU."""
    if hasattr(values, "detach"):
        values = values.detach().float()
    if not getattr(values, "is_cuda", False):
        values = np.ascontiguousarray(values.cpu().numpy() if hasattr(values, "detach") else values, np.float32)
    if values.ndim != 2 or values.shape[1] == 0:
        raise InputError(f"The {name} must be [rows, topics], not {list(values.shape)}.")
    if len(values) and not (values.min() >= 0 and values.max() < 1e18):  # false of NaN too
        raise InputError(f"KL compares distributions, but the {name} holds a negative, NaN or unbounded value.")
    return values


def _gpu_of(*matrices: Any) -> Any:
    return next((matrix.device for matrix in matrices if not isinstance(matrix, np.ndarray)), None)


def _like(model: Any, values: Any) -> Any:
    if hasattr(model, "detach"):
        import torch

        return torch.as_tensor(values, device=model.device)
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def _prepare(rows: np.ndarray, reverse: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows' side of the product as `[tiles, topics, rows of a tile]`, and each row's own term."""
    topics = rows.shape[1]
    tiles = np.empty((-(-len(rows) // _TILE_ROWS), topics, _TILE_ROWS), np.float32)
    offsets = np.full(len(tiles) * _TILE_ROWS, np.inf, np.float32)  # padding is infinitely far

    def fill(start: int, stop: int) -> None:
        piece = rows[start:stop]
        logs = np.log(np.maximum(piece, FLOOR))
        offsets[start:stop] = (piece * logs).sum(axis=1) if reverse else 0
        padded = np.pad(piece if reverse else logs, ((0, -len(piece) % _TILE_ROWS), (0, 0)))
        tiles[start // _TILE_ROWS : -(-stop // _TILE_ROWS)] = padded.reshape(-1, _TILE_ROWS, topics).transpose(0, 2, 1)

    map_ranges(fill, len(rows), 256 * _TILE_ROWS)
    return tiles, offsets


@kernel
def _scan(
    weights: np.ndarray,
    tiles: np.ndarray,
    offsets: np.ndarray,
    start: int,
    stop: int,
    scores: np.ndarray,
    found: np.ndarray,
) -> None:
    """Keep the lowest `offsets[row] + weights[query] · row` of rows start…stop in each query's heap."""
    queries, topics = weights.shape
    for row in range(start, stop, _TILE_ROWS):
        for a in range(0, queries, _TILE_QUERIES):
            b, c, d = min(a + 1, queries - 1), min(a + 2, queries - 1), min(a + 3, queries - 1)
            a0 = b0 = c0 = d0 = load(offsets, row, LANES)
            a1 = b1 = c1 = d1 = load(offsets, row + LANES, LANES)
            for topic in range(topics):
                at = row * topics + topic * _TILE_ROWS
                low, high = load(tiles, at, LANES), load(tiles, at + LANES, LANES)
                wa, wb = splat(weights[a, topic]), splat(weights[b, topic])
                wc, wd = splat(weights[c, topic]), splat(weights[d, topic])
                a0, a1, b0, b1 = fma(wa, low, a0), fma(wa, high, a1), fma(wb, low, b0), fma(wb, high, b1)
                c0, c1, d0, d1 = fma(wc, low, c0), fma(wc, high, c1), fma(wd, low, d0), fma(wd, high, d1)
            if _beats(a0, a1, scores[a, 0]):
                _offer(a0, a1, row, scores[a], found[a])
            if b > a and _beats(b0, b1, scores[b, 0]):
                _offer(b0, b1, row, scores[b], found[b])
            if c > b and _beats(c0, c1, scores[c, 0]):
                _offer(c0, c1, row, scores[c], found[c])
            if d > c and _beats(d0, d1, scores[d, 0]):
                _offer(d0, d1, row, scores[d], found[d])


@inlined
def _beats(low: Any, high: Any, worst: float) -> bool:
    return any_lane((low < worst) | (high < worst))


@kernel
def _offer(low: Any, high: Any, first_row: int, scores: np.ndarray, found: np.ndarray) -> None:
    """Put a tile's rows into a heap whose root is the worst kept: the highest score, then the highest row."""
    for i in range(_TILE_ROWS):
        score = lane(low, i) if i < LANES else lane(high, i - LANES)
        if score < scores[0]:
            hole = 0
            while 2 * hole + 1 < len(scores):
                child = 2 * hole + 1
                if child + 1 < len(scores) and (scores[child + 1], found[child + 1]) > (scores[child], found[child]):
                    child += 1
                if scores[child] <= score:  # rows arrive in order, so the new one loses ties
                    break
                scores[hole], found[hole] = scores[child], found[child]
                hole = child
            scores[hole], found[hole] = score, first_row + i


@kernel
def _distances(queries: np.ndarray, rows: np.ndarray, found: np.ndarray, reverse: bool) -> np.ndarray:
    """The winners' distances again, term by term in float64: the product form cancels badly near zero."""
    distances = np.empty(found.shape, np.float32)
    for query in range(len(found)):
        for place in range(found.shape[1]):
            total = 0.0
            for topic in range(queries.shape[1]):
                p, q = np.float64(queries[query, topic]), np.float64(rows[found[query, place], topic])
                if reverse:
                    p, q = q, p
                if p > 0:
                    total += p * np.log(p / max(q, FLOOR))
            distances[query, place] = total
    return distances

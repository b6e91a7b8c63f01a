"""The rows of a collection that are nearest to one query, a shard at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ttn_fast.index.format import Vectors
from ttn_fast.kernels.kl_screen import nearest_first
from ttn_fast.kernels.kl_topk import KLIndex
from ttn_fast.utils.parallel import map_ranges

if TYPE_CHECKING:
    import torch

_VALUES_AT_ONCE = 2**22

_Found = tuple[np.ndarray, np.ndarray]  # distances and rows, each [1, k]


class Nearest:
    """`keep` holds each shard ready for the next query, which takes about a byte a value in memory."""

    def __init__(self, vectors: Vectors, measure: str, gpu: torch.device | None, keep: bool) -> None:
        self.vectors, self._measure, self._gpu, self._keep = vectors, measure, gpu, keep
        self._prepared: dict[int, KLIndex] = {}

    def search(self, query: np.ndarray, k: int, reverse: bool = False) -> tuple[list[float], list[int]]:
        """By KL(query ‖ row), by KL(row ‖ query) if `reverse`, or by 1 − cosine. Ties go to the lower row."""
        pieces = []
        for start, shard in zip(self.vectors.starts, self.vectors.shards, strict=False):
            distances, rows = (
                self._by_kl(query, shard, start, k, reverse) if self._measure == "kl" else _by_cosine(query, shard, k)
            )
            pieces.append((distances, rows + start))
        distances, rows = nearest_first(pieces, k)
        return np.maximum(distances[0], 0).tolist(), rows[0].tolist()  # rounding can take a zero below 0

    def _by_kl(self, query: np.ndarray, shard: np.ndarray, start: int, k: int, reverse: bool) -> _Found:
        index = self._prepared.get(start) or KLIndex(shard)
        if self._keep:
            self._prepared[start] = index
        if self._gpu is None:
            return index.search(query[None], k, reverse)
        import torch

        found: Any = index.search(torch.tensor(query[None], device=self._gpu), k, reverse)
        return found[0].cpu().numpy(), found[1].cpu().numpy()


def _by_cosine(query: np.ndarray, shard: np.ndarray, k: int) -> _Found:
    """einsum treats every row alike, as BLAS does not, so equal rows tie exactly."""

    def best_of(start: int, stop: int) -> _Found:
        rows = shard[start:stop].astype(np.float32, copy=False)
        lengths = np.linalg.norm(query) * np.sqrt(np.einsum("nd,nd->n", rows, rows))
        distances = np.maximum(1 - np.einsum("d,nd->n", query, rows) / np.maximum(lengths, 1e-30), 0)
        last = min(k, len(rows)) - 1
        nearest = np.flatnonzero(distances <= np.partition(distances, last)[last])
        return nearest_first([(distances[None, nearest], nearest[None] + start)], k)

    return nearest_first(map_ranges(best_of, len(shard), max(_VALUES_AT_ONCE // shard.shape[1], 1)), k)

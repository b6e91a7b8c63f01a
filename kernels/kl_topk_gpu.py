"""KL top-k on a GPU, a chunk of the database at a time, so that the database may be larger than the GPU's memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ttn_fast.kernels import cuda
from ttn_fast.kernels.kl_reference import FLOOR, reference

_CHUNK_VALUES, _MOST_CHUNK_ROWS = 2**26, 2**24
_RERANKED_VALUES, _MOST_QUERIES = 2**24, 4096  # at a time
_TILE_QUERIES, _TILE_ROWS = 8, 4 * cuda.WARP  # as in csrc/kl_topk.cu
_WARPS = 4096  # enough to fill any GPU
_SHORTEST_STRIPE = 8 * _TILE_ROWS  # a stripe's first rows all enter its top k, which is slow
_LARGEST_K = 1024  # beyond it, sorting everything beats more passes


class _Chunk(NamedTuple):
    first_row: int
    rows: Tensor
    table: Tensor  # the rows' side of the product: [topics, rows padded to whole tiles]
    offsets: Tensor  # each row's own term


class GpuSearch:
    """One direction of one database, an array or a tensor. Chunks stay on the GPU while half its memory is free."""

    def __init__(self, database: Any, device: torch.device, reverse: bool) -> None:
        self._database, self._device, self._reverse = database, device, reverse
        self._kept: dict[int, _Chunk] = {}

    def search(self, queries: Any, k: int) -> tuple[Tensor, Tensor]:
        queries = self._on_device(queries)
        at_once = max(1, min(_MOST_QUERIES, _RERANKED_VALUES // (k * queries.shape[1])))
        distances, indices = queries[:, :0], queries[:, :0].long()
        for chunk in self._chunks():
            found = [self._nearest(some, chunk, min(k, len(chunk.rows))) for some in queries.split(at_once)]
            new_distances, new_indices = map(torch.cat, zip(*found, strict=True))
            # Equal distances are in the order of their rows, and a stable sort keeps them so.
            distances, order = torch.cat([distances, new_distances], 1).sort(stable=True)
            indices = torch.cat([indices, new_indices + chunk.first_row], 1).gather(1, order[:, :k])
            distances = distances[:, :k]
        return distances.contiguous(), indices

    def _chunks(self) -> Iterator[_Chunk]:
        size = max(1, min(_MOST_CHUNK_ROWS, _CHUNK_VALUES // self._database.shape[1]))
        for start in range(0, len(self._database), size):
            chunk = self._kept.get(start) or self._prepare(start, self._on_device(self._database[start : start + size]))
            if start not in self._kept and has_room(self._device):
                self._kept[start] = chunk
            yield chunk

    def _on_device(self, values: Any) -> Tensor:
        return values.to(self._device) if isinstance(values, Tensor) else cuda.upload(values, self._device).float()

    def _prepare(self, first_row: int, rows: Tensor) -> _Chunk:
        logs, padding = rows.clamp_min(FLOOR).log_(), (0, -len(rows) % _TILE_ROWS)
        offsets = (rows * logs).sum(1) if self._reverse else rows.new_zeros(len(rows))
        table = F.pad((rows if self._reverse else logs).T, padding).contiguous()
        return _Chunk(first_row, rows, table, F.pad(offsets, padding, value=torch.inf))  # padding is infinitely far

    def _nearest(self, queries: Tensor, chunk: _Chunk, k: int) -> tuple[Tensor, Tensor]:
        if k > _LARGEST_K or not cuda.has_kernel("kl_topk", queries, chunk.table):
            return reference(queries, chunk.rows, k, self._reverse)
        weights = -queries.clamp_min(FLOOR).log() if self._reverse else -queries
        found = _scan(weights, chunk, k).sort().values
        # The winners' distances again, term by term in float64: the product form cancels badly near zero.
        p, q = queries[:, None].double(), chunk.rows[found].double()
        p, q = (q, p) if self._reverse else (p, q)
        return torch.xlogy(p, p / q.clamp_min(FLOOR)).sum(-1).float(), found


def _scan(weights_QK: Tensor, chunk: _Chunk, k: int) -> Tensor:
    """Each query's `k` rows of the lowest `offsets[row] + weights[query] · table[:, row]`."""
    weights = F.pad(weights_QK.T, (0, -len(weights_QK) % _TILE_QUERIES)).contiguous()
    (topics, queries), rows = weights.shape, len(chunk.offsets)
    groups = queries // _TILE_QUERIES
    stripe = max(_SHORTEST_STRIPE, -(-rows * groups // (_WARPS * _TILE_ROWS)) * _TILE_ROWS)
    stripes = -(-rows // stripe)
    keys = [weights.new_full((queries, 1), -(2**63), dtype=torch.int64)]
    for done in range(0, k, cuda.WARP):
        wanted, floors = min(cuda.WARP, k - done), keys[-1][:, -1].contiguous()
        best = floors.new_empty(queries, stripes * wanted)
        arguments = weights, chunk.table, chunk.offsets, floors, queries, rows, topics, stripes, stripe, wanted, best
        cuda.launch("kl_topk", "scan", [], cuda.blocks(groups * stripes * cuda.WARP), *arguments)
        keys.append(best.topk(wanted, largest=False).values)
    return torch.cat(keys[1:], 1)[: len(weights_QK)] & 0xFFFFFFFF  # a key's low half is its row


def has_room(device: torch.device) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    return free > total // 2

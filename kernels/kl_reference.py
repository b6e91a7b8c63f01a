"""KL top-k in plain PyTorch: what the CPU and GPU kernels are held to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

FLOOR = 1e-12  # what a zero on the right of KL counts as

_VALUES_AT_ONCE = 2**24


def reference(queries: Any, database: Tensor, k: int, reverse: bool = False) -> tuple[Tensor, Tensor]:
    import torch

    def nearest(some: Tensor) -> tuple[Tensor, Tensor]:
        p, q = (database[None], some[:, None]) if reverse else (some[:, None], database[None])
        distances, indices = (torch.xlogy(p, p) - p * q.clamp_min(FLOOR).log()).sum(-1).sort(stable=True)
        return distances[:, :k].clone(), indices[:, :k].clone()

    at_once = max(1, _VALUES_AT_ONCE // max(1, database.numel()))
    distances, indices = zip(*map(nearest, torch.as_tensor(queries).to(database).split(at_once)), strict=True)
    return torch.cat(distances), torch.cat(indices)

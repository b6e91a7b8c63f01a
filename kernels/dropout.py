"""Dropout whose mask is a hash of (seed, step, sample, unit).

There is no generator state and no stored mask: the backward pass draws the same one again, a resumed run continues
it, and a process that holds part of a batch draws its part. The step is a tensor, so a captured graph can advance it.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ttn_fast.kernels import cuda
from ttn_fast.kernels.simd import LANES, counting, inlined, load, parallel_kernel, store, where
from ttn_fast.kernels.tensors import accumulator, has_cpu_kernel, launch

_LOW_32 = 0xFFFFFFFF
_ODD_A, _ODD_B = 0x21F0AAAD, 0x735A2D97  # under 2³¹, so that the reference's int64 products cannot overflow


def dropout(x_BU: Tensor, rate: float, seed: int, step: Tensor, first_sample: int = 0) -> Tensor:
    """Zero a share `rate` of `[batch, units]` and scale up the rest. Row 0 is sample `first_sample` of the step."""
    if cuda.has_kernel("dropout", x_BU) or has_cpu_kernel(x_BU):
        return _Fused.apply(x_BU, rate, seed, step.clone(), first_sample)
    return reference(x_BU, rate, seed, step, first_sample)


def reference(x_BU: Tensor, rate: float, seed: int, step: Tensor, first_sample: int = 0) -> Tensor:
    def mix(x: Tensor) -> Tensor:
        x = x & _LOW_32
        x = (x ^ (x >> 16)) * _ODD_A & _LOW_32
        x = (x ^ (x >> 15)) * _ODD_B & _LOW_32
        return x ^ (x >> 15)

    samples = torch.arange(len(x_BU), device=x_BU.device) + first_sample
    keys = mix(mix(mix(torch.full_like(samples, seed & _LOW_32)) + step) + samples)
    draws = mix(keys[:, None] ^ mix(torch.arange(x_BU.shape[1], device=x_BU.device)))
    return torch.where(draws < _threshold(rate), 0, accumulator(x_BU) * (1 / (1 - rate))).to(x_BU.dtype)


def _threshold(rate: float) -> int:
    return int(rate * 2**32)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: int, step: Tensor, first_sample: int) -> Tensor:
        ctx.draw = rate, seed, step, first_sample
        x, y = x.contiguous(), x.new_empty(x.shape)
        draw = (
            np.int64(_threshold(rate)),
            1 / (1 - rate),
            np.int64(seed & _LOW_32),
            step.view(1),
            np.int64(first_sample),
        )
        if cuda.has_kernel("dropout", x):
            units, count, width = x.shape[1], x.numel(), cuda.pack_width(x.shape[1], x)
            grid = cuda.blocks(count // width)
            cuda.launch("dropout", "mask", (x.dtype, width), grid, x, *draw, units, np.int64(count), y)
        else:
            launch(_mask, x, *draw, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _Fused.apply(dy, *ctx.draw), None, None, None, None


@parallel_kernel
def _mask(
    x: np.ndarray, threshold: int, scale: float, seed: int, step: np.ndarray, first_sample: int, y: np.ndarray
) -> None:
    samples, units = x.shape
    for sample in prange(samples):
        key = _mix(_mix(_mix(counting(0) * 0 + seed) + step[0]) + (first_sample + np.int64(sample)))
        for unit in range(0, units, LANES):
            at, lanes = np.int64(sample) * units + unit, units - unit
            dropped = _mix(key ^ _mix(counting(unit))) < threshold
            store(y, at, lanes, where(dropped, 0, load(x, at, lanes) * scale))


@inlined
def _mix(x: Any) -> Any:
    x = (x ^ (x >> 16)) * _ODD_A
    x = (x ^ (x >> 15)) * _ODD_B
    return x ^ (x >> 15)

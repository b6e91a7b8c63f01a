"""Sigmoid cross-entropy: the loss and its gradient in one pass, from one exponential.

With e = exp(-|x|), the loss is max(x, 0) - x·t + log(1 + e), and the sigmoid is 1 / (1 + e) or e / (1 + e).
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from ttn_fast.errors import InputError
from ttn_fast.kernels import cuda
from ttn_fast.kernels.simd import (
    LANES,
    absolute,
    as_bits,
    fma,
    from_bits,
    inlined,
    lane,
    load,
    parallel_kernel,
    splat,
    store,
    where,
)
from ttn_fast.kernels.tensors import accumulator, has_cpu_kernel, launch

_BLOCK = 16 * LANES  # float32 sums stay this short; the blocks are added in float64
_LANE_NUMBERS = np.arange(LANES, dtype=np.float32)


def sigmoid_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss of `[batch, topics]` logits: summed over the topics, averaged over the batch. Differentiable.

    Args:
        logits, targets: Both `[batch, topics]`, the targets from 0 to 1.

    Returns:
        A float32 scalar.

    Example:
        >>> ttn_fast.sigmoid_cross_entropy(network(batch.images), batch.targets).backward()
    """
    if logits.ndim != 2 or logits.shape != targets.shape or len(logits) == 0:
        raise InputError(
            f"logits and targets must both be [batch, topics], not {list(logits.shape)} and {list(targets.shape)}."
        )
    if cuda.has_kernel("sigmoid_cross_entropy", logits, targets) and not targets.requires_grad:
        return _FusedOnGpu.apply(logits, targets)
    if has_cpu_kernel(logits, targets) and not targets.requires_grad:
        return _Fused.apply(logits, targets)
    return reference(logits, targets)


def reference(logits: Tensor, targets: Tensor) -> Tensor:
    logits = accumulator(logits)
    return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="sum") / len(logits)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        gradient = torch.empty(logits.shape, dtype=logits.dtype)
        sums = np.empty(-(-logits.numel() // _BLOCK))
        launch(_loss_and_gradient, logits.contiguous(), targets.float().contiguous(), gradient, sums)
        ctx.save_for_backward(gradient)
        return torch.tensor(sums.sum() / len(logits), dtype=torch.float32)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return gradient if upstream.item() == 1 else gradient * upstream, None


class _FusedOnGpu(torch.autograd.Function):
    """The gradient stays float32 until it is scaled, or fp16 would lose what loss scaling is there to keep."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logits, targets, count = logits.contiguous(), targets.float().contiguous(), logits.numel()
        grid = cuda.blocks(count // (width := cuda.pack_width(count, logits, targets)))
        gradient, sums = torch.empty_like(targets), targets.new_empty(grid, dtype=torch.float64)
        arguments = logits, targets, float(len(logits)), np.int64(count), gradient, sums
        cuda.launch("sigmoid_cross_entropy", "loss_and_gradient", (logits.dtype, width), grid, *arguments)
        ctx.save_for_backward(gradient)
        return sums.sum().float()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * upstream, None


@parallel_kernel
def _loss_and_gradient(logits: np.ndarray, targets: np.ndarray, gradient: np.ndarray, sums: np.ndarray) -> None:
    for block in prange(len(sums)):
        total = splat(0)
        end = min((block + 1) * _BLOCK, logits.size)
        for at in range(block * _BLOCK, end, LANES):
            count = end - at
            x, t = load(logits, at, count), load(targets, at, count)
            e = _exp_of_negative(absolute(x))
            loss = fma(x, where(x > 0, 1, 0) - t, _log1p(e))
            total = total + where(load(_LANE_NUMBERS, 0, LANES) < count, loss, 0)
            store(gradient, at, count, (where(x > 0, 1, e) / (e + 1) - t) / len(logits))
        block_sum = 0.0
        for i in range(LANES):
            block_sum += lane(total, i)
        sums[block] = block_sum


@inlined
def _exp_of_negative(x: Any) -> Any:
    """exp(-x) for x ≥ 0, as 2ⁿ·exp(r) with |r| ≤ ln(2) / 2. Past 60 it is 0, which keeps subnormals out."""
    shifted = fma(x, -1.4426950408889634, 12582912.0)  # adding 1.5·2²³ leaves round(n) in the lowest bits
    n = shifted - 12582912.0
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, 0 - x))  # ln 2 in two parts, so that r is exact
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(series, r, 1 / 6), r, 1 / 2), r, 1), r, 1)
    return where(x > 60, 0, series * from_bits((as_bits(shifted) + 127) << 23))


@inlined
def _log1p(e: Any) -> Any:
    """log(1 + e) for e in [0, 1], as 2·atanh(s) with s = e / (2 + e)."""
    s = e / (e + 2)
    z = where(s < 1e-6, 0, s) * s
    series = fma(fma(fma(z, 2 / 15, 2 / 13), z, 2 / 11), z, 2 / 9)
    return fma(fma(fma(fma(series, z, 2 / 7), z, 2 / 5), z, 2 / 3) * z, s, s + s)

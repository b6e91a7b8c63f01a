"""Caffe's SGD step, and the low-precision copy of the weights, in one pass over memory.

    velocity = momentum · velocity + rate · (gradient + decay · weight);  weight -= velocity

The rate is inside the velocity, so after a drop the old steps fade at their old size. torch.optim.SGD rescales them.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ttn_fast.kernels import cuda
from ttn_fast.kernels.simd import LANES, absolute, fma, load, parallel_kernel, store, where
from ttn_fast.kernels.tensors import has_cpu_kernel, launch

_BLOCK = 1024 * LANES
_NEGLIGIBLE = 1e-30  # with no decay, a dead unit's velocity would fade to subnormals, which are slow, and stay there


def sgd_update(
    weight: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    copy: Tensor | None,
    rate: Tensor,
    momentum: float,
    decay: float,
    unscale: Tensor | None = None,
) -> None:
    """Update `weight` and `velocity` in place, and write the new weights to `copy`, which the network computes with.

    With a scaled loss, `unscale` multiplies the gradient. If it is zero, as after an overflow, nothing changes.
    """
    tensors = [weight, velocity, gradient, weight if copy is None else copy]
    is_alike = all(_same_layout(weight, tensor) for tensor in tensors)
    flat = [tensor.detach().as_strided([tensor.numel()], [1]) for tensor in tensors] if is_alike else []
    if flat and cuda.has_kernel("sgd_update", *flat):
        count, width = weight.numel(), cuda.pack_width(weight.numel(), *flat)
        arguments = *flat[:3], None if copy is None else flat[3], rate, unscale, momentum, decay, np.int64(count)
        template = gradient.dtype, flat[3].dtype, width
        cuda.launch("sgd_update", "update", template, cuda.blocks(count // width), *arguments)
    elif flat and unscale is None and has_cpu_kernel(*flat):
        launch(_update, *flat, copy is not None, rate.view(1), momentum, decay)
    else:
        reference(weight, velocity, gradient, copy, rate, momentum, decay, unscale)


@torch.no_grad()
def reference(
    weight: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    copy: Tensor | None,
    rate: Tensor,
    momentum: float,
    decay: float,
    unscale: Tensor | None = None,
) -> None:
    if unscale is None:
        weight.sub_(velocity.mul_(momentum).add_(rate * (gradient + decay * weight)))
    else:
        new = momentum * velocity + rate * (gradient.to(weight.dtype) * unscale + decay * weight)
        velocity.copy_(new.where(unscale != 0, velocity))
        weight.sub_(new.where(unscale != 0, 0))
    if copy is not None:
        copy.copy_(weight)


def _same_layout(a: Tensor, b: Tensor) -> bool:
    layouts = (torch.contiguous_format, torch.channels_last)
    return a.shape == b.shape and any(
        a.is_contiguous(memory_format=m) and b.is_contiguous(memory_format=m) for m in layouts
    )


@parallel_kernel
def _update(
    weight: np.ndarray,
    velocity: np.ndarray,
    gradient: np.ndarray,
    copy: np.ndarray,
    has_copy: bool,
    rate: np.ndarray,
    momentum: float,
    decay: float,
) -> None:
    for block in prange(-(-len(weight) // _BLOCK)):
        end, step_size = min((block + 1) * _BLOCK, len(weight)), rate[0]
        for at in range(block * _BLOCK, end, LANES):
            lanes = end - at
            w = load(weight, at, lanes)
            v = fma(load(velocity, at, lanes), momentum, fma(w, decay, load(gradient, at, lanes)) * step_size)
            v = where(absolute(v) < _NEGLIGIBLE, 0, v)
            store(velocity, at, lanes, v)
            store(weight, at, lanes, w - v)
            if has_copy:
                store(copy, at, lanes, w - v)

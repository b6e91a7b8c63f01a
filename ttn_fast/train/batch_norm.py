"""Batch norm over the whole batch, when several processes each hold a part of it.

torch's SyncBatchNorm runs only on GPUs, and would replace timm's subclasses, which also apply an activation. This
steps in below the modules, at the function that they all call.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ttn_fast.kernels.tensors import accumulator


class SyncedBatchNorm(TorchFunctionMode):
    """Inside it, `F.batch_norm` in training takes its statistics from every process."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_learning = func is F.batch_norm and kwargs["training"]
        return (_batch_norm if is_learning else func)(*args, **(kwargs or {}))


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    wide, by_channel = accumulator(x), [-1] + [1] * (x.ndim - 2)
    variance, mean = (part.double() for part in torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0))
    sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (x.numel() // x.shape[1])
    count, total, squares = _SumOfRanks.apply(sums)
    mean = total / count
    variance = squares / count - mean**2  # in float64, which bears the cancellation
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt().to(wide.dtype) * (1 if weight is None else weight)
    y = (wide - mean.to(wide.dtype).view(by_channel)) * scale.view(by_channel)
    return (y if bias is None else y + bias.view(by_channel)).to(x.dtype)


class _SumOfRanks(torch.autograd.Function):
    """Every rank's loss depends on each rank's term, so the gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, term: Tensor) -> Tensor:
        dist.all_reduce(total := term.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOfRanks.apply(gradient)

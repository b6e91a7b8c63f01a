"""Faster operators on a CPU, for training and for frozen weights. They serve any library's model, unaltered."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ttn_fast.kernels.convolve import convolve
from ttn_fast.kernels.linear_int8 import LinearInt8
from ttn_fast.kernels.tensors import has_cpu_kernel
from ttn_fast.utils.devices import cpu_flags

_PIXELS_A_THREAD = 16 * 227**2
_USUAL_ROWS = 1024  # oneDNN chooses the weights' layout for this many
_FEWEST_CHANNELS = 32  # over fewer, a convolution has few products to save

_Linear = Callable[[Tensor, Tensor | None, torch.dtype], Tensor]


def float32_kernels_win(device: torch.device, dtype: torch.dtype) -> bool:
    """Those built on `multiply` need AVX-512's registers, and cannot keep up with a matrix unit's bfloat16."""
    if device.type != "cpu" or "avx512f" not in cpu_flags():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and "amx_bf16" not in cpu_flags())


def in_parts(function: Callable[[Tensor], Tensor], images: Tensor, side: int) -> Tensor:
    """Few enough images at a time for the cache. The last part overlaps, as rounding can depend on a part's size."""
    parts = -(-len(images) // (max(_PIXELS_A_THREAD // side**2, 1) * torch.get_num_threads()))
    if parts < 2:
        return function(images)
    size = -(-len(images) // parts)
    found = [function(images[start : start + size]) for start in range(0, len(images) - size, size)]
    return torch.cat([*found, function(images[-size:])[size * len(found) - len(images) :]])


class TrainingOperators(TorchFunctionMode):
    """Within it, a plain 3×3 convolution is Winograd's wherever that is the faster."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_trained_conv2d if func is F.conv2d else func)(*args, **kwargs or {})


def _trained_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    is_plain = weight.shape[2:] == (3, 3) and stride in (1, (1, 1)) and dilation in (1, (1, 1))
    if not is_plain or padding not in (1, (1, 1)) or weight.shape[1] < _FEWEST_CHANNELS:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    y = convolve(input, weight, 1, groups)
    return y if bias is None else y.add_(bias[:, None, None])


class FrozenOperators(TorchFunctionMode):
    """Within it, weights are cast and reordered once and not at each call, and attention runs on our kernel.

    With `int8`, the dense layers that see a whole sequence multiply integers. One on a pooled vector costs too little.
    """

    def __init__(self, int8: bool = False) -> None:
        super().__init__()
        self._int8 = int8
        self._layers: dict[tuple[Tensor, torch.dtype], _Linear] = {}
        self._filters: dict[tuple[Tensor, torch.dtype], Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:
            func = self._linear
        elif func is F.conv2d:
            func = self._conv2d
        elif func is F.scaled_dot_product_attention:
            func = _attention
        return func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = _computed_in(input)
        if not _is_frozen(input, weight) or not _has_packed_linear(dtype):
            return F.linear(input, weight, bias)
        if (weight, dtype) not in self._layers:
            if self._int8 and input.ndim > 2:
                self._layers[weight, dtype] = LinearInt8(weight)
            else:
                packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _USUAL_ROWS)
                self._layers[weight, dtype] = partial(_packed_linear, packed)
        return self._layers[weight, dtype](input, bias, dtype)

    def _conv2d(self, input: Tensor, weight: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if _is_frozen(input, weight):
            if (key := (weight, _computed_in(weight))) not in self._filters:
                self._filters[key] = weight.to(key[1], memory_format=torch.channels_last)
            weight = self._filters[key]
        return F.conv2d(input, weight, *arguments, **options)


def _is_frozen(x: Tensor, weight: Tensor) -> bool:
    """A weight that is no parameter is computed anew at each call."""
    return isinstance(weight, nn.Parameter) and not torch.is_grad_enabled() and has_cpu_kernel(x, weight)


def _computed_in(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _has_packed_linear(dtype: torch.dtype) -> bool:
    if "avx2" not in cpu_flags() or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _packed_linear(packed: Tensor, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    bias = None if bias is None else bias.to(dtype)
    return torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, "none", [], "")


def _attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Ours takes no mask and no dropout."""
    given = [*arguments, *(option for name, option in options.items() if name != "scale")]
    is_plain = not any(isinstance(option, Tensor) or option for option in given)
    fits = query.ndim == 4 and query.shape == key.shape == value.shape and has_cpu_kernel(query, key, value)
    if (
        is_plain
        and fits
        and not torch.is_grad_enabled()
        and float32_kernels_win(query.device, dtype := _computed_in(query))
    ):
        from ttn_fast.kernels.attention import attention  # importing it compiles `multiply`

        return attention(query.to(dtype), key.to(dtype), value.to(dtype), options.get("scale"))
    return F.scaled_dot_product_attention(query, key, value, *arguments, **options)

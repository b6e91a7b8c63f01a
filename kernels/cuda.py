"""Launching the kernels of csrc/ on torch's tensors and current stream. CuPy compiles each with NVRTC on first use.

Torch allocates everything, and nothing is copied or waited for, so a CUDA graph can capture a launch.
"""

import functools
from collections.abc import Sequence
from importlib import import_module, resources
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ttn_fast.kernels import selftest
from ttn_fast.utils.log import logger

SOURCES = (
    "sigmoid_cross_entropy",
    "crop_flip_normalise",
    "crop_resize",
    "bias_relu_pool_lrn",
    "dropout",
    "sgd_update",
    "kl_topk",
    "resize_planes",
)
BLOCK, WARP = 256, 32  # threads, as in csrc/common.cuh
OPTIONS = ("--std=c++17",)
TYPES = {torch.float32: "float", torch.bfloat16: "bf16", torch.float16: "fp16"}

Argument = Tensor | np.generic | None

_failures: dict[torch.device, dict[str, str]] = {}


@functools.cache
def why_unavailable() -> str:
    """Empty if the kernels can be launched."""
    try:
        version = import_module("cupy").__version__
    except ImportError:
        return "CuPy is not installed"
    return "" if int(version.split(".")[0]) >= 14 else f"CuPy {version} is older than 14"


def has_kernel(source: str, *tensors: Tensor) -> bool:
    """Whether these can go to the kernels of csrc/`source`.cu. If not, the operator runs its reference."""
    fits = all(is_gpu(tensor.device) and tensor.dtype in TYPES and tensor.numel() for tensor in tensors)
    return fits and not is_traced() and not why_unavailable() and source not in failures(tensors[0].device)


def failures(device: torch.device) -> dict[str, str]:
    """The sources whose kernels failed their self-test on this card, each with the cause."""
    if device not in _failures:
        tests = {source: ["ttn_fast.kernels.selftests:errors", source] for source in SOURCES}
        results = selftest.results("the CUDA kernels", tests, device)
        _failures[device] = {source: result.problem for source, result in results.items() if result.problem}
        for source, problem in _failures[device].items():
            logger.warning(
                f"The CUDA kernel {source} failed its self-test ({problem}), so PyTorch's operators run in its place. "
                f"To test it again, delete {selftest.folder()}."
            )
    return _failures[device]


def assume_failures(device: torch.device, sources: Sequence[str]) -> None:
    """For a self-test's own process, which must not start another."""
    _failures[device] = dict.fromkeys(sources, "it failed in the parent process")


def is_traced() -> bool:
    """torch.compile, export and trace can follow only torch's own operators, so they get the references."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def pack_width(length: int, *tensors: Tensor) -> int:
    """How many values a thread moves at once, in runs of `length`."""
    return 1 if length % 8 or any(tensor.data_ptr() % 16 for tensor in tensors) else 8


def blocks(threads: int) -> int:
    return -(-threads // BLOCK)


def launch(source: str, kernel: str, template: Sequence[Any], grid: int, *arguments: Argument | int | float) -> None:
    """Run `kernel<template>` of csrc/`source`.cu. A Python number goes as `int` or `float`, and None as a null."""
    if any(isinstance(value, Tensor) and not value.is_contiguous() for value in arguments):
        raise ValueError("Kernels index memory directly, so their tensors must be contiguous.")
    typed = [
        np.int32(value) if isinstance(value, int) else np.float32(value) if isinstance(value, float) else value
        for value in arguments
    ]
    run(source, instance_name(kernel, template), grid, typed)


def instance_name(kernel: str, template: Sequence[Any]) -> str:
    return f"{kernel}<{', '.join(TYPES.get(part) or str(part).lower() for part in template)}>" if template else kernel


def source_code(source: str) -> str:
    folder = resources.files("ttn_fast") / "csrc"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in ("common.cuh", f"{source}.cu"))


def run(source: str, name: str, grid: int, arguments: Sequence[Argument]) -> None:
    import cupy

    devices = {value.device for value in arguments if isinstance(value, Tensor)}
    if len(devices) != 1:
        raise ValueError(f"{name} needs all its tensors on one device, not on {', '.join(map(str, devices))}.")
    values = [
        value if isinstance(value, np.generic) else np.uint64(0 if value is None else value.data_ptr())
        for value in arguments
    ]
    (device,) = devices
    handle = torch.cuda.current_stream(device).cuda_stream
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))  # older torch streams lack this protocol
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(stream):
        _compiled(source, name, device.index)((grid,), (BLOCK,), tuple(values))


@functools.cache
def _compiled(source: str, name: str, _device: int) -> Any:
    import cupy

    return cupy.RawModule(code=source_code(source), options=OPTIONS, name_expressions=[name]).get_function(name)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy on `device`. It goes through pinned memory, so the host does not wait for the work queued there."""
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=device.type == "cuda")
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)

"""Handing torch tensors to the Numba kernels, with no copy."""

import os
import threading
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ttn_fast.kernels import cuda
from ttn_fast.utils.devices import install_command

# Without OpenMP, Numba's thread pool aborts when two Python threads enter it at once.
_one_launch = threading.Lock()
_pool_owner: int | None = None  # GNU OpenMP does not survive a fork: Numba ends a child that uses its parent's pool


def has_cpu_kernel(*tensors: Tensor) -> bool:
    """The Numba kernels take float32 and bfloat16 on the CPU. Everything else runs the reference."""
    fits = all(tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) for tensor in tensors)
    return fits and not cuda.is_traced() and _pool_owner in (None, os.getpid())


def describe_operators(device: torch.device) -> str:
    if device.type != "cuda":
        return "Numba kernels"
    if problem := cuda.why_unavailable():
        return f"PyTorch's, which are slower ({problem}; get it with {install_command()})"
    failed = ", ".join(cuda.failures(device))
    return f"CUDA kernels, but PyTorch's for {failed}, which failed the self-test" if failed else "CUDA kernels"


def accumulator(tensor: Tensor) -> Tensor:
    """`tensor` in the type that sums are kept in: float32, unless it is already float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_output(y_NHWC: Tensor) -> Tensor:
    """NCHW, for an autograd function to return. It is no view, as autograd would refuse to change one in place."""
    return y_NHWC.permute(0, 3, 1, 2).detach()


def as_array(tensor: Tensor) -> np.ndarray:
    if not tensor.is_contiguous():
        raise ValueError("Kernels index memory directly, so their tensors must be contiguous.")
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def launch(kernel: Any, *arguments: Any) -> Any:
    """Run a parallel kernel on as many threads as torch uses. On Linux the two share one OpenMP pool."""
    global _pool_owner
    threads, _pool_owner = torch.get_num_threads(), os.getpid()
    with _one_launch:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != threads:  # starting Numba's pool resets the shared count
            torch.set_num_threads(threads)
        return kernel(*(as_array(value) if isinstance(value, Tensor) else value for value in arguments))

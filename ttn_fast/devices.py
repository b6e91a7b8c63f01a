"""Choosing the device and the precision, and saying why."""

import ctypes
import functools
import platform
from pathlib import Path

import torch

from ttn_fast.errors import InputError
from ttn_fast.threads import thread_limit

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_threads_before_limit: int | None = None


def choose_device(name: str | torch.device = "auto") -> torch.device:
    _follow_thread_limit()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = str(name).lower().partition(":")
    if kind == "cpu" and not number:
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise InputError(f"The device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if int(number or 0) >= (found := torch.cuda.device_count()):
        raise InputError(
            f"--device {name} is not there: torch {torch.__version__} finds {found} CUDA GPUs. "
            "Check the driver with nvidia-smi and install a CUDA build of torch, or use --device cpu."
        )
    return torch.device("cuda", int(number or 0))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_cpu_info().get('model name') or platform.machine()}, {torch.get_num_threads()} threads"


def choose_precision(name: str, device: torch.device) -> tuple[str, str]:
    """The precision to compute in, and the reason for it."""
    if name in DTYPES:
        return name, "as asked"
    if name != "auto":
        raise InputError(f"The precision must be auto, {', '.join(DTYPES)}, not {name!r}.")
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
        return ("bf16", "the GPU has bf16 tensor cores") if native else ("fp16", "the GPU predates bf16")
    # Without these instructions bf16 is emulated, and slower than fp32.
    flags = (_cpu_info().get("flags") or _cpu_info().get("Features") or "").split()
    if {"avx512_bf16", "amx_bf16", "bf16"} & set(flags) and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return "bf16", "the processor has bf16 instructions"
    return "fp32", "no bf16 instructions were found"


def keep_freed_memory() -> None:
    """Have glibc reuse large buffers. By default it unmaps them, and every step pays for their page faults again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)


def _follow_thread_limit() -> None:
    global _threads_before_limit
    if limit := thread_limit():
        _threads_before_limit = _threads_before_limit or torch.get_num_threads()
        torch.set_num_threads(limit)
    elif _threads_before_limit:
        torch.set_num_threads(_threads_before_limit)
        _threads_before_limit = None


@functools.cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}

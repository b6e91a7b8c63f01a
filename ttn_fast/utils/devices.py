"""Choosing the device and the precision, and saying why."""

import ctypes
import functools
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from ttn_fast.errors import InputError, extra_command
from ttn_fast.utils.log import counted
from ttn_fast.utils.parallel import launcher_number, local_process_count, thread_limit

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INT8 = "int8"  # a precision for embedding only

_OUT_OF_MEMORY = (
    r"(?i)CUDA.*out.of.memory|cudaErrorMemoryAllocation|STATUS_ALLOC_FAILED|Can't allocate \d+ bytes on device"
)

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
    index = int(number) if number else launcher_number("LOCAL_RANK", 0)
    if index >= (found := torch.cuda.device_count()):
        raise InputError(
            f"The device cuda:{index} is not there: torch {torch.__version__} finds {found} CUDA GPUs. "
            "Check the driver with nvidia-smi and install a CUDA build of torch, or use --device cpu."
        )
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_cpu_info().get('model name') or platform.machine()}, {counted(torch.get_num_threads(), 'thread')}"


def choose_precision(name: str, device: torch.device) -> tuple[str, str]:
    """The precision to compute in, and the reason for it."""
    if name in DTYPES:
        return name, "as asked"
    if name != "auto":
        raise InputError(f"The precision must be auto, {', '.join(DTYPES)} or, to embed, {INT8}; not {name!r}.")
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
        return ("bf16", "the GPU has bf16 tensor cores") if native else ("fp16", "the GPU predates bf16")
    # Without these instructions bf16 is emulated, and slower than fp32.
    if {"avx512_bf16", "amx_bf16", "bf16"} & cpu_flags() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return "bf16", "the processor has bf16 instructions"
    return "fp32", "no bf16 instructions were found"


def why_no_int8(device: torch.device) -> str | None:
    """Without VNNI, products of bytes are slow, and their sums saturate."""
    if device.type != "cpu":
        return "it runs only on a CPU, and a GPU is faster without it"
    return None if {"avx512_vnni", "avx_vnni"} & cpu_flags() else "this processor has no VNNI instructions"


def precision_of_query(stored: str, device: str) -> str:
    """That of the index. Where int8 cannot run, the default's vectors are near enough to it."""
    return "auto" if stored == INT8 and why_no_int8(choose_device(device)) else stored


def cpu_flags() -> set[str]:
    return set((_cpu_info().get("flags") or _cpu_info().get("Features") or "").split())


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available // local_process_count()


def install_command() -> str:
    """What brings DALI and CuPy for the CUDA that torch was built with."""
    return extra_command("cuda12" if (torch.version.cuda or "").startswith("12") else "cuda13")


def is_gpu_fault(error: Exception) -> bool:
    """Decoders raise one type for a bad picture and for a GPU that is full or broken."""
    return bool(re.search(r"CUDA|allocate|ALLOCATOR|Failed to (create|initiali)", str(error)))


def is_out_of_memory(error: Exception) -> bool:
    """Only torch's error has a class for a full GPU, not DALI's or CuPy's."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search(_OUT_OF_MEMORY, str(error)))


@contextmanager
def naming_what_to_lower(settings: str) -> Iterator[None]:
    """For work that may run out of GPU memory."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"The GPU ran out of memory. {settings}, or stop what else uses the GPU.") from None


@contextmanager
def restoring_torch_settings() -> Iterator[None]:
    """Around work that calls `tune_process`, so that a host program's own networks run as before."""
    benchmark, device = (
        torch.backends.cudnn.benchmark,
        torch.cuda.current_device() if torch.cuda.is_initialized() else None,
    )
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        if device is not None:
            torch.cuda.set_device(device)


def tune_process(device: torch.device, shapes_vary: bool = False) -> None:
    """Process-wide settings that suit many batches."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not shapes_vary  # it tries every algorithm for each new shape
    # By default glibc unmaps large buffers, and every step pays for their page faults again.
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

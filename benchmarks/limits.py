"""What this machine is, and the most that it can do: a large matrix product's FLOP/s, and bytes read a second."""

import platform
from importlib import metadata
from typing import Any

import torch

from ttn_fast.apps.profile.layers import matrix_product_flops
from ttn_fast.apps.profile.trials import seconds_per_call
from ttn_fast.errors import is_installed
from ttn_fast.utils.devices import DTYPES, choose_precision, describe_device

_PACKAGES = ("torch", "torchvision", "numba", "numpy", "pillow", "gensim", "simplemma")
_BEYOND_ANY_CACHE = 2**30  # bytes


def machine(device: torch.device) -> dict[str, Any]:
    precision, packages = choose_precision("auto", device)[0], [*_PACKAGES, *["faiss-cpu"] * is_installed("faiss")]
    return {
        "device": describe_device(device),
        "host": describe_device(torch.device("cpu")),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "precision": precision,
        "versions": {"python": platform.python_version()} | {name: metadata.version(name) for name in packages},
    }


def measure(device: torch.device) -> dict[str, float]:
    """By the names that a race gives its work. Each is the best of three tries."""

    def flops(dtype: torch.dtype) -> float:
        return max(matrix_product_flops(device, dtype, 1) for _ in range(3))

    def bandwidth(where: torch.device) -> float:
        values = torch.ones(_BEYOND_ANY_CACHE // 4, device=where)
        return _BEYOND_ANY_CACHE / min(seconds_per_call(values.sum, where, 0.5) for _ in range(3))

    limits = {f"{name} FLOP": flops(DTYPES[name]) for name in sorted({"fp32", choose_precision("auto", device)[0]})}
    limits |= {f"{where.type} bytes": bandwidth(where) for where in {device, torch.device("cpu")}}
    return {name: float(f"{limit:.3g}") for name, limit in limits.items()}

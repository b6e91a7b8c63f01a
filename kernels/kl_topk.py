"""The k rows nearest to each query by KL divergence. For arrays, torch is never imported."""

import operator
from typing import Any

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.kernels.kl_screen import CpuSearch


def kl_topk(queries: Any, database: Any, k: int, reverse: bool = False) -> tuple[Any, Any]:
    """`(distances, indices)` of each query's `k` nearest rows by KL(query ‖ row), or KL(row ‖ query) if `reverse`.

    Takes arrays or tensors, and returns what the queries are. Ties go to the lower row. If either is on a GPU the
    search runs there, and a database in host memory streams through it.

    Args:
        queries, database: Distributions, `[n, topics]` and `[rows, topics]`.

    Returns:
        Two `[n, k]` matrices, nearest first.

    Example:
        >>> distances, indices = ttn_fast.kl_topk(texts, images, k=10)
    """
    return KLIndex(database).search(queries, k, reverse=reverse)


class KLIndex:
    """A database of distributions, prepared once per direction. It keeps `database`, which must not change.

    Example:
        >>> distances, indices = ttn_fast.KLIndex(images).search(texts, k=10)
    """

    def __init__(self, database: Any) -> None:
        is_half = isinstance(database, np.ndarray) and database.dtype == np.float16  # a copy would double it
        self._rows = _matrix(database, "database", np.float16 if is_half else np.float32)
        self._on_cpu: dict[bool, CpuSearch] = {}
        self._on_gpu: dict[tuple[Any, bool], Any] = {}

    def search(self, queries: Any, k: int, reverse: bool = False) -> tuple[Any, Any]:
        """As `kl_topk`."""
        if (k := operator.index(k)) < 1:
            raise InputError(f"k must be 1 or more, not {k}.")
        k, checked = min(k, len(self._rows)), _matrix(queries, "queries")
        if checked.shape[1] != self._rows.shape[1]:
            raise InputError(f"The queries have {checked.shape[1]} columns, and the database {self._rows.shape[1]}.")
        found: tuple[Any, Any]
        if k == 0 or len(checked) == 0:
            found = np.empty((len(checked), k), np.float32), np.empty((len(checked), k), np.int64)
        elif device := _gpu_of(self._rows, checked):
            from ttn_fast.kernels.kl_topk_gpu import GpuSearch

            found = self._on_gpu.setdefault((device, reverse), GpuSearch(self._rows, device, reverse)).search(
                checked, k
            )
        else:
            if reverse not in self._on_cpu:
                self._on_cpu[reverse] = CpuSearch(self._rows, reverse)
            found = self._on_cpu[reverse].search(checked, k)
        return _like(queries, found[0]), _like(queries, found[1])


def _matrix(values: Any, name: str, dtype: type = np.float32) -> Any:
    """A checked matrix: an array, or a float32 tensor if it is on a GPU."""
    if hasattr(values, "detach"):
        values = values.detach().float()
    if not getattr(values, "is_cuda", False):
        values = np.ascontiguousarray(values.cpu().numpy() if hasattr(values, "detach") else values, dtype)
    if values.ndim != 2 or values.shape[1] == 0:
        raise InputError(f"The {name} must be [rows, topics], not {list(values.shape)}.")
    if len(values) and not (values.min() >= 0 and float(values.max()) < 1e18):  # false of NaN too
        raise InputError(f"KL compares distributions, but the {name} holds a negative, NaN or unbounded value.")
    return values


def _gpu_of(*matrices: Any) -> Any:
    return next((matrix.device for matrix in matrices if not isinstance(matrix, np.ndarray)), None)


def _like(model: Any, values: Any) -> Any:
    if hasattr(model, "detach"):
        import torch

        return torch.as_tensor(values, device=model.device)
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()

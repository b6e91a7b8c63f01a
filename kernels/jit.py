"""Numba's compiler, as every CPU kernel uses it."""

import functools
from collections.abc import Callable
from typing import Any

from numba import njit

from ttn_fast.utils.log import logger


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """The code is kept beside its source or, for a read-only install, in the user's cache folder."""

    def compiled(function: Callable[..., Any]) -> Any:
        decorator = functools.partial(njit, nogil=True, error_model="numpy", **options)
        try:
            return decorator(cache=True)(function)
        except RuntimeError:  # neither can be written, as in a read-only container
            _advise_once()
            return decorator()(function)

    return compiled


@functools.cache
def _advise_once() -> None:
    logger.warning(
        "Kernels compile at every start, as there is nowhere to keep them. Set NUMBA_CACHE_DIR to a writable folder."
    )

"""Where evaluations keep what is costly to compute, and safe to delete."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.storage.checksums import append_checksum, is_whole
from ttn_fast.utils.files import PathLike, naming_full_disk, sync
from ttn_fast.utils.log import logger


def cache_folder(cache: PathLike | None) -> Path:
    folder = Path(cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ttn-fast"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --cache.") from None
    return folder


def is_cached(file: Path) -> bool:
    """Whether it is there and whole."""
    if not file.exists():
        return False
    if not (is_usable := is_whole(file)):
        logger.warning(f"{file} is damaged, so it is computed again.")
    return is_usable


def keep(written: Path, file: Path) -> None:
    """Move a finished `.npy` into the cache, with a checksum at its end that NumPy passes over."""
    append_checksum(written)
    sync(written)
    written.replace(file)


def cached_array(file: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if is_cached(file):
        return np.load(file)
    array = compute()
    # A scratch folder of its own, as runs may share a cache.
    with naming_full_disk(file), TemporaryDirectory(prefix=".partial-", dir=file.parent) as scratch:
        np.save(written := Path(scratch, file.name), array)
        keep(written, file)
    return array

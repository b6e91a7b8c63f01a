"""Checkpoints: one safetensors file each, which counts only once it has been renamed into place.

The step pays for one copy of the state. A thread checks that copy and writes it.
"""

import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ttn_fast.errors import TrainingError, diverged
from ttn_fast.models.factory import FORMAT_KEY, save_tensors
from ttn_fast.storage.artefact import FORMAT, newer_format
from ttn_fast.utils.files import atomic
from ttn_fast.utils.log import logger
from ttn_fast.utils.parallel import low_priority_thread

_FOLDER, _KEPT = "checkpoints", 3
_CHECKSUM = "crc32"
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Checkpoints:
    def __init__(self, model_folder: Path, scratch: Path) -> None:
        self._model_folder, self._scratch = model_folder, scratch
        self._first: tuple[Path, Callable[[], None]] | None = None
        self._thread = low_priority_thread()
        self._writing: Future[None] | None = None
        self._copy: dict[str, Tensor] = {}
        self._last_saved = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def put_first_in(self, folder: Path, then: Callable[[], None]) -> None:
        """The next checkpoint goes under `folder`, and `then` is to move it into place."""
        self._first = folder, then

    def reserve(self, state: dict[str, Tensor]) -> None:
        """Room for the copy, before the first step: new memory takes ten times as long to fill."""
        self._copy = {
            name: torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            for name, tensor in state.items()
        }

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        self.wait()
        for name, tensor in state.items():
            if tensor.is_cuda:
                self._copy[name].copy_(tensor, non_blocking=True)
            else:  # torch's threads would wait for each other, tensor by tensor, while the decoders have the cores
                np.copyto(self._copy[name].numpy(), tensor.numpy())
        copied = torch.cuda.current_stream().record_event() if any(t.is_cuda for t in state.values()) else None
        self._writing, self._last_saved = self._thread.submit(self._write, step, copied), time.monotonic()

    def is_due(self, seconds: float) -> bool:
        """Whether the last one is that old, and on disk. With 0, the step waits for that instead."""
        is_writing = self._writing is not None and not self._writing.done()
        return not seconds or (time.monotonic() - self._last_saved >= seconds and not is_writing)

    def wait(self) -> None:
        """Until the last one is on disk. Raises what went wrong with it."""
        if self._writing:
            self._writing.result()

    def has_failed(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def newest(self) -> dict[str, Tensor] | None:
        return next(filter(None, map(load_state, reversed(checkpoint_files(self._model_folder)))), None)

    def keep_newest(self, count: int) -> None:
        for path in checkpoint_files(self._model_folder)[::-1][count:]:
            path.unlink()

    def _write(self, step: int, copied: torch.cuda.Event | None) -> None:
        if copied:
            copied.synchronize()
        if not all(map(_is_finite, self._copy.values())):
            raise diverged("weights are", step)
        (folder, then), self._first = self._first or (self._model_folder, lambda: None), None
        path = folder / _FOLDER / f"step-{step:09}.safetensors"
        try:
            path.parent.mkdir(exist_ok=True)
            save_state(self._copy, path, self._scratch)
            then()
        except (OSError, SafetensorError) as error:
            raise TrainingError(
                f"Cannot write {path}: {error}. The same command resumes from the checkpoint before."
            ) from None
        self.keep_newest(_KEPT)


def checkpoint_files(model_folder: Path) -> list[Path]:
    return sorted((model_folder / _FOLDER).glob(f"step-{'[0-9]' * 9}.safetensors"))


def save_state(state: dict[str, Tensor], path: Path, scratch: Path) -> None:
    on_host = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    with atomic(path, scratch) as temporary:
        save_tensors(on_host | {_CHECKSUM: torch.tensor(_checksum(on_host))}, temporary)


def load_state(path: Path) -> dict[str, Tensor] | None:
    """A damaged file is set aside. One of a later release is refused, and stays."""
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(FORMAT_KEY, "")
        if version.isdecimal() and int(version) > FORMAT:
            raise newer_format(path, int(version))
        state = load_file(path)
        if state.pop(_CHECKSUM, None) == _checksum(state):
            return state
        cause = "its checksum is wrong"
    except SafetensorError as error:
        cause = str(error)
    logger.warning(f"{path} is damaged ({cause}), so it is set aside.")
    path.replace(path.with_suffix(".damaged"))
    return None


def _is_finite(tensor: Tensor) -> bool:
    """In NumPy, which stays on this thread. Torch would start a second pool, to fight the step's for the cores."""
    return bool(np.isfinite(tensor.numpy()).all())


def _checksum(state: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(state):
        checksum = zlib.crc32(state[name].numpy().data, zlib.crc32(name.encode(), checksum))
    return checksum


@contextmanager
def stop_requests(listens: bool) -> Iterator[list[signal.Signals]]:
    """The signals so far that ask a run to checkpoint and stop. A second Ctrl-C stops it at once.

    Python lets only the main thread listen.
    """
    received: list[signal.Signals] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(signal.Signals(number))

    listens = listens and threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in _SIGNALS if listens}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

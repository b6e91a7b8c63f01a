"""GPU work on other threads than the step's, such as decoding and uploads. On a CPU, all of this does nothing."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_changed = threading.Condition()
_working = _pauses = 0


@functools.cache
def side_stream(device: torch.device, job: str) -> torch.cuda.Stream | None:
    """The one stream for that job.

    Torch deals streams out of a pool of 32 for each priority, in turn. At the higher one, these few are never the
    step's, nor each other's.
    """
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


@contextmanager
def in_background(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Queue the block's work on `stream`. It is complete when the block ends, so any stream may use its results."""
    global _working
    if stream is None:
        yield
        return
    with _changed:
        _changed.wait_for(lambda: not _pauses)
        _working += 1
    try:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
            stream.synchronize()
    finally:
        with _changed:
            _working -= 1
            _changed.notify_all()


@contextmanager
def background_paused() -> Iterator[None]:
    """For capturing a graph, which fails if another thread synchronises the device, as a decoder's library may."""
    global _pauses
    try:
        with _changed:
            _pauses += 1
            _changed.wait_for(lambda: not _working)
        yield
    finally:
        with _changed:
            _pauses -= 1
            _changed.notify_all()


def finish(device: torch.device) -> None:
    """Wait for this thread's stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def received(tensor: Tensor) -> Tensor:
    """A tensor from a side stream, whose memory must not return there while this thread's stream still reads it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor

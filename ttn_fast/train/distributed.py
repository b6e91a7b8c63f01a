"""The ranks that torchrun started for one run. In a single process, nothing here communicates.

Tensors go through NCCL on GPUs and Gloo on CPUs. Stops and errors always go through Gloo, so they never wait for a GPU.
"""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ttn_fast.errors import InputError, TrainingError
from ttn_fast.utils.log import logger, muted
from ttn_fast.utils.parallel import process_count

T = TypeVar("T")

_SECONDS_BETWEEN_BEATS, _SECONDS_TO_LEAVE = 0.5, 5
_LOST = "Another process of this run ended or stopped answering. The same command resumes from the last checkpoint."


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    control_group: Any = None  # a Gloo group

    @property
    def is_primary(self) -> bool:
        """Only the primary rank writes, so the others need not see its disk."""
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        """Also in a process group of one, so that one GPU can try the code for many."""
        return self.world_size > 1 or self.control_group is not None

    def local_slice(self, count: int) -> slice:
        """This rank's slice of `count` things. The slices differ in length by one at most."""
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def sum(self, values: Iterable[float]) -> list[float]:
        total = torch.tensor(list(values), dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(total, group=self.control_group)
        return total.tolist()

    def gathered(self, items: list[T]) -> list[T]:
        """All the ranks' items, on every rank."""
        if self.world_size == 1:
            return items
        lists: list[Any] = [None] * self.world_size
        dist.all_gather_object(lists, items, self.control_group)
        return [item for each in lists for item in each]

    def on_primary(self, work: Callable[[], T]) -> T:
        """The primary rank does `work`, and every rank gets its result or its error."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome[0] = work() if self.is_primary else None
        except (InputError, TrainingError, OSError) as error:
            outcome[0] = error
        dist.broadcast_object_list(outcome, 0, self.control_group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def broadcast(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(sent := tensor.to(device).contiguous(), 0)
            tensor.copy_(sent)


SINGLE_PROCESS = DistributedContext()


@contextmanager
def distributed_context(device: torch.device, patience: float) -> Iterator[DistributedContext]:
    """If a rank dies, or is silent for `patience` seconds, the others end too."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized() and process_count() == 1:
        yield SINGLE_PROCESS
        return
    if is_ours := not dist.is_initialized():
        _start_group(device)
    context = DistributedContext(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    beats = dist.new_group(backend="gloo", timeout=timedelta(seconds=patience))
    with _heartbeat(beats), nullcontext() if context.is_primary else muted():
        try:
            yield context
        except RuntimeError as error:
            if isinstance(error, dist.DistError) or re.search(r"gloo.transport", str(error)):
                raise TrainingError(_LOST) from None
            raise
    for group in (
        [None] if is_ours else [context.control_group, beats]
    ):  # not after a failure, when it could wait for the dead
        dist.destroy_process_group(group)


def _start_group(device: torch.device) -> None:
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # a rule of graph capture; the heartbeat does its job
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    except ValueError as error:
        raise InputError(f"WORLD_SIZE is set, but not by torchrun ({error}). Use torchrun, or unset it.") from None


@contextmanager
def _heartbeat(group: Any) -> Iterator[None]:
    """A collective inside a CUDA graph waits for a dead process for ever, so a thread of its own keeps watch."""
    finished, left = threading.Event(), threading.Event()

    def beat() -> None:
        try:
            while not left.is_set():
                working = torch.tensor(int(not finished.wait(_SECONDS_BETWEEN_BEATS)))
                dist.all_reduce(working, group=group)
                if not working:
                    return
        except RuntimeError:
            if not finished.is_set() and not left.wait(_SECONDS_TO_LEAVE):
                logger.error(f"Error: {_LOST}")
                os._exit(1)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
        finished.set()
        thread.join()
    finally:
        left.set()
        thread.join(2 * _SECONDS_BETWEEN_BEATS)

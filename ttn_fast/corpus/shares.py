"""Which of an ingest's pieces are this process's, under torchrun or in a SLURM array."""

import os
from typing import NamedTuple

from ttn_fast.errors import InputError
from ttn_fast.threads import thread_count, thread_limit


class Share(NamedTuple):
    number: int = 0
    of: int = 1
    on_this_machine: int = 1

    def has(self, piece: int) -> bool:
        return piece % self.of == self.number

    @property
    def cores(self) -> int:
        return thread_limit() or max(thread_count() // self.on_this_machine, 1)


EVERYTHING = Share()


def own_share() -> Share:
    ranks, tasks = _variable("WORLD_SIZE", 1), _variable("SLURM_ARRAY_TASK_COUNT", 1)
    rank = _variable("RANK", -1) if ranks > 1 else 0
    if not 0 <= rank < ranks:
        raise InputError(f"WORLD_SIZE is {ranks}, so RANK must be from 0 to {ranks - 1}. Set both, or neither.")
    place = _variable("SLURM_ARRAY_TASK_ID", -1) - _variable("SLURM_ARRAY_TASK_MIN", 0) if tasks > 1 else 0
    task, between = divmod(place, max(_variable("SLURM_ARRAY_TASK_STEP", 1), 1))
    if between or not 0 <= task < tasks:
        raise InputError(f"The tasks of this SLURM array are not evenly numbered. Use --array=0-{tasks - 1}.")
    return Share(task * ranks + rank, tasks * ranks, max(_variable("LOCAL_WORLD_SIZE", 1), 1))


def _variable(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise InputError(f"{name} must be a whole number, not {os.environ[name]!r}.") from None

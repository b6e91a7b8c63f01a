"""Which of a command's pieces are this process's, under torchrun or in a SLURM array."""

from typing import NamedTuple

from ttn_fast.errors import InputError
from ttn_fast.threads import launcher_number


class Share(NamedTuple):
    number: int = 0
    of: int = 1

    def has(self, piece: int) -> bool:
        return piece % self.of == self.number


EVERYTHING = Share()


def own_share() -> Share:
    ranks, tasks = launcher_number("WORLD_SIZE", 1), launcher_number("SLURM_ARRAY_TASK_COUNT", 1)
    rank = launcher_number("RANK", -1) if ranks > 1 else 0
    if not 0 <= rank < ranks:
        raise InputError(f"WORLD_SIZE is {ranks}, so RANK must be from 0 to {ranks - 1}. Set both, or neither.")
    place = launcher_number("SLURM_ARRAY_TASK_ID", -1) - launcher_number("SLURM_ARRAY_TASK_MIN", 0) if tasks > 1 else 0
    task, between = divmod(place, max(launcher_number("SLURM_ARRAY_TASK_STEP", 1), 1))
    if between or not 0 <= task < tasks:
        raise InputError(f"The tasks of this SLURM array are not evenly numbered. Use --array=0-{tasks - 1}.")
    return Share(task * ranks + rank, tasks * ranks)

"""A resumable job that processes share. Its work directory lies hidden in `--out`."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock, Timeout

from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import DamagedRecord, digest, read_sealed, write_sealed
from ttn_fast.storage.output import Output, Plan
from ttn_fast.utils.parallel import launcher_number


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


_FEW_PARTS = 8
_PLAN = "plan.json"


class Workshop:
    def __init__(
        self,
        output: Output,
        share: Share,
        command: str,
        done: Callable[[Path], Iterable[object]],
    ) -> None:
        self._output, self._share, self._done_parts = output, share, done
        self._root = output.path / f".ttn-{command}"
        self.scratch = self._root / f"share-{share.number}-of-{share.of}"  # this run's own
        self._lock = FileLock(f"{self.scratch}.lock", timeout=0)
        self._parts_before = self._count_parts()

    def __enter__(self) -> Self:
        running = self._running()
        if self.scratch.name in running or any(not name.endswith(f"-of-{self._share.of}") for name in running):
            raise InputError(f"Another run is writing {self._output.path}. Wait for it, or choose another --out.")
        shutil.rmtree(self.scratch, ignore_errors=True)  # left by a run that was killed
        self.scratch.mkdir(parents=True)
        self._lock.acquire()
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        shutil.rmtree(self.scratch)
        self._lock.release()
        parts = self._count_parts()
        # A short run that was refused leaves nothing, so that the mended source needs no --overwrite.
        was_in_vain = isinstance(failure, InputError) and not self._parts_before and parts < _FEW_PARTS
        if (was_in_vain or not parts) and not self._running():
            shutil.rmtree(self._root)

    def has_company(self) -> bool:
        return bool(self._running())

    def begin(self, plan: Plan) -> Path:
        """The folder for this plan's parts, with those that are done. Another plan's need `overwrite`."""
        begun, plan = self._begun(), self._as_begun(plan)
        for other in set(self._root.glob("parts-*")) - {self._folder(plan)}:
            if any(self._done_parts(other)):
                self._output.refuse_unless_overwriting(["it is unfinished", *plan.differences(begun or plan)])
                self._remove(other)
        write_sealed(self._root / _PLAN, {"settings": plan.settings, "inputs": plan.inputs})
        self._folder(plan).mkdir(exist_ok=True)
        return self._folder(plan)

    def clear(self, plan: Plan) -> None:
        if (folder := self._folder(self._as_begun(plan))).exists():
            self._remove(folder)

    def _begun(self) -> Plan | None:
        """A damaged record costs nothing, since a folder's name is a hash of its plan."""
        with suppress(FileNotFoundError, DamagedRecord):
            return Plan(**read_sealed(self._root / _PLAN, ""))
        return None

    def _as_begun(self, plan: Plan) -> Plan:
        """An earlier release may have recorded the same plan with fewer settings."""
        return begun if (begun := self._begun()) and not plan.differences(begun) else plan

    def _remove(self, folder: Path) -> None:
        # Renamed first, so that a kill leaves all of the parts or none.
        shutil.rmtree(folder.rename(self.scratch / "cleared"))

    def _folder(self, plan: Plan) -> Path:
        return self._root / f"parts-{digest([plan.settings, plan.inputs])}"

    def _count_parts(self) -> int:
        return sum(1 for folder in self._root.glob("parts-*") for _ in self._done_parts(folder))

    def _running(self) -> list[str]:
        """The shares that other processes are working on."""
        running = []
        for file in self._root.glob("*.lock"):
            if not (self._lock.is_locked and file.stem == self.scratch.name):
                try:
                    with FileLock(file, timeout=0):
                        pass
                except Timeout:
                    running.append(file.stem)
        return running

"""A run that replaces another keeps its record, log and checkpoint aside, until that first checkpoint is on disk.

One rename then makes it the folder's run. The moves that follow can be finished from wherever a kill stopped them.
"""

import shutil
from pathlib import Path

from ttn_fast.models.bundle import RUN
from ttn_fast.train.checkpoints import checkpoint_files
from ttn_fast.train.metrics import event_files
from ttn_fast.utils.files import sync_folder

_ASIDE, _TAKING_OVER = ".ttn-next-run", ".ttn-taking-over"


def begin_aside(model: Path) -> Path:
    (folder := model / _ASIDE).mkdir()
    return folder


def take_over(model: Path) -> None:
    sync_folder(model / _ASIDE)
    (model / _ASIDE).rename(model / _TAKING_OVER)
    sync_folder(model)
    settle(model)


def settle(model: Path) -> None:
    """Finish a takeover that had begun, and drop a run that never reached one."""
    shutil.rmtree(model / _ASIDE, ignore_errors=True)
    if not (new := model / _TAKING_OVER).exists():
        return
    if (new / RUN).exists():  # it moves first, so until then all these are the old run's
        for file in [*checkpoint_files(model), *event_files(model)]:
            file.unlink()
        (new / RUN).replace(model / RUN)
    for file in sorted(file for file in new.rglob("[!.]*") if file.is_file()):
        (place := model / file.relative_to(new)).parent.mkdir(exist_ok=True)
        file.replace(place)
    shutil.rmtree(new)


def run_file(model: Path) -> Path:
    """For a reader that has not locked the folder, and so cannot `settle` it."""
    return new if (new := model / _TAKING_OVER / RUN).exists() else model / RUN

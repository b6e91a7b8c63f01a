"""Whether the run in a MODEL's folder may go on, and how another run replaces it.

A run's plan is stored before its first step, long before its manifest. A run that replaces another keeps its plan, log
and first checkpoint aside until that checkpoint is on disk. One rename then makes it the folder's run, and the moves
that follow can be finished from wherever a kill stopped them.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.models.factory import RUN
from ttn_fast.storage.artefact import Artefact, read_sealed, write_sealed
from ttn_fast.storage.output import Output, Plan
from ttn_fast.train.checkpoints import checkpoint_files
from ttn_fast.train.metrics import event_files
from ttn_fast.utils.files import sync_folder

_STAGED, _COMMITTED = ".ttn-next-run", ".ttn-taking-over"
FREE_TO_CHANGE = {
    "feed.loader",
    "train.compile",
    "train.cuda_graph",
    "train.log_every",
    "train.checkpoint_every",
    "train.checkpoint_seconds",
    "train.patience",
}


@dataclass(frozen=True)
class RunPlan(Plan):
    earlier_corpus: str = ""  # for a run of format 1, which did not record it

    def differences(self, earlier: Plan) -> list[str]:
        settings, inputs = earlier.settings, {"corpus": self.earlier_corpus or self.inputs["corpus"]} | earlier.inputs
        for folder in {"backbone", "text_encoder"} & self.inputs.keys() & inputs.keys():
            settings = settings | {f"model.{folder}": self.settings[f"model.{folder}"]}  # it counts by its files
        return super().differences(Plan(settings, inputs))


def corpus_of(model: Artefact | None) -> str:
    """The fingerprint of its corpus, as long as its targets are where they were."""
    with suppress(InputError):
        return model.input("targets").inputs["corpus"]["fingerprint"] if model else ""
    return ""


def started(folder: Path) -> tuple[str | None, dict[str, Any]]:
    """The recipe of the run in that folder, and its settings but for those that are free to change."""
    with suppress(InputError, OSError):  # a finished run needs no record, and `continues` names the damage
        record = _stored(folder)
        return record.get("recipe"), record.get("settings") or Artefact.read_manifest(folder).settings
    return None, {}


def continues(output: Output, plan: Plan, has_checkpoint: bool) -> bool:
    """True if the checkpoints there lead on to `plan`. Replacing another run needs `overwrite`."""
    try:
        stored = _stored(output.path)
    except InputError:
        if output.overwrite:
            return False
        raise
    if has_checkpoint and not stored:
        output.refuse_unless_overwriting([f"its {RUN} is missing, so nothing says which run its checkpoints are of"])
    if stored:
        earlier = Plan(stored["settings"], stored["inputs"])
    elif output.previous:
        earlier = Plan.of(output.previous)
    else:
        return False
    steps = plan.settings["train.steps"]
    if stored and earlier.settings["train.schedule"] == "step" and earlier.settings["train.steps"] < steps:
        earlier = replace(earlier, settings=earlier.settings | {"train.steps": steps})
    problems = plan.differences(earlier)
    if output.previous and not has_checkpoint and not problems and output.previous.summary["steps"] < steps:
        problems = ["its checkpoints are gone, so it would train from the start"]
    if problems:
        output.refuse_unless_overwriting(problems)
    return bool(stored) and not problems


def record(folder: Path, plan: Plan, recipe: str) -> None:
    write_sealed(folder / RUN, {"recipe": recipe, "settings": plan.settings, "inputs": plan.inputs})


def _stored(folder: Path) -> dict[str, Any]:
    file = run_file(folder)
    return read_sealed(file, "Restore it, or start again with --overwrite.") if file.exists() else {}


def stage_replacement(model: Path) -> Path:
    (folder := model / _STAGED).mkdir()
    return folder


def commit_replacement(model: Path) -> None:
    sync_folder(model / _STAGED)
    (model / _STAGED).rename(model / _COMMITTED)
    sync_folder(model)
    finish_replacement(model)


def finish_replacement(model: Path) -> None:
    """Finish a replacement that was committed, and drop one that was only staged."""
    shutil.rmtree(model / _STAGED, ignore_errors=True)
    if not (new := model / _COMMITTED).exists():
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
    """For a reader that has not locked the folder, and so cannot finish a replacement."""
    return new if (new := model / _COMMITTED / RUN).exists() else model / RUN

"""Whether a MODEL folder's run may go on. Its plan is stored before the first step, long before its manifest."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttn_fast.artefact import FORMAT
from ttn_fast.files import write_json
from ttn_fast.model.bundle import RUN
from ttn_fast.output import Output, Plan

FREE_TO_CHANGE = {"feed.loader", "train.cuda_graph", "train.log_every", "train.checkpoint_every", "train.patience"}


def started_recipe(folder: Path) -> str | None:
    return _stored(folder).get("recipe")


def continues(output: Output, plan: Plan, has_checkpoint: bool) -> bool:
    """True if the checkpoints there lead on to `plan`. Replacing another run needs `overwrite`."""
    stored = _stored(output.path)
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
    write_json(folder / RUN, {"format": FORMAT, "recipe": recipe, "settings": plan.settings, "inputs": plan.inputs})


def _stored(folder: Path) -> dict[str, Any]:
    try:
        stored = json.loads((folder / RUN).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return stored if isinstance(stored, dict) and {"settings", "inputs"} <= set(stored) else {}

"""What a MODEL's folder records of its training, finished or not. It reads no weights and no pictures."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Self

from ttn_fast.config import completed
from ttn_fast.errors import InputError
from ttn_fast.models import hub, published
from ttn_fast.models.factory import RUN
from ttn_fast.storage.artefact import MANIFEST, Artefact, locate, read_sealed
from ttn_fast.storage.output import Plan
from ttn_fast.utils.files import PathLike, existing

LOG = "metrics.jsonl"
Record = dict[str, float]  # a line of the log


@dataclass(frozen=True)
class Training:
    """An unfinished run has no `model`, and its `summary` is made from the latest lines of its log."""

    name: str
    folder: Path | None  # as it was given; None for a model from Hugging Face
    model: Artefact | None
    settings: dict[str, Any]  # also those of its corpus and targets, if they are at hand
    inputs: dict[str, str]  # fingerprints
    summary: dict[str, Any]
    log: list[Record]
    why_no_log: str = ""

    @classmethod
    def open(cls, given: PathLike) -> Self:
        """What `ttn run` wrote, a MODEL or an INDEX; or a MODEL's name on Hugging Face."""
        if published.is_hub_name(given):
            return cls._finished(str(given).removeprefix(hub.PREFIX), None, published.open_trained(given))
        kind = kind_of(folder := existing(given))
        path = folder / "model" if not kind and (folder / "model").is_dir() else folder
        whole = folder.resolve()
        name = whole.parent.name if whole.name in ("model", "index") and path == folder else whole.name
        if not kind_of(path) and (path / RUN).exists():
            return cls._unfinished(name, folder, path)
        model = published.model_of(Artefact.open(path, "index")) if kind == "index" else Artefact.open(path, "model")
        if published.is_published(model):
            raise InputError(
                f"{folder} was made with a published model, so there is no run to report on. Try `ttn serve`."
            )
        return cls._finished(name, folder, model)

    @classmethod
    def _finished(cls, name: str, folder: Path | None, model: Artefact) -> Self:
        plan, why_no_log = Plan.of(model), _why_no_log(model)
        log = [] if why_no_log else _read_log(model.path / LOG)
        own = model.settings if model.summary.get("own_loop") else _with_defaults(model.settings)
        settings = _earlier_settings(partial(model.input, "targets"), plan) | own
        return cls(name, folder, model, settings, plan.inputs, model.summary, log, why_no_log)

    @classmethod
    def _unfinished(cls, name: str, folder: Path, path: Path) -> Self:
        started = _started(path)
        plan = Plan(started["settings"], started["inputs"])
        log = _read_log(path / LOG, is_growing=True) if (path / LOG).exists() else []
        evaluation = next((record for record in reversed(log) if "held_out_loss" in record), {})
        speeds = [record["images_per_second"] for record in log if "images_per_second" in record]
        summary = evaluation | {
            "recipe": started.get("recipe"),
            "steps": int(log[-1]["step"]) if log else 0,
            "images_per_second": median(speeds) if speeds else None,
        }
        beside = partial(Artefact.open, path.resolve().parent / "targets", "targets", "size")  # it records no path yet
        settings = _earlier_settings(beside, plan) | _with_defaults(plan.settings)
        return cls(name, folder, None, settings, plan.inputs, summary, log)

    def curve(self, key: str, along: str = "step") -> list[tuple[float, float]]:
        return [(record[along], record[key]) for record in self.log if key in record and along in record]

    @property
    def seconds(self) -> float | None:
        """The time that the steps took, without starting up, evaluating and saving."""
        return self.log[-1].get("seconds") if self.log else None

    def __post_init__(self) -> None:
        step, seconds = 0.0, 0.0
        for record in self.log:  # the log has each stretch's speed, which gives its time
            if speed := record.get("images_per_second"):
                seconds += (record["step"] - step) * self.settings["train.batch_size"] / speed
                record["seconds"], step = seconds, record["step"]


def kind_of(folder: Path) -> str | None:
    return Artefact.read_manifest(folder).kind if locate(folder, MANIFEST).is_file() else None


def _started(path: Path) -> dict[str, Any]:
    return read_sealed(path / RUN, "Restore it, or delete it.")


def _why_no_log(model: Artefact) -> str:
    if not (model.path / LOG).exists():
        return "The model comes without a training log."
    if (model.path / RUN).exists():
        started = _started(model.path)
        if Plan(started["settings"], started["inputs"]).differences(Plan.of(model)):
            return "The curves are not available: the training log is of a later, unfinished run."
    return ""


def _read_log(path: Path, is_growing: bool = False) -> list[Record]:
    """The last line of a log that is still growing may be half written."""
    content = path.read_bytes()
    lines = (content.rpartition(b"\n")[0] if is_growing else content).splitlines()
    try:
        return [
            {key: value for key, value in record.items() if isinstance(value, int | float)}
            | {"step": int(record["step"])}
            for record in map(json.loads, lines)
        ]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise InputError(f"{path} is damaged. Copy it again, or delete it for a report without curves.") from None


def _earlier_settings(open_targets: Callable[[], Artefact], plan: Plan) -> dict[str, Any]:
    """Those of the corpus and the targets, if they are at hand."""
    with suppress(InputError):
        if "targets" in plan.inputs and (targets := open_targets()).fingerprint == plan.inputs["targets"]:
            stored = targets.input("corpus").settings | targets.settings
            return _with_defaults({name: value for name, value in stored.items() if "." in name})
    return {}


def _with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A setting that was added since has the value that gives the behaviour of that time."""
    sections = {name.partition(".")[0] for name in stored}
    return {name: value for name, value in completed(stored).items() if name.partition(".")[0] in sections}

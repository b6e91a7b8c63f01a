"""What the paper's scripts share: models trained on one corpus, and their results, none of which is made twice."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared
from ttn_fast.cli.shared import ExplainsErrors
from ttn_fast.config.recipes import PAPER
from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import Voc
from ttn_fast.storage.artefact import FORMAT_1, Artefact, digest
from ttn_fast.utils.files import atomic, existing, fingerprint_folder, write_json
from ttn_fast.utils.log import logger

TOPICS = PAPER.topics.count

_fingerprint = functools.cache(fingerprint_folder)


@dataclass(frozen=True)
class Study:
    corpus: Path
    out: Path
    recipe: str | None
    settings: dict[str, Any]
    cache: str | None
    device: str
    seed: int

    def model(self, method: str = "lda", count: int = TOPICS) -> Path:
        """Trained, resumed, or found up to date."""
        folder, own = self.out / f"{method}-{count}", {"topics.method": method, "topics.count": count}
        topics_alone = {"model.joint": 0}  # a second head would blur what the paper compares
        options = {"recipe": self.recipe, "settings": topics_alone | self.settings | own, "seed": self.seed}
        logger.info(f"== {folder.name}")
        ttn_fast.fit_topics(self.corpus, folder / "targets", **options)
        ttn_fast.train_model(folder / "targets", folder / "model", device=self.device, **options)
        return folder / "model"

    def evaluate(self, task: str, model: Path, data: Path, **options: Any) -> dict[str, Any]:
        """Kept beside the model, under a name that changes with all that decides it."""
        key = digest([FORMAT_1, Artefact.open(model, "model").fingerprint, _fingerprint(existing(data)), options])
        if not (file := model.with_name(f"{task}-{key[:12]}.json")).exists():
            evaluate = getattr(ttn_fast, f"evaluate_{task.replace('-', '_')}")
            write_json(file, evaluate(model, data, cache=self.cache, device=self.device, **options))
        return json.loads(file.read_bytes())

    def save(self, name: str, record: dict[str, Any], lines: Iterable[str]) -> None:
        text = "".join(f"{line}\n" for line in lines)
        write_json(self.out / f"{name}.json", record)
        with atomic(self.out / f"{name}.txt") as file:
            file.write_text(text, encoding="utf-8")
        click.echo(f"{name}\n{text}")


def check_voc(data: Path) -> None:
    """Now, not after hours of training."""
    for split in ("train", "val", "test"):
        Voc(data).split(split)


def is_pretrained(model: Path) -> bool:
    """Such a backbone has no untrained form, and no conv5 for the detector."""
    return bool(Artefact.open(model, "model").provenance)


def conditions(model: Path, result: dict[str, Any]) -> dict[str, Any]:
    """How one model of a comparison was trained and judged, which the others share."""
    trained = Artefact.open(model, "model")
    steps, batch, recipe = trained.summary["steps"], trained.settings["train.batch_size"], trained.summary["recipe"]
    is_short = steps * batch < 0.99 * PAPER.train.total_steps(0) * PAPER.train.batch_size
    papers = f"the paper's {PAPER.train.steps:,} of {PAPER.train.batch_size}"
    return {
        **{key: result[key] for key in ("format", "protocol", "data", "official_data")},
        "training": {key: trained.summary[key] for key in ("recipe", "steps", "images", "precision", "device")}
        | {"batch_size": batch, "seed": trained.settings["seed"]},
        "shortened": f"{steps:,} steps of {batch} with the `{recipe}` recipe, for {papers}" if is_short else None,
        "notes": [f"Every model has the pretrained backbone {name}." for name in trained.provenance.values()],
    }


def chosen(only: Sequence[str], models: Iterable[tuple[str, int]]) -> dict[str, tuple[str, int]]:
    named = {f"{method}-{count}": (method, count) for method, count in models}
    if unknown := [name for name in only if name not in named]:
        raise InputError(f"There is no model {unknown[0]}. Choose from {', '.join(named)}.")
    return {name: named[name] for name in only or named}


only = click.option(
    "--only", metavar="NAME", multiple=True, help="Make only this model, such as lda-40, and no table. Repeatable."
)


def script(*own: shared.Decorator) -> Callable[[Callable[..., None]], click.Command]:
    """A command that calls a function with the `Study`, and with the values of its `own` options."""

    def decorate(function: Callable[..., None]) -> click.Command:
        def run(**given: Any) -> None:
            study = Study(**{name: given.pop(name) for name in Study.__annotations__})
            function(study, **given)

        options = shared.together(
            click.argument("corpus", type=Path),
            *own,
            click.option("--out", type=Path, required=True, help="For the models and the results. Scripts share it."),
            shared.recipe,
            click.option("--cache", metavar="FOLDER", help="As for `ttn eval`."),
            shared.device,
            shared.seed,
            shared.threads,
        )
        return click.command(cls=ExplainsErrors, help=sys.modules[function.__module__].__doc__)(options(run))

    return decorate

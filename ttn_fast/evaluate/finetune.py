"""`ttn eval voc-finetune` and `stl10-finetune`: the paper's Tables 5 and 6."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ttn_fast.config.settings import TrainSettings
from ttn_fast.errors import InputError
from ttn_fast.evaluate.classifier import TEST_CROPS, Classifier, Objective
from ttn_fast.evaluate.datasets import stl10
from ttn_fast.evaluate.datasets.voc import Voc
from ttn_fast.evaluate.metrics import classification_ap
from ttn_fast.evaluate.overlap import Overlap
from ttn_fast.evaluate.pictures import Pictures
from ttn_fast.evaluate.result import Result
from ttn_fast.evaluate.tuner import Tuner
from ttn_fast.train.task import Forward
from ttn_fast.utils.devices import naming_what_to_lower, restoring_torch_settings
from ttn_fast.utils.files import PathLike

PROTOCOL = TrainSettings(steps=120_000, batch_size=64, learning_rate=1e-4, drop_every=30_000)

_HOW = f"with random crops and flips; the mean of {TEST_CROPS} random crops at test"
_WHAT_TO_LOWER = "Lower train.batch_size"


def voc_loss(network: Forward, images: Tensor, labels: Tensor) -> Tensor:
    """Summed over the classes, as the topics' loss is. A class that is there only as a difficult object adds none."""
    logits = network(images)
    present, judged = (labels == 1).to(logits.dtype), (labels != 0).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, present, judged, reduction="sum") / len(logits)


def class_loss(network: Forward, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(network(images), labels)


@restoring_torch_settings()
@naming_what_to_lower(_WHAT_TO_LOWER)
def evaluate_voc_finetune(
    model: PathLike,
    data: PathLike,
    *,
    settings: Mapping[str, Any] | None = None,
    untrained: bool = False,
    cache: PathLike | None = None,
    device: str = "auto",
    seed: int = 0,
) -> dict[str, Any]:
    """Train the whole network on VOC 2007's trainval, and score it on test. The same call resumes."""
    voc, tuner = Voc(data), Tuner(model, [PROTOCOL], settings, device, seed, cache)
    train, test = voc.split("trainval"), voc.split("test")
    objective = Objective(len(voc.classes), voc_loss, torch.sigmoid)
    pictures = Pictures.of_files(train.pictures + test.pictures)
    classifier = Classifier(tuner, objective, pictures, train.labels)

    def precisions(untrained: bool) -> list[float]:
        scores = classifier.test_probabilities("voc-finetune", np.arange(len(train.ids)), untrained)
        return list(map(classification_ap, scores.T, test.labels.T))

    scratch = precisions(True) if untrained else None  # first, as it may be refused
    column, own = "fine-tuned", precisions(False)
    report = tuner.report()
    report["notes"] += Overlap(tuner.model).count(pictures, cache)
    return Result(
        task="voc-finetune",
        metric="map",
        scores={column: float(np.nanmean(own))},
        untrained={column: float(np.nanmean(scratch))} if scratch else None,
        per_class={name: {column: score} for name, score in zip(voc.classes, own, strict=True)},
        paper={"Wikipedia": {column: 61.0}, "ImageCLEF": {column: 55.7}, "from scratch": {column: 53.4}},
        is_official=train.is_official and test.is_official,
        data={"classes": len(voc.classes), "trainval pictures": len(train.ids), "test pictures": len(test.ids)},
        protocol=f"Every layer trained on trainval, {_HOW}; 11-point AP, without difficult objects.",
        **report,
    ).as_json()


@restoring_torch_settings()
@naming_what_to_lower(_WHAT_TO_LOWER)
def evaluate_stl10_finetune(
    model: PathLike,
    data: PathLike,
    *,
    folds: int | None = None,
    settings: Mapping[str, Any] | None = None,
    untrained: bool = False,
    cache: PathLike | None = None,
    device: str = "auto",
    seed: int = 0,
) -> dict[str, Any]:
    """Train the whole network on all of STL-10's labelled pictures, then on each fold, or on the first `folds`."""
    stl, tuner = stl10.Stl10(data), Tuner(model, [PROTOCOL], settings, device, seed, cache)
    if folds is not None and not 0 <= folds <= len(stl.folds):
        raise InputError(f"--folds must be from 0 to the set's {len(stl.folds)}, not {folds}.")
    chosen, count = stl.folds[:folds], len(stl.train.labels)
    pictures = Pictures.of_arrays({split.file: split.pixels for split in (stl.train, stl.test)})
    objective = Objective(stl10.CLASSES, class_loss, lambda logits: logits.softmax(1))
    classifier = Classifier(tuner, objective, pictures, stl.train.labels)

    def accuracy(name: str, rows: np.ndarray, untrained: bool) -> float:
        answers = classifier.test_probabilities(f"stl10-finetune, {name}", rows, untrained).argmax(1)
        return 100 * float(np.mean(answers == stl.test.labels))

    def accuracies(untrained: bool) -> list[float]:
        runs = {"all": np.arange(count)} | {f"fold {number}": rows for number, rows in enumerate(chosen, 1)}
        return [accuracy(name, rows, untrained) for name, rows in runs.items()]

    def columns(on_all: float, *on_folds: float) -> dict[str, float]:
        return {"all": on_all} | ({"folds": float(np.mean(on_folds))} if on_folds else {})

    scratch, own = accuracies(True) if untrained else None, accuracies(False)
    report = tuner.report()
    report["notes"] += Overlap(tuner.model).count(pictures, cache)
    report["details"]["folds"] = np.round(own[1:], 2).tolist()
    if len(chosen) < len(stl.folds):
        report["shortened"] = "; ".join(filter(None, [report["shortened"], f"{len(chosen)} of {len(stl.folds)} folds"]))
    of_folds = f" `folds` is the mean of runs on {len(chosen)} of its {len(stl.folds)} folds." if chosen else ""
    return Result(
        task="stl10-finetune",
        metric="accuracy",
        scores=columns(*own),
        untrained=columns(*scratch) if scratch else None,
        paper={"ImageCLEF": {"all": 76.51}},
        is_official=stl.is_official,
        data={"training pictures": count, "test pictures": len(stl.test.labels)},
        protocol=f"Every layer trained, {_HOW}. `all` trains on the whole training set.{of_folds}",
        **report,
    ).as_json()

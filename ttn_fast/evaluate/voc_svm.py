"""`ttn eval voc-svm`: the paper's Tables 2 and 3."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.evaluate import svm
from ttn_fast.evaluate.datasets import some
from ttn_fast.evaluate.datasets.voc import Voc
from ttn_fast.evaluate.metrics import classification_ap
from ttn_fast.evaluate.pictures import Pictures
from ttn_fast.evaluate.probe import Probe
from ttn_fast.evaluate.result import Result
from ttn_fast.utils.files import PathLike

_PROTOCOL = (
    f"A linear SVM for each class on standardised features. {svm.COSTS}, chosen on val; refitted on train and val. "
    "11-point AP on test. Difficult objects are ignored."
)
_PAPER = {
    "Wikipedia": {"pool5": 51.9, "fc6": 54.2, "fc7": 55.8},
    "ImageCLEF": {"pool5": 47.4, "fc6": 48.1, "fc7": 48.5},
    "COCO": {"pool5": 50.7, "fc6": 53.1, "fc7": 55.4},
}
_PAPERS_POOL5 = {  # by class
    "Wikipedia": [71, 52, 47, 61, 26, 49, 71, 46, 47, 36, 44, 41, 72, 62, 85, 31, 40, 42, 72, 44],
    "ImageCLEF": [67, 44, 39, 53, 20, 49, 68, 42, 43, 33, 41, 35, 70, 57, 82, 30, 31, 39, 65, 41],
}


class _Part(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray


class _Found(NamedTuple):
    """For each class."""

    val: np.ndarray
    test: np.ndarray
    cost: np.ndarray


def evaluate_voc_svm(
    model: PathLike,
    data: PathLike,
    *,
    layers: str | Iterable[str] = (),
    join: PathLike | Iterable[PathLike] = (),
    untrained: bool = False,
    cache: PathLike | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """VOC 2007 classification by SVMs on each layer's frozen features, with those of `join` beside them."""
    voc, probe = Voc(data), Probe(model, layers, join, untrained, cache, device)
    splits = {"train": voc.split("train"), "val": voc.split("val"), "test": voc.split("test")}
    for name, split in splits.items():
        judged = (split.labels == 1).any(axis=0) & (split.labels == -1).any(axis=0)
        if lacking := [each for each, has_both in zip(voc.classes, judged, strict=True) if not has_both]:
            raise InputError(
                f"Expected pictures with and without each class in the {name} split of {voc.root}. "
                f"Found only one kind for {some(lacking)}. Add pictures, or remove that class's lists."
            )
    files = sorted({picture for split in splits.values() for picture in split.pictures})
    if shared := sum(len(split.ids) for split in splits.values()) - len(files):
        raise InputError(f"Expected train, val and test of {voc.root} to be apart. Found {shared:,} pictures repeated.")
    row = {file: number for number, file in enumerate(files)}
    train, val, test = (_Part(np.array([row[file] for file in each.pictures]), each.labels) for each in splits.values())

    found = probe.judge(Pictures.of_files(files), partial(_score, train, val, test))
    scores, of_untrained = found.scores(lambda each: each.test.mean())

    def by_class(field: str) -> dict[str, dict[str, float]]:
        return {
            name: {layer: float(getattr(each, field)[number]) for layer, each in found.trained.items()}
            for number, name in enumerate(voc.classes)
        }

    is_official = all(split.is_official for split in splits.values())
    details = {"val_map": found.scores(lambda each: round(float(each.val.mean()), 2))[0], "c": by_class("cost")}
    if is_official:
        details["paper_pool5"] = {
            name: dict(zip(voc.classes, aps, strict=False)) for name, aps in _PAPERS_POOL5.items()
        }
    return Result(
        task="voc-svm",
        metric="map",
        scores=scores,
        untrained=of_untrained,
        per_class=by_class("test"),
        protocol=_PROTOCOL,
        data={"classes": len(voc.classes)} | {f"{name} pictures": len(split.ids) for name, split in splits.items()},
        paper=_PAPER,
        is_official=is_official,
        notes=probe.notes,
        details=details | probe.provenance,
    ).as_json()


def _score(train: _Part, val: _Part, test: _Part, rows: svm.Rows) -> _Found:
    def precisions(fitted: _Part, scored: _Part, choices: np.ndarray) -> np.ndarray:
        """`[classes, tries]`"""
        decisions = svm.decisions(rows(fitted.rows), fitted.labels, rows(scored.rows), choices)
        pairs = zip(decisions.transpose(1, 2, 0), scored.labels.T, strict=True)
        return np.array([[classification_ap(each, labels) for each in tries] for tries, labels in pairs])

    on_val = precisions(train, val, svm.every_cost(train.labels.shape[1]))
    choices = np.array(list(map(svm.best, on_val)))
    both = _Part(*map(np.concatenate, zip(train, val, strict=True)))
    costs = svm.costs(rows(train.rows[:1]).shape[1])[choices]
    return _Found(on_val.max(axis=1), precisions(both, test, choices[:, None])[:, 0], costs)

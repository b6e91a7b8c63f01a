"""`ttn eval stl10`: the SVM row of the paper's Table 6."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.evaluate import svm
from ttn_fast.evaluate.datasets.stl10 import Stl10
from ttn_fast.evaluate.pictures import Pictures
from ttn_fast.evaluate.probe import Probe
from ttn_fast.evaluate.result import Result
from ttn_fast.utils.files import PathLike

_PROTOCOL = (
    f"Linear SVMs on standardised features. {svm.COSTS}, chosen on every fifth training picture of each class; "
    "refitted on all. Accuracy on test, after fitting on all the training pictures, and on each fold."
)
_PAPER = {"ImageCLEF": {"fc7": 66.0}}


def evaluate_stl10(
    model: PathLike,
    data: PathLike,
    *,
    layers: str | Iterable[str] = (),
    join: PathLike | Iterable[PathLike] = (),
    untrained: bool = False,
    cache: PathLike | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """STL-10 classification by SVMs on each layer's frozen features."""
    stl, probe = Stl10(data), Probe(model, layers, join, untrained, cache, device)
    labels = np.concatenate([stl.train.labels, stl.test.labels])
    everything, test = np.split(np.arange(len(labels)), [len(stl.train.labels)])
    if any(len(set(labels[fold])) < 2 for fold in stl.folds):
        raise InputError(f"Expected several classes in each fold of {stl.root}. Found one. Unpack the set again.")

    def accuracies(rows: svm.Rows) -> np.ndarray:
        predicted = [svm.classify_holding_out(rows, labels, train, test) for train in (everything, *stl.folds)]
        return 100 * np.mean(predicted == labels[test], axis=1)

    found = probe.judge(Pictures.of_arrays({each.file: each.pixels for each in (stl.train, stl.test)}), accuracies)
    scores, of_untrained = found.scores(lambda each: each[0])
    folds = {layer: each[1:] for layer, each in found.trained.items()}
    summary = ", ".join(f"{layer} {each.mean():.1f} ± {each.std():.1f}" for layer, each in folds.items())
    return Result(
        task="stl10",
        metric="accuracy",
        scores=scores,
        untrained=of_untrained,
        protocol=_PROTOCOL,
        data={"train pictures": len(everything), "test pictures": len(test), "folds": len(stl.folds)},
        paper=_PAPER,
        is_official=stl.is_official,
        notes=[f"The table is of all the training pictures. Mean of the folds: {summary}.", *probe.notes],
        details={"folds": {layer: each.round(2).tolist() for layer, each in folds.items()}} | probe.provenance,
    ).as_json()

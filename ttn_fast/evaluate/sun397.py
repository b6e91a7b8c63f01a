"""`ttn eval sun397`: the paper's Table 4."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.evaluate import svm
from ttn_fast.evaluate.datasets.sun397 import Split, Sun397
from ttn_fast.evaluate.pictures import Pictures
from ttn_fast.evaluate.probe import Probe
from ttn_fast.evaluate.result import Result
from ttn_fast.utils.files import PathLike

_PARTITIONS, _MOST_PARTITIONS = 3, 10
_PROTOCOL = (
    "Linear SVMs on standardised features, fitted on the first two fifths (20 of 50) of each class's training "
    f"pictures. {svm.COSTS}, chosen on the rest. Accuracy on test, averaged over the partitions."
)
_PAPER = {"Wikipedia": {"pool5": 28.8, "fc6": 32.2, "fc7": 27.7}}


def evaluate_sun397(
    model: PathLike,
    data: PathLike,
    *,
    layers: str | Iterable[str] = (),
    join: PathLike | Iterable[PathLike] = (),
    untrained: bool = False,
    cache: PathLike | None = None,
    device: str = "auto",
    partitions: int = _PARTITIONS,
) -> dict[str, Any]:
    """SUN397 scene classification by SVMs on each layer's frozen features."""
    if not 1 <= partitions <= _MOST_PARTITIONS:
        raise InputError(f"--partitions must be from 1 to {_MOST_PARTITIONS}, not {partitions}.")
    sun, probe = Sun397(data), Probe(model, layers, join, untrained, cache, device)
    pairs = [sun.partition(number + 1) for number in range(partitions)]
    splits = [split for pair in pairs for split in pair]
    label_of = {picture: label for split in splits for picture, label in zip(split.pictures, split.labels, strict=True)}
    files = sorted(label_of, key=str)
    row, labels = {file: number for number, file in enumerate(files)}, np.array([label_of[file] for file in files])

    def accuracy(rows: svm.Rows, train: Split, test: Split) -> float:
        trained, tested = (np.array([row[picture] for picture in split.pictures]) for split in (train, test))
        fit = 5 * svm.place_in_class(train.labels) < 2 * np.bincount(train.labels)[train.labels]
        predicted = svm.classify(rows, labels, trained[fit], trained[~fit], tested, refit=False)
        return 100 * float(np.mean(predicted == test.labels))

    found = probe.judge(Pictures.of_files(files), lambda rows: [accuracy(rows, *pair) for pair in pairs])
    scores, of_untrained = found.scores(np.mean)
    by_partition = {layer: np.round(each, 2).tolist() for layer, each in found.trained.items()}
    return Result(
        task="sun397",
        metric="accuracy",
        scores=scores,
        untrained=of_untrained,
        protocol=_PROTOCOL,
        data={"classes": len(sun.classes), "pictures": len(files), "partitions": partitions},
        paper=_PAPER,
        is_official=all(split.is_official for split in splits),
        shortened=f"{partitions} of the protocol's {_PARTITIONS} partitions" if partitions < _PARTITIONS else None,
        notes=probe.notes,
        details={"partitions": by_partition} | probe.provenance,
    ).as_json()

"""Classification by linear SVMs on frozen features: `ttn eval voc-svm`, `sun397`, `stl10` and `folder`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ttn_fast.config import checked_seed
from ttn_fast.errors import InputError
from ttn_fast.evaluate import svm
from ttn_fast.evaluate.datasets import Folder, Split, Stl10, Sun397, Voc, some
from ttn_fast.evaluate.features import Pictures
from ttn_fast.evaluate.metrics import classification_ap
from ttn_fast.evaluate.probe import Probe
from ttn_fast.utils.files import PathLike

_FOLDS, _PARTITIONS, _MOST_PARTITIONS = 5, 3, 10
_PAPERS_VOC = {
    "Wikipedia": {"pool5": 51.9, "fc6": 54.2, "fc7": 55.8},
    "ImageCLEF": {"pool5": 47.4, "fc6": 48.1, "fc7": 48.5},
    "COCO": {"pool5": 50.7, "fc6": 53.1, "fc7": 55.4},
}
_PAPERS_POOL5 = {  # by class
    "Wikipedia": [71, 52, 47, 61, 26, 49, 71, 46, 47, 36, 44, 41, 72, 62, 85, 31, 40, 42, 72, 44],
    "ImageCLEF": [67, 44, 39, 53, 20, 49, 68, 42, 43, 33, 41, 35, 70, 57, 82, 30, 31, 39, 65, 41],
}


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
    """VOC 2007 classification by SVMs on each layer's frozen features: the paper's Tables 2 and 3.

    Args:
        model: A MODEL, or a `.npy` of your own features with a row for each picture.
        data: The data set's folder, as its authors distribute it.
        layers: Any of max5, pool5, fc6, fc7 and prob. By default, the first four.
        join: Other MODELs or `.npy` files, whose features are put beside `model`'s.
        untrained: Also score the same network with its starting weights.
        cache: Where work is kept for reuse. By default, ~/.cache/ttn-fast.
        device: auto, cpu, cuda or cuda:N.
    Returns:
        The scores in percent under `map` or `accuracy`, and beside them `untrained`, `per_class`, the `paper`'s, the
        `protocol` and `notes`. docs/evaluation.md lists every key.
    Example:
        >>> ttn_fast.evaluate_voc_svm("out/model", "VOCdevkit", layers="fc7")["map"]["fc7"]
    """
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
    train, val, test = (np.array([row[file] for file in split.pictures]) for split in splits.values())
    labels = np.concatenate([split.labels for split in splits.values()])[np.argsort([*train, *val, *test])]

    def scores(rows: svm.Rows) -> dict[str, np.ndarray]:
        """For each class: its best AP on val, the C that gave it, and its AP on test with that C."""

        def precisions(fitted: np.ndarray, scored: np.ndarray, choices: np.ndarray) -> np.ndarray:
            decisions = svm.decisions(rows(fitted), labels[fitted], rows(scored), choices)
            by_class = zip(decisions.transpose(1, 2, 0), labels[scored].T, strict=True)
            return np.array([[classification_ap(each, truth) for each in tries] for tries, truth in by_class])

        on_val = precisions(train, val, svm.every_cost(len(voc.classes)))
        choices = np.array(list(map(svm.best, on_val)))
        on_test = precisions(np.concatenate([train, val]), test, choices[:, None])[:, 0]
        return {"val": on_val.max(axis=1), "cost": svm.costs(rows(train[:1]).shape[1])[choices], "test": on_test}

    found = probe.run(Pictures.of_files(files), scores)

    def by_class(field: str) -> dict[str, dict[str, float]]:
        return {
            name: {layer: float(each[field][number]) for layer, each in found.items()}
            for number, name in enumerate(voc.classes)
        }

    is_official = all(split.is_official for split in splits.values())
    val_map = {layer: round(float(each["val"].mean()), 2) for layer, each in found.items()}
    details: dict[str, Any] = {"val_map": val_map, "c": by_class("cost")}
    if is_official:
        details["paper_pool5"] = {
            name: dict(zip(voc.classes, aps, strict=False)) for name, aps in _PAPERS_POOL5.items()
        }
    return probe.result(
        lambda scores: scores["test"].mean(),
        task="voc-svm",
        metric="map",
        per_class=by_class("test"),
        protocol=f"A linear SVM for each class on standardised features. {svm.COSTS}, chosen on val; "
        "refitted on train and val. 11-point AP on test. Difficult objects are ignored.",
        data={"classes": len(voc.classes)} | {f"{name} pictures": len(split.ids) for name, split in splits.items()},
        paper=_PAPERS_VOC,
        is_official=is_official,
        details=details,
    )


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
    """SUN397 scene classification by SVMs on each layer's frozen features: the paper's Table 4.

    Its arguments and result are those of `evaluate_voc_svm`, averaged over the first `partitions` of the ten.

    Example:
        >>> ttn_fast.evaluate_sun397("out/model", "SUN397", partitions=1)["accuracy"]["fc6"]
    """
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

    found = probe.run(Pictures.of_files(files), lambda rows: [accuracy(rows, *pair) for pair in pairs])
    return probe.result(
        np.mean,
        task="sun397",
        protocol="Linear SVMs on standardised features, fitted on the first two fifths (20 of 50) of each class's "
        f"training pictures. {svm.COSTS}, chosen on the rest. Accuracy on test, averaged over the partitions.",
        data={"classes": len(sun.classes), "pictures": len(files), "partitions": partitions},
        paper={"Wikipedia": {"pool5": 28.8, "fc6": 32.2, "fc7": 27.7}},
        is_official=all(split.is_official for split in splits),
        shortened=f"{partitions} of the protocol's {_PARTITIONS} partitions" if partitions < _PARTITIONS else None,
        details={"partitions": {layer: np.round(each, 2).tolist() for layer, each in found.items()}},
    )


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
    """STL-10 classification by SVMs on each layer's frozen features: the paper's Table 6.

    Its arguments and result are those of `evaluate_voc_svm`.

    Example:
        >>> ttn_fast.evaluate_stl10("out/model", "stl10_binary")["accuracy"]["fc7"]
    """
    stl, probe = Stl10(data), Probe(model, layers, join, untrained, cache, device)
    labels = np.concatenate([stl.train.labels, stl.test.labels])
    everything, test = np.split(np.arange(len(labels)), [len(stl.train.labels)])
    if any(len(set(labels[fold])) < 2 for fold in stl.folds):
        raise InputError(f"Expected several classes in each fold of {stl.root}. Found one. Unpack the set again.")

    def accuracies(rows: svm.Rows) -> np.ndarray:
        predicted = [svm.classify_holding_out(rows, labels, train, test) for train in (everything, *stl.folds)]
        return 100 * np.mean(predicted == labels[test], axis=1)

    found = probe.run(Pictures.of_arrays({each.file: each.pixels for each in (stl.train, stl.test)}), accuracies)
    folds = {layer: each[1:] for layer, each in found.items()}
    summary = ", ".join(f"{layer} {each.mean():.1f} ± {each.std():.1f}" for layer, each in folds.items())
    return probe.result(
        lambda accuracies: accuracies[0],
        task="stl10",
        protocol=f"Linear SVMs on standardised features. {svm.COSTS}, chosen on every fifth training picture of "
        "each class; refitted on all. Accuracy on test, after fitting on all the training pictures, and on each fold.",
        data={"train pictures": len(everything), "test pictures": len(test), "folds": len(stl.folds)},
        paper={"ImageCLEF": {"fc7": 66.0}},
        is_official=stl.is_official,
        notes=[f"The table is of all the training pictures. Mean of the folds: {summary}.", *probe.notes],
        details={"folds": {layer: each.round(2).tolist() for layer, each in folds.items()}},
    )


def evaluate_folder(
    model: PathLike,
    data: PathLike,
    *,
    layers: str | Iterable[str] = (),
    join: PathLike | Iterable[PathLike] = (),
    untrained: bool = False,
    cache: PathLike | None = None,
    device: str = "auto",
    seed: int = 0,
) -> dict[str, Any]:
    """Cross-validate SVMs on each layer's frozen features. `data` has a sub-folder of pictures for each class.

    Its arguments and result are those of `evaluate_voc_svm`, and `seed` draws the folds.

    Example:
        >>> ttn_fast.evaluate_folder("out/model", "pets", layers="fc7")["accuracy"]
    """
    seed = checked_seed(seed)
    folder, probe = Folder(data), Probe(model, layers, join, untrained, cache, device)
    labels = folder.labels[folder.distinct]
    sizes, copies = np.bincount(labels), len(folder.labels) - len(labels)
    # Stratified folds: each class's shuffled pictures go to the folds in turn.
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    dealt, folds = shuffled[np.argsort(labels[shuffled], kind="stable")], min(_FOLDS, len(labels))

    def hits(all_rows: svm.Rows) -> np.ndarray:
        def rows(pictures: np.ndarray) -> np.ndarray:
            return all_rows(folder.distinct[pictures])

        predicted = np.empty_like(labels)
        for test in (dealt[fold::folds] for fold in range(folds)):
            predicted[test] = svm.classify_holding_out(rows, labels, dealt[~np.isin(dealt, test)], test)
        return predicted == labels

    found = probe.run(Pictures.of_files(folder.pictures), hits)
    notes = [f"Always naming the largest class would score {100 * sizes.max() / len(labels):.1f}.", *probe.notes]
    notes += [f"Passed over, as copies of others in their class: {copies:,} pictures."] if copies else []
    notes += [f"Passed over, as not pictures: {folder.other_files:,} files."] if folder.other_files else []
    notes += [f"Passed over, as they hold no picture: {some(folder.empty_folders)}."] if folder.empty_folders else []
    return probe.result(
        lambda hits: 100 * hits.mean(),
        task="folder",
        per_class={
            name: {layer: 100 * each[labels == number].mean() for layer, each in found.items()}
            for number, name in enumerate(folder.classes)
        },
        protocol=f"Linear SVMs on standardised features, in {folds} stratified folds with seed {seed}. "
        f"{svm.COSTS}, chosen within each fold's training pictures.",
        data={"classes": len(sizes), "pictures": len(labels)},
        notes=notes,
        details={},
    )

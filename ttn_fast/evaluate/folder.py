"""`ttn eval folder`: how well do the features tell a user's own classes apart?"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ttn_fast.config import checked_seed
from ttn_fast.evaluate import svm
from ttn_fast.evaluate.datasets import some
from ttn_fast.evaluate.datasets.folder import Folder
from ttn_fast.evaluate.pictures import Pictures
from ttn_fast.evaluate.probe import Probe
from ttn_fast.evaluate.result import Result
from ttn_fast.utils.files import PathLike

_FOLDS = 5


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
    """Cross-validate SVMs on each layer's frozen features. `data` has a sub-folder of pictures for each class."""
    seed = checked_seed(seed)
    folder, probe = Folder(data), Probe(model, layers, join, untrained, cache, device)
    labels = folder.labels[folder.distinct]
    sizes, copies = np.bincount(labels), len(folder.labels) - len(labels)
    # Dealt out like cards, a class at a time, so that every fold leaves some of each class to fit on.
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    dealt, folds = shuffled[np.argsort(labels[shuffled], kind="stable")], min(_FOLDS, len(labels))

    def hits(all_rows: svm.Rows) -> np.ndarray:
        def rows(pictures: np.ndarray) -> np.ndarray:
            return all_rows(folder.distinct[pictures])

        predicted = np.empty_like(labels)
        for test in (dealt[fold::folds] for fold in range(folds)):
            predicted[test] = svm.classify_holding_out(rows, labels, dealt[~np.isin(dealt, test)], test)
        return predicted == labels

    found = probe.judge(Pictures.of_files(folder.pictures), hits)
    scores, of_untrained = found.scores(lambda each: 100 * each.mean())
    notes = [f"Always naming the largest class would score {100 * sizes.max() / len(labels):.1f}.", *probe.notes]
    notes += [f"Passed over, as copies of others in their class: {copies:,} pictures."] if copies else []
    notes += [f"Passed over, as not pictures: {folder.other_files:,} files."] if folder.other_files else []
    notes += [f"Passed over, as they hold no picture: {some(folder.empty_folders)}."] if folder.empty_folders else []
    return Result(
        task="folder",
        metric="accuracy",
        scores=scores,
        untrained=of_untrained,
        per_class={
            name: {layer: 100 * each[labels == number].mean() for layer, each in found.trained.items()}
            for number, name in enumerate(folder.classes)
        },
        protocol=f"Linear SVMs on standardised features, in {folds} stratified folds with seed {seed}. "
        f"{svm.COSTS}, chosen within each fold's training pictures.",
        data={"classes": len(sizes), "pictures": len(labels)},
        notes=notes,
        details=probe.provenance,
    ).as_json()

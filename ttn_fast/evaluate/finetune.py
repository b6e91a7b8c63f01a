"""`ttn eval voc-finetune` and `stl10-finetune`, which train the whole network: the paper's Tables 5 and 6."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ttn_fast.config.settings import ModelSettings, TrainSettings
from ttn_fast.data.decoders import resized
from ttn_fast.data.sampler import Sampler
from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import Stl10, Voc
from ttn_fast.evaluate.features import Pictures, read_all
from ttn_fast.evaluate.metrics import classification_ap
from ttn_fast.evaluate.tuner import Tuner, new_outputs, voc_scores
from ttn_fast.index.readers import Entry
from ttn_fast.kernels.crop_flip_normalise import crop_flip_normalise
from ttn_fast.kernels.cuda import upload
from ttn_fast.models.network import Network
from ttn_fast.sources.pictures import open_picture
from ttn_fast.storage.artefact import digest
from ttn_fast.train.task import Forward
from ttn_fast.utils.devices import naming_what_to_lower, restoring_torch_settings, tune_process
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import Progress

PROTOCOL = TrainSettings(steps=120_000, batch_size=64, learning_rate=1e-4, drop_every=30_000)
TEST_CROPS = 10

_HOW = f"with random crops and flips; the mean of {TEST_CROPS} random crops at test"
_WHAT_TO_LOWER = "Lower train.batch_size"


@dataclass
class _Classifier:
    """Fine-tunes a network and gives its answers. The pictures are decoded once, and kept on the device."""

    tuner: Tuner
    pictures: Pictures  # those to train on, then those to test on
    labels: np.ndarray  # of those to train on
    classes: int
    loss: Callable[[Forward, Tensor, Tensor], Tensor]
    probabilities: Callable[[Tensor], Tensor]  # from logits

    def __post_init__(self) -> None:
        tuner, pictures = self.tuner, self.pictures
        self._model = ModelSettings.stored(tuner.model.settings)
        self._data = digest([pictures.fingerprint, self.labels.tolist()])
        tune_process(tuner.device)
        side = self._model.image_size
        self._pixels = torch.empty(len(pictures), side, side, 3, dtype=torch.uint8, device=tuner.device)
        for row, pixels in enumerate(read_all("decode", self._decoded, pictures.entries, pictures.names)):
            self._pixels[row] = pixels

    def test_probabilities(self, name: str, rows: np.ndarray, untrained: bool) -> np.ndarray:
        """`[test pictures, classes]`, after training on those `rows`."""
        tuner, network = self.tuner, self.tuner.network(untrained)
        new_outputs(network, torch.full([self.classes], 0.01))
        task = _Batches(self._crops, self.labels, Sampler(rows, tuner.train.batch_size, self._model, tuner.seed))
        name, data = name + ", untrained" * untrained, [self._data, rows.tolist()]
        return self._predicted(tuner.tune(name, network, task, self.loss, len(rows), data))

    @torch.no_grad()
    def _predicted(self, network: Network) -> np.ndarray:
        """Each test picture's probabilities, averaged over random crops."""
        rows, size = np.arange(len(self.labels), len(self._pixels)), self.tuner.train.batch_size
        views, total = Sampler(rows, len(rows), self._model, self.tuner.seed), []
        with Progress("test", TEST_CROPS * len(rows)) as progress:
            for crops in (views.at(view).crops for view in range(TEST_CROPS)):
                for start in range(0, len(rows), size):
                    logits = network(self._crops(rows[start : start + size], crops[start : start + size]))
                    total.append(self.probabilities(logits.double()))
                    progress.advance(len(logits))
        return torch.cat(total).unflatten(0, (TEST_CROPS, -1)).mean(0).cpu().numpy()

    def _decoded(self, entry: Entry) -> Tensor:
        return resized(torch.from_numpy(np.array(open_picture(entry.jpeg())))[None], self._model.image_size)[0]

    def _crops(self, rows: np.ndarray, crops: np.ndarray) -> Tensor:
        return crop_flip_normalise(self._pixels, crops, self._model.crop_size, self.tuner.dtype, rows)


@dataclass(frozen=True)
class _Batches:
    crops: Callable[[np.ndarray, np.ndarray], Tensor]
    labels: np.ndarray
    sampler: Sampler

    def batches(self, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        for rows, crops, *_ in self.sampler.starting_at(start):
            yield (images := self.crops(rows, crops)), upload(self.labels[rows], images.device)

    def evaluate(self, network: Network) -> dict[str, Any]:
        return {}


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
    """Train the whole network on VOC 2007's trainval, and score it on test. The same call resumes.

    Args:
        settings: Changes to the protocol, such as `{"train.steps": 1000}`.
        seed: Decides the new output layer, the batches and the crops.
        model, data, untrained, cache, device: As for `evaluate_voc_svm`.
    Returns:
        What `evaluate_voc_svm` does, with the `settings` and each training run's folder in `runs`.
    Example:
        >>> ttn_fast.evaluate_voc_finetune("out/model", "VOCdevkit")["map"]["fine-tuned"]
    """
    voc, tuner = Voc(data), Tuner(model, [PROTOCOL], settings, device, seed, cache)
    train, test = voc.split("trainval"), voc.split("test")
    pictures = Pictures.of_files(train.pictures + test.pictures)
    classifier = _Classifier(tuner, pictures, train.labels, len(voc.classes), voc_loss, torch.sigmoid)

    def precisions(untrained: bool) -> list[float]:
        scores = classifier.test_probabilities("voc-finetune", np.arange(len(train.ids)), untrained)
        return list(map(classification_ap, scores.T, test.labels.T))

    scratch = precisions(True) if untrained else None  # first, as it may be refused
    column, own = "fine-tuned", precisions(False)
    return tuner.result(
        pictures,
        details={},
        **voc_scores(column, voc.classes, own, scratch),
        task="voc-finetune",
        paper={"Wikipedia": {column: 61.0}, "ImageCLEF": {column: 55.7}, "from scratch": {column: 53.4}},
        is_official=train.is_official and test.is_official,
        data={"classes": len(voc.classes), "trainval pictures": len(train.ids), "test pictures": len(test.ids)},
        protocol=f"Every layer trained on trainval, {_HOW}; 11-point AP, without difficult objects.",
    )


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
    """Train the whole network on all of STL-10's labelled pictures, then on each fold, or on the first `folds`.

    The other arguments and the result are those of `evaluate_voc_finetune`.

    Example:
        >>> ttn_fast.evaluate_stl10_finetune("out/model", "stl10_binary", folds=0)["accuracy"]["all"]
    """
    stl, tuner = Stl10(data), Tuner(model, [PROTOCOL], settings, device, seed, cache)
    if folds is not None and not 0 <= folds <= len(stl.folds):
        raise InputError(f"--folds must be from 0 to the set's {len(stl.folds)}, not {folds}.")
    chosen, count = stl.folds[:folds], len(stl.train.labels)
    pictures = Pictures.of_arrays({split.file: split.pixels for split in (stl.train, stl.test)})
    classifier = _Classifier(tuner, pictures, stl.train.labels, stl.CLASSES, class_loss, lambda x: x.softmax(1))

    def accuracy(name: str, rows: np.ndarray, untrained: bool) -> float:
        answers = classifier.test_probabilities(f"stl10-finetune, {name}", rows, untrained).argmax(1)
        return 100 * float(np.mean(answers == stl.test.labels))

    def accuracies(untrained: bool) -> list[float]:
        runs = {"all": np.arange(count)} | {f"fold {number}": rows for number, rows in enumerate(chosen, 1)}
        return [accuracy(name, rows, untrained) for name, rows in runs.items()]

    def columns(on_all: float, *on_folds: float) -> dict[str, float]:
        return {"all": on_all} | ({"folds": float(np.mean(on_folds))} if on_folds else {})

    scratch, own = accuracies(True) if untrained else None, accuracies(False)
    of_folds = f" `folds` is the mean of runs on {len(chosen)} of its {len(stl.folds)} folds." if chosen else ""
    return tuner.result(
        pictures,
        details={"folds": np.round(own[1:], 2).tolist()},
        shortened=f"{len(chosen)} of {len(stl.folds)} folds" if len(chosen) < len(stl.folds) else "",
        task="stl10-finetune",
        metric="accuracy",
        scores=columns(*own),
        untrained=columns(*scratch) if scratch else None,
        paper={"ImageCLEF": {"all": 76.51}},
        is_official=stl.is_official,
        data={"training pictures": count, "test pictures": len(stl.test.labels)},
        protocol=f"Every layer trained, {_HOW}. `all` trains on the whole training set.{of_folds}",
    )

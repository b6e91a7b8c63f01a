"""Fine-tuning a whole network to classify, and its answers. The pictures are decoded once and kept on the device."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ttn_fast.config.settings import ModelSettings
from ttn_fast.data.decoders import resized
from ttn_fast.data.sampler import SampleStream
from ttn_fast.evaluate.pictures import Pictures, read_all
from ttn_fast.evaluate.tuner import Tuner, new_outputs
from ttn_fast.index.entries import Entry
from ttn_fast.kernels.crop_flip_normalise import crop_flip_normalise
from ttn_fast.kernels.cuda import upload
from ttn_fast.models.network import Network
from ttn_fast.sources.pictures import open_picture
from ttn_fast.storage.artefact import digest
from ttn_fast.train.task import Forward
from ttn_fast.utils.devices import tune_process
from ttn_fast.utils.log import Progress

TEST_CROPS = 10


@dataclass(frozen=True)
class Objective:
    classes: int
    loss: Callable[[Forward, Tensor, Tensor], Tensor]
    probabilities: Callable[[Tensor], Tensor]  # from logits


class Classifier:
    """`pictures` are those to train on, which have `labels`, and then those to test on."""

    def __init__(self, tuner: Tuner, objective: Objective, pictures: Pictures, labels: np.ndarray) -> None:
        self._tuner, self._objective, self._labels = tuner, objective, labels
        self._model = ModelSettings.stored(tuner.model.settings)
        self._data = digest([pictures.fingerprint, labels.tolist()])
        tune_process(tuner.device)
        side = self._model.image_size
        self._pixels = torch.empty(len(pictures), side, side, 3, dtype=torch.uint8, device=tuner.device)
        for row, pixels in enumerate(read_all("decode", self._decoded, pictures.entries, pictures.names)):
            self._pixels[row] = pixels

    def test_probabilities(self, name: str, rows: np.ndarray, untrained: bool) -> np.ndarray:
        """`[test pictures, classes]`, after training on those `rows`."""
        tuner, network = self._tuner, self._tuner.network(untrained)
        new_outputs(network, torch.full([self._objective.classes], 0.01))
        task = _Batches(self._crops, self._labels, SampleStream(rows, tuner.train.batch_size, self._model, tuner.seed))
        name, data = name + ", untrained" * untrained, [self._data, rows.tolist()]
        return self._predicted(tuner.tune(name, network, task, self._objective.loss, len(rows), data))

    @torch.no_grad()
    def _predicted(self, network: Network) -> np.ndarray:
        """The mean over random crops."""
        rows, size = np.arange(len(self._labels), len(self._pixels)), self._tuner.train.batch_size
        views, total = SampleStream(rows, len(rows), self._model, self._tuner.seed), []
        with Progress("test", TEST_CROPS * len(rows)) as progress:
            for crops in (views.at(view).crops for view in range(TEST_CROPS)):
                for start in range(0, len(rows), size):
                    logits = network(self._crops(rows[start : start + size], crops[start : start + size]))
                    total.append(self._objective.probabilities(logits.double()))
                    progress.advance(len(logits))
        return torch.cat(total).unflatten(0, (TEST_CROPS, -1)).mean(0).cpu().numpy()

    def _decoded(self, entry: Entry) -> Tensor:
        return resized(torch.from_numpy(np.array(open_picture(entry.jpeg())))[None], self._model.image_size)[0]

    def _crops(self, rows: np.ndarray, crops: np.ndarray) -> Tensor:
        return crop_flip_normalise(self._pixels, crops, self._model.crop_size, self._tuner.dtype, rows)


@dataclass(frozen=True)
class _Batches:
    crops: Callable[[np.ndarray, np.ndarray], Tensor]
    labels: np.ndarray
    stream: SampleStream

    def batches(self, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        for rows, crops, _ in self.stream.starting_at(start):
            yield (images := self.crops(rows, crops)), upload(self.labels[rows], images.device)

    def evaluate(self, network: Forward) -> dict[str, Any]:
        return {}

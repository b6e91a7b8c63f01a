"""From a run's settings to its network, loader and learner, with the reason for each choice."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ttn_fast.config.settings import FeedSettings, ModelSettings, TrainSettings
from ttn_fast.data.feature_cache import choose_feature_loader
from ttn_fast.data.loaders import Loader, choose_loader
from ttn_fast.data.sampler import SampleStream, split
from ttn_fast.errors import InputError
from ttn_fast.kernels.tensors import describe_operators
from ttn_fast.models.pretrained import PretrainedNet
from ttn_fast.models.start import new_network
from ttn_fast.text.targets import Targets
from ttn_fast.train.distributed import ALONE, Team
from ttn_fast.train.learner import Learner
from ttn_fast.train.task import TopicTask
from ttn_fast.utils.devices import DTYPES, choose_precision, describe_device, tune_process

_ROWS_FOR_MEAN = 100_000


@dataclass(frozen=True)
class Training:
    """What was asked for."""

    targets: Targets
    recipe: str
    model: ModelSettings
    feed: FeedSettings
    train: TrainSettings
    device: torch.device
    seed: int

    @cached_property
    def images(self) -> tuple[np.ndarray, np.ndarray]:
        """Those to train on, and those held out."""
        return split(self.targets, self.feed.held_out, self.seed)

    @property
    def steps(self) -> int:
        return self.train.total_steps(len(self.images[0]))

    def settings(self) -> dict[str, Any]:
        by_name = self.model.by_name() | self.feed.by_name() | self.train.by_name()
        return by_name | {"train.steps": self.steps, "seed": self.seed}

    def changed(self, values: dict[str, Any]) -> Self:
        return replace(self, feed=self.feed.changed(values), train=self.train.changed(values))

    def loader(self, processes: int = 1) -> tuple[Loader, str]:
        dtype = DTYPES[choose_precision(self.train.precision, self.device)[0]]
        batch_size = -(-self.train.batch_size // processes)
        return choose_loader(self.feed, self.targets.corpus, self.model, batch_size, self.device, dtype)


class Setup:
    def __init__(self, training: Training, team: Team = ALONE, folder: Path | None = None) -> None:
        """A frozen backbone's features are kept in `folder`, the MODEL's."""
        self.training, self._team = training, team
        targets, train, device, (images, held_out) = training.targets, training.train, training.device, training.images
        if train.batch_size < team.size:
            raise InputError(
                f"train.batch_size is {train.batch_size}, which leaves some of the {team.size} processes without an "
                "image. Raise it, or start fewer."
            )
        if training.model.is_frozen and team.size > 1:
            raise InputError(
                "A frozen backbone's head trains in one process. Drop torchrun, or set model.finetune=true."
            )
        tune_process(device)
        self.precision, self._why_precision = choose_precision(train.precision, device)
        dtype = DTYPES[self.precision]
        mean_targets = torch.from_numpy(targets.of_images(images[:: 1 + len(images) // _ROWS_FOR_MEAN]).mean(axis=0))
        network = new_network(training.model, mean_targets, training.seed)
        if folder and isinstance(network, PretrainedNet) and training.model.is_frozen:
            loader, self._loader = choose_feature_loader(training.feed, targets.corpus, network, device, dtype, folder)
        else:
            loader, self._loader = training.loader(team.size)
        stream = SampleStream(images, train.batch_size, training.model, training.seed)
        self.task = TopicTask(targets, loader, stream, held_out, train.mixup, team, device)
        self.learner = Learner(network, train, device, dtype, team)

    def summary(self) -> dict[str, Any]:
        (images, held_out), targets = map(len, self.training.images), self.training.targets
        return {
            "recipe": self.training.recipe,
            "precision": self.precision,
            "device": describe_device(self.training.device),
            "processes": self._team.size,
            "images": images,
            "images_held_out": held_out,
            "images_without_known_words": int((~targets.has_words)[targets.corpus.article_of_image].sum()),
        } | ({"pretrained": model.backbone} if (model := self.training.model).is_pretrained else {})

    def describe(self, done: int) -> str:
        training, facts, device = self.training, self.summary(), self.training.device
        lines = [
            f"Device: {device} ({facts['device']}). Precision: {self.precision} ({self._why_precision}). "
            f"Loader: {self._loader}."
        ]
        if training.model.is_pretrained:
            how = "fine-tuned" if training.model.finetune else "frozen"
            lines.append(f"Backbone: {training.model.backbone}, pretrained and {how}.")
        if device.type == "cuda":
            graph = f"off ({self.learner.why_eager})" if self.learner.why_eager else "on"
            lines.append(f"Operators: {describe_operators(device)}. CUDA graph: {graph}.")
        if self._team.size > 1:
            lines.append(f"{self._team.size} processes share each batch, through {torch.distributed.get_backend()}.")
        lines.append(
            f"{f'Resuming at step {done:,} of' if done else 'Training for'} {training.steps:,} steps of "
            f"{training.train.batch_size}, on {facts['images']:,} images. Held out: {facts['images_held_out']:,}."
        )
        if wordless := facts["images_without_known_words"]:
            lines.append(f"Left out, as their text has no known word: {wordless:,}.")
        return "\n".join(lines)

"""The training runs of one evaluation. Each resumes in a cache folder named by a digest of its data and settings."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ttn_fast.config import Settings, checked_seed, completed, suggestion
from ttn_fast.config.settings import TrainSettings
from ttn_fast.errors import InputError, TrainingError
from ttn_fast.evaluate.features import Pictures, cache_folder
from ttn_fast.evaluate.overlap import Overlap
from ttn_fast.evaluate.result import Result
from ttn_fast.models.factory import load_network, untrained_like
from ttn_fast.models.network import Network
from ttn_fast.models.published import open_trained
from ttn_fast.storage.artefact import FORMAT_1, digest
from ttn_fast.train.checkpoints import Checkpoints, load_state, save_state
from ttn_fast.train.metrics import Metrics
from ttn_fast.train.resume import FREE_TO_CHANGE
from ttn_fast.train.task import Task
from ttn_fast.train.trainer import Trainer
from ttn_fast.utils.devices import DTYPES, choose_device, choose_precision, describe_device
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger
from ttn_fast.utils.parallel import process_count

N = TypeVar("N", bound=Network)

_NOT_APPLICABLE = {"train.mixup", "train.patience", "train.loss", "train.crop_scale", "train.keep"}
_WEIGHTS = "tuned.safetensors"
# The settings that named a run's folder in format 1. Never add to them, or stored runs would start again.
_ALWAYS_IN_DIGEST = {
    *(f"train.{key}" for key in ("steps", "batch_size", "optimizer", "learning_rate", "backbone_rate", "schedule")),
    *(f"train.{key}" for key in ("drop_every", "warmup", "momentum", "weight_decay", "mixup", "precision")),
    *(f"detect.{key}" for key in ("short_side", "long_side", "regions")),
}


class Tuner:
    def __init__(
        self,
        model: PathLike,
        protocol: Sequence[Settings],
        settings: Mapping[str, Any] | None,
        device: str,
        seed: int,
        cache: PathLike | None,
    ) -> None:
        """`protocol` holds the task's own settings, with `train` first. `settings` are the user's changes."""
        if process_count() > 1:
            raise InputError("An evaluation trains in one process. Drop torchrun.")
        self._protocol = {name: value for section in protocol for name, value in section.by_name().items()}
        self.settings = self._protocol | _checked(settings or {}, self._protocol.keys() - _NOT_APPLICABLE)
        self.train = TrainSettings().changed(self.settings)
        self.model, self.seed, self.device = open_trained(model), checked_seed(seed), choose_device(device)
        self._precision = choose_precision(self.train.precision, self.device)[0]
        self.dtype, self.cache = DTYPES[self._precision], cache_folder(cache)
        self._runs: dict[str, dict[str, Any]] = {}

    def network(self, untrained: bool) -> Network:
        """The model's network with every layer free to learn, or the same from its starting weights."""
        has_backbone = {"model.finetune": True} if self.model.provenance else {}
        network = load_network(replace(self.model, settings=self.model.settings | has_backbone))
        network = untrained_like(network) if untrained else network
        network.seed, network.joint = self.seed, None
        return network

    def tune(self, name: str, network: N, task: Task, loss: Callable[..., Tensor], images: int, data: Any) -> N:
        """`network` after training, in eval mode. `name` and `data` tell this run from others of the same model."""
        steps = self.train.total_steps(images)
        decisive = digested_settings(self.settings)
        folder = self.cache / f"tuned-{digest([FORMAT_1, self.model.fingerprint, name, data, decisive, self.seed])}"
        folder.mkdir(exist_ok=True)
        self._runs[name] = {"steps": steps, "folder": str(folder)}
        try:
            with FileLock(folder / ".lock", timeout=0):
                if (folder / _WEIGHTS).exists() and (weights := load_state(folder / _WEIGHTS)):
                    network.load_state_dict(weights)
                    logger.info(f"{name}: already trained, in {folder}.")
                else:
                    with closing(Trainer(network, self.train, self.device, self.dtype, loss=loss)) as trainer:
                        self._fit(name, trainer, task, folder)
        except Timeout:
            raise InputError(f"Another run is training {folder}. Wait for it, or choose another --cache.") from None
        except TrainingError as error:  # other settings get another folder, so there is nothing to overwrite
            raise TrainingError(str(error).replace(", and --overwrite", "")) from None
        return network.to(self.device).compute_in(self.dtype).eval()

    def result(
        self, pictures: Pictures, details: dict[str, Any], notes: Sequence[str] = (), shortened: str = "", **fields: Any
    ) -> dict[str, Any]:
        """The JSON of a `Result` with these fields, and with how the training differed from the protocol."""
        steps, full = min(run["steps"] for run in self._runs.values()), self._protocol["train.steps"]
        told_elsewhere = FREE_TO_CHANGE | ({"train.steps"} if steps < full else set())
        changes = ", ".join(
            f"{name}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in self.settings.items()
            if value != self._protocol[name] and name not in told_elsewhere
        )
        fewer_steps = f"{steps:,} of the protocol's {full:,} steps" if steps < full else ""
        notes = [f"Changed from the protocol: {changes}.", *notes] if changes else notes
        training = {"settings": self.settings, "seed": self.seed, "runs": self._runs}
        return Result(
            shortened="; ".join(filter(None, [fewer_steps, shortened])) or None,
            notes=[*notes, *Overlap(self.model).count(pictures, self.cache)],
            details=training | self.model.provenance | details,
            **fields,
        ).as_json()

    def _fit(self, name: str, trainer: Trainer, task: Task, folder: Path) -> None:
        with Checkpoints(folder, folder) as checkpoints:
            if saved := checkpoints.newest():
                trainer.load_state_dict(saved)
            done, steps = int(trainer.network.step), self._runs[name]["steps"]
            logger.info(
                f"{name}: {f'resuming at step {done:,} of' if done else 'training for'} {steps:,} steps of "
                f"{self.train.batch_size}, on {describe_device(self.device)} in {self._precision}. Logs: {folder}"
            )
            with Metrics(folder, done) as metrics:
                trainer.train(task, steps, checkpoints, metrics)
            save_state(trainer.weights(), folder / _WEIGHTS, folder)
            checkpoints.keep_newest(0)


def digested_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that change a run's weights. A setting added after format 1 counts once it leaves its `before` value."""
    before = completed({})
    changed = {name for name, value in settings.items() if value != before[name]} - FREE_TO_CHANGE
    return {name: value for name, value in settings.items() if name in _ALWAYS_IN_DIGEST | changed}


def voc_scores(column: str, classes: Sequence[str], aps: list[float], untrained: list[float] | None) -> dict[str, Any]:
    """The fields of a `Result` that show each class's AP and their mean."""
    return {
        "metric": "map",
        "scores": {column: float(np.nanmean(aps))},
        "untrained": {column: float(np.nanmean(untrained))} if untrained else None,
        "per_class": {name: {column: ap} for name, ap in zip(classes, aps, strict=True)},
    }


def new_outputs(network: Network, deviations: Tensor) -> None:
    """Replace fc8 by one with an output for each of `deviations`, from a Gaussian start that the seed decides."""
    draws = torch.Generator().manual_seed(network.seed)
    network.fc8 = torch.nn.utils.skip_init(torch.nn.Linear, network.fc8.in_features, len(deviations))
    network.fc8.weight.data = deviations[:, None] * torch.randn(network.fc8.weight.shape, generator=draws)
    network.fc8.bias.data.zero_()


def _checked(settings: Mapping[str, Any], known: set[str]) -> dict[str, Any]:
    for name in settings.keys() - known:
        raise InputError(f"This evaluation has no setting {name}.{suggestion(name, known)} See docs/evaluation.md.")
    return dict(settings)

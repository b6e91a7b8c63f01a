"""One evaluation's training runs. Each has a folder in the cache, named by all that decides it, and resumes there."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ttn_fast.config import Settings, checked_seed, suggestion
from ttn_fast.config.settings import TrainSettings
from ttn_fast.errors import InputError, TrainingError
from ttn_fast.evaluate.cache import cache_folder
from ttn_fast.models.bundle import load_network
from ttn_fast.models.network import Network
from ttn_fast.models.start import untrained_like
from ttn_fast.storage.artefact import FORMAT_1, Artefact, digest
from ttn_fast.train.checkpoints import Checkpoints, load_state, save_state
from ttn_fast.train.learner import Learner
from ttn_fast.train.loop import Loop
from ttn_fast.train.metrics import Metrics
from ttn_fast.train.resume import FREE_TO_CHANGE
from ttn_fast.train.task import Task
from ttn_fast.utils.devices import DTYPES, choose_device, choose_precision, describe_device
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger
from ttn_fast.utils.parallel import process_count

N = TypeVar("N", bound=Network)

_NOT_APPLICABLE = {"train.mixup", "train.patience"}
_WEIGHTS = "tuned.safetensors"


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
        self.model, self.seed, self.device = Artefact.open(model, "model"), checked_seed(seed), choose_device(device)
        self._precision = choose_precision(self.train.precision, self.device)[0]
        self.dtype, self.cache = DTYPES[self._precision], cache_folder(cache)
        self._runs: dict[str, dict[str, Any]] = {}

    def network(self, untrained: bool) -> Network:
        """The model's network with every layer free to learn, or the same from its starting weights."""
        has_backbone = {"model.finetune": True} if self.model.provenance else {}
        network = load_network(replace(self.model, settings=self.model.settings | has_backbone))
        network = untrained_like(network) if untrained else network
        network.seed = self.seed
        return network

    def tune(self, name: str, network: N, task: Task, loss: Callable[..., Tensor], images: int, data: Any) -> N:
        """`network` after training, in eval mode. `name` and `data` tell this run from the model's others."""
        steps = self.train.total_steps(images)
        decisive = {key: value for key, value in self.settings.items() if key not in FREE_TO_CHANGE}
        folder = self.cache / f"tuned-{digest([FORMAT_1, self.model.fingerprint, name, data, decisive, self.seed])}"
        folder.mkdir(exist_ok=True)
        self._runs[name] = {"steps": steps, "folder": str(folder)}
        try:
            with FileLock(folder / ".lock", timeout=0):
                if (folder / _WEIGHTS).exists() and (weights := load_state(folder / _WEIGHTS)):
                    network.load_state_dict(weights)
                    logger.info(f"{name}: already trained, in {folder}.")
                else:
                    with closing(Learner(network, self.train, self.device, self.dtype, loss=loss)) as learner:
                        self._fit(name, learner, task, folder)
        except Timeout:
            raise InputError(f"Another run is training {folder}. Wait for it, or choose another --cache.") from None
        except TrainingError as error:  # other settings get another folder, so there is nothing to overwrite
            raise TrainingError(str(error).replace(", and --overwrite", "")) from None
        return network.to(self.device).compute_in(self.dtype).eval()

    def report(self) -> dict[str, Any]:
        """The arguments of a `Result` that say how its networks were trained."""
        steps, full = min(run["steps"] for run in self._runs.values()), self._protocol["train.steps"]
        told_elsewhere = FREE_TO_CHANGE | ({"train.steps"} if steps < full else set())
        changes = ", ".join(
            f"{name}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in self.settings.items()
            if value != self._protocol[name] and name not in told_elsewhere
        )
        return {
            "shortened": f"{steps:,} of the protocol's {full:,} steps" if steps < full else None,
            "notes": [f"Changed from the protocol: {changes}."] if changes else [],
            "details": {"settings": self.settings, "seed": self.seed, "runs": self._runs} | self.model.provenance,
        }

    def _fit(self, name: str, learner: Learner, task: Task, folder: Path) -> None:
        with Checkpoints(folder, folder) as checkpoints:
            if saved := checkpoints.newest():
                learner.restore(saved)
            done, steps = int(learner.network.step), self._runs[name]["steps"]
            logger.info(
                f"{name}: {f'resuming at step {done:,} of' if done else 'training for'} {steps:,} steps of "
                f"{self.train.batch_size}, on {describe_device(self.device)} in {self._precision}. Logs: {folder}"
            )
            with Metrics(folder, done) as metrics:
                Loop(learner, task, self.train, checkpoints, metrics).run(done, steps)
            save_state(learner.weights(), folder / _WEIGHTS, folder)
            checkpoints.keep_newest(0)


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

"""The training loop: step, log, checkpoint."""

import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ttn_fast.errors import TrainingError
from ttn_fast.feed.loaders import Loader
from ttn_fast.feed.samples import Samples, SampleStream, in_order, mixup_share
from ttn_fast.kernels.cuda import upload
from ttn_fast.progress import Progress
from ttn_fast.topics.targets import Targets
from ttn_fast.train.checkpoints import Checkpoints
from ttn_fast.train.learner import Learner
from ttn_fast.train.metrics import Metrics
from ttn_fast.train.settings import TrainSettings


@dataclass(frozen=True)
class Loop:
    learner: Learner
    loader: Loader
    stream: SampleStream
    targets: Targets
    held_out: np.ndarray
    settings: TrainSettings
    seed: int

    def run(self, done: int, steps: int, checkpoints: Checkpoints, metrics: Metrics) -> None:
        settings, losses, waited = self.settings, [], 0.0
        with (
            closing(self.loader.load(self.stream.starting_at(done))) as batches,
            Progress("train", steps, done) as progress,
        ):
            started = time.perf_counter()
            for step in range(done + 1, steps + 1):
                asked = time.perf_counter()
                samples, images = next(batches)
                waited += time.perf_counter() - asked
                rate = settings.rate_at(step - 1, steps)
                mixup = mixup_share(self.seed, step) if settings.mixup else 0
                losses.append(self.learner.step(images, self._targets(samples, images), rate, mixup))

                saves = step % settings.checkpoint_every == 0 or step == steps
                if saves or step % settings.log_every == 0:
                    loss = _mean_if_finite(losses, step)  # this waits for the device, so the clock is read after it
                    seconds = time.perf_counter() - started
                    speed, wait = len(losses) * settings.batch_size / seconds, waited / seconds
                    values = {"loss": loss, "learning_rate": rate, "images_per_second": speed, "data_wait": wait}
                    progress.note = f"loss {loss:.3f}, {speed:,.0f} images/s, data wait {wait:.0%}"
                    if saves:
                        self._require_finite_weights(step)
                        metrics.add(step, values | self._held_out_loss(), durable=True)
                        checkpoints.save(step, self.learner.state())
                    else:
                        metrics.add(step, values, durable=False)
                    losses, waited, started = [], 0.0, time.perf_counter()
                progress.advance()

    def _targets(self, samples: Samples, images: Tensor) -> Tensor:
        return upload(self.targets.of_images(samples.ids), images.device)

    def _held_out_loss(self) -> dict[str, float]:
        batches = self.loader.load(in_order(self.held_out, self.settings.batch_size, self.learner.network.settings))
        total = sum(
            len(images) * self.learner.loss(images, self._targets(samples, images)).item()
            for samples, images in batches
        )
        return {"held_out_loss": total / len(self.held_out)} if len(self.held_out) else {}

    def _require_finite_weights(self, step: int) -> None:
        if not all(tensor.isfinite().all() for tensor in self.learner.weights().values()):
            raise _diverged("weights are", step)


def _mean_if_finite(losses: list[Tensor], step: int) -> float:
    values = torch.stack(losses).cpu().double().numpy()
    for place in np.flatnonzero(~np.isfinite(values)).tolist():
        raise _diverged("loss is", step - len(values) + 1 + place)
    return float(values.mean())


def _diverged(what: str, step: int) -> TrainingError:
    return TrainingError(
        f"The {what} not finite at step {step}, so training stopped. Any earlier checkpoint is kept. "
        "Train again with a lower train.learning_rate, and --overwrite."
    )

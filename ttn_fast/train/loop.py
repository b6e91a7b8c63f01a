"""The training loop: step, log, checkpoint, and stop when asked."""

import signal
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from ttn_fast.config.settings import TrainSettings
from ttn_fast.errors import TrainingError, diverged
from ttn_fast.kernels import cuda
from ttn_fast.train.checkpoints import Checkpoints
from ttn_fast.train.distributed import ALONE, Team
from ttn_fast.train.learner import Learner
from ttn_fast.train.signals import stop_requests
from ttn_fast.train.task import Task
from ttn_fast.train.waits import Waits
from ttn_fast.utils.log import Progress, logger

_STEPS_BETWEEN_LOOKS_AT_A_GPU = 20  # reading a loss waits for all the work queued there


class Log(Protocol):
    def add(self, step: int, values: dict[str, float], durable: bool) -> None: ...


@dataclass
class _Window:
    """The steps since the last line of metrics."""

    started: float = field(default_factory=time.perf_counter)
    losses: list[float] = field(default_factory=list)
    waited: float = 0


@dataclass(frozen=True)
class Loop:
    """`checkpoints` and `metrics` are the leader's alone."""

    learner: Learner
    task: Task
    settings: TrainSettings
    checkpoints: Checkpoints | None
    metrics: Log | None
    team: Team = ALONE

    def run(self, done: int, steps: int) -> None:
        settings, unread, waits = self.settings, [], Waits(self.learner.device)
        look_every = _STEPS_BETWEEN_LOOKS_AT_A_GPU if cuda.is_gpu(self.learner.device) else 1
        if self.checkpoints is not None:
            self.checkpoints.reserve(self.learner.state())
        with (
            closing(self.task.batches(done)) as batches,
            stop_requests(listens=self.checkpoints is not None or not self.team.leads) as signals,
            Progress("train", steps, done) as progress,
        ):
            window = _Window()
            for step in range(done + 1, steps + 1):
                with waits.timed():
                    batch = next(batches)
                unread.append(self.learner.step(*batch, rate=settings.rate_at(step - 1, steps)))

                evaluates = step % settings.checkpoint_every == 0 or step == steps
                logs = step % settings.log_every == 0
                if not (evaluates or logs or step % look_every == 0):
                    continue
                is_asked, is_due = self._look(window, unread, waits.take(), step, bool(signals))
                stops = is_asked and step < steps
                values = self._values(window, step, steps)
                progress.note = "loss {loss:.3f}, {images_per_second:,.0f} images/s, data wait {data_wait:.0%}".format(
                    **values
                )
                progress.advance(len(unread))
                unread = []
                if evaluates or logs or stops:
                    saves = (evaluates and is_due) or stops or step == steps
                    self._record(step, values | (self._evaluated() if evaluates else {}), saves)
                    window = _Window()
                if stops:
                    self._stop(step, signals)
            self._finish_writing()

    def _look(
        self, window: _Window, unread: list[Tensor], waited: float, step: int, is_asked: bool
    ) -> tuple[bool, bool]:
        """Add the team's latest steps to `window`. Whether any member was asked to stop, and a checkpoint is due."""
        has_failed = is_due = False
        if self.checkpoints is not None:
            seconds = self.settings.seconds_between_checkpoints(self.learner.device.type == "cuda")
            has_failed, is_due = self.checkpoints.has_failed(), self.checkpoints.is_due(seconds)
        own = [is_asked, is_due, has_failed, waited, *torch.stack(unread).tolist()]
        asks, dues, failures, waits, *losses = self.team.sum(own)
        if failures:
            self._finish_writing()
        for place in np.flatnonzero(~np.isfinite(losses)).tolist():
            raise diverged("loss is", step - len(losses) + 1 + place)
        window.losses += [loss / self.team.size for loss in losses]
        window.waited += waits / self.team.size
        return asks > 0, dues > 0

    def _values(self, window: _Window, step: int, steps: int) -> dict[str, float]:
        seconds, count = time.perf_counter() - window.started, len(window.losses)
        return {
            "loss": sum(window.losses) / count,
            "learning_rate": self.settings.rate_at(step - 1, steps),
            "images_per_second": count * self.settings.batch_size / seconds,
            "data_wait": min(window.waited / seconds, 1),
            "seconds_left": (steps - step) * seconds / count,
        }

    @torch.no_grad()
    def _evaluated(self) -> dict[str, float]:
        values = self.task.evaluate(self.learner.network.eval())
        self.learner.network.train()
        return values

    def _record(self, step: int, values: dict[str, float], saves: bool) -> None:
        if self.metrics is not None:
            self.metrics.add(step, values, durable=saves)  # first, so that no checkpoint lacks its line
        if saves:
            self._finish_writing()
        if saves and self.checkpoints is not None:
            self.checkpoints.save(step, self.learner.state())

    def _finish_writing(self) -> None:
        self.team.from_leader(lambda: None if self.checkpoints is None else self.checkpoints.wait())

    def _stop(self, step: int, signals: list[signal.Signals]) -> NoReturn:
        self._finish_writing()
        stopped = f"Stopped by {signals[0].name if signals else 'a signal'} at step {step:,}, which is saved."
        if signal.SIGINT in signals:
            logger.info(stopped)
            raise KeyboardInterrupt
        raise TrainingError(f"{stopped} The same command resumes.")

"""The trainer: the loop first, then one step, then the state that a checkpoint holds.

That state is on the device, and a step never reads it on the host, so a step can be captured as a CUDA graph.
"""

import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ttn_fast.config.settings import TrainSettings
from ttn_fast.errors import TrainingError, diverged
from ttn_fast.kernels import cuda
from ttn_fast.models.network import Network
from ttn_fast.train.batch_norm import SyncedBatchNorm
from ttn_fast.train.checkpoints import Checkpoints, stop_requests
from ttn_fast.train.cuda_graph import Graphed, why_eager
from ttn_fast.train.distributed import SINGLE_PROCESS, DistributedContext
from ttn_fast.train.metrics import Meter, MetricLogger
from ttn_fast.train.optimisers import OPTIMISERS
from ttn_fast.train.task import Forward, Task, topic_and_joint_loss, topic_loss
from ttn_fast.utils.log import Progress, logger

_STEPS_BETWEEN_GPU_SYNCS = 20  # reading a loss waits for all the work queued there
_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_IT = 2.0**12, 2000
_DENSE_WEIGHTS = ("fc6.weight", "fc7.weight")


class Trainer:
    """`loss(network, *batch)` is a mean over this rank's slice of the batch. By default it is the network's own."""

    def __init__(
        self,
        network: Network,
        settings: TrainSettings,
        device: torch.device,
        dtype: torch.dtype,
        context: DistributedContext = SINGLE_PROCESS,
        loss: Callable[..., Tensor] | None = None,
    ) -> None:
        self.network, self.settings, self.device, self.context = network.to(device).train(), settings, device, context
        self.loss = loss or partial(topic_and_joint_loss if network.joint else topic_loss, network.loss)
        self.optimiser = OPTIMISERS[settings.optimizer](network, settings, dtype)
        if settings.compile:
            network.compile_trunk()
        self._learning_rate = torch.zeros((), device="cpu" if self.optimiser.reads_rate else device)
        self._loss_scale, self._scales_loss = torch.tensor(_FIRST_LOSS_SCALE, device=device), dtype == torch.float16

        local = context.local_slice(settings.batch_size)
        network.first_sample = local.start
        # Shares may differ in size, and DDP takes a plain mean over the ranks.
        self._loss_weight = (local.stop - local.start) * context.world_size / settings.batch_size
        self._forward: Forward | None = None if context.is_distributed else network
        has_batch_norm = any(isinstance(module, _BatchNorm) for module in network.modules())
        self._batch_norm: Any = SyncedBatchNorm if context.is_distributed and has_batch_norm else nullcontext

        self._step: Callable[..., Tensor] = self._eager_step
        self._update_stream: torch.cuda.Stream | None = None
        self.why_eager = why_eager(network.settings, settings, device, dtype, context.is_distributed)
        if not self.why_eager:
            self.use_graph()

    def train(self, task: Task, steps: int, checkpoints: Checkpoints | None, metrics: MetricLogger | None) -> None:
        """From the network's step up to `steps`. Only the primary rank has `checkpoints` and `metrics`."""
        settings, done, meter = self.settings, int(self.network.step), Meter(self.device, self.settings.batch_size)
        sync_every = _STEPS_BETWEEN_GPU_SYNCS if cuda.is_gpu(self.device) else 1
        if checkpoints:
            checkpoints.reserve(self.state_dict())
        with (
            closing(task.batches(done)) as batches,
            stop_requests(listens=bool(checkpoints) or not self.context.is_primary) as signals,
            Progress("train", steps, done) as progress,
        ):
            meter.reset()
            losses = []
            for step in range(done + 1, steps + 1):
                with meter.waiting_for_data():
                    batch = next(batches)
                learning_rate = settings.learning_rate_at(step - 1, steps)
                losses.append(self.step(*batch, learning_rate=learning_rate))

                may_save = step % settings.checkpoint_every == 0 or step == steps
                evaluates = may_save or settings.is_candidate(step, steps)
                logs = evaluates or step % settings.log_every == 0
                if not logs and step % sync_every:
                    continue
                is_asked_to_stop, is_due = self._sync_ranks(step, losses, meter, checkpoints, bool(signals))
                values = meter.values(learning_rate, steps - step)
                progress.note = meter.NOTE.format(**values)
                progress.advance(len(losses))
                losses = []

                stops = is_asked_to_stop and step < steps
                saves = (may_save and is_due) or stops or step == steps
                if evaluates:
                    values |= self.evaluate(task)
                if metrics is not None and (logs or stops):
                    metrics.add(step, values, durable=saves)  # first, so that no checkpoint lacks its line
                if saves:
                    self._wait_for(checkpoints)
                if saves and checkpoints:
                    checkpoints.save(step, self.state_dict())
                if stops:
                    self._stop(step, signals, checkpoints)
                if logs:
                    meter.reset()
            self._wait_for(checkpoints)

    @torch.no_grad()
    def evaluate(self, task: Task) -> dict[str, float]:
        values = task.evaluate(self.network.eval())
        self.network.train()
        return values

    def _sync_ranks(
        self, step: int, losses: list[Tensor], meter: Meter, checkpoints: Checkpoints | None, is_asked_to_stop: bool
    ) -> tuple[bool, bool]:
        """Add all the ranks' latest steps to `meter`. Whether any was asked to stop, and if a checkpoint is due."""
        interval = self.settings.seconds_between_checkpoints(self.device.type == "cuda")
        flags = [checkpoints.is_due(interval), checkpoints.has_failed()] if checkpoints else [False, False]
        own = [is_asked_to_stop, *flags, meter.take_data_wait(), *torch.stack(losses).tolist()]
        stops, is_due, has_failed, data_wait, *means = np.array(self.context.sum(own)) / self.context.world_size
        if has_failed:
            self._wait_for(checkpoints)  # which raises its error on every rank
        for place in np.flatnonzero(~np.isfinite(means)).tolist():
            raise diverged("loss is", step - len(means) + 1 + place)
        meter.add(means, data_wait)
        return bool(stops), bool(is_due)

    def _wait_for(self, checkpoints: Checkpoints | None) -> None:
        self.context.on_primary(lambda: checkpoints.wait() if checkpoints else None)

    def _stop(self, step: int, signals: list[signal.Signals], checkpoints: Checkpoints | None) -> NoReturn:
        self._wait_for(checkpoints)
        stopped = f"Stopped by {signals[0].name if signals else 'a signal'} at step {step:,}, which is saved."
        if signal.SIGINT in signals:
            logger.info(stopped)
            raise KeyboardInterrupt
        raise TrainingError(f"{stopped} The same command resumes.")

    def step(self, *batch: Tensor, learning_rate: float) -> Tensor:
        """Learn from one batch. The loss is returned on the device, so that nothing waits for it."""
        self._learning_rate.fill_(learning_rate)
        return self._step(*batch)

    def use_graph(self) -> None:
        self._step = Graphed(self._eager_step, self.device)
        # With loss scaling or DDP, no weight may move until all gradients are known to be finite, or are summed.
        if not (self._scales_loss or self.context.is_distributed):
            self._update_stream = torch.cuda.Stream(self.device)

    def close(self) -> None:
        if isinstance(self._step, Graphed):
            self._step.close()

    def _eager_step(self, *batch: Tensor) -> Tensor:
        if self._forward is None:
            self._forward = self._wrap_in_ddp(batch)
        with self._batch_norm():
            loss = self.loss(self._forward, *batch)
        loss = loss if self._loss_weight == 1 else loss * self._loss_weight
        with self._updating_dense_layers_early(self._update_stream) if self._update_stream else nullcontext():
            (loss * self._loss_scale if self._scales_loss else loss).backward()  # not autograd.grad, which DDP ignores
        self.update()
        return loss.detach()

    def update(self) -> None:
        """Move the weights by the gradients that they hold."""
        gradients = {name: weight.grad for name, weight in self.network.named_parameters() if weight.grad is not None}
        self.network.zero_grad()
        self.optimiser.update(gradients, self._learning_rate, self._unscale(gradients) if self._scales_loss else None)

    @contextmanager
    def _updating_dense_layers_early(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """fc6 and fc7 are nearly all the weights, and their gradients come first.

        Their update is bound by memory and the convolutions' backward pass by arithmetic, so the two run side by side.
        """

        def update(name: str, weight: Tensor) -> None:
            assert weight.grad is not None
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.optimiser.update({name: weight.grad}, self._learning_rate)

        weights = {name: self.network.get_parameter(name) for name in _DENSE_WEIGHTS}
        with ExitStack() as hooks:
            for name, weight in weights.items():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(update, name)))
            yield
        torch.cuda.current_stream().wait_stream(stream)
        for weight in weights.values():
            weight.grad = None  # only now, as the other stream was reading its memory

    def _wrap_in_ddp(self, batch: tuple[Tensor, ...]) -> Forward:
        """DDP, made in the first step so that it is on the stream that captures.

        It sends each gradient in its own type as soon as it is ready: fc7's and fc6's while the convolutions' are
        computed. It learns that order from one pass, and the order decides how sums round. So that pass is a dry run,
        or the first step after a resume would differ from an unbroken run's.
        """
        with warnings.catch_warnings(action="ignore"):  # torch 2.13 renamed `broadcast_buffers`
            ddp = DistributedDataParallel(self.network, broadcast_buffers=False, gradient_as_bucket_view=True)
        before = [buffer.clone() for buffer in self.network.buffers()]
        with self._batch_norm():
            loss = self.loss(ddp, *batch)
        loss.backward()
        self.network.zero_grad()
        for buffer, value in zip(self.network.buffers(), before, strict=True):
            buffer.copy_(value)
        return ddp

    def _unscale(self, gradients: dict[str, Tensor]) -> Tensor:
        """What undoes the loss scale. After an overflow it is zero, which skips the update, and the scale halves."""
        is_finite = torch.stack([gradient.norm(torch.inf).float() for gradient in gradients.values()]).isfinite().all()
        unscale = is_finite / self._loss_scale
        self._loss_scale *= torch.where(is_finite, 1 + (self.network.step % _STEPS_TO_DOUBLE_IT == 0), 0.5)
        return unscale

    def weights(self) -> dict[str, Tensor]:
        """The network's state in float32."""
        return self.network.state_dict() | self.optimiser.frozen | self.optimiser.weights

    def state_dict(self) -> dict[str, Tensor]:
        return self.weights() | self.optimiser.state | {"step": self.network.step, "loss_scale": self._loss_scale}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved[name])
        self._refresh_copies()

    def broadcast_state(self) -> None:
        self.context.broadcast(self.state_dict().values(), self.device)
        self._refresh_copies()

    def _refresh_copies(self) -> None:
        for name, copy in self.optimiser.copies.items():
            copy.copy_(self.optimiser.weights[name])

"""One training step, and all the state that it changes. That state is on the device, and the step never reads it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ttn_fast.config.settings import TrainSettings
from ttn_fast.kernels import selftest
from ttn_fast.models.network import Network
from ttn_fast.train.batch_norm import SyncedBatchNorm
from ttn_fast.train.cuda_graph import Graphed
from ttn_fast.train.distributed import ALONE, Team
from ttn_fast.train.optimisers import OPTIMISERS
from ttn_fast.train.task import Forward, topic_loss
from ttn_fast.utils.devices import DTYPES

_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_IT = 2.0**12, 2000
_DENSE_WEIGHTS = ("fc6.weight", "fc7.weight")
_SELFTEST = "ttn_fast.train.selftests:difference"


class Learner:
    """`loss(network, *batch)` is a mean over this process's part of the batch."""

    def __init__(
        self,
        network: Network,
        settings: TrainSettings,
        device: torch.device,
        dtype: torch.dtype,
        team: Team = ALONE,
        loss: Callable[..., Tensor] = topic_loss,
    ) -> None:
        self.network, self.device, self._team, self._loss = network.to(device).train(), device, team, loss
        self.optimiser = OPTIMISERS[settings.optimizer](network, settings, dtype)
        self._rate = torch.zeros((), device="cpu" if self.optimiser.reads_rate else device)
        self._loss_scale = torch.tensor(_FIRST_LOSS_SCALE, device=device)
        self._scales_loss = dtype == torch.float16
        share = team.share(settings.batch_size)
        network.first_sample = share.start
        self._weight = (share.stop - share.start) * team.size / settings.batch_size  # as DDP takes a plain mean
        self._forward: Forward | None = None if team.is_distributed else network
        has_batch_norm = any(isinstance(module, _BatchNorm) for module in network.modules())
        self._statistics: Any = SyncedBatchNorm if team.is_distributed and has_batch_norm else nullcontext
        self._step: Callable[..., Tensor] = self._learn
        self._update_stream: torch.cuda.Stream | None = None
        self.why_eager = _why_eager(network, settings, device, dtype, team, self.optimiser.reads_rate)
        if not self.why_eager:
            self.use_graph()

    def use_graph(self) -> None:
        self._step = Graphed(self._learn, self.device)
        # Otherwise no weight may move before all the gradients are known to be finite, or have been summed.
        if not (self._scales_loss or self._team.is_distributed):
            self._update_stream = torch.cuda.Stream(self.device)

    def step(self, *batch: Tensor, rate: float) -> Tensor:
        """Learn from one batch. The loss is returned on the device, so that nothing waits for it."""
        self._rate.fill_(rate)
        return self._step(*batch)

    def close(self) -> None:
        if isinstance(self._step, Graphed):
            self._step.close()

    def weights(self) -> dict[str, Tensor]:
        """The network's state in float32."""
        return self.network.state_dict() | self.optimiser.frozen | self.optimiser.weights

    def state(self) -> dict[str, Tensor]:
        return self.weights() | self.optimiser.state | {"step": self.network.step, "loss_scale": self._loss_scale}

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
        self._refresh_copies()

    def follow_leader(self) -> None:
        self._team.copy_from_leader(self.state().values(), self.device)
        self._refresh_copies()

    def _refresh_copies(self) -> None:
        for name, copy in self.optimiser.copies.items():
            copy.copy_(self.optimiser.weights[name])

    def _learn(self, *batch: Tensor) -> Tensor:
        if self._forward is None:
            self._forward = self._distributed(batch)
        with self._statistics():
            loss = self._loss(self._forward, *batch)
        loss = loss if self._weight == 1 else loss * self._weight
        with self._updating_dense_layers_early(self._update_stream) if self._update_stream else nullcontext():
            (loss * self._loss_scale if self._scales_loss else loss).backward()  # not autograd.grad, which DDP ignores
        self.update()
        return loss.detach()

    def update(self) -> None:
        """Move the weights by the gradients that they hold."""
        gradients = {name: weight.grad for name, weight in self.network.named_parameters() if weight.grad is not None}
        self.network.zero_grad()
        self.optimiser.update(gradients, self._rate, self._unscale(gradients) if self._scales_loss else None)

    @contextmanager
    def _updating_dense_layers_early(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """fc6 and fc7 are nearly all the weights, and their gradients come first.

        Their update is bound by memory and the convolutions' backward pass by arithmetic, so the two run side by side.
        """

        def update(name: str, weight: Tensor) -> None:
            assert weight.grad is not None
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.optimiser.update({name: weight.grad}, self._rate)

        weights = {name: self.network.get_parameter(name) for name in _DENSE_WEIGHTS}
        with ExitStack() as hooks:
            for name, weight in weights.items():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(update, name)))
            yield
        torch.cuda.current_stream().wait_stream(stream)
        for weight in weights.values():
            weight.grad = None  # only now, as the other stream was reading its memory

    def _distributed(self, batch: tuple[Tensor, ...]) -> Forward:
        """DDP, made in the first step so that it is on the stream that captures.

        It sends each gradient in its own type as soon as it is ready: fc7's and fc6's while the convolutions' are
        computed. It learns that order from one pass, and the order decides how sums round. So that pass is a rehearsal,
        or the first step after a resume would differ from an unbroken run's.
        """
        with warnings.catch_warnings(action="ignore"):  # torch 2.13 renamed `broadcast_buffers`
            ddp = DistributedDataParallel(self.network, broadcast_buffers=False, gradient_as_bucket_view=True)
        before = [buffer.clone() for buffer in self.network.buffers()]
        with self._statistics():
            loss = self._loss(ddp, *batch)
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


def _why_eager(
    network: Network, settings: TrainSettings, device: torch.device, dtype: torch.dtype, team: Team, reads_rate: bool
) -> str:
    """Why the step is not a CUDA graph. Empty if it is."""
    if device.type != "cuda":
        return "there is no GPU in use"
    if not settings.cuda_graph:
        return "as asked"
    if network.settings.is_pretrained:
        return "a pretrained backbone's code may wait for the GPU"
    if team.is_distributed and "nccl" not in torch.distributed.get_backend():
        return "only NCCL's all-reduce can be captured"
    if reads_rate:
        return f"{settings.optimizer} takes its rate from the host"
    precision = next(name for name in DTYPES if DTYPES[name] == dtype)
    step = network.settings.backbone, settings.optimizer, precision, team.is_distributed
    (result,) = selftest.results("the graphed step", {"graph": [_SELFTEST, *step]}, device).values()
    return result.problem and f"it failed its self-test: {result.problem}"

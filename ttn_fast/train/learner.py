"""One training step, and all the state that it changes. That state is on the device, and the step never reads it."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ttn_fast.model.network import Network
from ttn_fast.train.graph import Graphed
from ttn_fast.train.optimisers import OPTIMISERS
from ttn_fast.train.settings import TrainSettings
from ttn_fast.train.task import Forward, topic_loss
from ttn_fast.train.team import ALONE, Team

_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_IT = 2.0**12, 2000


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
        self._forward: Forward | None = network if team.size == 1 else None
        self.why_eager = _why_eager(network, settings, device, team, self.optimiser.reads_rate)
        self._step: Callable[..., Tensor] = self._learn if self.why_eager else Graphed(self._learn, device)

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
        loss = self._loss(self._forward, *batch)
        loss = loss if self._weight == 1 else loss * self._weight
        (loss * self._loss_scale if self._scales_loss else loss).backward()  # not autograd.grad, which DDP ignores
        self.update()
        return loss.detach()

    def update(self) -> None:
        """Move the weights by the gradients that they hold."""
        gradients = {name: weight.grad for name, weight in self.network.named_parameters() if weight.grad is not None}
        self.network.zero_grad()
        self.optimiser.update(self._unscaled(gradients) if self._scales_loss else gradients, self._rate)

    def _distributed(self, batch: tuple[Tensor, ...]) -> Forward:
        """DDP, made in the first step so that it is on the stream that captures.

        It sends each gradient in its own type as soon as it is ready: fc7's and fc6's while the convolutions' are
        computed. It learns that order from one pass, and the order decides how sums round. So that pass is a rehearsal,
        or the first step after a resume would differ from an unbroken run's.
        """
        with warnings.catch_warnings(action="ignore"):  # torch 2.13 renamed `broadcast_buffers`
            ddp = DistributedDataParallel(self.network, broadcast_buffers=False, gradient_as_bucket_view=True)
        before = [buffer.clone() for buffer in self.network.buffers()]
        self._loss(ddp, *batch).backward()
        self.network.zero_grad()
        for buffer, value in zip(self.network.buffers(), before, strict=True):
            buffer.copy_(value)
        return ddp

    def _unscaled(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """An overflow counts as a gradient of zero, and halves the scale. Skipping the step would need the host."""
        largest = torch.stack([gradient.norm(torch.inf).float() for gradient in gradients.values()])
        is_finite, factor = largest.isfinite().all(), 1 / self._loss_scale.view(1)  # one dimension, to promote to fp32
        growth = 1 + (self.network.step % _STEPS_TO_DOUBLE_IT == 0)
        self._loss_scale *= torch.where(is_finite, growth, 0.5)
        return {name: torch.where(is_finite, gradient, 0) * factor for name, gradient in gradients.items()}


def _why_eager(network: Network, settings: TrainSettings, device: torch.device, team: Team, reads_rate: bool) -> str:
    """Why the step is not a CUDA graph. Empty if it is."""
    if device.type != "cuda":
        return "there is no GPU in use"
    if not settings.cuda_graph:
        return "as asked"
    if network.settings.is_pretrained:
        return "a pretrained backbone's code may wait for the GPU"
    if team.size > 1 and "nccl" not in torch.distributed.get_backend():
        return "only NCCL's all-reduce can be captured"
    return f"{settings.optimizer} takes its rate from the host" if reads_rate else ""

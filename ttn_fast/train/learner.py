"""One training step, and all the state that it changes. That state is on the device, and the step never reads it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ttn_fast.kernels.sigmoid_cross_entropy import sigmoid_cross_entropy
from ttn_fast.model.caffenet import CaffeNet
from ttn_fast.train.graph import Graphed
from ttn_fast.train.optimisers import OPTIMISERS
from ttn_fast.train.settings import TrainSettings

_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_IT = 2.0**12, 2000


class Learner:
    def __init__(self, network: CaffeNet, settings: TrainSettings, device: torch.device, dtype: torch.dtype) -> None:
        self.network = network.to(device).train()
        self._optimiser = OPTIMISERS[settings.optimizer](network, settings, dtype)
        self._rate = torch.zeros((), device="cpu" if self._optimiser.reads_rate else device)
        self._mixup_share = torch.zeros((), device=device) if settings.mixup else None
        self._loss_scale = torch.tensor(_FIRST_LOSS_SCALE, device=device)
        self._scales_loss = dtype == torch.float16
        self.why_eager = _why_eager(settings, device, self._optimiser.reads_rate)
        self._step: Callable[[Tensor, Tensor], Tensor] = self._learn if self.why_eager else Graphed(self._learn, device)

    def step(self, images: Tensor, targets: Tensor, rate: float, mixup_share: float = 0) -> Tensor:
        """Learn from one batch. The loss is returned on the device, so that nothing waits for it."""
        self._rate.fill_(rate)
        if self._mixup_share is not None:
            self._mixup_share.fill_(mixup_share)
        return self._step(images, targets)

    @torch.no_grad()
    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        loss = sigmoid_cross_entropy(self.network.eval()(images), targets)
        self.network.train()
        return loss

    def weights(self) -> dict[str, Tensor]:
        """The network's state in float32."""
        return self.network.state_dict() | self._optimiser.weights

    def state(self) -> dict[str, Tensor]:
        return self.weights() | self._optimiser.state | {"step": self.network.step, "loss_scale": self._loss_scale}

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
        for name, copy in self._optimiser.copies.items():
            copy.copy_(self._optimiser.weights[name])

    def _learn(self, images: Tensor, targets: Tensor) -> Tensor:
        if (share := self._mixup_share) is not None:
            images, targets = (batch.lerp(batch.roll(1, 0), share.to(batch.dtype)) for batch in (images, targets))
        loss = sigmoid_cross_entropy(self.network(images), targets)
        (loss * self._loss_scale if self._scales_loss else loss).backward()  # not autograd.grad, which DDP ignores
        gradients = {name: weight.grad for name, weight in self.network.named_parameters() if weight.grad is not None}
        self.network.zero_grad()
        self._optimiser.update(self._unscaled(gradients) if self._scales_loss else gradients, self._rate)
        return loss.detach()

    def _unscaled(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """An overflow counts as a gradient of zero, and halves the scale. Skipping the step would need the host."""
        largest = torch.stack([gradient.norm(torch.inf).float() for gradient in gradients.values()])
        is_finite, factor = largest.isfinite().all(), 1 / self._loss_scale.view(1)  # one dimension, to promote to fp32
        growth = 1 + (self.network.step % _STEPS_TO_DOUBLE_IT == 0)
        self._loss_scale *= torch.where(is_finite, growth, 0.5)
        return {name: torch.where(is_finite, gradient, 0) * factor for name, gradient in gradients.items()}


def _why_eager(settings: TrainSettings, device: torch.device, reads_rate: bool) -> str:
    """Why the step is not a CUDA graph. Empty if it is."""
    if device.type != "cuda":
        return "there is no GPU in use"
    if not settings.cuda_graph:
        return "as asked"
    return f"{settings.optimizer} takes its rate from the host" if reads_rate else ""

"""One training step, and all the state that it changes."""

import torch
from torch import Tensor

from ttn_fast.kernels.sigmoid_cross_entropy import sigmoid_cross_entropy
from ttn_fast.model.caffenet import CaffeNet
from ttn_fast.train.optimisers import OPTIMISERS
from ttn_fast.train.settings import TrainSettings

_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_IT = 2.0**12, 2000


class Learner:
    def __init__(self, network: CaffeNet, settings: TrainSettings, device: torch.device, dtype: torch.dtype) -> None:
        self.network = network.to(device).train()
        self._optimiser = OPTIMISERS[settings.optimizer](network, settings, dtype)
        self._rate = torch.zeros((), device=device)
        self._loss_scale = torch.tensor(_FIRST_LOSS_SCALE, device=device)
        self._scales_loss = dtype == torch.float16

    def step(self, images: Tensor, targets: Tensor, rate: float, mixup_share: float = 0) -> Tensor:
        """Learn from one batch. The loss is returned on the device, so that nothing waits for it."""
        if mixup_share:
            images, targets = (torch.lerp(batch, batch.roll(1, 0), mixup_share) for batch in (images, targets))
        loss = sigmoid_cross_entropy(self.network(images), targets)
        if gradients := self._gradients(loss):
            self._optimiser.update(gradients, self._rate.fill_(rate))
        return loss.detach()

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

    def _gradients(self, loss: Tensor) -> dict[str, Tensor] | None:
        """None when fp16 overflowed: that step is skipped, and the next tries a smaller scale."""
        parameters = dict(self.network.named_parameters())
        gradients = torch.autograd.grad(
            loss * self._loss_scale if self._scales_loss else loss, list(parameters.values())
        )
        if self._scales_loss:
            gradients = tuple(gradient.float() / self._loss_scale for gradient in gradients)
            if not torch.stack([gradient.isfinite().all() for gradient in gradients]).all():
                self._loss_scale /= 2
                return None
            if self.network.step % _STEPS_TO_DOUBLE_IT == 0:
                self._loss_scale *= 2
        return dict(zip(parameters, gradients, strict=True))

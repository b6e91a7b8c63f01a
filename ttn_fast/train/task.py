"""What a run learns: its batches and their loss. The trainer knows nothing else about it."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ttn_fast.data.loaders import Loaded, Loader, with_targets
from ttn_fast.data.sampler import Sampler, Samples, in_order, mixup_weight
from ttn_fast.models.losses import Loss
from ttn_fast.models.network import Network
from ttn_fast.text.targets import Targets
from ttn_fast.train.distributed import SINGLE_PROCESS, DistributedContext

Forward = Callable[..., Tensor]


class Task(Protocol):
    def batches(self, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        """This rank's slice of each batch, on the device, from step `start` on."""

    def evaluate(self, network: Network) -> dict[str, float]:
        """Figures to log with a checkpoint. Every process calls this, with the network in eval mode."""


def topic_loss(loss: Loss, network: Forward, images: Tensor, targets: Tensor, mixup: Tensor | None = None) -> Tensor:
    """With `mixup`, each sample takes that share of the one before it, and the first is there only to be mixed in."""
    if mixup is not None:
        images, targets = (batch[1:].lerp(batch[:-1], mixup.to(batch.dtype)) for batch in (images, targets))
    return loss.function(network(images), targets)


@dataclass(frozen=True)
class TopicTask:
    """Batches for `topic_loss`."""

    targets: Targets
    loader: Loader
    sampler: Sampler
    held_out: np.ndarray
    mixup: bool
    context: DistributedContext = SINGLE_PROCESS
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (it cannot change)

    def batches(self, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        local = self.context.local_slice(self.sampler.batch_size)
        places = np.arange(local.start - self.mixup, local.stop)  # place -1 is the batch's last
        own = (Samples(samples.ids[places], samples.crops[places]) for samples in self.sampler.starting_at(start))
        self._held_out_loader  # noqa: B018  (ready now, or a step would wait for it)
        return self._mixed(with_targets(self.loader, own, self.targets, self.device), start)

    def evaluate(self, network: Network) -> dict[str, float]:
        if not len(self.held_out):
            return {}
        size = -(-self.sampler.batch_size // self.context.world_size)
        own = in_order(self._own_held_out, size, self.sampler.model)
        loaded = with_targets(self._held_out_loader, own, self.targets, self.device)
        losses = [
            len(images) * topic_loss(network.loss, network, images, samples.targets) for samples, images in loaded
        ]
        (total,) = self.context.sum([torch.stack(losses).sum().item() if losses else 0])
        return {"held_out_loss": total / len(self.held_out)}

    @property
    def _own_held_out(self) -> np.ndarray:
        return self.held_out[self.context.local_slice(len(self.held_out))]

    @cached_property
    def _held_out_loader(self) -> Loader:
        return self.loader.keeping(self._own_held_out) if len(self.held_out) else self.loader

    def _mixed(self, loaded: Loaded, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        with closing(loaded):
            for step, (samples, images) in enumerate(loaded, start + 1):
                batch = [images, samples.targets]
                if self.mixup:
                    batch.append(images.new_full((), mixup_weight(self.sampler.seed, step), dtype=torch.float32))
                yield tuple(batch)

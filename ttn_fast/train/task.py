"""What a run learns: its batches and their loss. The trainer knows nothing else about it."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ttn_fast.data.loaders import Loaded, Loader, with_targets
from ttn_fast.data.passages import Passages
from ttn_fast.data.sampler import Sampler, Samples, centre_crops, mixup_weight
from ttn_fast.kernels.sigmoid_cross_entropy import sigmoid_cross_entropy
from ttn_fast.models.joint import Texts
from ttn_fast.models.losses import Loss
from ttn_fast.models.network import Network
from ttn_fast.text.targets import Targets
from ttn_fast.train.distributed import SINGLE_PROCESS, DistributedContext
from ttn_fast.train.held_out import loss_figures, recall_figures

Forward = Callable[..., Any]

_JOINT_WEIGHT = 3.0  # beside the topics' 1. It improves the topics too
_PICTURES_AT_ONCE = 64


class Task(Protocol):
    def batches(self, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        """This rank's slice of each batch, on the device, from step `start` on."""

    def evaluate(self, network: Network) -> dict[str, float]:
        """Figures to log with a checkpoint. Every process calls this, with the network in eval mode."""


def topic_loss(loss: Loss, network: Forward, images: Tensor, targets: Tensor, mixup: Tensor | None = None) -> Tensor:
    images, targets = _mixed(mixup, images, targets)
    return loss.function(network(images), targets)


def topic_and_joint_loss(
    loss: Loss,
    network: Forward,
    images: Tensor,
    targets: Tensor,
    matches: Tensor,
    words: Tensor,
    weights: Tensor,
    tower: Tensor,
    mixup: Tensor | None = None,
) -> Tensor:
    """It has the gradient of both losses and the value of the topics', so that every run's `loss` means the same."""
    images, targets, matches = _mixed(mixup, images, targets, matches)
    logits, joint_logits = network(images, Texts(words, weights, tower))
    topics, joint = loss.function(logits, targets), sigmoid_cross_entropy(joint_logits, matches)
    return topics + _JOINT_WEIGHT * (joint - joint.detach())


def _mixed(mixup: Tensor | None, *batches: Tensor) -> list[Tensor]:
    """With `mixup`, each sample takes that share of the one before it, and the first is there only to be mixed in."""
    return [batch if mixup is None else batch[1:].lerp(batch[:-1], mixup.to(batch.dtype)) for batch in batches]


@dataclass(frozen=True)
class TopicTask:
    """Batches for `topic_loss`, or with `passages` for `topic_and_joint_loss`."""

    targets: Targets
    loader: Loader
    sampler: Sampler
    held_out: np.ndarray
    mixup: bool
    context: DistributedContext = SINGLE_PROCESS
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (it cannot change)
    passages: Passages | None = None
    guess: Tensor = torch.zeros(1)  # noqa: RUF009  (the logits of the mean target)
    calibrates: bool = False

    def batches(self, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        local = self.context.local_slice(self.sampler.batch_size)
        places = np.arange(local.start - self.mixup, local.stop)  # place -1 is the batch's last
        own = (self._own(whole, places, step) for step, whole in enumerate(self.sampler.starting_at(start), start))
        self._held_out_loader  # noqa: B018  (ready now, or a step would wait for it)
        return self._with_mixup(with_targets(self.loader, own, self.targets, self.device), start)

    def evaluate(self, network: Network) -> dict[str, float]:
        if not len(self.held_out):
            return {}
        batches = with_targets(self._held_out_loader, self._held_out_batches(), self.targets, self.device)
        own = [self._outputs(network, samples, images) for samples, images in batches]
        rows, logits, vectors, joint_losses = map(torch.cat, zip(*self.context.gathered(own), strict=True))
        if not (logits.isfinite().all() and vectors.isfinite().all()):
            return {}  # the next loss or checkpoint says that it has diverged
        targets = self.targets.of_images(ids := rows.numpy())
        _, firsts, owners = np.unique(self.targets.corpus.article_of_image[ids], return_index=True, return_inverse=True)
        figures = loss_figures(network.loss, logits, torch.from_numpy(targets), owners, self.guess, self.calibrates)
        figures |= {"images_held_out": len(ids), "articles_held_out": len(firsts)}
        if not (self.passages and network.joint):
            _, firsts, owners = np.unique(self.targets.row_numbers(ids), return_index=True, return_inverse=True)
            prob = network.loss.activation(self.guess.lerp(logits, figures.get("confidence", 1))).numpy()
            texts = targets[firsts] if network.loss.metric == "kl" else 2 * targets[firsts] - 1
            return figures | recall_figures(texts, prob, owners, network.loss.metric)
        articles = self.passages.texts(self.passages.articles(ids[firsts]))
        texts = network.joint.encode_text(Texts(*(torch.from_numpy(each).to(self.device) for each in articles)))
        figures["held_out_joint_loss"] = float(joint_losses.sum()) / len(ids)
        return figures | recall_figures(texts.cpu().numpy(), vectors.numpy(), owners, "cosine")

    def _outputs(self, network: Network, samples: Samples, images: Tensor) -> list[Tensor]:
        """On the host: the pictures' ids, logits and joint vectors, and the sum of their joint losses."""
        found = {name: values for name, values in network.stages(images) if name in ("pool5", "prob")}
        vectors = loss = torch.zeros(1)
        if self.passages:
            matches, *texts = samples.texts
            vectors = network.joint_vectors(found["pool5"])
            loss = len(images) * sigmoid_cross_entropy(network.joint_logits(found["pool5"], Texts(*texts)), matches)
        return [torch.from_numpy(samples.ids), *(each.float().cpu() for each in (found["prob"], vectors, loss.view(1)))]

    @torch.no_grad()
    def calibrate(self, network: Network) -> None:
        """Fit the joint head's bias to the whole first batch."""
        assert network.joint
        first = self._own(self.sampler.at(0), np.arange(self.sampler.batch_size), step=0)
        ((samples, images),) = with_targets(self.loader, [first], self.targets, self.device)
        pool5 = torch.cat([network.features(some, "pool5") for some in images.split(_PICTURES_AT_ONCE)])
        network.joint.calibrate(network.joint_logits(pool5, Texts(*samples.texts[1:])))

    def _own(self, whole: Samples, places: np.ndarray, step: int) -> Samples:
        """This rank's pictures of a batch, with the texts of all of it."""
        own = Samples(whole.ids[places], whole.crops[places])
        if not self.passages:
            return own
        drawn = self.passages.draw(whole.ids, self.sampler.seed, step)
        return own._replace(texts=(self.passages.matches(own.ids, drawn), *self.passages.texts(drawn)))

    def _held_out_batches(self) -> Iterator[Samples]:
        for whole, places in self._held_out_places():
            yield self._own(Samples(whole, centre_crops(len(whole), self.sampler.model)), places, step=0)

    def _held_out_places(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each batch of the held-out images in which this rank has a share, and that share."""
        for start in range(0, len(self.held_out), self.sampler.batch_size):
            whole = self.held_out[start : start + self.sampler.batch_size]
            if len(places := np.arange(len(whole))[self.context.local_slice(len(whole))]):
                yield whole, places

    @cached_property
    def _held_out_loader(self) -> Loader:
        own = [whole[places] for whole, places in self._held_out_places()]
        return self.loader.keeping(np.concatenate(own)) if own else self.loader

    def _with_mixup(self, loaded: Loaded, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        with closing(loaded):
            for step, (samples, images) in enumerate(loaded, start + 1):
                batch = [images, samples.targets, *samples.texts]
                if self.mixup:
                    batch.append(images.new_full((), mixup_weight(self.sampler.seed, step), dtype=torch.float32))
                yield tuple(batch)

"""The trainer's samples, for a user's own loop."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ttn_fast.feed.loaders import choose_loader, with_targets
from ttn_fast.feed.samples import SampleStream, split
from ttn_fast.feed.settings import FeedSettings
from ttn_fast.kernels.crop_flip_normalise import unpack
from ttn_fast.model.settings import ModelSettings
from ttn_fast.topics.targets import Targets


@dataclass(frozen=True)
class Batch:
    images: Tensor  # float32 [n, 3, h, w]: BGR on a 0–255 scale, less the mean
    targets: Tensor  # float32 [n, topics]
    ids: Tensor  # int64 [n]: each image's row in the corpus


def batches(
    targets: Targets,
    feed: FeedSettings,
    model: ModelSettings,
    batch_size: int,
    seed: int,
    start: int,
    device: torch.device,
) -> Iterator[Batch]:
    stream = SampleStream(split(targets, feed.held_out, seed)[0], batch_size, model, seed)
    loader, _ = choose_loader(feed, targets.corpus, model, batch_size, device, torch.float32)
    return (
        Batch(unpack(packed, model.crop_size), samples.targets, torch.from_numpy(samples.ids))
        for samples, packed in with_targets(loader, stream.starting_at(start), targets, device)
    )

"""What a loader is, and which one runs."""

from collections.abc import Generator, Iterable
from typing import Protocol

import torch
from torch import Tensor

from ttn_fast.corpus.store import Corpus
from ttn_fast.feed.cpu import CpuLoader
from ttn_fast.feed.samples import Samples
from ttn_fast.feed.settings import FeedSettings
from ttn_fast.model.settings import ModelSettings


class Loader(Protocol):
    def load(self, batches: Iterable[Samples]) -> Generator[tuple[Samples, Tensor], None, None]:
        """Each batch in order, with its images packed for conv1 on the device. It chooses nothing itself."""


def choose_loader(
    feed: FeedSettings, corpus: Corpus, model: ModelSettings, device: torch.device, dtype: torch.dtype
) -> tuple[Loader, str]:
    """The loader, and its name with the reason for it."""
    return CpuLoader(corpus, model, device, dtype), f"cpu ({'the only one' if feed.loader == 'auto' else 'as asked'})"

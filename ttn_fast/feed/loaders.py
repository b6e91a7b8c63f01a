"""The loaders, and which one runs. A loader chooses nothing: it is told the samples, and returns their pixels."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ttn_fast.corpus.pictures import Unusable
from ttn_fast.corpus.store import Corpus
from ttn_fast.devices import free_memory
from ttn_fast.errors import InputError
from ttn_fast.feed.decoders import Decoder, choose_decoder, resized
from ttn_fast.feed.samples import Samples
from ttn_fast.feed.settings import FeedSettings
from ttn_fast.kernels.crop_flip_normalise import crop_flip_normalise
from ttn_fast.model.settings import ModelSettings
from ttn_fast.progress import Progress

_HOST = torch.device("cpu")
_SPARE_BYTES = 2 * 2**30  # left beside a resident corpus, or a quarter of what is free if that is more
_MOST_HOST_BYTES_FOR_AUTO = 2**30  # decoding is a small part of a large network's step on a CPU
_DECODED_AT_ONCE = 256
_BATCHES_READ_AHEAD = 4


class Loader(Protocol):
    def load(self, batches: Iterable[Samples]) -> Generator[tuple[Samples, Tensor], None, None]:
        """Each batch in order, with its images packed for conv1 on the device."""


@dataclass(frozen=True)
class DecodingLoader:
    """`cpu`, `dali` and `nvjpeg`: the next batches are decoded while the step runs."""

    decoder: Decoder
    corpus: Corpus
    model: ModelSettings
    dtype: torch.dtype

    def load(self, batches: Iterable[Samples]) -> Generator[tuple[Samples, Tensor], None, None]:
        asked, delivered = itertools.tee(batches)
        with closing(self.pixels(samples.ids for samples in asked)) as decoded:
            for pixels, samples in zip(decoded, delivered, strict=True):
                yield samples, crop_flip_normalise(pixels, samples.crops, self.model.crop_size, self.dtype)

    def pixels(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        try:
            with closing(self.decoder.decode(self._jpegs(batches))) as decoded:
                yield from (resized(pixels, self.model.image_size) for pixels in decoded)
        except Unusable as why:
            raise InputError(
                f"{self.corpus.artefact.path}: the corpus is damaged ({why.detail}). "
                "Copy it again, or run `ttn ingest --overwrite`."
            ) from None

    def _jpegs(self, batches: Iterable[np.ndarray]) -> Iterator[list[bytes]]:
        now, soon = itertools.tee(batches)
        soon = itertools.islice(soon, _BATCHES_READ_AHEAD, None)
        for images in now:
            self.corpus.will_need(next(soon, images[:0]))
            yield [self.corpus.jpeg(image) for image in images.tolist()]


@dataclass(frozen=True)
class ResidentLoader:
    """`resident`: the corpus is decoded once and kept in `home`'s memory, so a batch costs one crop."""

    source: DecodingLoader
    home: torch.device
    device: torch.device

    def load(self, batches: Iterable[Samples]) -> Generator[tuple[Samples, Tensor], None, None]:
        pixels = self._pixels  # decoded now, not in the first step
        return (self._cropped(pixels, samples) for samples in batches)

    def _cropped(self, pixels: Tensor, samples: Samples) -> tuple[Samples, Tensor]:
        size, dtype = self.source.model.crop_size, self.source.dtype
        if self.home == self.device:
            return samples, crop_flip_normalise(pixels, samples.crops, size, dtype, samples.ids)
        chosen = torch.empty(len(samples.ids), *pixels.shape[1:], dtype=torch.uint8, pin_memory=True)
        torch.index_select(pixels, 0, torch.from_numpy(samples.ids), out=chosen)
        return samples, crop_flip_normalise(chosen.to(self.device, non_blocking=True), samples.crops, size, dtype)

    @cached_property
    def _pixels(self) -> Tensor:
        count, side = len(self.source.corpus), self.source.model.image_size
        kept = torch.empty(count, side, side, 3, dtype=torch.uint8, device=self.home)
        batches = np.split(np.arange(count), range(_DECODED_AT_ONCE, count, _DECODED_AT_ONCE))
        with Progress("decode", count) as progress:
            for pixels, part in zip(self.source.pixels(batches), kept.split(_DECODED_AT_ONCE), strict=True):
                part.copy_(pixels)
                progress.advance(len(part))
        return kept


def choose_loader(
    feed: FeedSettings, corpus: Corpus, model: ModelSettings, device: torch.device, dtype: torch.dtype
) -> tuple[Loader, str]:
    """The loader, and its name with the reason for it."""
    decoder, name, why = choose_decoder("auto" if feed.loader == "resident" else feed.loader, device)
    decoding, size = DecodingLoader(decoder, corpus, model, dtype), len(corpus) * model.image_size**2 * 3
    decoded = f"decoded, the corpus takes {size / 1e9:,.1f} GB"
    if feed.loader == "resident":
        home = next((place for place in (device, _HOST) if _fits(size, place)), None)
        if home is None:
            raise InputError(f"The resident loader has no room: {decoded}. Use --set feed.loader=auto.")
        return ResidentLoader(decoding, home, device), f"resident (as asked; {decoded} of {home.type} memory)"
    if feed.loader != "auto":
        return decoding, f"{name} ({why})"
    if _fits(size, device) and (device.type == "cuda" or size <= _MOST_HOST_BYTES_FOR_AUTO):
        return ResidentLoader(decoding, device, device), f"resident ({decoded}, which fits)"
    return decoding, f"{name} ({decoded}, too much to keep; {why})"


def _fits(size: int, device: torch.device) -> bool:
    free = free_memory(device)
    return size <= free - max(_SPARE_BYTES, free // 4)

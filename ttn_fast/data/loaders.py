"""The loaders, and which one runs. A loader chooses nothing: it is told the samples, and returns their pixels.

For a GPU, other threads do all of it, on side streams. The thread that steps takes each batch as it is ready.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ttn_fast.config.settings import FeedSettings, ModelSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.data.decoders import choose_decoder, resized
from ttn_fast.data.decoders.pool import DecoderPool
from ttn_fast.data.sampler import Samples
from ttn_fast.errors import InputError
from ttn_fast.kernels import cuda
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR, crop_flip_normalise, unpack
from ttn_fast.kernels.crop_resize import crop_resize
from ttn_fast.sources.pictures import Unusable
from ttn_fast.text.targets import Targets
from ttn_fast.utils.devices import free_memory
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import prefetch
from ttn_fast.utils.streams import finish, in_background, received, side_stream

Loaded = Generator[tuple[Samples, Tensor], None, None]

_HOST = torch.device("cpu")
_SPARE_BYTES = 2 * 2**30  # for the weights, the optimiser and the libraries
# A step's activations, gradients and workspaces, for each value of its input. These are generous estimates.
_STEP_VALUES, _STEP_VALUES_PRETRAINED = 32, 512
_SMALL_BYTES = 2**30  # of pixels, which are kept unasked on a host, or beside a corpus that is not
_DECODED_AT_ONCE = 256
_BATCHES_READY = 2


class _Pictures(NamedTuple):
    samples: Samples
    pixels: Tensor
    places: np.ndarray | None = None  # of the samples among `pixels`, unless those are the batch itself


class Loader(Protocol):
    def load(self, batches: Iterable[Samples]) -> Loaded:
        """Each batch in order, with its images packed for conv1 on the device. `batches` may be read on any thread."""

    def keeping(self, images: np.ndarray) -> "Loader":
        """A loader for these sorted images alone, which are loaded again and again. It has them ready if they fit."""


@dataclass(frozen=True)
class DecodingLoader:
    """The next batches are decoded while the step runs."""

    decoders: DecoderPool
    corpus: Corpus
    model: ModelSettings
    dtype: torch.dtype

    def load(self, batches: Iterable[Samples]) -> Loaded:
        return self.cropped(self._decoded(batches))

    def keeping(self, images: np.ndarray) -> Loader:
        device, size = self.decoders.device, _decoded_bytes(len(images), self.model)
        if size > min(_SMALL_BYTES, free_memory(device) // 8):
            return self
        return ResidentLoader(self, device, images).keeping(images)

    def pixels(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        try:
            yield from self.decoders.decode(StoredJpegs(self.corpus, images) for images in batches)
        except Unusable as why:
            raise InputError(
                f"{self.corpus.artefact.path}: the corpus is damaged ({why.detail}). "
                "Copy it again, or run `ttn ingest --overwrite`."
            ) from None

    def cropped(self, batches: Iterable[_Pictures]) -> Loaded:
        """A CPU crops on the step's own threads, which a second pool would fight for the cores."""
        if not cuda.is_gpu(self.decoders.device):
            with closing(prefetch(batches, _BATCHES_READY)) as ready:
                yield from map(self._crop, ready)
            return
        with closing(prefetch(self._cropped_in_background(batches), _BATCHES_READY)) as packed:
            yield from ((samples, received(images)) for samples, images in packed)

    def _cropped_in_background(self, batches: Iterable[_Pictures]) -> Loaded:
        for batch in batches:
            with in_background(side_stream(self.decoders.device, "cropping")):
                cropped = self._crop(batch)
            yield cropped

    def _crop(self, batch: _Pictures) -> tuple[Samples, Tensor]:
        samples, pixels, places = batch
        pixels = resized(pixels.to(self.decoders.device), self.model.image_size)
        crop = crop_resize if samples.has_boxes else crop_flip_normalise
        return samples, crop(pixels, samples.crops, self.model.crop_size, self.dtype, places)

    def _decoded(self, batches: Iterable[Samples]) -> Iterator[_Pictures]:
        asked, delivered = itertools.tee(batches)
        with closing(self.pixels(samples.ids for samples in asked)) as decoded:
            yield from map(_Pictures, delivered, decoded)


@dataclass(frozen=True)
class StoredJpegs:
    corpus: Corpus
    images: np.ndarray

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, run: slice) -> list[bytes]:
        return self.corpus.jpegs(self.images[run])


@dataclass(frozen=True)
class ResidentLoader:
    """`resident`: the sorted `images` are decoded once and kept in `home`'s memory, so a batch costs one crop."""

    source: DecodingLoader
    home: torch.device
    images: np.ndarray

    def load(self, batches: Iterable[Samples]) -> Loaded:
        return self.source.cropped(
            map(partial(self._found, self._pixels), batches)
        )  # decoded now, not in the first step

    def keeping(self, images: np.ndarray) -> Loader:
        self._pixels  # noqa: B018  (decoded now, not in the first pass)
        return self

    def _found(self, pixels: Tensor, samples: Samples) -> _Pictures:
        places = np.searchsorted(self.images, samples.ids)
        if self.home == self.source.decoders.device:
            return _Pictures(samples, pixels, places)
        chosen = torch.empty(len(places), *pixels.shape[1:], dtype=torch.uint8, pin_memory=True)
        return _Pictures(samples, torch.index_select(pixels, 0, torch.from_numpy(places), out=chosen))

    @cached_property
    def _pixels(self) -> Tensor:
        count, side = len(self.images), self.source.model.image_size
        kept = torch.empty(count, side, side, 3, dtype=torch.uint8, device=self.home)
        starts = range(0, count, _DECODED_AT_ONCE)
        batches = (self.images[start : start + _DECODED_AT_ONCE] for start in starts)
        with Progress("decode", count) as progress:
            for pixels, start in zip(self.source.pixels(batches), starts, strict=True):
                kept[start : start + len(pixels)] = resized(pixels, side)
                progress.advance(len(pixels))
        finish(self.home)  # a side stream reads them
        return kept


def with_targets(loader: Loader, batches: Iterable[Samples], targets: Targets, device: torch.device) -> Loaded:
    """`loader`'s batches, with `Samples.targets` and `texts` on the device."""

    def uploaded(samples: Samples) -> Samples:
        rows = targets.of_images(samples.ids)
        with in_background(side_stream(device, "cropping")):
            texts = tuple(cuda.upload(array, device) for array in samples.texts)
            return samples._replace(targets=cuda.upload(rows, device), texts=texts)

    def delivered(loaded: Loaded) -> Loaded:
        with closing(loaded):
            for samples, images in loaded:
                for tensor in (samples.targets, *samples.texts):
                    received(tensor)
                yield samples, images

    return delivered(loader.load(map(uploaded, batches)))


def choose_loader(
    feed: FeedSettings, corpus: Corpus, model: ModelSettings, batch_size: int, device: torch.device, dtype: torch.dtype
) -> tuple[Loader, str]:
    """The loader for this process's `batch_size`, and its name with the reason for it."""
    decoders, name, why = choose_decoder("auto" if feed.loader == "resident" else feed.loader, device, may_mix=True)
    decoding, size = DecodingLoader(decoders, corpus, model, dtype), _decoded_bytes(len(corpus), model)
    decoded = f"decoded, the corpus takes {size / 1e9:,.1f} GB"
    if feed.loader not in ("auto", "resident"):
        return decoding, f"{name} ({why})"

    values = _STEP_VALUES_PRETRAINED if model.is_pretrained else _STEP_VALUES
    fits_beside_step = _fits(size, device, batch_size * 3 * model.crop_size**2 * values * dtype.itemsize)
    if feed.loader == "resident":
        if not fits_beside_step and (device == _HOST or not _fits(size, _HOST, 0)):
            raise InputError(f"The resident loader has no room: {decoded}. Use --set feed.loader=auto.")
        home = device if fits_beside_step else _HOST
        why = f"as asked; {decoded} of {home.type} memory"
    elif fits_beside_step and (device.type == "cuda" or size <= _SMALL_BYTES):  # a CPU's step dwarfs its decoding
        home, why = device, f"{decoded}, which fits"
    else:
        return decoding, f"{name} ({decoded}, too much to keep; {why})"
    return ResidentLoader(decoding, home, np.arange(len(corpus))), f"resident ({why})"


def _decoded_bytes(images: int, model: ModelSettings) -> int:
    return images * model.image_size**2 * 3


def _fits(size: int, device: torch.device, step_bytes: int) -> bool:
    free = free_memory(device)
    return size <= free - max(_SPARE_BYTES + step_bytes, free // 4)


@dataclass(frozen=True)
class Batch:
    images: Tensor  # float32 [n, 3, h, w]: BGR on a 0–255 scale, less the mean
    targets: Tensor  # float32 [n, topics]
    ids: Tensor  # int64 [n]: each image's row in the corpus
    origin: dict[str, Any] = field(default_factory=dict, repr=False)  # the run that it is of, for `save_model`

    @property
    def rgb(self) -> Tensor:
        """The images as RGB from 0 to 1, which is where torchvision's and timm's normalisations start."""
        return (self.images + self.images.new_tensor(MEAN_BGR)[:, None, None]).flip(1) / 255


def user_batches(loaded: Loaded, crop_size: int, origin: dict[str, Any]) -> Iterator[Batch]:
    """For a user's own loop, whose network does not take packed images."""
    for samples, images in loaded:
        yield Batch(unpack(images, crop_size), samples.targets, torch.from_numpy(samples.ids), origin)

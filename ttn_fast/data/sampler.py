"""The sampler. Order, crop and flip are a pure function of (seed, step), so there is no loader state to save.

The randomness is a hash of our own, because NumPy does not promise the same numbers from one version to the next.
"""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from ttn_fast.config.settings import ModelSettings
from ttn_fast.text.targets import Targets
from ttn_fast.utils.parallel import low_priority_thread

_MOST_HELD_OUT = 1000
_LARGE_CORPUS = 2000  # a smaller one is shuffled anew for each batch, in less time than a thread takes to start
_SPLIT, _ORDER, _CROP, _MIXUP, _DRAW, _PASSAGE, _BOX = range(7)
_WIDEST = 4 / 3  # of a box, as its width over its height or the other way round
_TRIES = 10  # to draw a box that fits


class Samples(NamedTuple):
    ids: np.ndarray  # rows in the corpus
    crops: np.ndarray  # [n, 3]: top, left, flipped; or [n, 5], with the height and width of a box to resize
    targets: Any = None  # `loaders.with_targets` puts a tensor of [n, topics] here
    texts: tuple[Any, ...] = ()  # arrays for the joint head, which `with_targets` uploads

    @property
    def has_boxes(self) -> bool:
        return self.crops.shape[1] == 5


class Sampler:
    """Epochs follow one another without a gap, so every batch is full, however few the images.

    With a `crop_scale`, the crops are random boxes that cover at least that share of the picture, to the nearest pixel.
    """

    def __init__(
        self, images: np.ndarray, batch_size: int, model: ModelSettings, seed: int, crop_scale: float = 0.0
    ) -> None:
        self._images, self.batch_size, self.model, self.seed = images, batch_size, model, seed
        self._crop_scale = crop_scale
        self._orders: dict[int, Future[np.ndarray]] = {}

    def at(self, step: int) -> Samples:
        positions = step * self.batch_size + np.arange(self.batch_size)
        epochs, places = np.divmod(positions, len(self._images))
        ids = np.concatenate([self._shuffled(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)])
        return Samples(ids, self._crops(positions))

    def starting_at(self, step: int) -> Iterator[Samples]:
        return map(self.at, itertools.count(step))

    def _crops(self, positions: np.ndarray) -> np.ndarray:
        sides = self._box_sides(positions) if self._crop_scale else np.full((len(positions), 2), self.model.crop_size)
        choices = np.column_stack([self.model.image_size - sides + 1, np.full(len(positions), 2)]).astype(np.uint64)
        crops = (_hash(self.seed, _CROP, positions[:, None], np.arange(3)) % choices).astype(np.int64)
        return np.column_stack([crops, sides]) if self._crop_scale else crops

    def _box_sides(self, positions: np.ndarray) -> np.ndarray:
        """Heights and widths, distributed as torchvision's: the first try that fits, or else the whole picture."""
        side, tries = self.model.image_size, np.arange(2 * _TRIES).reshape(2, 1, _TRIES)
        area, shape = _uniform(self.seed, _BOX, positions[:, None], tries)
        square = side * np.sqrt(self._crop_scale + (1 - self._crop_scale) * area)
        stretch = _WIDEST ** (shape - 0.5)
        tried = np.stack([square / stretch, square * stretch], 2).round().astype(np.int64).clip(min=1)
        fits = tried.max(2) <= side
        return np.where(fits.any(1, keepdims=True), tried[np.arange(len(positions)), fits.argmax(1)], side)

    def _shuffled(self, epoch: int) -> np.ndarray:
        """A large corpus's next epoch is shuffled meanwhile: for all of Wikipedia that lasts 200 steps of a GPU."""
        if len(self._images) < _LARGE_CORPUS:
            return self._order(epoch)
        if epoch not in self._orders or epoch + 1 not in self._orders:
            thread = low_priority_thread()
            self._orders = {one: self._orders.get(one) or thread.submit(self._order, one) for one in (epoch, epoch + 1)}
            thread.shutdown(wait=False)
        return self._orders[epoch].result()

    def _order(self, epoch: int) -> np.ndarray:
        return self._images[np.argsort(_hash(self.seed, _ORDER, epoch, self._images))]


def centre_crops(count: int, model: ModelSettings) -> np.ndarray:
    offset = (model.image_size - model.crop_size) // 2
    return np.tile(np.array([offset, offset, 0], np.int64), (count, 1))


def in_order(images: np.ndarray, batch_size: int, model: ModelSettings) -> Iterator[Samples]:
    """Each image once, with its centre crop."""
    for start in range(0, len(images), batch_size):
        ids = images[start : start + batch_size]
        yield Samples(ids, centre_crops(len(ids), model))


def split(targets: Targets, held_out_share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The images to train on, and those of the held-out articles. An article with no known word is in neither.

    A picture that another article trains on is not held out, as its loss would flatter the model.
    """
    articles = np.flatnonzero(targets.has_words)
    count = min(int(np.ceil(held_out_share * len(articles))), _MOST_HELD_OUT, len(articles) - 1)
    held_out = np.zeros_like(targets.has_words)
    held_out[articles[np.argsort(_hash(seed, _SPLIT, articles))[:count]]] = True
    owners = targets.corpus.article_of_image
    trained, unseen = np.flatnonzero((targets.has_words & ~held_out)[owners]), np.flatnonzero(held_out[owners])
    places = targets.corpus.offsets["shard"] << 32 | targets.corpus.offsets["start"]  # copies are stored once
    return trained, unseen[~np.isin(places[unseen], places[trained])]


def mixup_weight(seed: int, step: int) -> float:
    """How much of its neighbour a step blends into each sample: up to a half, and mostly little."""
    return 0.5 * (int(_hash(seed, _MIXUP, step)[0]) / 2**64) ** 2


def passage_draws(count: int, seed: int, step: int) -> np.ndarray:
    """`[2, count]` numbers in [0, 1), which choose the texts of a step's samples."""
    return _uniform(seed, _PASSAGE, step, np.arange(2)[:, None], np.arange(count))


def drawn(numbers: np.ndarray, count: int, seed: int, draw: int) -> np.ndarray:
    """Up to `count` of those distinct `numbers`. Each `draw` takes others."""
    return numbers[np.argsort(_hash(seed, _DRAW, draw, numbers))[:count]]


def _uniform(*keys: int | np.ndarray) -> np.ndarray:
    return (_hash(*keys) >> 32) / 2**32


def _hash(*keys: int | np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser over the keys in turn. It is one-to-one in the last key, so a sort has no ties."""
    x: np.ndarray = np.zeros(1, np.uint64)
    for key in keys:
        x = x + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        x = x ^ (x >> 31)
    return x

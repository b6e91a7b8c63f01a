"""Pictures → one layer's activations, with decoding running ahead of the network."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from ttn_fast.corpus.pictures import Unusable, decode_packed
from ttn_fast.devices import DTYPES, choose_precision
from ttn_fast.embed.inputs import Entry
from ttn_fast.feed.samples import centre_crops
from ttn_fast.kernels.crop_flip_normalise import crop_flip_normalise
from ttn_fast.model.caffenet import CaffeNet
from ttn_fast.threads import map_ahead

BATCH_SIZE = 64


class Encoder:
    """It takes over `network`, whose weights it lowers to the precision in use."""

    def __init__(self, network: CaffeNet, device: torch.device, precision: str) -> None:
        self.device = device
        self.precision, self.why = choose_precision(precision, device)
        self._network = network.to(device).eval().compute_in(DTYPES[self.precision])

    def encode(
        self,
        entries: Iterable[Entry],
        layer: str,
        on_unusable: Callable[[Entry, Unusable], None],
        batch_size: int = BATCH_SIZE,
    ) -> Iterator[tuple[list[Entry], np.ndarray]]:
        """Batches of the usable entries, in order, with their float32 vectors."""

        def usable() -> Iterator[tuple[Entry, np.ndarray]]:
            for entry, result in map_ahead(self._decode, entries, ahead=2 * batch_size):
                if isinstance(result, Unusable):
                    on_unusable(entry, result)
                else:
                    yield entry, result

        decoded = usable()
        while batch := list(itertools.islice(decoded, batch_size)):
            yield [entry for entry, _ in batch], self._features(np.stack([pixels for _, pixels in batch]), layer)

    def dimensions(self, layer: str) -> int:
        side = self._network.settings.image_size
        return self._features(np.zeros((1, side, side, 3), np.uint8), layer).shape[1]

    def _decode(self, entry: Entry) -> tuple[Entry, np.ndarray | Unusable]:
        try:
            return entry, decode_packed(entry.jpeg(), self._network.settings.image_size)
        except Unusable as why:
            return entry, why

    @torch.no_grad()
    def _features(self, pixels_NHWC: np.ndarray, layer: str) -> np.ndarray:
        settings, views = self._network.settings, []
        pixels, crops = torch.from_numpy(pixels_NHWC), torch.from_numpy(centre_crops(len(pixels_NHWC), settings))
        for flipped in range(1 + settings.average_flip):
            crops[:, 2] = flipped
            images = crop_flip_normalise(pixels, crops, settings.crop_size, DTYPES[self.precision])
            views.append(self._network.features(images.to(self.device), layer))
        return torch.stack(views).mean(0).cpu().numpy()

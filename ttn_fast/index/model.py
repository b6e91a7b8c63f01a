"""`ttn_fast.load` and `ttn annotate`. Torch is imported only once a picture needs it."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ttn_fast.config.settings import check_layer
from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.text_model import TextModel
from ttn_fast.utils.files import PathLike, as_paths

if TYPE_CHECKING:
    from ttn_fast.index.encoder import Encoder
    from ttn_fast.index.entries import Entry
    from ttn_fast.models.network import Network
    from ttn_fast.sources.pictures import Unusable


def load(path: PathLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """Open a MODEL folder. `precision` is what `embed_images` computes in: auto, fp32, bf16 or fp16."""
    return Model(Artefact.open(path, "model"), device, precision)


def new_encoder(
    model: Artefact, device: str, precision: str, network: Network | None = None, loader: str = "auto"
) -> Encoder:
    from ttn_fast.index.encoder import Encoder
    from ttn_fast.models.bundle import load_network
    from ttn_fast.utils.devices import choose_device

    network = load_network(model) if network is None else network
    return Encoder(network, choose_device(device), precision, loader, model.path)


def refuse_unusable(entry: Entry, why: Unusable) -> NoReturn:
    raise InputError(f"{entry.row['name']}: {why}. Give a whole picture file.") from None


class Model:
    def __init__(self, artefact: Artefact, device: str, precision: str) -> None:
        self._artefact, self._device, self._precision = artefact, device, precision

    @cached_property
    def network(self) -> Network:
        """A float32 `torch.nn.Module` in eval mode, from images to topic logits. `embed_images` follows its changes."""
        from ttn_fast.models.bundle import load_network
        from ttn_fast.utils.devices import choose_device

        return load_network(self._artefact).to(choose_device(self._device))

    def embed_images(self, paths: PathLike | Iterable[PathLike], layer: str = "prob") -> np.ndarray:
        """float32 `[n, d]` from pool5, fc6, fc7 or prob. A picture that cannot be read raises, so rows never shift."""
        from ttn_fast.index.entries import file_entry

        check_layer(layer)
        if "network" in vars(self):  # handed out, so perhaps fine-tuned since
            encoder = new_encoder(self._artefact, self._device, self._precision, copy.deepcopy(self.network))
        else:
            encoder = self._encoder
        batches = [vectors for _, vectors in encoder.encode(map(file_entry, as_paths(paths)), layer, refuse_unusable)]
        return np.concatenate(batches) if batches else np.empty((0, encoder.dimensions(layer)), np.float32)

    def embed_texts(self, texts: str | Iterable[str]) -> np.ndarray:
        """float32 `[n, topics]`, in `prob`'s space: with LDA, rows sum to 1. A text with no known word raises."""
        return self._text_model.embed_queries([texts] if isinstance(texts, str) else list(texts))

    @cached_property
    def _encoder(self) -> Encoder:
        return new_encoder(self._artefact, self._device, self._precision)

    @cached_property
    def _text_model(self) -> TextModel:
        return TextModel.of(self._artefact)


_TOPICS_SHOWN, _WORDS_OF_A_TOPIC, _WORDS_SHOWN = 3, 6, 10


def annotate(model: PathLike, images: PathLike | Iterable[PathLike], *, device: str = "auto") -> dict[str, Any]:
    """Each image's main topics, and its likeliest words. With vectors: its largest dimensions and nearest words."""
    trained, paths = Artefact.open(model, "model"), as_paths(images)
    text_model = TextModel.of(trained)
    topic_words = cache(partial(text_model.topic_words, count=_WORDS_OF_A_TOPIC))
    annotations = [
        {
            "name": str(path),
            "topics": [
                {"topic": topic, "weight": float(weights[topic]), "words": topic_words(topic)}
                for topic in np.argsort(-weights, kind="stable")[:_TOPICS_SHOWN].tolist()
            ],
            "words": text_model.nearest_words(weights, _WORDS_SHOWN),
        }
        for path, weights in zip(paths, Model(trained, device, "auto").embed_images(paths), strict=True)
    ]
    return {"measure": text_model.space.measure, "images": annotations} | trained.provenance

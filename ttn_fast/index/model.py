"""`ttn_fast.load` and `ttn annotate`. Torch is imported only once a picture needs it."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ttn_fast.config.settings import JOINT
from ttn_fast.errors import InputError
from ttn_fast.models import losses, published
from ttn_fast.models.joint_text import JointText
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.text_model import TextModel
from ttn_fast.utils.files import PathLike, as_paths

if TYPE_CHECKING:
    from ttn_fast.index.encoder import Encoder
    from ttn_fast.index.readers import Entry
    from ttn_fast.models.network import Network
    from ttn_fast.sources.pictures import Unusable


def load(path: PathLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """Open a trained or a published model.

    Args:
        path: A MODEL's folder, or its name on Hugging Face as "owner/name" or "owner/name@revision"; or a published
            backbone's name or folder. A folder that exists comes first, and a `Path` is always a folder.
        device: auto, cpu, cuda or cuda:N.
        precision: What `embed_images` computes in: auto, fp32, bf16, fp16, or int8 for a transformer on a CPU.
    Returns:
        A `Model`, with `embed_images`, `embed_texts` and `network`.
    Example:
        >>> model = ttn_fast.load("out/model")
    """
    return Model(published.open_model(path), device, precision)


def new_encoder(
    model: Artefact, device: str, precision: str, network: Network | None = None, loader: str = "auto"
) -> Encoder:
    from ttn_fast.index.encoder import Encoder
    from ttn_fast.models.factory import load_network
    from ttn_fast.utils.devices import choose_device

    network = load_network(model) if network is None else network
    return Encoder(network, choose_device(device), precision, loader)


def text_side(model: Artefact, layer: str, device: str) -> TextModel | JointText:
    """What embeds texts into the space of that layer."""
    if layer not in ("prob", JOINT):
        raise InputError(f"A text has no layer {layer}. Give prob or joint.")
    return JointText(model, device) if layer == JOINT else TextModel.of(model)


def refuse_unusable(entry: Entry, why: Unusable) -> NoReturn:
    raise InputError(f"{entry.row['name']}: {why}. Give a whole picture file.") from None


class Model:
    """Embeds pictures and texts into one space. `load` makes it, and each half is read on first use."""

    def __init__(self, artefact: Artefact, device: str, precision: str) -> None:
        self._artefact, self._device, self._precision = artefact, device, precision
        self._text_side = cache(partial(text_side, artefact, device=device))

    @cached_property
    def network(self) -> Network:
        """A float32 `torch.nn.Module` in eval mode, from images to topic logits. `embed_images` follows its changes."""
        from ttn_fast.models.factory import load_network, load_trained_on
        from ttn_fast.utils.devices import choose_device

        network = load_network(self._artefact).to(choose_device(self._device))
        if trained_on := load_trained_on(self._artefact):
            network.seen = trained_on.hashes
        return network

    def embed_images(self, paths: PathLike | Iterable[PathLike], layer: str = "prob") -> np.ndarray:
        """Embed picture files. One that cannot be read raises, so rows never shift.

        Args:
            paths: A file, or several.
            layer: pool5, fc6, fc7, prob or joint. The last two can be compared with texts.
        Returns:
            float32 `[pictures, d]`.
        Example:
            >>> model.embed_images(["a.jpg", "b.jpg"], layer="fc7")
        """
        published.require_layer(self._artefact, layer)
        if "network" in vars(self):  # the caller has it, and may have changed its weights
            encoder = new_encoder(self._artefact, self._device, self._precision, copy.deepcopy(self.network))
        else:
            encoder = self._encoder
        return encoder.embed_pictures(as_paths(paths), layer)

    def embed_texts(self, texts: str | Iterable[str], layer: str = "prob") -> np.ndarray:
        """Embed a text, or several. One with no known word raises.

        Args:
            texts: A text, or several.
            layer: prob, where with LDA each row sums to 1; or joint, where each has length 1.
        Returns:
            float32 `[texts, d]`, in the space of that layer.
        Example:
            >>> ttn_fast.kl_topk(model.embed_texts("a boat"), model.embed_images(paths), k=3)
        """
        text_side = self._text_side(published.require_layer(self._artefact, layer))
        return text_side.embed_queries([texts] if isinstance(texts, str) else list(texts))

    @cached_property
    def _encoder(self) -> Encoder:
        return new_encoder(self._artefact, self._device, self._precision)


def annotate(model: PathLike, images: PathLike | Iterable[PathLike], *, device: str = "auto") -> dict[str, Any]:
    """Describe pictures in the model's words.

    Args:
        model, device: As `path` and `device` for `load`.
        images: A picture's file, or several.
    Returns:
        `measure`, the metric; and `images`, each with its `name`, its three main `topics` and its ten nearest `words`.
    Example:
        >>> ttn_fast.annotate("out/model", "photo.jpg")["images"][0]["words"]
    """
    trained, paths = published.open_model(model), as_paths(images)
    text_model = TextModel.of(trained)
    published.warn_if_unsure(trained.summary)
    annotations = [
        {"name": str(path), "topics": text_model.main_topics(prob, 3, words=6), "words": text_model.nearest_words(prob)}
        for path, prob in zip(paths, Model(trained, device, "auto").embed_images(paths), strict=True)
    ]
    return {"measure": losses.metric(trained), "images": annotations} | trained.provenance

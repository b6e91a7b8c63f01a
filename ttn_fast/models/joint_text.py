"""Texts → the space of the layer `joint`. Torch is imported only for a model that has a text tower."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import safe_open

from ttn_fast.errors import InputError
from ttn_fast.models.published import WEIGHTS, is_published
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.bags import TfIdf
from ttn_fast.text.encoders import unit
from ttn_fast.text.text_model import require_strings
from ttn_fast.utils.parallel import batched

if TYPE_CHECKING:
    from ttn_fast.models.text_tower import TextTower

_ARTICLES_AT_ONCE = 256


class JointText:
    """The text half of a `JointHead`, in NumPy. A published model has only its tower."""

    def __init__(self, model: Artefact, device: str = "cpu") -> None:
        self._model, self._device = model, device
        self.tf_idf = None if is_published(model) else TfIdf.of(model)
        self._weights = {} if is_published(model) else model.load(WEIGHTS, _text_weights)
        self.has_tower = is_published(model) or "tower" in self._weights

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Unit rows. A text of which the model can read nothing gets zeros."""
        vectors = self._tower.embed(texts) if self.has_tower else None
        if self.tf_idf:
            bags = self.tf_idf.bags(self.tf_idf.vocabulary.tokens(texts))
            words = np.einsum("nw,nwd->nd", bags["weights"], self._weights["words"][bags["words"]])
            vectors = words if vectors is None else words + np.einsum("nt,dt->nd", vectors, self._weights["tower"])
        assert vectors is not None
        return unit(vectors) * np.array([any(map(str.isalnum, text)) for text in texts], bool)[:, None]

    def embed_articles(self, texts: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of vectors, and which of their texts the model can read."""
        for vectors in map(self.embed, batched(texts, _ARTICLES_AT_ONCE)):
            yield vectors, np.count_nonzero(vectors, axis=1) > 0

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        """Unlike `embed`, it refuses such a text."""
        require_strings(texts)
        vectors = self.embed(texts)
        for text in (text for text, vector in zip(texts, vectors, strict=True) if not vector.any()):
            unknown = ", ".join(self.ignored(text)[:20])
            cause = f"the model does not know {unknown}" if unknown else "it has none that the model reads"
            raise InputError(f"No known word in {text[:80]!r}: {cause}.")
        return vectors

    def ignored(self, query: str) -> list[str]:
        """The query's words that the model does not know, stop words aside. A tower can spell any word."""
        return list(dict.fromkeys(self.tf_idf.vocabulary.unknown(query))) if self.tf_idf and not self.has_tower else []

    @cached_property
    def _tower(self) -> TextTower:
        from ttn_fast.models.text_tower import TextTower
        from ttn_fast.utils.devices import choose_device

        model = self._model
        tower = TextTower.published(model.path, called="The model") if is_published(model) else TextTower.stored(model)
        return tower.to(choose_device(self._device))


def _text_weights(file: Path) -> dict[str, np.ndarray]:
    with safe_open(file, "np") as weights:
        held = set(weights.keys())
        return {name: weights.get_tensor(f"joint.{name}") for name in ("words", "tower") if f"joint.{name}" in held}

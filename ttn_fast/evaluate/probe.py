"""What the SVM tasks share: extracting each layer's features, joining others to them, and reporting the scores."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ttn_fast.config.settings import LAYERS
from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import some
from ttn_fast.evaluate.features import Pictures, extract
from ttn_fast.evaluate.overlap import Overlap
from ttn_fast.evaluate.result import Result
from ttn_fast.evaluate.svm import Rows
from ttn_fast.models.published import open_trained
from ttn_fast.storage.artefact import Artefact
from ttn_fast.utils.files import PathLike, as_paths, existing, storable
from ttn_fast.utils.log import logger

T = TypeVar("T")

_OWN = "features"  # stands for the layer's name when the features come from a .npy


class Probe:
    """`model` and each of `join` is a MODEL or a `.npy`. `untrained` applies only to `model`."""

    def __init__(
        self,
        model: PathLike,
        layers: str | Iterable[str],
        join: PathLike | Iterable[PathLike],
        untrained: bool,
        cache: PathLike | None,
        device: str,
    ) -> None:
        join = [join] if isinstance(join, str) or not isinstance(join, Iterable) else list(join)
        self._sources = [
            path if path.is_file() or path.suffix == ".npy" else open_trained(name)  # only a string names a repository
            for name, path in zip([model, *join], as_paths([model, *join]), strict=True)
        ]
        models = [source for source in self._sources if isinstance(source, Artefact)]
        if untrained and isinstance(self._sources[0], Path):
            raise InputError(f"--untrained needs a network, and {model} holds only features. Leave it out.")
        self._layers, self._cache, self._device = _chosen_layers(layers, models), cache, device
        self._untrained = [True, False] if untrained else [False]  # untrained first, as it may be refused
        self.notes = [f"Joined with the features of {storable(str(path))}." for path in as_paths(join)]
        backbones = dict.fromkeys(name for each in models for name in each.provenance.values())
        self._provenance = {"pretrained": " and ".join(backbones)} if backbones else {}
        self._scores: dict[bool, dict[str, Any]] = {}  # by whether the network was untrained, then by layer

    def run(self, pictures: Pictures, score: Callable[[Rows], T]) -> dict[str, T]:
        """Calls `score` on each layer's features, and returns what it gave for the trained network."""
        own = {source: _read_own(source, pictures) for source in self._sources if isinstance(source, Path)}

        def features(source: Artefact | Path, untrained: bool) -> dict[str, np.ndarray]:
            if isinstance(source, Path):
                return dict.fromkeys(self._layers, own[source])
            return extract(source, pictures, self._layers, untrained, self._device, self._cache)

        for untrained in self._untrained:
            parts = [features(source, untrained and not place) for place, source in enumerate(self._sources)]
            scores = self._scores[untrained] = {}
            for layer in self._layers:
                logger.info(f"Fitting SVMs on {'untrained ' * untrained}{layer}.")
                scores[layer] = score(_side_by_side([part[layer] for part in parts]))
        for model in (source for source in self._sources if isinstance(source, Artefact)):
            self.notes += Overlap(model).count(pictures, self._cache)
        return scores

    def result(self, percent: Callable[[Any], float], details: dict[str, Any], **fields: Any) -> dict[str, Any]:
        """The JSON of a `Result` with these fields. `percent` turns what `score` gave for a layer into its score."""
        rows = {key: {layer: percent(each) for layer, each in row.items()} for key, row in self._scores.items()}
        fields = {"metric": "accuracy", "notes": self.notes, "details": details | self._provenance} | fields
        return Result(scores=rows[False], untrained=rows.get(True), **fields).as_json()


def _chosen_layers(layers: str | Iterable[str], models: list[Artefact]) -> list[str]:
    asked = list(dict.fromkeys([layers] if isinstance(layers, str) else layers))
    has_conv5 = not any(model.provenance for model in models)
    known = ["max5"] * has_conv5 + list(LAYERS) if models else [_OWN]
    if unknown := [layer for layer in asked if layer not in known]:
        raise InputError(f"There is no layer {unknown[0]!r} here. Choose from {', '.join(known)}.")
    return asked or [layer for layer in known if layer != "prob"]


def _read_own(path: PathLike, pictures: Pictures) -> np.ndarray:
    """Checks and maps the features that a user computed."""
    expected = f"Expected a .npy of numbers with a row for each of the {len(pictures):,} pictures"
    file, way_out = existing(path), "docs/evaluation.md gives the order of the rows."
    try:
        rows: np.ndarray = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError, OSError):
        raise InputError(f"{expected}. Found other content in {file}. Save an array with numpy.save.") from None
    if rows.ndim < 2 or len(rows) != len(pictures) or not rows.size or rows.dtype.kind not in "fiub":
        raise InputError(f"{expected}. Found {rows.dtype} {list(rows.shape)} in {file}. {way_out}")
    rows = rows.reshape(len(rows), -1)
    if len(bad := np.flatnonzero(~(np.abs(rows) <= np.finfo(np.float32).max).all(axis=1))):
        raise InputError(f"{expected}. Found NaN or infinity in {file}, in the rows {some(bad)}. Replace them.")
    return rows


def _side_by_side(arrays: list[np.ndarray]) -> Rows:
    return lambda rows: np.hstack([array[rows] for array in arrays], dtype=np.float32)

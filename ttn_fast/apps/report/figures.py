"""The figures that look inside the network: its first filters, and the paper's Figures 8 and 9.

Each is a function that returns what the template draws, or raises `NotApplicable`.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import nn

from ttn_fast.apps.report.run import NotApplicable, Picture, Run, Sample, as_jpeg, largest
from ttn_fast.config.settings import LAYERS
from ttn_fast.index.backends import backend
from ttn_fast.index.encoder import Encoder
from ttn_fast.index.model import refuse_unusable
from ttn_fast.index.readers import Entry
from ttn_fast.models.timm_classifier import TimmClassifier
from ttn_fast.sources.pictures import SIDE
from ttn_fast.utils.log import Progress

_EXAMPLES, _BY_LAYER = 4, 4  # pictures, and the neighbours shown for each
_UNIT_LAYER = "fc7"
_PATCH, STRIDE = 56, 20  # of the grey square that hides part of a picture, in pixels
_UNITS, _UNIT_PICTURES = 6, 5
_MOST_FILTERS = 256
_GREY, _DIMMED = 118, 0.22
_Activations = Callable[[np.ndarray], np.ndarray]  # of `_UNIT_LAYER`, for uint8 pictures [n, SIDE, SIDE, 3]


class Neighbours(NamedTuple):
    query: Picture
    by_layer: dict[str, list[Picture]]


def by_layer(run: Run, sample: Sample) -> list[Neighbours]:
    """Some pictures' nearest neighbours in each layer, from the last layer to the first."""
    examples = [Neighbours(picture, {}) for picture in sample.pictures[:_EXAMPLES]]
    for layer in reversed(LAYERS):
        vectors = sample.features[layer]
        rows = (run.backend if layer == "prob" else backend("cosine"))(vectors)
        for own, example in enumerate(examples):
            (places,) = rows.search(vectors[own, None], _BY_LAYER + 1)[1]
            example.by_layer[layer] = sample.take(places[places != own][:_BY_LAYER])
    return examples


class Unit(NamedTuple):
    number: int
    words: list[str]
    fields: list[tuple[Picture, Image.Image]]


def filters(run: Run, network: nn.Module) -> list[Image.Image]:
    """The first convolution's, strongest first. Zero is mid-grey, and a filter's largest weight is black or white."""
    if run.pretrained:
        raise NotApplicable(f"They would show what the pretrained backbone {run.pretrained} learned elsewhere.")
    on_pixels = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3)
    if (first := next(on_pixels, None)) is None or first.groups > 1:
        raise NotApplicable("This network does not start with a convolution over the three colours.")
    weights_OIHW = first.weight.detach().numpy()
    if isinstance(network, TimmClassifier):  # its author's loop may have ordered and scaled the colours in any way
        weights_OIHW = np.einsum("oihw,ic->ochw", weights_OIHW, network.normalisation.numpy()[:, :3])[:, ::-1]
    elif not run.network_settings.is_timm:
        weights_OIHW = weights_OIHW[:, ::-1]  # it reads BGR
    weights = weights_OIHW[largest(np.square(weights_OIHW).sum((1, 2, 3)), _MOST_FILTERS)]
    scaled = weights / np.abs(weights).max((1, 2, 3), keepdims=True).clip(1e-20)
    rgb = (127.5 + 127.5 * scaled).round().astype(np.uint8)
    return [Image.fromarray(pixels) for pixels in rgb.transpose(0, 2, 3, 1)]


def units(run: Run, sample: Sample, encoder: Encoder) -> list[Unit]:
    """The most selective units, each with the regions that excite it in its best pictures."""
    if run.pretrained:
        raise NotApplicable(f"They would show what the pretrained backbone {run.pretrained} learned elsewhere.")

    def activations(pixels_NHWC: np.ndarray) -> np.ndarray:
        entries = (Entry({}, partial(as_jpeg, Image.fromarray(pixels))) for pixels in pixels_NHWC)
        return np.concatenate([vectors for _, vectors in encoder.encode(entries, _UNIT_LAYER, refuse_unusable)])

    chosen, found = top_units(sample.features[_UNIT_LAYER]), []
    with Progress("occlusion", sum(map(len, chosen.values()))) as progress:
        for unit, places in chosen.items():
            fields = []
            for picture in sample.take(places):
                pixels = np.asarray(picture.open())
                fields.append((picture, segmented(pixels, discrepancy(pixels, activations, unit))))
                progress.advance()
            predicted = sample.features["prob"][places].mean(axis=0)
            found.append(Unit(unit, run.text_model.nearest_words(predicted, 3) if run.text_model else [], fields))
    return found


def top_units(activations_ND: np.ndarray) -> dict[int, np.ndarray]:
    """The units whose best pictures stand furthest above their mean, with those pictures. No two units share one."""
    best = np.sort(activations_ND, axis=0)[-_UNIT_PICTURES:]
    selectivity = best.mean(axis=0) - activations_ND.mean(axis=0)
    chosen: dict[int, np.ndarray] = {}
    shown: set[int] = set()
    for unit in largest(selectivity, int((selectivity > 0).sum())).tolist():
        places = largest(activations_ND[:, unit], int((best[:, unit] > 0).sum()))
        if len(chosen) < _UNITS and shown.isdisjoint(places):
            chosen[unit] = places
            shown.update(places)
    return chosen


def discrepancy(pixels_HWC: np.ndarray, activations: _Activations, unit: int) -> np.ndarray:
    """For each pixel, the mean fall in the unit's activation when a grey patch covers it (Zhou et al., 2015)."""
    spans = [slice(start, start + _PATCH) for start in range(0, SIDE - _PATCH + 1, STRIDE)]
    patches = list(itertools.product(spans, spans))
    occluded = np.repeat(pixels_HWC[None], 1 + len(patches), axis=0)
    for picture, patch in zip(occluded[1:], patches, strict=True):
        picture[patch] = _GREY
    whole, *covered = activations(occluded)[:, unit]
    falls, counts = np.zeros((2, SIDE, SIDE), np.float32)
    for patch, activation in zip(patches, covered, strict=True):
        falls[patch] += max(whole - activation, 0)
        counts[patch] += 1
    return falls / counts


def segmented(pixels_HWC: np.ndarray, falls_HW: np.ndarray) -> Image.Image:
    """Bright where the fall is over half its peak."""
    smooth = gaussian_filter(falls_HW, STRIDE / 2)
    inside = np.clip((smooth / max(smooth.max(), 1e-20) - 0.5) * 40 + 0.5, 0, 1)  # the slope only softens the edge
    return Image.fromarray((pixels_HWC * (_DIMMED + (1 - _DIMMED) * inside)[..., None]).astype(np.uint8))

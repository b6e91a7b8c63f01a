"""One ranking from a query's keywords and its vector.

Each side names its best rows, and then scores those of the other too. The keywords' BM25 counts as a share of the best
match, and the model's distance in standard deviations over the collection, so neither depends on the query's length.
"""

import numpy as np

from ttn_fast.config.settings import JOINT
from ttn_fast.models.published import is_published
from ttn_fast.storage.artefact import Artefact

DEPTH = 64  # rows that each side names for the first results, whatever k is, so that a larger k only adds to them
_SAMPLE = 2048

# What the best keyword match is worth, in the model's standard deviations. Tuned as docs/results.md describes.
_BESIDE_A_CLIP, _BESIDE_A_BACKBONE, _OTHERWISE = 3.5, 7.0, 12.0


def sample(rows: int) -> np.ndarray:
    """The rows that stand for a collection of that many."""
    return np.linspace(0, rows, min(rows, _SAMPLE), endpoint=False).astype(np.int64)


def weight_of_words(model: Artefact, layer: str) -> float:
    """The better the model, the less."""
    if layer != JOINT or not (backbone := model.summary.get("pretrained")):
        return _OTHERWISE
    return (
        _BESIDE_A_CLIP if is_published(model) or model.summary.get("text_encoder") == backbone else _BESIDE_A_BACKBONE
    )


def fused(bm25: np.ndarray, weight: float, deviations: np.ndarray | int) -> np.ndarray:
    """Distances in (0, 1)."""
    return as_distances(np.logaddexp(0, weight * bm25 / (bm25.max(initial=0) or 1) + deviations))


def as_distances(scores: np.ndarray) -> np.ndarray:
    """From scores of 0 or more."""
    return 1 / (1 + scores)

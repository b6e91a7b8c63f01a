"""Nearest pictures by layer and by text query: the paper's Figures 9 and 10."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ttn_fast.apps.report.run import NotApplicable, Run
from ttn_fast.apps.report.sample import Picture, Sample, largest
from ttn_fast.kernels.kl_topk import kl_topk
from ttn_fast.text.text_model import TextModel, example_queries
from ttn_fast.text.vector_space import unit
from ttn_fast.utils.log import logger

_EXAMPLES, _BY_LAYER, _BY_TEXT = 4, 4, 12


class Neighbours(NamedTuple):
    query: Picture
    by_layer: dict[str, list[Picture]]


def by_layer(run: Run, sample: Sample) -> list[Neighbours]:
    """From the last layer to the first."""
    examples = [Neighbours(picture, {}) for picture in sample.pictures[:_EXAMPLES]]
    for layer, vectors in reversed(sample.features.items()):
        found = _nearest(vectors[:_EXAMPLES], vectors, _BY_LAYER + 1, by_kl=layer == "prob" and run.by_kl)
        for own, (example, places) in enumerate(zip(examples, found, strict=True)):
            example.by_layer[layer] = sample.take(places[places != own][:_BY_LAYER])
    return examples


def check_texts(run: Run, texts: Sequence[str]) -> None:
    """Refuses a query now, and not after the pictures are embedded."""
    if texts:
        (text_model := run.text_model or TextModel.of(run.model)).embed_queries(texts)
        if unknown := text_model.ignored(" ".join(texts)):
            logger.warning(f"Ignored, as the model does not know them: {', '.join(unknown[:20])}.")


def by_text(run: Run, sample: Sample, texts: Sequence[str]) -> dict[str, list[Picture]]:
    """Without `texts`, each query is two words that the network gives a random picture."""
    if run.text_model is None:
        raise NotApplicable("An imported model has no text side, so words cannot search it.")
    if not texts:
        texts = example_queries(run.text_model, sample.features["prob"], _EXAMPLES)
    found = _nearest(run.text_model.embed_queries(texts), sample.features["prob"], _BY_TEXT, by_kl=run.by_kl)
    return dict(zip(texts, map(sample.take, found), strict=True))


def _nearest(queries: np.ndarray, rows: np.ndarray, count: int, by_kl: bool) -> Sequence[np.ndarray]:
    if by_kl:
        return kl_topk(queries, rows, count)[1]
    return [largest(cosines, count) for cosines in unit(queries) @ unit(rows).T]

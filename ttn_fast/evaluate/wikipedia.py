"""`ttn eval wikipedia`: the paper's Table 8."""

from typing import Any

import numpy as np

from ttn_fast.artefact import Artefact
from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets.wikipedia import Wikipedia
from ttn_fast.evaluate.features import extract
from ttn_fast.evaluate.metrics import retrieval_map
from ttn_fast.evaluate.overlap import Overlap
from ttn_fast.evaluate.pictures import Pictures
from ttn_fast.evaluate.ranks import all_distances
from ttn_fast.evaluate.result import Result
from ttn_fast.files import PathLike
from ttn_fast.topics.text_model import TextModel

_PAPER = {
    "Wikipedia": {"image_query": 37.63, "text_query": 40.25},
    "ImageCLEF": {"image_query": 39.58, "text_query": 38.16},
}


def evaluate_wikipedia(
    model: PathLike, data: PathLike, *, untrained: bool = False, cache: PathLike | None = None, device: str = "auto"
) -> dict[str, Any]:
    """MAP for image and text queries on the Wikipedia set of Rasiwasia et al., without pairs that were trained on."""
    trained, pairs = Artefact.open(model, "model"), Wikipedia(data)
    text_model, overlap, pictures = TextModel.of(trained), Overlap(trained), Pictures.of_files(pairs.pictures)
    unseen = overlap.unseen_pictures(pictures, cache)
    labels, embedded = pairs.labels[unseen], text_model.embed_articles([pairs.texts[pair] for pair in unseen])
    texts, has_words = map(np.concatenate, zip(*embedded, strict=True))
    if not has_words.any():
        raise InputError("No text has a word that the model knows. Give a model that was trained on English.")

    def scores(untrained: bool) -> dict[str, float]:
        images = extract(trained, pictures, ["prob"], untrained, device, cache)["prob"][unseen]
        distances = all_distances(texts, images, text_model.space.measure)
        return {
            "image_query": retrieval_map(distances.T, labels, labels),
            "text_query": retrieval_map(distances, labels, labels),
        }

    measure, wordless = "KL(text ‖ image)" if text_model.space.measure == "kl" else "cosine", (~has_words).sum()
    return Result(
        task="wikipedia",
        metric="map",
        untrained=scores(True) if untrained else None,
        scores=scores(False),
        protocol=f"The test pairs against each other, by {measure} in both directions. "
        "AP over the whole ranking, not interpolated; whatever shares the query's class is relevant.",
        data={"classes": len(set(labels)), "pairs": len(labels)},
        paper=_PAPER,
        is_official=pairs.is_official and len(unseen) == len(pictures),
        notes=overlap.notes + ([f"Scored, though they have no known word: {wordless:,} texts."] if wordless else []),
        details=trained.provenance,
    ).as_json()

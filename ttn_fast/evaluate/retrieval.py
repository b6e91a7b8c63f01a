"""Do articles and their images find each other? `ttn eval pairs`, and `ttn eval wikipedia`, the paper's Table 8."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ttn_fast.config.settings import JOINT, IngestSettings
from ttn_fast.corpus.ingest import ingest
from ttn_fast.corpus.store import Corpus, is_artefact
from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import Wikipedia
from ttn_fast.evaluate.features import Pictures, extract
from ttn_fast.evaluate.metrics import all_distances, pair_ranks, recalls, retrieval_map
from ttn_fast.evaluate.overlap import Overlap
from ttn_fast.evaluate.result import Result
from ttn_fast.index.backends import backend
from ttn_fast.index.encoder import Encoder
from ttn_fast.index.model import new_encoder, text_side
from ttn_fast.index.readers import Entry, corpus_entries
from ttn_fast.models import losses, published
from ttn_fast.models.joint_text import JointText
from ttn_fast.sources.base import ReadOptions
from ttn_fast.sources.pictures import Unusable
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.text_model import TextModel
from ttn_fast.utils.files import PathLike, as_paths
from ttn_fast.utils.log import Progress

_PAPER = {
    "Wikipedia": {"image_query": 37.63, "text_query": 40.25},
    "ImageCLEF": {"image_query": 39.58, "text_query": 38.16},
}


def evaluate_pairs(
    model: PathLike,
    data: PathLike | Iterable[PathLike],
    *,
    format: str | None = None,
    text_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    images: PathLike | None = None,
    layer: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Rank each article's own image among all the images of `data`, a SOURCE or a CORPUS, and the reverse.

    It scores the model alone, with no keywords. Images that it was trained on are left out, and so are the articles
    that have no other.

    Args:
        model, device: As `path` and `device` for `load`.
        format, text_column, image_column, encoding, images: How a SOURCE is read, as for `ingest`.
        layer: joint or prob. By default joint, if the model has it.
    Returns:
        `text_to_image` and `image_to_text`, each with its recalls and median rank, and counts of what was scored.
    Example:
        >>> ttn_fast.evaluate_pairs("out/model", "test.csv")["text_to_image"]["recall_at_10"]
    """
    trained, paths = published.open_model(model), as_paths(data)
    layer = (
        published.require_layer(trained, layer) if layer else JOINT if JOINT in published.layers(trained) else "prob"
    )
    text_model = text_side(trained, layer, device)
    encoder, overlap = new_encoder(trained, device, "auto"), Overlap(trained)
    with TemporaryDirectory(prefix="ttn-pairs-") as scratch:
        if len(paths) == 1 and is_artefact(paths[0]):
            corpus = Artefact.open(paths[0], "corpus")
        else:
            options = ReadOptions(format, text_column, image_column, encoding, images=Path(images) if images else None)
            ingest(paths, scratch, IngestSettings(quality=overlap.quality), options, overwrite=False)
            corpus = Artefact.open(scratch, "corpus")
        pairs = Corpus(corpus).require_images()
        unseen = overlap.unseen_images(pairs)
        left_out = {"images_trained_on": len(pairs) - len(unseen), "images_unchecked": overlap.unchecked}
        scores = _score(encoder, text_model, layer, losses.metric(trained, layer), pairs, unseen)
        return scores | left_out | {"layer": layer, "notes": overlap.notes} | trained.provenance


def _score(
    encoder: Encoder, text_model: TextModel | JointText, layer: str, metric: str, corpus: Corpus, scored: np.ndarray
) -> dict[str, Any]:
    """Ranks the images whose numbers are in `scored`, and their articles."""

    def refuse(entry: Entry, why: Unusable) -> None:
        raise InputError(f"{entry.row['name']}: {why}. Ingest the source again.")

    articles, article_of_pair = np.unique(corpus.article_of_image[scored], return_inverse=True)
    _, first, copy_of = np.unique(corpus.hashes_of(scored), return_index=True, return_inverse=True)
    distinct, image_of_pair = np.unique(
        scored[first[copy_of]], return_inverse=True
    )  # a copy would tie with its original
    topics, known = zip(*text_model.embed_articles(_only(articles, corpus.texts(), corpus.article_count)), strict=True)
    texts, has_words, images = np.concatenate(topics), np.concatenate(known), []
    if not has_words.any():
        raise InputError("No article has a word that the model knows. Use data in the language that it was trained on.")
    with Progress("embed", len(distinct)) as progress:
        for entries, vectors in encoder.encode(_only(distinct, corpus_entries(corpus), len(corpus)), layer, refuse):
            images.append(vectors)
            progress.advance(len(entries))

    text_ranks, image_ranks = pair_ranks(texts, np.concatenate(images), article_of_pair, metric, image_of_pair)
    image_ranks = image_ranks[image_of_pair]
    # Search would refuse these texts, so their pairs come last.
    text_ranks[~has_words], image_ranks[~has_words[article_of_pair]] = len(scored), len(texts)
    return {
        "text_to_image": recalls(text_ranks),
        "image_to_text": recalls(image_ranks),
        "articles": len(texts),
        "images": len(scored),
        "articles_without_known_words": int((~has_words).sum()),
        "dropped": corpus.artefact.summary["dropped"],
    }


def _only(numbers: np.ndarray, items: Iterable[Any], count: int) -> Iterator[Any]:
    return itertools.compress(items, np.isin(np.arange(count), numbers))


def evaluate_wikipedia(
    model: PathLike, data: PathLike, *, untrained: bool = False, cache: PathLike | None = None, device: str = "auto"
) -> dict[str, Any]:
    """MAP for image and text queries on the Wikipedia set of Rasiwasia et al., without pairs that were trained on.

    Its arguments and result are those of `evaluate_voc_svm`.

    Example:
        >>> ttn_fast.evaluate_wikipedia("out/model", "wikipedia_dataset")["map"]["text_query"]
    """
    trained, pairs = published.open_trained(model), Wikipedia(data)
    text_model, overlap, pictures = TextModel.of(trained), Overlap(trained), Pictures.of_files(pairs.pictures)
    unseen, metric = overlap.unseen_pictures(pictures, cache), losses.metric(trained)
    labels, embedded = pairs.labels[unseen], text_model.embed_articles([pairs.texts[pair] for pair in unseen])
    texts, has_words = map(np.concatenate, zip(*embedded, strict=True))
    if not has_words.any():
        raise InputError("No text has a word that the model knows. Give a model that was trained on English.")

    def scores(untrained: bool) -> dict[str, float]:
        images = extract(trained, pictures, ["prob"], untrained, device, cache)["prob"][unseen]
        distances = all_distances(texts, images, metric)
        return {
            "image_query": retrieval_map(distances.T, labels, labels),
            "text_query": retrieval_map(distances, labels, labels),
        }

    wordless = (~has_words).sum()
    return Result(
        task="wikipedia",
        metric="map",
        untrained=scores(True) if untrained else None,
        scores=scores(False),
        protocol=f"The test pairs against each other, by {backend(metric).label} in both directions. "
        "AP over the whole ranking, not interpolated; whatever shares the query's class is relevant.",
        data={"classes": len(set(labels)), "pairs": len(labels)},
        paper=_PAPER,
        is_official=pairs.is_official and len(unseen) == len(pictures),
        notes=overlap.notes + ([f"Scored, though they have no known word: {wordless:,} texts."] if wordless else []),
        details=trained.provenance,
    ).as_json()

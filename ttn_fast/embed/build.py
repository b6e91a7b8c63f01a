"""`ttn embed`."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ttn_fast.artefact import Artefact
from ttn_fast.corpus.pictures import Unusable
from ttn_fast.corpus.store import Corpus
from ttn_fast.devices import choose_device, tune_process
from ttn_fast.embed.encoder import BATCH_SIZE, Encoder
from ttn_fast.embed.index import SKIP_LOG, CollectionWriter
from ttn_fast.embed.inputs import Entry, Inputs
from ttn_fast.embed.model import new_encoder
from ttn_fast.errors import InputError
from ttn_fast.files import PathLike, as_paths
from ttn_fast.model.settings import check_layer
from ttn_fast.output import Plan, open_output
from ttn_fast.progress import Progress, say
from ttn_fast.topics.text_model import TextModel, has_text


def build_index(
    model: PathLike,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    layer: str = "prob",
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
    precision: str = "auto",
    loader: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Embed images, folders and corpora into an INDEX. An unreadable picture is skipped and listed."""
    if batch_size < 1:
        raise InputError(f"The batch size must be 1 or more, not {batch_size}.")
    trained, paths = Artefact.open(model, "model"), as_paths(inputs)
    sources = Inputs(paths)
    with open_output(out, "index", overwrite, reads=[trained.path, *paths]) as output:
        fingerprint, pictures, other_files = sources.survey()
        settings = {"layer": check_layer(layer), "precision": precision}
        plan = Plan(settings, {"model": trained.fingerprint, "input": fingerprint}, {"model": trained.path})
        if finished := output.up_to_date(plan):
            return finished.summary

        tune_process(choose_device(device))
        encoder = new_encoder(trained, device, precision, loader=loader)
        say(f"Embedding {pictures:,} images {encoder.description}.")
        with Progress("embed", pictures) as progress:
            images, first_skipped = _embed_images(encoder, sources, layer, batch_size, output.staging, progress)
        if not images.rows:
            cause = f"{pictures:,} cannot be read, such as {first_skipped}" if pictures else "it holds no picture file"
            raise InputError(
                f"No usable image in {', '.join(map(str, paths))}: {cause}. Give images, folders or a corpus."
            )
        corpora = sources.corpora if has_text(trained.path) else []
        articles = _embed_articles(TextModel.load(trained.path), corpora, output.staging) if corpora else 0

        summary = {"rows": images.rows, "dimensions": images.dimensions[layer], "layer": layer, "articles": articles}
        summary |= {"skipped": pictures - images.rows, "other_files": other_files}
        return output.publish(plan, summary).summary


def article_topics(
    text_model: TextModel, corpus: Corpus
) -> Iterator[tuple[list[dict[str, str]], np.ndarray, np.ndarray]]:
    """Batches of articles without their texts, their topics, and which of them have a known word."""
    articles = corpus.articles("name", "url")
    for topics, has_words in text_model.embed_articles(corpus.texts()):
        yield list(itertools.islice(articles, len(topics))), topics, has_words


def _embed_images(
    encoder: Encoder, sources: Inputs, layer: str, batch_size: int, folder: Path, progress: Progress
) -> tuple[CollectionWriter, str]:
    first_skipped = ""
    with CollectionWriter(folder, "images", [layer]) as images, (folder / SKIP_LOG).open("w") as log:

        def skip(entry: Entry, why: Unusable) -> None:
            nonlocal first_skipped
            first_skipped = first_skipped or f"{entry.row['name']}: {why}"
            print(json.dumps({"name": entry.row["name"], "reason": why.reason, "detail": why.detail}), file=log)
            progress.advance()

        for entries, vectors in encoder.encode(sources.entries(folder.parent), layer, skip, batch_size):
            images.add((entry.row for entry in entries), {layer: vectors})
            progress.advance(len(entries))
    return images, first_skipped


def _embed_articles(text_model: TextModel, corpora: list[Corpus], folder: Path) -> int:
    """An article with no known word has no topics to be found by, so it is left out."""
    total = sum(corpus.article_count for corpus in corpora)
    with CollectionWriter(folder, "articles", ["prob"]) as articles, Progress("articles", total) as progress:
        for corpus in corpora:
            for rows, topics, has_words in article_topics(text_model, corpus):
                articles.add(itertools.compress(rows, has_words), {"prob": topics[has_words]})
                progress.advance(len(rows))
    if articles.rows < total:
        say(f"{total - articles.rows:,} articles have no known word, so only their images can be found.")
    return articles.rows

"""`ttn search`. A text query imports neither torch nor gensim."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ttn_fast.artefact import Artefact
from ttn_fast.embed.index import Collection
from ttn_fast.embed.model import Model
from ttn_fast.errors import InputError
from ttn_fast.files import PathLike
from ttn_fast.kernels.kl_topk import kl_topk, nearest_first
from ttn_fast.progress import say
from ttn_fast.topics.text_model import TextModel, measure

_TopK = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def search(
    index: PathLike,
    *,
    text: str | None = None,
    image: PathLike | None = None,
    k: int = 10,
    find: str = "images",
    device: str = "auto",
) -> dict[str, Any]:
    """The `k` images or articles nearest to a text or to an image."""
    if (text is None) == (image is None):
        raise InputError("Give exactly one of --text and --image.")
    if find not in ("images", "articles"):
        raise InputError(f"--find must be images or articles, not {find!r}.")
    if k < 1:
        raise InputError(f"-k must be 1 or more, not {k}.")
    stored = Artefact.open(index, "index")
    trained = stored.input("model")
    collection, layer = Collection(stored, find), stored.settings["layer"] if find == "images" else "prob"
    if not collection:
        raise InputError(f"{index} holds no articles. Embed a corpus, as `ttn ingest` writes it, to find articles.")
    if text is not None and layer != "prob":
        raise InputError(
            f"{index} holds {layer} features, which only an image can search. For texts, embed with --layer prob."
        )

    if image is not None:
        query = Model(trained, device, stored.settings["precision"]).embed_images([image], layer)
    else:
        query = _embed_text(TextModel.load(trained.path), text or "")
    by = measure(trained.path) if layer == "prob" else "cosine"
    # Between a text and an image it is always KL(text ‖ image), whichever is the query.
    top_k = partial(kl_topk, reverse=image is not None and find == "articles") if by == "kl" else _cosine_topk
    distances, rows = _across_shards(top_k, query, collection, k)
    results = [
        {"name": row["name"], "distance": distance} | {key: value for key, value in row.items() if value}
        for row, distance in zip(collection.rows(rows.tolist()), distances.tolist(), strict=True)
    ]
    return {"measure": by, "results": results}


def _embed_text(model: TextModel, text: str) -> np.ndarray:
    query = model.embed_queries([text])
    if unknown := model.ignored(text):
        say(f"Ignored, as the model does not know them: {', '.join(unknown[:20])}.")
    return query


def _across_shards(top_k: _TopK, query: np.ndarray, collection: Collection, k: int) -> tuple[np.ndarray, np.ndarray]:
    pieces, first_row = [], 0
    for shard in collection.shards():
        distances, rows = top_k(query, shard, k)
        pieces.append((distances, rows + first_row))
        first_row += len(shard)
    distances, rows = nearest_first(pieces, k)
    return distances[0], rows[0]


def _cosine_topk(queries: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """By 1 - cosine. einsum treats every row alike, as BLAS does not, so equal rows tie exactly."""
    lengths = np.linalg.norm(queries, axis=1)[:, None] * np.sqrt(np.einsum("nd,nd->n", rows, rows))
    distances = np.maximum(1 - np.einsum("qd,nd->qn", queries, rows) / np.maximum(lengths, 1e-30), 0)
    nearest = np.argsort(distances, kind="stable")[:, :k]
    return np.take_along_axis(distances, nearest, 1), nearest

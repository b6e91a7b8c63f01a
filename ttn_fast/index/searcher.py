"""`ttn search`, and the `Searcher` that answers many queries of one INDEX.

A text query on the CPU imports neither torch nor gensim, unless the model reads it with a text tower.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ttn_fast.config.settings import JOINT
from ttn_fast.errors import InputError
from ttn_fast.index import fusion
from ttn_fast.index.backends import Backend, backend
from ttn_fast.index.copies import Copies
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.model import new_encoder, refuse_unusable
from ttn_fast.index.queries import TextQuery, TextReader
from ttn_fast.kernels.kl_screen import Found, nearest_first
from ttn_fast.models import losses
from ttn_fast.text.text_model import require_text, warn_of_ignored
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger
from ttn_fast.utils.parallel import map_shards

if TYPE_CHECKING:
    import torch

    from ttn_fast.index.encoder import Encoder

Answer = dict[str, Any]

# The distances and numbers of that many rows, nearest first. It gives fewer only if there are no more.
Ranking = Callable[[int], tuple[list[float], list[int]]]

_BY_LAYER = {"prob": "topics", JOINT: "joint"}
_OF_ARTICLE = ("source", "excerpt")
_CREDITS = ("url", "image_url", "license", "artist")
_COLUMNS = ("name", "row", "path", "time", "title", "caption", *_OF_ARTICLE, *_CREDITS, "distance")


class Searcher:
    """An INDEX, opened once for many queries. Threads may share it, and it outlives a `ttn embed` that replaces it.

    Args:
        index: The folder that `ttn embed` wrote.
        device: Where queries are embedded. If it names a GPU, the vectors are searched there too.
        keep: Keep each shard prepared for the next query, which takes about a byte of memory for each value.
    Example:
        >>> ttn_fast.Searcher("out/index").by_text("a boat in the harbour")["results"][0]["name"]
    """

    def __init__(self, index: PathLike | OpenIndex, *, device: str = "auto", keep: bool = True) -> None:
        self._index = index if isinstance(index, OpenIndex) else OpenIndex(index)
        self._device, self._gpu, self._keep = device, _named_gpu(device), keep
        self._lock, self._copies = threading.Lock(), Copies(self._index)
        model, layers = self._index.model, {layer for _, layer in self._index.vectors}
        self._metrics = {layer: losses.metric(model, layer) for layer in layers}
        self._prepared: dict[tuple[str, str, int], Backend] = {}
        self._texts, self._samples = TextReader(self._index, device), dict[tuple[str, str], Backend]()

    def by_text(self, text: str, *, k: int = 10, find: str = "images", by: str = "auto") -> Answer:
        """Search by words. Its arguments and result are those of `search`.

        Example:
            >>> searcher.by_text("harbour", find="articles")["ignored"]
        """
        self._require(find)
        with self._lock:
            query = self._texts.read(text, find, by)
        if query.terms is None:
            assert query.vector is not None and query.layer
            answer = self._by_vector(query.vector, k, find, query.layer)
        else:
            measure = "fused" if query.layer else "bm25"
            answer = self._answer(partial(self._best_matches, query, find), measure, k, find, query.layer, fusion.DEPTH)
        answer |= {} if query.topics is None else {"topics": query.topics.tolist()}
        return answer | {"ignored": query.ignored} | ({"suggestion": query.suggestion} if query.suggestion else {})

    def by_image(
        self, image: PathLike | bytes, *, k: int = 10, find: str = "images", layer: str | None = None
    ) -> Answer:
        """Search by a picture's file or bytes. The other arguments and the result are those of `search`.

        Example:
            >>> searcher.by_image("photo.jpg", layer="fc7")["results"]
        """
        from ttn_fast.index.readers import Entry
        from ttn_fast.sources.pictures import Unusable, pack_picture

        layer = self._layer(find, layer)
        source, name = (image, "The picture") if isinstance(image, bytes) else (Path(image), str(image))
        try:
            jpeg = pack_picture(source)
        except Unusable as why:
            refuse_unusable(Entry({"name": name}, bytes), why)
        with self._lock:
            ((_, vectors),) = self._encoder.encode([Entry({}, partial(bytes, jpeg))], layer, refuse_unusable)
        return self._by_vector(vectors[0], k, find, layer, reverse=find == "articles")

    def by_row(
        self, row: int, *, of: str = "images", k: int = 10, find: str = "images", layer: str | None = None
    ) -> Answer:
        """Find more like one of the index's own, which is left out with its copies. Otherwise as `search`.

        Args:
            row: The `row` of an earlier result.
            of: Whether that is one of the `images` or of the `articles`.
        Example:
            >>> searcher.by_row(17, find="articles")["results"]
        """
        layer = self._layer(find, self._layer(of, layer) if of == "articles" else layer)
        vectors = self._index.vectors[of, self._layer(of, layer)]
        self._index.rows([row], of)  # raises if there is no such row
        reverse = (of, find) == ("images", "articles")
        return self._by_vector(vectors[row], k, find, layer, reverse, without=row if of == find else None)

    def _by_vector(
        self, query: np.ndarray, k: int, find: str, layer: str, reverse: bool = False, without: int | None = None
    ) -> Answer:
        """`reverse` is for an image that looks for texts, as a distance always runs from the text to the image."""
        ranking = partial(self._nearest, query, find, layer, reverse)
        answer = self._answer(ranking, self._metrics[layer], k, find, layer, 2 * (k + 1), without)
        return answer | ({"topics": query.tolist()} if layer == "prob" else {})

    def _answer(
        self,
        ranking: Ranking,
        measure: str,
        k: int,
        find: str,
        layer: str | None,
        depth: int,
        without: int | None = None,
    ) -> Answer:
        if k < 1:
            raise InputError(f"-k must be 1 or more, not {k}.")
        itself = [] if without is None else self._index.rows([without], find)
        others = (hit for hit in self._hits(ranking, depth, find, at_once=k + len(itself)) if hit["row"] != without)
        hits: Iterator[dict[str, Any]] = itertools.chain(itself, others)
        if find == "images":
            hits = self._copies.first_of_each(hits, layer or self._index.layers[0])
        found = list(itertools.islice(hits, len(itself), len(itself) + min(k, self._index.count(find))))
        found = self._with_articles(found) if find == "images" else found
        results = [{column: hit[column] for column in _COLUMNS if column in hit} for hit in found]
        return {"measure": measure, "results": results} | self._index.model.provenance

    def _hits(self, ranking: Ranking, asked: int, find: str, at_once: int) -> Iterator[dict[str, Any]]:
        """Every row with its `distance`, nearest first. It asks for that many, and for more if the caller reads on."""
        given, farthest = set[int](), 0.0
        while True:
            with self._lock:  # one search takes every core
                distances, rows = ranking(asked)
            # A deeper round of fusion may come upon a row that an earlier one should have had.
            fresh = {row: max(far, farthest) for row, far in zip(rows, distances, strict=True) if row not in given}
            farthest = max(fresh.values(), default=farthest)
            given.update(fresh)
            numbers = iter(fresh)
            while some := list(itertools.islice(numbers, max(at_once, len(given) // 16))):
                yield from (row | {"distance": fresh[row["row"]]} for row in self._index.rows(some, find))
            if len(rows) < asked:
                return
            asked *= 8

    def _with_articles(self, hits: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Each image with its article's file and excerpt."""
        if not (keywords := self._index.keywords):
            return hits
        own = [keywords.article_of_image.item(hit["row"]) for hit in hits]
        articles = self._index.rows(sorted(set(own) - {-1}), "articles")
        about = {each["row"]: {key: each[key] for key in _OF_ARTICLE if key in each} for each in articles}
        return [hit | about.get(row, {}) for hit, row in zip(hits, own, strict=True)]

    def _best_matches(self, query: TextQuery, find: str, depth: int) -> tuple[list, list]:
        """A `Ranking` by the keywords, fused with the model's if it takes part."""
        keywords, vector, layer = self._index.keywords, query.vector, query.layer
        assert keywords and query.terms is not None
        with ThreadPoolExecutor(1) as beside:
            best = beside.submit(keywords.best, query.terms, depth)
            nearest = self._nearest(vector, find, layer, False, depth)[1] if vector is not None and layer else []
        rows, bm25 = keywords.scores(best.result(), find, np.array(nearest, np.int64))
        if not layer:
            distances = fusion.as_distances(bm25)
        else:
            deviations = 0 if vector is None else self._deviations(vector, rows, find, layer)
            distances = fusion.fused(bm25, fusion.weight_of_words(self._index.model, layer), deviations)
        order = np.lexsort([rows, distances])[:depth]
        return distances[order].tolist(), rows[order].tolist()

    def _deviations(self, query: np.ndarray, rows: np.ndarray, find: str, layer: str) -> np.ndarray:
        """By how many standard deviations each of these rows is nearer than the collection's mean."""
        vectors, metric = self._index.vectors[find, layer], backend(self._metrics[layer])
        if (find, layer) not in self._samples:
            self._samples[find, layer] = metric(vectors.take(fusion.sample(len(vectors))))
        (usual,), (own,) = (
            each.distances(query[None]) for each in (self._samples[find, layer], metric(vectors.take(rows)))
        )
        return (usual.mean() - own) / max(usual.std(), 1e-9)

    def _nearest(self, query: np.ndarray, find: str, layer: str, reverse: bool, k: int) -> tuple[list, list]:
        """A `Ranking` by one vector, over all the shards."""
        vectors = self._index.vectors[find, layer]
        passed_over = self._index.without_topics if (find, layer) == ("articles", "prob") else frozenset()
        k += len(passed_over)

        def search(number: int) -> Found:
            key = find, layer, number
            shard = self._prepared.get(key) or backend(self._metrics[layer])(shards[number], self._gpu)
            if self._keep:
                self._prepared[key] = shard
            distances, numbers = shard.search(query, k, reverse)
            return distances, numbers + vectors.starts[number]

        shards = vectors.shards
        pieces = list(map(search, range(len(shards)))) if self._gpu else map_shards(search, len(shards))
        distances, numbers = nearest_first(pieces, k)
        kept = np.flatnonzero([row not in passed_over for row in numbers[0].tolist()])[: k - len(passed_over)]
        return np.maximum(distances[0, kept], 0).tolist(), numbers[0, kept].tolist()  # rounding can take a zero below 0

    def _require(self, find: str) -> None:
        if find not in ("images", "articles"):
            raise InputError(f"--find must be images or articles, not {find!r}.")
        if not self._index.count(find):
            raise InputError(
                f"{self._index.path} holds no articles. Embed a corpus, as `ttn ingest` writes it, to find articles."
            )

    def _layer(self, find: str, layer: str | None) -> str:
        self._require(find)
        if not (held := self._index.layers_of(find)):
            require_text(self._index.model)
        if layer and layer not in held:
            need = ", which texts and articles need" if layer == "prob" else ""
            way_out = f"Embed with --layer {layer}." if find == "images" else "Leave out --layer."
            raise InputError(f"{self._index.path} holds its {find} as {', '.join(held)}, not {layer}{need}. {way_out}")
        return layer or held[0]

    @cached_property
    def _encoder(self) -> Encoder:
        # A GPU decoder takes longer to start than one picture takes on the CPU.
        return new_encoder(self._index.model, self._device, self._index.artefact.settings["precision"], loader="cpu")


def _named_gpu(name: str) -> torch.device | None:
    """`auto` searches on the CPU: one query takes less time there than torch takes to load."""
    if name in ("auto", "cpu"):
        return None
    from ttn_fast.utils.devices import choose_device

    return device if (device := choose_device(name)).type == "cuda" else None


def search(
    index: PathLike,
    *,
    text: str | None = None,
    image: PathLike | None = None,
    k: int = 10,
    find: str = "images",
    layer: str | None = None,
    by: str = "auto",
    device: str = "auto",
) -> dict[str, Any]:
    """Find the images or articles nearest to a text or to a picture. For many queries, open a `Searcher`.

    Args:
        index, device: As for `Searcher`.
        text, image: The query: words, or a picture's file. Give one of them.
        k: The number of results. A picture that the index holds several times is one result.
        find: `images` or `articles`.
        layer: Which of the index's layers a picture is compared in. By default, its first.
        by: What a text is matched by: the `words` of captions, titles and articles; the model's `joint` layer; or its
            `topics`, as in the paper. `auto` fuses the words with the model's best layer, as far as the index has them.
    Returns:
        `results`, nearest first, each with its `distance`, `row`, `name`, texts and credits; `measure`, the metric;
        the query's `topics`, if it has any; and for a text, the unknown words that were `ignored`, and a `suggestion`
        if one looks misspelt.
    Example:
        >>> ttn_fast.search("out/index", text="a boat in the harbour", k=5)["results"]
    """
    if (text is None) == (image is None):
        raise InputError("Give exactly one of --text and --image.")
    if image is not None and by != "auto":
        raise InputError("--by is for a text. For a picture, choose a --layer.")
    if text is not None and layer:
        if layer not in _BY_LAYER or by not in ("auto", _BY_LAYER[layer]):
            searched = f"by {by}" if layer in _BY_LAYER else "only the layers prob and joint"
            raise InputError(f"This text searches {searched}, not {layer}. Leave out --layer.")
        by = _BY_LAYER[layer]
    searcher = Searcher(index, device=device, keep=False)
    if image is not None:
        return searcher.by_image(image, k=k, find=find, layer=layer)
    answer = searcher.by_text(text or "", k=k, find=find, by=by)
    warn_of_ignored(answer["ignored"])
    if "suggestion" in answer:
        logger.warning(f"Did you mean {answer['suggestion'][:200]!r}?")
    return answer

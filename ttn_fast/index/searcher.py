"""`ttn search`, and the `Searcher` that answers many queries of one INDEX.

A text query on the CPU imports neither torch nor gensim, unless the model reads it with a text tower.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ttn_fast.config.settings import JOINT
from ttn_fast.errors import InputError
from ttn_fast.index import fusion
from ttn_fast.index.folders import Folders
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.hits import Hits
from ttn_fast.index.model import new_encoder
from ttn_fast.index.neighbours import Neighbours
from ttn_fast.index.queries import TextQuery, TextReader
from ttn_fast.models.published import confidence
from ttn_fast.storage.artefact import undisturbed
from ttn_fast.text.text_model import require_text, warn_of_ignored
from ttn_fast.utils.files import PathLike, as_paths
from ttn_fast.utils.log import logger

if TYPE_CHECKING:
    import torch

    from ttn_fast.index.encoder import Encoder

Answer = dict[str, Any]

_SURE = 0.7  # a confidence
_BY_LAYER = {"prob": "topics", JOINT: "joint"}


class _Scope(NamedTuple):
    """What a query asks for."""

    k: int
    find: str
    among: np.ndarray | None  # the rows in its folder
    exact: bool


class Searcher:
    """An INDEX, opened once for many queries. Threads may share it, and it outlives a `ttn embed` that replaces it.

    Args:
        index: The folder that `ttn embed` wrote.
        device: Where queries are embedded. If it names a GPU, an exact search runs there too.
        keep: Keep each shard prepared for the next query, which takes about a byte of memory for each value.
    Example:
        >>> ttn_fast.Searcher("out/index").by_text("a boat in the harbour")["results"][0]["name"]
    """

    def __init__(self, index: PathLike | OpenIndex, *, device: str = "auto", keep: bool = True) -> None:
        self._device, self._lock, gpu = device, threading.Lock(), _named_gpu(device)
        self._encoder_lock = threading.Lock()  # the network takes seconds to load, and no text should wait for that

        def open_files() -> tuple[OpenIndex, Folders, dict[tuple[str, str], Neighbours]]:
            opened = index if isinstance(index, OpenIndex) else OpenIndex(index)
            return opened, Folders(opened), {key: Neighbours.of(opened, *key, gpu, keep) for key in opened.vectors}

        path = index.path if isinstance(index, OpenIndex) else Path(index)
        self._index, self.folders, self._neighbours = undisturbed(path, open_files)
        self._texts, self._hits = TextReader(self._index, device), Hits(self._index)

    def by_text(
        self,
        text: str,
        *,
        k: int = 10,
        find: str = "images",
        by: str = "auto",
        folder: PathLike | None = None,
        exact: bool = False,
    ) -> Answer:
        """Search by words. Its arguments and result are those of `search`.

        Example:
            >>> searcher.by_text("harbour", find="articles")["ignored"]
        """
        scope = self._scope(k, find, folder, exact)
        with self._lock:
            query = self._texts.read(text, find, by)
        if query.terms is None:
            assert query.vector is not None and query.layer
            (answer,) = self._by_vectors(query.vector[None], scope, query.layer)
        else:
            results = self._hits.first(k, partial(self._best_matches, query, scope), fusion.DEPTH, find, query.layer)
            searched = None if query.vector is None else query.layer
            answer = self._answer("fused" if query.layer else "bm25", results, scope, searched)
        answer |= {} if query.topics is None else {"topics": query.topics.tolist()}
        return answer | {"ignored": query.ignored} | ({"suggestion": query.suggestion} if query.suggestion else {})

    def by_image(
        self,
        image: PathLike | bytes,
        *,
        k: int = 10,
        find: str = "images",
        layer: str | None = None,
        folder: PathLike | None = None,
        exact: bool = False,
    ) -> Answer:
        """Search by a picture's file or bytes. The other arguments and the result are those of `search`.

        Example:
            >>> searcher.by_image("photo.jpg", layer="fc7")["results"]
        """
        return self.by_images([image], k=k, find=find, layer=layer, folder=folder, exact=exact)[0]

    def by_images(
        self,
        images: Iterable[PathLike | bytes],
        *,
        k: int = 10,
        find: str = "images",
        layer: str | None = None,
        folder: PathLike | None = None,
        exact: bool = False,
    ) -> list[Answer]:
        """As `by_image` for each, but embedded and searched together. One that cannot be read raises.

        Example:
            >>> [answer["results"][0]["name"] for answer in searcher.by_images(["a.jpg", "b.jpg"])]
        """
        scope, layer = self._scope(k, find, folder, exact), self._layer(find, layer or self._for_pictures(find))
        given = [images] if isinstance(images, str | bytes | os.PathLike) else images
        if not (pictures := [image if isinstance(image, bytes) else as_paths([image])[0] for image in given]):
            return []
        return self._by_vectors(self._embed(pictures, layer), scope, layer, reverse=find == "articles")

    def by_row(
        self,
        row: int,
        *,
        of: str = "images",
        k: int = 10,
        find: str = "images",
        layer: str | None = None,
        folder: PathLike | None = None,
        exact: bool = False,
    ) -> Answer:
        """Find more like one of the index's own, which is left out with its copies. Otherwise as `search`.

        Args:
            row: The `row` of an earlier result.
            of: Whether that is one of the `images` or of the `articles`.
        Example:
            >>> searcher.by_row(17, find="articles")["results"]
        """
        scope = self._scope(k, find, folder, exact)
        layer = self._layer(find, self._layer(of, layer) if of == "articles" else layer or self._for_pictures(find))
        vectors = self._index.vectors[of, self._layer(of, layer)]
        self._index.rows([row], of)  # raises if there is no such row
        reverse = (of, find) == ("images", "articles")
        return self._by_vectors(vectors[row][None], scope, layer, reverse, without=row if of == find else None)[0]

    def nearest(
        self,
        vectors: ArrayLike,
        *,
        k: int = 10,
        find: str = "images",
        layer: str | None = None,
        folder: PathLike | None = None,
        exact: bool = False,
        reverse: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search by many vectors at once. It reads no names, and leaves out no copies. Otherwise as `search`.

        Args:
            vectors: `[queries, d]`, in the space of `layer`.
            reverse: In `prob`, rank by KL(row ‖ query), as for pictures that look for articles.
        Returns:
            The distances, and the rows of the index's table. Each is `[queries, k]`, nearest first.
        Example:
            >>> distances, rows = searcher.nearest(model.embed_texts(texts, layer="joint"), layer="joint")
        """
        scope, layer = self._scope(k, find, folder, exact), self._layer(find, layer)
        queries, width = np.asarray(vectors, np.float32), self._index.vectors[find, layer].dimensions
        if queries.shape[1:] != (width,):
            raise InputError(f"Vectors of the layer {layer} must be [queries, {width}], not {list(queries.shape)}.")
        return self._nearest(queries, k, scope, layer, reverse)

    def _embed(self, pictures: list[Path | bytes], layer: str) -> np.ndarray:
        with self._encoder_lock:
            return self._encoder.embed_pictures(pictures, layer)

    def _by_vectors(
        self, queries: np.ndarray, scope: _Scope, layer: str, reverse: bool = False, without: int | None = None
    ) -> list[Answer]:
        """`reverse` is for images that look for texts, as a distance always runs from the text to the image."""
        depth = 2 * (scope.k + 1)
        together = self._nearest(queries, depth, scope, layer, reverse)

        def ranking(number: int, asked: int) -> tuple[list[float], list[int]]:
            if asked == depth:
                return together[0][number].tolist(), together[1][number].tolist()
            (distances,), (rows,) = self._nearest(queries[number, None], asked, scope, layer, reverse)
            return distances.tolist(), rows.tolist()

        def answer(number: int) -> Answer:
            results = self._hits.first(scope.k, partial(ranking, number), depth, scope.find, layer, without)
            topics = {"topics": queries[number].tolist()} if layer == "prob" else {}
            return self._answer(self._neighbours[scope.find, layer].metric, results, scope, layer) | topics

        return list(map(answer, range(len(queries))))

    def _best_matches(self, query: TextQuery, scope: _Scope, depth: int) -> tuple[list[float], list[int]]:
        """A `Ranking` by the keywords, fused with the model's if it takes part."""
        keywords, vector, layer, nearest = self._index.keywords, query.vector, query.layer, np.empty(0, np.int64)
        assert keywords and query.terms is not None
        with ThreadPoolExecutor(1) as beside:
            best = beside.submit(keywords.best, query.terms, depth, scope.find, scope.among)
            if vector is not None and layer:
                (nearest,) = self._nearest(vector[None], depth, scope, layer)[1]
        rows, bm25 = keywords.scores(best.result(), scope.find, nearest, scope.among)
        if not layer:
            distances = fusion.as_distances(bm25)
        else:
            deviations = 0 if vector is None else self._neighbours[scope.find, layer].deviations(vector, rows)
            distances = fusion.fused(bm25, fusion.weight_of_words(self._index.model, layer), deviations)
        order = np.lexsort([rows, distances])[:depth]
        return distances[order].tolist(), rows[order].tolist()

    def _nearest(
        self, queries: np.ndarray, k: int, scope: _Scope, layer: str, reverse: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            return self._neighbours[scope.find, layer].search(queries, k, reverse, scope.among, scope.exact)

    def _answer(self, measure: str, results: list[dict[str, Any]], scope: _Scope, searched: str | None) -> Answer:
        """`searched` is the layer whose vectors took part."""
        approximate = searched and self._neighbours[scope.find, searched].is_approximate(scope.among, scope.exact)
        return {"measure": measure, "approximate": bool(approximate), "results": results} | self._index.model.provenance

    def _scope(self, k: int, find: str, folder: PathLike | None, exact: bool) -> _Scope:
        self._require(find)
        if k < 1:
            raise InputError(f"-k must be 1 or more, not {k}.")
        return _Scope(k, find, None if folder is None else self.folders.rows(folder, find), exact)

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

    def _for_pictures(self, find: str) -> str | None:
        """By an unsure model's topics, most pictures would find the same articles: those nearest to the mean."""
        has_joint = find == "articles" and JOINT in self._index.layers_of(find)
        return JOINT if has_joint and confidence(self._index.model.summary) < _SURE else None

    @cached_property
    def _encoder(self) -> Encoder:
        from ttn_fast.utils.devices import precision_of_query

        precision = precision_of_query(self._index.artefact.settings["precision"], self._device)
        # A GPU decoder takes longer to start than one picture takes on the CPU.
        return new_encoder(self._index.model, self._device, precision, loader="cpu")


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
    folder: PathLike | None = None,
    exact: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Find the images or articles nearest to a text or to a picture. For many queries, open a `Searcher`.

    Args:
        index, device: As for `Searcher`.
        text, image: The query: words, or a picture's file. Give one of them.
        k: The number of results. A picture that the index holds several times is one result.
        find: `images` or `articles`.
        layer: Which of the index's layers a picture is compared in. By default, its first; but an unsure
            model finds articles by `joint`.
        by: What a text is matched by: the `words` of captions, titles and articles; the model's `joint` layer; or its
            `topics`, as in the paper. `auto` fuses the words with the model's best layer, as far as the index has them.
        folder: Search only the pictures in this folder, tar or video, or the articles that have one of them.
        exact: Pass over the approximate index, if there is one.
    Returns:
        `results`, nearest first, each with its `distance`, `row`, `name`, texts and credits; `measure`, the metric;
        whether the search was `approximate`; the query's `topics`, if it has any; and for a text, the unknown words
        that were `ignored`, and a `suggestion` if one looks misspelt.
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
        return searcher.by_image(image, k=k, find=find, layer=layer, folder=folder, exact=exact)
    answer = searcher.by_text(text or "", k=k, find=find, by=by, folder=folder, exact=exact)
    warn_of_ignored(answer["ignored"])
    if "suggestion" in answer:
        logger.warning(f"Did you mean {answer['suggestion'][:200]!r}?")
    return answer

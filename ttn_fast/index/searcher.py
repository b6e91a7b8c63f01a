"""Many queries of one INDEX. A text query on the CPU imports neither torch nor gensim."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.index.backends import Nearest
from ttn_fast.index.copies import Copies
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.model import new_encoder
from ttn_fast.text.text_model import measure, require_text
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger

if TYPE_CHECKING:
    import torch

    from ttn_fast.index.encoder import Encoder

Answer = dict[str, Any]

_COLUMNS = ("name", "row", "path", "time", "title", "url", "image_url", "license", "artist", "distance")


class Searcher:
    """Threads may share it. It goes on answering from the index that it opened while `ttn embed` replaces that.

    An answer holds the `measure`, the `results` and, unless a layer other than `prob` was searched, the query's
    `topics` as a list of weights. A result has its `distance`, its `row` number and the columns that are not empty.
    A picture that the index holds several times is one result, with its nearest row.
    A `device` that names a GPU searches by KL there. Without `keep`, nothing stays prepared for the next query.
    """

    def __init__(self, index: PathLike | OpenIndex, *, device: str = "auto", keep: bool = True) -> None:
        self._index = index if isinstance(index, OpenIndex) else OpenIndex(index)
        self._device, self._lock, gpu = device, threading.Lock(), _named_gpu(device)
        self._copies = Copies(self._index)
        self._nearest = {
            (name, layer): Nearest(vectors, self._measure(layer), gpu, keep)
            for (name, layer), vectors in self._index.vectors.items()
        }

    def by_text(self, text: str, *, k: int = 10, find: str = "images") -> Answer:
        """The answer also lists the words that were `ignored` as unknown."""
        with self._lock:
            text_model = self._index.text_model
            query, ignored = text_model.embed_queries([text])[0], text_model.ignored(text)
        return self._answer(query, k, find, self._layer(find, "prob")) | {"ignored": ignored}

    def by_image(
        self, image: PathLike | bytes, *, k: int = 10, find: str = "images", layer: str | None = None
    ) -> Answer:
        """By a file or its bytes. Images are compared in `layer`: by default the index's first."""
        from ttn_fast.index.entries import Entry
        from ttn_fast.index.model import refuse_unusable
        from ttn_fast.sources.pictures import Unusable, pack_picture

        layer = self._layer(find, layer)
        source, name = (image, "The picture") if isinstance(image, bytes) else (Path(image), str(image))
        try:
            jpeg = pack_picture(source)
        except Unusable as why:
            refuse_unusable(Entry({"name": name}, bytes), why)
        with self._lock:
            ((_, vectors),) = self._encoder.encode([Entry({}, partial(bytes, jpeg))], layer, refuse_unusable)
        return self._answer(vectors[0], k, find, layer, reverse=find == "articles")

    def by_row(
        self, row: int, *, of: str = "images", k: int = 10, find: str = "images", layer: str | None = None
    ) -> Answer:
        """More like one of the index's own images or articles, which is itself left out, with its copies."""
        layer = self._layer(find, self._layer(of, layer) if of == "articles" else layer)
        vectors = self._index.vectors[of, self._layer(of, layer)]
        self._index.rows([row], of)  # refuses one that it lacks
        reverse = (of, find) == ("images", "articles")
        return self._answer(vectors[row], k, find, layer, reverse, without=row if of == find else None)

    def _answer(
        self, query: np.ndarray, k: int, find: str, layer: str, reverse: bool = False, without: int | None = None
    ) -> Answer:
        """Between a text and an image it is always KL(text ‖ image), whichever is the query."""
        if k < 1:
            raise InputError(f"-k must be 1 or more, not {k}.")
        itself = [] if without is None else self._index.rows([without], find)
        others = (hit for hit in self._hits(query, k + len(itself), find, layer, reverse) if hit["row"] != without)
        hits: Iterator[dict[str, Any]] = itertools.chain(itself, others)
        if find == "images":
            hits = self._copies.first_of_each(hits, layer)
        results = list(map(_result, itertools.islice(hits, len(itself), len(itself) + min(k, self._index.count(find)))))
        topics = {"topics": query.tolist()} if layer == "prob" else {}
        return {"measure": self._measure(layer), "results": results} | topics | self._index.model.provenance

    def _hits(self, query: np.ndarray, k: int, find: str, layer: str, reverse: bool) -> Iterator[dict[str, Any]]:
        """Every row with its `distance`, nearest first. It searches further only once copies have used up twice `k`."""
        given, asked = set[int](), 2 * k
        while True:
            with self._lock:  # one search takes every core
                distances, rows = self._nearest[find, layer].search(query, asked, reverse)
            fresh = {row: distance for row, distance in zip(rows, distances, strict=True) if row not in given}
            given.update(fresh)
            numbers = iter(fresh)
            while some := list(itertools.islice(numbers, max(k, asked // 8))):
                yield from (row | {"distance": fresh[row["row"]]} for row in self._index.rows(some, find))
            if len(rows) < asked:
                return
            asked *= 8

    def _layer(self, find: str, layer: str | None) -> str:
        if find not in ("images", "articles"):
            raise InputError(f"--find must be images or articles, not {find!r}.")
        if not self._index.count(find):
            require_text(self._index.model)
            raise InputError(
                f"{self._index.path} holds no articles. Embed a corpus, as `ttn ingest` writes it, to find articles."
            )
        held = self._index.layers if find == "images" else ["prob"]
        if layer and layer not in held:
            need = ", which texts and articles need" if layer == "prob" else ""
            way_out = f"Embed with --layer {layer}." if find == "images" else "Leave out --layer."
            raise InputError(f"{self._index.path} holds its {find} as {', '.join(held)}, not {layer}{need}. {way_out}")
        return layer or held[0]

    def _measure(self, layer: str) -> str:
        return self._topic_measure if layer == "prob" else "cosine"

    @cached_property
    def _topic_measure(self) -> str:
        return measure(self._index.model)

    @cached_property
    def _encoder(self) -> Encoder:
        # A GPU decoder takes longer to start than one picture takes on the CPU.
        return new_encoder(self._index.model, self._device, self._index.artefact.settings["precision"], loader="cpu")


def _result(hit: dict[str, Any]) -> dict[str, Any]:
    """Without the columns that only updating the index needs."""
    return {column: hit[column] for column in _COLUMNS if column in hit}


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
    device: str = "auto",
) -> dict[str, Any]:
    """The `k` images or articles nearest to a text or to an image. For many queries, open a `Searcher`."""
    if (text is None) == (image is None):
        raise InputError("Give exactly one of --text and --image.")
    if text is not None and layer not in (None, "prob"):
        raise InputError(f"A text can only search the layer prob, not {layer}. Leave out --layer.")
    searcher = Searcher(index, device=device, keep=False)
    if image is not None:
        return searcher.by_image(image, k=k, find=find, layer=layer)
    answer = searcher.by_text(text or "", k=k, find=find)
    if answer["ignored"]:
        logger.warning(f"Ignored, as the model does not know them: {', '.join(answer['ignored'][:20])}.")
    return answer

"""`ttn search`, and the `Searcher` that answers many queries of one INDEX.

A text query on the CPU imports neither torch nor gensim.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.index.backends import Backend, backend
from ttn_fast.index.copies import Copies
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.model import new_encoder, refuse_unusable
from ttn_fast.kernels.kl_screen import nearest_first
from ttn_fast.models import losses
from ttn_fast.text.text_model import require_text, warn_of_ignored
from ttn_fast.utils.files import PathLike

if TYPE_CHECKING:
    import torch

    from ttn_fast.index.encoder import Encoder

Answer = dict[str, Any]

_COLUMNS = ("name", "row", "path", "time", "title", "url", "image_url", "license", "artist", "distance")


class Searcher:
    """An INDEX, opened once for many queries. Threads may share it, and it outlives a `ttn embed` that replaces it.

    Args:
        index: The folder that `ttn embed` wrote.
        device: Where query pictures are embedded. If it names a GPU, KL search runs there too.
        keep: Keep each shard prepared for the next query, which takes about a byte of memory for each value.
    Example:
        >>> ttn_fast.Searcher("out/index").by_text("a boat in the harbour")["results"][0]["name"]
    """

    def __init__(self, index: PathLike | OpenIndex, *, device: str = "auto", keep: bool = True) -> None:
        self._index = index if isinstance(index, OpenIndex) else OpenIndex(index)
        self._device, self._gpu, self._keep = device, _named_gpu(device), keep
        self._lock, self._copies = threading.Lock(), Copies(self._index)
        model, layers = self._index.model, {layer for _, layer in self._index.vectors}
        self._metrics = {layer: losses.metric(model) if layer == "prob" else "cosine" for layer in layers}
        self._prepared: dict[tuple[str, str, int], Backend] = {}

    def by_text(self, text: str, *, k: int = 10, find: str = "images") -> Answer:
        """Search by words. Its arguments and result are those of `search`.

        Example:
            >>> searcher.by_text("harbour", find="articles")["ignored"]
        """
        with self._lock:
            text_model = self._index.text_model
            query, ignored = text_model.embed_queries([text])[0], text_model.ignored(text)
        return self._answer(query, k, find, self._layer(find, "prob")) | {"ignored": ignored}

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
        return self._answer(vectors[0], k, find, layer, reverse=find == "articles")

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
        return self._answer(vectors[row], k, find, layer, reverse, without=row if of == find else None)

    def _answer(
        self, query: np.ndarray, k: int, find: str, layer: str, reverse: bool = False, without: int | None = None
    ) -> Answer:
        """`reverse` is for an image that looks for texts, as a distance always runs from the text to the image."""
        if k < 1:
            raise InputError(f"-k must be 1 or more, not {k}.")
        itself = [] if without is None else self._index.rows([without], find)
        others = (hit for hit in self._hits(query, k + len(itself), find, layer, reverse) if hit["row"] != without)
        hits: Iterator[dict[str, Any]] = itertools.chain(itself, others)
        if find == "images":
            hits = self._copies.first_of_each(hits, layer)
        nearest = itertools.islice(hits, len(itself), len(itself) + min(k, self._index.count(find)))
        results = [{column: hit[column] for column in _COLUMNS if column in hit} for hit in nearest]
        topics = {"topics": query.tolist()} if layer == "prob" else {}
        return {"measure": self._metrics[layer], "results": results} | topics | self._index.model.provenance

    def _hits(self, query: np.ndarray, k: int, find: str, layer: str, reverse: bool) -> Iterator[dict[str, Any]]:
        """Every row with its `distance`, nearest first. It asks for 2k rows, and for more if the caller reads on."""
        given, asked = set[int](), 2 * k
        while True:
            with self._lock:  # one search takes every core
                distances, rows = self._nearest(query, asked, find, layer, reverse)
            fresh = {row: distance for row, distance in zip(rows, distances, strict=True) if row not in given}
            given.update(fresh)
            numbers = iter(fresh)
            while some := list(itertools.islice(numbers, max(k, asked // 8))):
                yield from (row | {"distance": fresh[row["row"]]} for row in self._index.rows(some, find))
            if len(rows) < asked:
                return
            asked *= 8

    def _nearest(self, query: np.ndarray, k: int, find: str, layer: str, reverse: bool) -> tuple[list, list]:
        """The distances and numbers of the `k` nearest rows, over all the shards."""
        vectors, pieces = self._index.vectors[find, layer], []
        for start, rows in zip(vectors.starts, vectors.shards, strict=False):
            shard = self._prepared.get((find, layer, start)) or backend(self._metrics[layer])(rows, self._gpu)
            if self._keep:
                self._prepared[find, layer, start] = shard
            distances, numbers = shard.search(query, k, reverse)
            pieces.append((distances, numbers + start))
        distances, numbers = nearest_first(pieces, k)
        return np.maximum(distances[0], 0).tolist(), numbers[0].tolist()  # rounding can take a zero below 0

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
    device: str = "auto",
) -> dict[str, Any]:
    """Find the images or articles nearest to a text or to a picture. For many queries, open a `Searcher`.

    Args:
        index, device: As for `Searcher`.
        text, image: The query: words, or a picture's file. Give one of them.
        k: The number of results. A picture that the index holds several times is one result.
        find: `images` or `articles`.
        layer: Which of the index's layers a picture is compared in. By default, its first.
    Returns:
        `results`, nearest first, each with its `distance`, `row`, `name` and credits; `measure`, the metric; `topics`,
        the query's vector if `prob` was searched; and for a text, the unknown words that were `ignored`.
    Example:
        >>> ttn_fast.search("out/index", text="a boat in the harbour", k=5)["results"]
    """
    if (text is None) == (image is None):
        raise InputError("Give exactly one of --text and --image.")
    if text is not None and layer not in (None, "prob"):
        raise InputError(f"A text can only search the layer prob, not {layer}. Leave out --layer.")
    searcher = Searcher(index, device=device, keep=False)
    if image is not None:
        return searcher.by_image(image, k=k, find=find, layer=layer)
    answer = searcher.by_text(text or "", k=k, find=find)
    warn_of_ignored(answer["ignored"])
    return answer

"""What the API says about an index. Only the columns named here leave the server."""

import io
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ttn_fast.apps.serve.explain import Basis, Explainer
from ttn_fast.apps.serve.originals import Originals
from ttn_fast.config.settings import JOINT
from ttn_fast.errors import InputError
from ttn_fast.index.backends import backend
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.searcher import Answer, Searcher
from ttn_fast.models import published
from ttn_fast.text.text_model import has_text
from ttn_fast.utils.files import storable

SIZES = {"small": 480, "large": 2048}  # pixels along a picture's longer side

_COLUMNS = ("row", "name", "distance", "title", "caption", "excerpt", "source", "time")
_CREDITS = ("url", "image_url", "license", "artist")
_TOPICS, _LEAST_WEIGHT, _WORDS_OF_A_TOPIC, _NEAREST_WORDS, _EXAMPLES = 4, 0.03, 4, 8, 6
_FOLDERS, _PICTURES_OF_AN_ARTICLE = 500, 240


class Shown(NamedTuple):
    """Which of a search's results are sent, and how."""

    start: int = 0
    explain: bool = False


class Answers:
    """Its constructor runs the first queries, so that no visitor waits for the index to load."""

    def __init__(self, index: OpenIndex, device: str) -> None:
        self.index, self.searcher, self.originals = index, Searcher(index, device=device), Originals(index)
        self._pretrained = index.model.summary.get("pretrained")
        self._why_no_text = _why_no_text(index)
        self._text_model = index.text_model if has_text(index.model) else None
        self._has_topics = bool(self._text_model and backend(self._text_model.encoder.metric).compares_distributions)
        self._examples: list[str] = []
        if self._text_model and "prob" in index.layers:
            pictures = (index.vectors["images", "prob"][row] for row in _shuffled(index.count(), 100))
            self._examples = self._text_model.example_queries(pictures, _EXAMPLES)
        for _ in range(2):  # cosine search prepares its shards for the second query
            self.searcher.by_row(0)
            with suppress(InputError):  # an unknown word loads the lemmatiser's dictionary
                self.by_text(Shown(explain=True), f"{next(iter(self._examples), 'a picture')} qzqz")

    def about(self) -> dict[str, Any]:
        index = self.index
        path = index.path.resolve()
        shared_layers = [layer for layer in index.layers_of("articles") if layer in index.layers]
        return {
            "name": storable(path.parent.name if path.name == "index" else path.name),
            "images": index.count(),
            "articles": index.count("articles"),
            "layers": index.layers,
            "article_layers": shared_layers if index.count("articles") else [],
            "by": {find: self._ways(find) for find in ("images", "articles")},
            "pretrained": self._pretrained,
            "why_no_text": self._why_no_text,
            "examples": self._examples,
        }

    @cached_property
    def folders(self) -> list[dict[str, Any]]:
        return [{"name": name, "images": size} for name, size in self.searcher.folders.largest(_FOLDERS).items()]

    def sample(self, shown: Shown, k: int, find: str = "images", folder: str | None = None) -> dict[str, Any]:
        """The same random rows each time, so that a larger `k` only adds to them."""
        if folder is None:
            rows = _shuffled(self.index.count(find), k)
        else:
            among = self.searcher.folders.rows(folder, find)
            rows = among[_shuffled(len(among), k)].tolist()
        return {"results": self._results(self.index.rows(rows, find), find, shown, Basis())}

    def by_text(self, shown: Shown, text: str, find: str = "images", by: str = "auto", **scope: Any) -> dict[str, Any]:
        answer = self.searcher.by_text(text, find=find, by=by, **scope)
        layer = {"auto": next(iter(self._text_layers(find)), None), "joint": JOINT, "topics": "prob"}.get(by)
        words = text if answer["measure"] in ("fused", "bm25") else ""
        return self._described(answer, find, shown, Basis(words, layer))

    def by_row(self, shown: Shown, row: int, of: str = "images", find: str = "images", **scope: Any) -> dict[str, Any]:
        answer = self.searcher.by_row(row, of=of, find=find, **scope)
        layer = scope.get("layer") or self.index.layers_of("articles" if "articles" in (of, find) else "images")[0]
        described = self._described(answer, find, shown, Basis(layer=layer, is_by_picture=of == "images"))
        described["query"] |= self._results(self.index.rows([row], of), of, shown._replace(start=0), Basis())[0]
        return described

    def by_upload(self, shown: Shown, picture: bytes, find: str = "images", **scope: Any) -> dict[str, Any]:
        answer = self.searcher.by_image(picture, find=find, **scope)
        layer = scope.get("layer") or self.index.layers_of(find)[0]
        return self._described(answer, find, shown, Basis(layer=layer, is_by_picture=True))

    def article(self, row: int, text: str = "") -> dict[str, Any]:
        """Its whole text and its pictures, with the words of `text` marked."""
        explainer = Explainer(self.index, self.originals, Basis(text))
        (article,) = explainer.articles([_public(*self.index.rows([row], "articles"))], with_text=True)
        images = self.index.rows(explainer.images_of(row)[:_PICTURES_OF_AN_ARTICLE])
        return article | {"pictures": explainer.pictures(list(map(_public, images)))}

    def jpeg(self, row: int, size: str) -> bytes:
        """Always encoded anew from the pixels, so it has no metadata and is never an SVG's or another file's bytes."""
        picture = self.originals.picture(self.index.rows([row])[0], SIZES[size])
        # Full colour resolution keeps a diagram's thin coloured lines and letters sharp.
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=88, subsampling="4:4:4", comment=b"")
        return jpeg.getvalue()

    def _described(self, answer: Answer, find: str, shown: Shown, basis: Basis) -> dict[str, Any]:
        """A search's answer for the page, which also shows the query's main topics or nearest words."""
        query: dict[str, Any] = {"ignored": answer.get("ignored", []), "topics": [], "words": []}
        query |= {key: answer[key] for key in answer.keys() & {"suggestion"}}
        if self._text_model and "topics" in answer:
            weights = np.array(answer["topics"], np.float32)
            if self._has_topics:
                first, *others = self._text_model.main_topics(weights, _TOPICS, _WORDS_OF_A_TOPIC)
                query["topics"] = [first, *(topic for topic in others if topic["weight"] >= _LEAST_WEIGHT)]
                basis = basis._replace(topics=weights) if basis.layer == "prob" else basis
            else:
                query["words"] = self._text_model.nearest_words(weights, _NEAREST_WORDS)
        results = self._results(answer["results"], find, shown, basis)
        how = {key: answer[key] for key in ("measure", "approximate")}
        return how | {"pretrained": self._pretrained, "query": query, "results": results}

    def _results(self, rows: list[dict[str, Any]], find: str, shown: Shown, basis: Basis) -> list[dict[str, Any]]:
        results = list(map(_public, rows[shown.start :]))
        if not shown.explain:
            return results
        explainer = Explainer(self.index, self.originals, basis)
        return explainer.pictures(results) if find == "images" else explainer.articles(results)

    def _text_layers(self, find: str) -> list[str]:
        return [layer for layer in published.text_layers(self.index.model) if layer in self.index.layers_of(find)]

    def _ways(self, find: str) -> list[str]:
        """The values of `by` that work here, `auto` aside. Of the model's, `auto` takes the first."""
        by_model = ["joint" if layer == JOINT else "topics" for layer in self._text_layers(find)]
        return ["words"] * bool(self.index.keywords) + by_model if self.index.count(find) else []


def _shuffled(total: int, count: int) -> list[int]:
    """The first `count` of one random order of the numbers below `total`."""
    random, numbers = np.random.default_rng(0), dict[int, None]()
    while len(numbers) < min(count, total):
        numbers[int(random.integers(total))] = None
    return list(numbers)


def _why_no_text(index: OpenIndex) -> str | None:
    readable = published.text_layers(index.model)
    if index.keywords or set(readable) & set(index.layers):
        return None
    if not readable:
        return f"The model {'' if published.is_published(index.model) else 'was imported, and '}has no text side."
    return f"The index holds only {', '.join(index.layers)}. For texts, embed with --layer {readable[0]}."


def _public(row: dict[str, Any]) -> dict[str, Any]:
    return {column: row[column] for column in _COLUMNS + _CREDITS if column in row}

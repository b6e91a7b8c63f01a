"""What the page shows of a hit besides its columns: its texts with the matches marked, and why it was found."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ttn_fast.apps.serve.originals import Originals
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.words.marks import Marker
from ttn_fast.sources.columns import names_a_picture

Hit = dict[str, Any]

_SHORT_CAPTION, _PASSAGE = 110, 280  # characters
_PICTURES_ON_A_CARD, _WORDS_LOOKED_UP, _WORDS_NAMED = 3, 16, 4
_SHARED_TOPIC, _WORDS_OF_A_TOPIC = 0.05, 3


class Basis(NamedTuple):
    """What a search compared."""

    words: str = ""  # the query, if keywords took part
    layer: str | None = None  # the model's, if it took part
    topics: np.ndarray | None = None  # the query's, if that layer holds topics
    is_by_picture: bool = False


class Explainer:
    """Explains the hits of one search."""

    def __init__(self, index: OpenIndex, originals: Originals, basis: Basis) -> None:
        self._index, self._originals, self._basis, self._keywords = index, originals, basis, index.keywords
        words = self._keywords.terms_by_word(basis.words) if self._keywords else {}
        self._words = {word: terms for word, terms in words.items() if terms}
        self._marker = Marker(self._words, self._keywords.language if self._keywords else "")

    def pictures(self, hits: Sequence[Hit]) -> list[Hit]:
        articles = [self._keywords.article_of_image.item(hit["row"]) if self._keywords else -1 for hit in hits]
        in_articles, explained = self._words_in_articles(articles), []
        for hit, article in zip(hits, articles, strict=True):
            caption, title = hit.get("caption", ""), _title(hit.get("title", ""))
            marked = {
                "title": self._marker.marked(title),
                "caption": self._marker.marked(caption),
                "snippet": self._marker.passage(self._marker.best_line(caption), _SHORT_CAPTION),
            }
            places = {"caption": self._marker.words_in(caption), "title": self._marker.words_in(title)}
            reason = self._reason(hit["row"], "images", places | {"article": in_articles[article]})
            explained.append(hit | {"marked": marked} | reason | ({"article": article} if article >= 0 else {}))
        return explained

    def articles(self, hits: Sequence[Hit], with_text: bool = False) -> list[Hit]:
        rows = [hit["row"] for hit in hits]
        texts, in_articles, explained = self._originals.texts(rows), self._words_in_articles(rows), []
        for hit, row in zip(hits, rows, strict=True):
            text, images = texts[row] if row in texts else hit.get("excerpt", ""), self.images_of(row)
            title = _title(hit["name"])
            marked = {"title": self._marker.marked(title), "snippet": self._marker.passage(text, _PASSAGE)}
            marked |= {"text": self._marker.marked(text)} if with_text else {}
            places = {"title": self._marker.words_in(title), "text": in_articles[row]}
            if self._words.keys() - places["title"] - places["text"]:
                captions = "\n".join(image.get("caption", "") for image in self._index.rows(images))
                places["captions"] = self._marker.words_in(captions)
            about = {"has_text": row in texts, "picture_count": len(images), "previews": images[:_PICTURES_ON_A_CARD]}
            explained.append(hit | {"marked": marked} | self._reason(row, "articles", places) | about)
        return explained

    def images_of(self, article: int) -> list[int]:
        return self._keywords.images_of(article).tolist() if self._keywords else []

    def _words_in_articles(self, articles: Sequence[int]) -> dict[int, set[str]]:
        """From the keywords' index, which is quicker than reading the texts."""
        found, among = {article: set[str]() for article in articles}, sorted(set(articles) - {-1})
        for word, terms in list(self._words.items())[:_WORDS_LOOKED_UP]:
            for article in self._keywords.articles_with(terms, among) if self._keywords else ():
                found[article].add(word)
        return found

    def _reason(self, row: int, find: str, places: dict[str, set[str]]) -> dict[str, str]:
        """Each word is named once, with the first of the places that has it."""
        left, parts = list(self._words), []
        for place, found in places.items():
            if words := [word for word in left if word in found]:
                left = [word for word in left if word not in found]
                named = ", ".join(f"“{word}”" for word in words[:_WORDS_NAMED])
                parts.append(f"{named}{' and more' * (len(words) > _WORDS_NAMED)} in the {place}")
        if parts:
            return {"reason": "; ".join(parts)}
        is_sure = len(self._words) <= _WORDS_LOOKED_UP
        if not self._basis.layer:
            return {} if is_sure else {"reason": "Has some of the words"}
        return {"reason": self._likeness(row, find) + ", though no word matches" * bool(self._basis.words and is_sure)}

    def _likeness(self, row: int, find: str) -> str:
        if (topics := self._basis.topics) is not None:
            shared = np.minimum(topics, self._index.vectors[find, "prob"][row])
            if shared.max() < _SHARED_TOPIC:
                return "Among the nearest by topics"
            words = self._index.text_model.topic_words(int(shared.argmax()), _WORDS_OF_A_TOPIC)
            return f"Shares the topic “{', '.join(words)}”"
        if self._basis.is_by_picture and find == "images":
            return "Looks alike"
        return "Close in meaning"


def _title(title: str) -> str:
    """An article without a title is named after its picture's file, which says nothing."""
    return "" if names_a_picture(title) else title

"""A text as an index understands it: its keywords, its vector, and the words that nothing knows."""

from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from ttn_fast.config.settings import JOINT
from ttn_fast.errors import InputError
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.words.keywords import Terms
from ttn_fast.index.words.spelling import suggestion
from ttn_fast.models import published
from ttn_fast.models.joint_text import JointText
from ttn_fast.text.text_model import TextModel, has_text, no_known_word, require_strings, require_text, why_unread

MOST_CHARACTERS = 1_000_000

_LAYERS = {"auto": [JOINT, "prob"], "words": [], "joint": [JOINT], "topics": ["prob"]}  # the best first
_MOST_CORRECTED = 8


class TextQuery(NamedTuple):
    terms: Terms | None  # None if keywords take no part, and empty if they match nothing
    layer: str | None  # None if the model takes no part
    vector: np.ndarray | None  # in that layer, if the model can read the text
    topics: np.ndarray | None  # to be shown
    ignored: list[str]
    suggestion: str | None


class TextReader:
    """Reads the text queries of one index. It is not thread-safe."""

    def __init__(self, index: OpenIndex, device: str) -> None:
        self._index, self._device = index, device

    def read(self, text: str, find: str, by: str) -> TextQuery:
        require_strings([text])
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"The text is over {MOST_CHARACTERS:,} characters. Shorten it.")
        if by not in _LAYERS:
            raise InputError(f"--by must be auto, words, joint or topics, not {by!r}.")
        index = self._index
        readable = [layer for layer in _LAYERS[by] if layer in published.text_layers(index.model)]
        layers = [layer for layer in readable if layer in index.layers_of(find)]
        keywords = index.keywords if by in ("auto", "words") else None
        if not layers and not keywords:
            self._refuse_search(find, by, readable)

        topics = self._vector(text, "prob") if by != "words" and has_text(index.model) else None
        layer, vector = self._first_reading(text, layers, topics)
        if keywords:
            terms, unknown = keywords.parse(text)
            corrected = suggestion(text, unknown[:_MOST_CORRECTED], keywords.spellings, keywords.language)
        else:
            terms, (unknown, corrected) = None, self._spelling_by_model(text, layer)
        unread = unknown if vector is None else self._text_side(layer).ignored(text)
        query = TextQuery(terms, layer, vector, topics, [word for word in unknown if word in unread], corrected)
        if not terms and vector is None:
            self._refuse_text(text, query)
        return query

    def _first_reading(
        self, text: str, layers: list[str], topics: np.ndarray | None
    ) -> tuple[str | None, np.ndarray | None]:
        """The first layer that can read it: FastText's topics guess at words that the joint head has never seen."""
        for layer in layers:
            if (vector := topics if layer == "prob" else self._vector(text, layer)) is not None:
                return layer, vector
        return next(iter(layers), None), None

    def _vector(self, text: str, layer: str) -> np.ndarray | None:
        side = self._text_side(layer)
        return side.embed_queries([text])[0] if side.can_embed(text) else None

    def _spelling_by_model(self, text: str, layer: str | None) -> tuple[list[str], str | None]:
        """The words outside its vocabulary, and a suggestion. A tower reads a misspelt word too, but as another."""
        if not (vocabulary := self._text_side(layer).vocabulary):
            return [], None
        unknown = list(dict.fromkeys(vocabulary.unknown(text)))
        return unknown, suggestion(text, unknown[:_MOST_CORRECTED], vocabulary.spellings, vocabulary.language)

    def _text_side(self, layer: str | None) -> JointText | TextModel:
        return self._joint if layer == JOINT else self._index.text_model

    @cached_property
    def _joint(self) -> JointText:
        return JointText(self._index.model, self._device)

    def _refuse_search(self, find: str, by: str, readable: list[str]) -> NoReturn:
        index = self._index
        if by == "words":
            raise InputError(f"{index.path} holds no captions or articles to match words in. Leave out --by.")
        if by == "joint":
            published.require_layer(index.model, JOINT)
        elif not readable:
            require_text(index.model)
        held, needed = ", ".join(index.layers_of(find)), readable[-1]
        raise InputError(
            f"{index.path} holds its {find} as {held}, and a text needs {needed}. Embed with --layer {needed}."
        )

    def _refuse_text(self, text: str, query: TextQuery) -> NoReturn:
        if not any(map(str.isalnum, text)):
            cause = "it has no letters or digits"
        elif query.terms is not None:
            cause = f"no caption or article has {', '.join(query.ignored[:20]) or 'it'}"
        else:
            cause = why_unread(query.ignored)
        way_out = self._index.text_model.advice() if has_text(self._index.model) else "Try other words."
        way_out = f"Did you mean {query.suggestion[:80]!r}?" if query.suggestion else way_out
        raise no_known_word(text, cause, way_out)

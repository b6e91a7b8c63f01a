"""A text as an index understands it: its keywords, its vectors, and the words that nothing knows."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ttn_fast.config.settings import JOINT
from ttn_fast.errors import InputError
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.words.keywords import Terms
from ttn_fast.index.words.spelling import suggestion
from ttn_fast.models import published
from ttn_fast.models.joint_text import JointText
from ttn_fast.text.text_model import has_text, require_strings, require_text

BY = ("auto", "words", "joint", "topics")
MOST_CHARACTERS = 1_000_000
_MOST_CORRECTED = 8


class TextQuery(NamedTuple):
    terms: Terms | None  # None if keywords take no part, and empty if they match nothing
    layer: str | None  # that `vector` searches
    vector: np.ndarray | None  # None if the model takes no part, or knows none of the words
    topics: np.ndarray | None  # only to be shown, unless it is the `vector`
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
        keywords, layer = self._index.keywords if by in ("auto", "words") else None, self.layer(find, by)
        topics = self._topics(text) if by != "words" and has_text(self._index.model) else None
        vector, unknown = (None, None) if layer is None else self._vector(text, layer, topics)
        if vector is None and topics is not None and by == "auto" and "prob" in self._index.layers_of(find):
            layer = "prob"  # FastText guesses at words that the joint head has never seen
            vector, unknown = self._vector(text, layer, topics)
        terms, misspelt = keywords.parse(text) if keywords else (None, unknown or self._outside_vocabulary(text, layer))
        ignored = misspelt if vector is None else [word for word in misspelt if word in (unknown or ())]
        corrected = suggestion(text, misspelt[:_MOST_CORRECTED], self._spellings(bool(keywords), layer), self._language)
        if not terms and vector is None:
            raise self._no_known_word(text, ignored, corrected, bool(keywords))
        return TextQuery(terms, layer, vector, topics, ignored, corrected)

    def layer(self, find: str, by: str) -> str | None:
        """The layer that a text is compared in, or None if only keywords search. Raises if nothing can."""
        index, held = self._index, self._index.layers_of(find)
        if by not in BY:
            raise InputError(f"--by must be {', '.join(BY[:-1])} or {BY[-1]}, not {by!r}.")
        if by == "words" and not index.keywords:
            raise InputError(
                f"{index.path} holds no captions or articles to match words in. Leave out --by, or embed a corpus "
                "into a new index."
            )
        wanted = {"auto": [JOINT, "prob"], "words": [], "joint": [JOINT], "topics": ["prob"]}[by]
        readable = [layer for layer in wanted if layer in published.text_layers(index.model)]
        if (layer := next((layer for layer in readable if layer in held), None)) or (
            index.keywords and by in ("auto", "words")
        ):
            return layer
        if not readable:
            if by != "joint":
                require_text(index.model)
            published.require_layer(index.model, JOINT)
        way_out = f"Embed with --layer {readable[-1]}." if find == "images" else "Leave out --by."
        needed = f"{' or '.join(readable)}, which texts and articles need"
        raise InputError(f"{index.path} holds its {find} as {', '.join(held)}, not {needed}. {way_out}")

    def _topics(self, text: str) -> np.ndarray | None:
        text_model = self._index.text_model
        return text_model.embed_queries([text])[0] if text_model.can_embed(text) else None

    def _vector(self, text: str, layer: str, topics: np.ndarray | None) -> tuple[np.ndarray | None, list[str]]:
        """With the words that the model passed over."""
        if layer == "prob":
            return topics, self._index.text_model.ignored(text)
        (vector,) = self._joint.embed([text])
        return vector if vector.any() else None, self._joint.ignored(text)

    def _outside_vocabulary(self, text: str, layer: str | None) -> list[str]:
        """A tower reads a misspelt word too, but as something else."""
        tf_idf = self._joint.tf_idf if layer == JOINT else None
        return list(dict.fromkeys(tf_idf.vocabulary.unknown(text))) if tf_idf else []

    def _spellings(self, has_keywords: bool, layer: str | None) -> Callable[[str], list[str]]:
        if has_keywords and self._index.keywords:
            return self._index.keywords.spellings
        if layer == JOINT:
            return self._joint.tf_idf.vocabulary.spellings if self._joint.tf_idf else lambda _: []
        return self._index.text_model.vocabulary.spellings

    def _no_known_word(self, text: str, ignored: list[str], corrected: str | None, has_keywords: bool) -> InputError:
        if has_keywords:
            cause = f"no caption or article has {', '.join(ignored[:20])}" if ignored else "it has no letters or digits"
        elif ignored:
            cause = f"the model does not know {', '.join(ignored[:20])}"
        else:
            cause = "the model ignores stop words, numbers and single letters"
        if corrected:
            way_out = f"Did you mean {corrected[:80]!r}?"
        elif has_text(self._index.model):
            way_out = self._index.text_model.advice()
        else:
            way_out = "Try other words."
        return InputError(f"No known word in {text[:80]!r}: {cause}. {way_out}")

    @cached_property
    def _language(self) -> str:
        index = self._index
        if index.keywords:
            return index.keywords.language
        return index.text_model.vocabulary.language if has_text(index.model) else "none"

    @cached_property
    def _joint(self) -> JointText:
        return JointText(self._index.model, self._device)

"""Queries to show someone who does not know the model's words."""

import itertools
from collections.abc import Iterable

import numpy as np

from ttn_fast.topics.text_model import TextModel

_TRIES_FOR_EACH = 5


def example_queries(text_model: TextModel, pictures: Iterable[np.ndarray], count: int) -> list[str]:
    """Two words for each of the first pictures, by their `prob`, so that each query has something to find."""
    examples, used = [], set[str]()
    for vector in itertools.islice(pictures, _TRIES_FOR_EACH * count):
        if used.isdisjoint(words := text_model.nearest_words(vector.astype(np.float32), 2)):
            examples.append(" ".join(words))
            used.update(words)
    return examples[:count]

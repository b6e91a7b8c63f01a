"""CORPUS → TARGETS: clean the words, fit a text encoder, and store each article's target for the network."""

from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from ttn_fast.config import suggestion
from ttn_fast.config.settings import TopicSettings
from ttn_fast.errors import InputError
from ttn_fast.text.encoders import Doc2VecEncoder, FastTextEncoder, LdaEncoder, WordVectorEncoder
from ttn_fast.text.tokens import Spill, TextBatch


class TextEncoder(Protocol):
    """Turns texts into vectors. It is a dataclass of arrays and JSON values, which `TextModel` saves and loads.

    If its dimensions are topics, it also has `topic_words`, P(word | topic) as `[topics, words]`, for the report.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    metric: ClassVar[str]  # what its vectors are compared by: a key of `index.backends.BACKENDS`

    @classmethod
    def fit(cls, words: list[str], articles: Spill, settings: TopicSettings, seed: int, scratch: Path | None) -> Self:
        """Learn from the articles, which are numbers into `words`. Temporary files go into `scratch`."""

    @property
    def dimensions(self) -> int: ...

    def embed(self, texts: TextBatch) -> np.ndarray:
        """float32 `[texts, dimensions]`, in the space of the network's `prob`."""

    def targets(self, vectors: np.ndarray) -> np.ndarray:
        """What the network is trained to predict for the texts with these vectors, in [0, 1]."""

    def nearest_words(self, vector: np.ndarray, count: int) -> np.ndarray:
        """The numbers of the words that best describe a vector, the best first."""

    def can_embed(self, form: str) -> bool:
        """Whether a query's word counts although the vocabulary lacks it."""


TEXT_ENCODERS: dict[str, type[TextEncoder]] = {
    "lda": LdaEncoder,
    "word2vec": WordVectorEncoder,
    "doc2vec": Doc2VecEncoder,
    "fasttext": FastTextEncoder,
    "glove": WordVectorEncoder,
}


def text_encoder(method: str) -> type[TextEncoder]:
    if method not in TEXT_ENCODERS:
        known = ", ".join(TEXT_ENCODERS)
        raise InputError(f"topics.method must be one of {known}, not {method!r}.{suggestion(method, TEXT_ENCODERS)}")
    return TEXT_ENCODERS[method]

"""The text side of a model, as plain arrays, lines and JSON. It needs neither gensim nor torch."""

import dataclasses
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.tokens import Tokens
from ttn_fast.text.topic_space import TopicSpace
from ttn_fast.text.vector_space import DocumentSpace, SubwordSpace, VectorSpace, WordSpace
from ttn_fast.text.vocabulary import Vocabulary

_DESCRIPTION, _WORDS, _FORMS = "text_model.json", "words.txt", "forms.tsv"
_SPACES: dict[str, Any] = {
    "lda": TopicSpace,
    "word2vec": WordSpace,
    "glove": WordSpace,
    "fasttext": SubwordSpace,
    "doc2vec": DocumentSpace,
}


def copy_text_model(targets: Artefact, folder: Path) -> None:
    for name in [_DESCRIPTION, _WORDS, _FORMS, *(f"{name}.npy" for name in _description(targets)["arrays"])]:
        targets.load(name, partial(shutil.copyfile, dst=folder / name))


def has_text(model: Artefact) -> bool:
    """False for an imported MODEL."""
    return _DESCRIPTION in model.files


def require_text(model: Artefact) -> None:
    if not has_text(model):
        raise InputError(
            f"{model.path} has no text side: it was imported from a .caffemodel, which holds no words or topic model. "
            "It embeds images and searches them by --image. For texts and articles, train a model with `ttn run`."
        )


def measure(model: Artefact) -> str:
    """What texts and images are compared by: kl or cosine."""
    return _SPACES[_description(model)["method"]].measure if has_text(model) else "kl"


@dataclasses.dataclass(frozen=True)
class TextModel:
    method: str
    vocabulary: Vocabulary
    space: TopicSpace | VectorSpace

    @classmethod
    def of(cls, model: Artefact) -> Self:
        """From a MODEL or from TARGETS."""
        stored = _description(model)
        words, forms = (model.load(name, Path.read_bytes).decode().splitlines() for name in (_WORDS, _FORMS))
        # Mapped, as a query reads few rows; and writable, or Numba would compile everything a second time.
        mapped = partial(np.load, mmap_mode="c")
        arrays = {name: np.asarray(model.load(f"{name}.npy", mapped)) for name in stored["arrays"]}
        vocabulary = Vocabulary(stored["language"], frozenset(stored["stop_words"]), words, forms)
        return cls(stored["method"], vocabulary, _SPACES[stored["method"]](**arrays, **stored["numbers"]))

    def save(self, folder: Path) -> None:
        values = {field.name: getattr(self.space, field.name) for field in dataclasses.fields(self.space)}
        arrays = [name for name, value in values.items() if isinstance(value, np.ndarray)]
        for name in arrays:
            np.save(folder / f"{name}.npy", values.pop(name))
        for name, lines in ((_WORDS, self.vocabulary.words), (_FORMS, self.vocabulary.forms)):
            (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")
        stored = {"method": self.method, "arrays": arrays, "numbers": values, "language": self.vocabulary.language}
        (folder / _DESCRIPTION).write_text(json.dumps(stored | {"stop_words": sorted(self.vocabulary.stop_words)}))

    def embed_articles(self, texts: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of vectors, and which of their texts have a known word."""
        from ttn_fast.text.tokeniser import Tokeniser

        for tokens in Tokeniser(self.vocabulary.number).batches(texts):
            yield self.space.embed(tokens), tokens.lengths > 0

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        """A text with no known word is refused."""
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"A text must be a string, not {type(text).__name__}: {text!r:.80}.")
        tokens = self.vocabulary.tokens(texts)
        self._require_words(texts, tokens)
        if isinstance(self.space, SubwordSpace):
            return self.space.embed_guessing(tokens, list(map(self.vocabulary.unknown, texts)))
        return self.space.embed(tokens)

    def ignored(self, query: str) -> list[str]:
        """Its forms that count for nothing, stop words aside."""
        return [form for form in dict.fromkeys(self.vocabulary.unknown(query)) if not self._can_guess(form)]

    def nearest_words(self, vector: np.ndarray, count: int = 10) -> list[str]:
        return [self.vocabulary.words[word] for word in self.space.nearest_words(vector, count)]

    def topic_words(self, topic: int, count: int = 10) -> list[str]:
        return self.nearest_words(np.eye(1, self.space.dimensions, topic, np.float32)[0], count)

    def _can_guess(self, form: str) -> bool:
        return isinstance(self.space, SubwordSpace) and self.space.guess(form) is not None

    def _require_words(self, texts: Sequence[str], tokens: Tokens) -> None:
        for text, known in zip(texts, tokens.lengths, strict=True):
            if known or any(map(self._can_guess, self.vocabulary.unknown(text))):
                continue
            unknown = ", ".join(self.ignored(text)[:20])
            cause = f"does not know {unknown}" if unknown else "ignores stop words, numbers and single letters"
            examples = dict.fromkeys(self.topic_words(topic, 1)[0] for topic in range(min(8, self.space.dimensions)))
            raise InputError(
                f"No known word in {text[:80]!r}: the model {cause}. "
                f"Use words from its articles, such as {', '.join(examples)}."
            )


def _description(model: Artefact) -> dict[str, Any]:
    require_text(model)
    return json.loads(model.load(_DESCRIPTION, Path.read_bytes))


_TRIES_FOR_EACH = 5


def example_queries(text_model: TextModel, pictures: Iterable[np.ndarray], count: int) -> list[str]:
    """Two words for each of the first pictures, by their `prob`, so that each query has something to find."""
    examples, used = [], set[str]()
    for vector in itertools.islice(pictures, _TRIES_FOR_EACH * count):
        if used.isdisjoint(words := text_model.nearest_words(vector.astype(np.float32), 2)):
            examples.append(" ".join(words))
            used.update(words)
    return examples[:count]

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
from ttn_fast.text import TextEncoder, text_encoder
from ttn_fast.text.tokens import TextBatch
from ttn_fast.text.words import Vocabulary
from ttn_fast.utils.files import write_json
from ttn_fast.utils.log import logger

_DESCRIPTION, _WORDS, _FORMS = "text_model.json", "words.txt", "forms.tsv"
_GIVEN = "given.json"  # in the place of those, where the user gave the targets
_TRIES_PER_EXAMPLE = 5


def copy_text_model(targets: Artefact, folder: Path) -> None:
    names = [_GIVEN]
    if not is_given(targets):
        names = [_DESCRIPTION, _WORDS, _FORMS, *(f"{name}.npy" for name in _description(targets)["arrays"])]
    for name in names:
        targets.load(name, partial(shutil.copyfile, dst=folder / name))


def save_given(metric: str, language: str, folder: Path) -> None:
    """All that is known of the text side of given targets."""
    write_json(folder / _GIVEN, {"metric": metric, "language": language})


def has_text(model: Artefact) -> bool:
    """Whether it embeds a text in `prob`: false for an imported or a published model, and for given targets."""
    return _DESCRIPTION in model.files


def is_given(model: Artefact) -> bool:
    """Whether these TARGETS, or this MODEL's, are the user's own vectors."""
    return _GIVEN in model.files


def why_no_text(model: Artefact) -> str:
    """A sentence for a page, about a model without `has_text`."""
    if is_given(model):
        return "The model learned vectors that were given to it, so it has no topics, and no text encoder for them."
    return f"The model {'' if 'published' in model.summary else 'was imported, and '}has no text side."


def require_text(model: Artefact) -> None:
    if "published" in model.summary:
        lacks = "topics" if model.settings["model.joint"] else "text side, so it cannot compare a picture with a text"
        name = model.summary["pretrained"]
        raise InputError(
            f"{name} has no {lacks}. To learn your articles, add --set model.backbone={name} to `ttn run`."
        )
    if is_given(model):
        way_out = "use the layer joint" if model.settings.get("model.joint") else "`ttn train` with model.joint=128"
        raise InputError(
            f"{model.path} learned the vectors given to `ttn targets`, so it has no topics or words for prob, and "
            "cannot embed a text there. Search prob by --image, or by your own encoder's vector with "
            f"`Searcher.nearest`. For texts, {way_out}."
        )
    if not has_text(model):
        raise InputError(
            f"{model.path} has no text side: it was imported from a .caffemodel, which holds no words or topic model. "
            "It embeds images and searches them by --image. For texts and articles, train a model with `ttn run`."
        )


def language(model: Artefact) -> str:
    return (_given if is_given(model) else _description)(model)["language"]


def metric(model: Artefact) -> str:
    """What the targets of a MODEL, or TARGETS, are compared by. An imported model is one of the paper's: KL."""
    if is_given(model):
        return _given(model)["metric"]
    return text_encoder(_description(model)["method"]).metric if has_text(model) else "kl"


@dataclasses.dataclass(frozen=True)
class TextModel:
    """A fitted text encoder, with the vocabulary that turns texts into its input."""

    method: str
    vocabulary: Vocabulary
    encoder: TextEncoder
    _topic_words: dict[tuple[int, int], list[str]] = dataclasses.field(default_factory=dict, init=False)  # a cache

    @classmethod
    def of(cls, model: Artefact) -> Self:
        """From a MODEL or from TARGETS."""
        stored = _description(model)
        words, forms = (model.load(name, Path.read_bytes).decode().splitlines() for name in (_WORDS, _FORMS))
        # Mapped, as a query reads few rows; and writable, or Numba would compile everything a second time.
        mapped = partial(np.load, mmap_mode="c")
        arrays = {name: np.asarray(model.load(f"{name}.npy", mapped)) for name in stored["arrays"]}
        stop_words, drops_urls = frozenset(stored["stop_words"]), stored.get("drops_urls", False)
        vocabulary = Vocabulary(stored["language"], stop_words, words, forms, drops_urls)
        return cls(stored["method"], vocabulary, text_encoder(stored["method"])(**arrays, **stored["numbers"]))

    def save(self, folder: Path) -> None:
        values = {field.name: getattr(self.encoder, field.name) for field in dataclasses.fields(self.encoder)}
        arrays = [name for name, value in values.items() if isinstance(value, np.ndarray)]
        for name in arrays:
            np.save(folder / f"{name}.npy", values.pop(name))
        for name, lines in ((_WORDS, self.vocabulary.words), (_FORMS, self.vocabulary.forms)):
            (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")
        stored = {"method": self.method, "arrays": arrays, "numbers": values, "language": self.vocabulary.language}
        cleaning = {"stop_words": sorted(self.vocabulary.stop_words), "drops_urls": self.vocabulary.drops_urls}
        (folder / _DESCRIPTION).write_text(json.dumps(stored | cleaning))

    def embed_articles(self, texts: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of vectors, and which of their texts have a known word."""
        from ttn_fast.text.tokeniser import text_batches

        for batch in text_batches(self.vocabulary, texts):
            yield self.encoder.embed(batch), batch.tokens.lengths > 0

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        """Unlike an article, a query with no known word is refused."""
        require_strings(texts)
        for text in itertools.filterfalse(self.can_embed, texts):
            raise no_known_word(text, why_unread(self.ignored(text)), self.advice())
        return self.encoder.embed(
            TextBatch(self.vocabulary.tokens(texts), texts, list(map(self.vocabulary.unknown, texts)))
        )

    def can_embed(self, query: str) -> bool:
        has_known = len(self.vocabulary.tokens([query]).words) > 0
        return has_known or any(map(self.encoder.can_embed, self.vocabulary.unknown(query)))

    def ignored(self, query: str) -> list[str]:
        """The query's words that the model does not know, stop words aside."""
        return [form for form in dict.fromkeys(self.vocabulary.unknown(query)) if not self.encoder.can_embed(form)]

    def nearest_words(self, vector: np.ndarray, count: int = 10) -> list[str]:
        return [self.vocabulary.words[word] for word in self.encoder.nearest_words(vector, count)]

    def topic_words(self, topic: int, count: int = 10) -> list[str]:
        if (topic, count) not in self._topic_words:
            axis = np.eye(1, self.encoder.dimensions, topic, np.float32)[0]
            self._topic_words[topic, count] = self.nearest_words(axis, count)
        return self._topic_words[topic, count]

    def main_topics(self, vector: np.ndarray, count: int, words: int) -> list[dict[str, Any]]:
        """The vector's `count` largest dimensions, each with its weight and its first `words` words."""
        order = np.argsort(-vector, kind="stable")[:count].tolist()
        return [{"topic": k, "weight": float(vector[k]), "words": self.topic_words(k, words)} for k in order]

    def example_queries(self, pictures: Iterable[np.ndarray], count: int) -> list[str]:
        """Queries that have something to find: the two words nearest to each of some pictures' `prob` vectors."""
        examples, used = [], set[str]()
        for vector in itertools.islice(pictures, _TRIES_PER_EXAMPLE * count):
            if used.isdisjoint(words := self.nearest_words(vector.astype(np.float32), 2)):
                examples.append(" ".join(words))
                used.update(words)
        return examples[:count]

    def advice(self) -> str:
        """For a query with no known word."""
        examples = dict.fromkeys(self.topic_words(topic, 1)[0] for topic in range(min(8, self.encoder.dimensions)))
        return f"Use words from its articles, such as {', '.join(examples)}."


def no_known_word(query: str, cause: str, way_out: str = "") -> InputError:
    return InputError(f"No known word in {query[:80]!r}: {cause}. {way_out}".rstrip())


def why_unread(unknown: Sequence[str]) -> str:
    """Why a model has no vector for a query with these unknown words."""
    words = ", ".join(unknown[:20])
    return f"the model does not know {words}" if words else "the model ignores stop words, numbers and single letters"


def require_strings(texts: Iterable[object]) -> None:
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"A text must be a string, not {type(text).__name__}: {text!r:.80}.")


def warn_of_ignored(words: Sequence[str]) -> None:
    if words:
        logger.warning(f"Ignored, as the model does not know them: {', '.join(words[:20])}.")


def _description(model: Artefact) -> dict[str, Any]:
    require_text(model)
    return json.loads(model.load(_DESCRIPTION, Path.read_bytes))


def _given(model: Artefact) -> dict[str, Any]:
    return json.loads(model.load(_GIVEN, Path.read_bytes))

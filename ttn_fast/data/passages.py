"""The texts that the joint head learns from: each caption of each picture, and each article."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import torch

from ttn_fast.config.settings import TopicSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.data.feature_file import FEATURES, FeatureFile, Features, text_hashes
from ttn_fast.data.sampler import passage_draws
from ttn_fast.models.joint_text import TOWER_CHARACTERS, JointText
from ttn_fast.models.text_tower import TextTower
from ttn_fast.storage.artefact import digest
from ttn_fast.text.bags import BAG, TfIdf
from ttn_fast.text.tokeniser import count_corpus
from ttn_fast.utils.devices import DTYPES
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import batched

_MOST_WORDS = 30_000
_MANY_PASSAGES, _FEWEST_USES = 1000, 3  # among that many, a rarer word would only learn its own picture by heart
_ARTICLE_SHARE = 1 / 3  # of the draws for a picture that has a caption too
_EMBEDDED_AT_ONCE = 2048  # the tower sorts these by length


class Passages:
    """Captions are numbered first, in the corpus's order, and then the articles. Their bags lie in a scratch file."""

    def __init__(self, corpus: Corpus, language: str, tower: TextTower | None = None) -> None:
        self._corpus, self.tower = corpus, tower
        captions = itertools.islice(corpus.captions(), len(corpus))
        self._starts = np.cumsum(np.fromiter(itertools.chain([0], (len(c.splitlines()) for c in captions)), np.int64))
        count = int(self._starts[-1]) + int(corpus.article_of_image[-1]) + 1
        fewest = _FEWEST_USES if count >= _MANY_PASSAGES else 1
        settings = TopicSettings(min_articles=fewest, max_share=1, max_words=_MOST_WORDS, language=language)
        with count_corpus(itertools.islice(self._texts(), count), count, settings) as (vocabulary, texts):
            self.tf_idf = TfIdf.fit(vocabulary, texts)
            with TemporaryFile() as file:
                file.writelines(self.tf_idf.bags(batch).tobytes() for batch in texts.batches())
                self._bags = _mapped(file)
        self.tower_vectors: Features | None = None

    def embed(self, folder: Path, dtype: torch.dtype) -> None:
        """Run the tower on the passages that its cache in `folder` lacks."""
        tower = self.tower
        assert tower

        def openings() -> Iterator[str]:
            return (text[:TOWER_CHARACTERS] for text in itertools.islice(self._texts(), len(self._bags)))

        def compute(passages: np.ndarray) -> Iterator[np.ndarray]:
            (is_lacking := np.zeros(len(self._bags), bool))[passages] = True
            with Progress("texts", len(passages)) as progress:
                for texts in batched(itertools.compress(openings(), is_lacking), _EMBEDDED_AT_ONCE):
                    yield tower.embed(texts, dtype)
                    progress.advance(len(texts))

        self.tower_vectors = _tower_cache(folder, tower, dtype).complete(text_hashes(openings()), compute)

    def save(self, folder: Path) -> None:
        """What a MODEL needs to read a query as these were read."""
        self.tf_idf.save(folder)
        if self.tower:
            self.tower.save(folder)

    def draw(self, images: np.ndarray, seed: int, step: int) -> np.ndarray:
        """A passage for each image: one of its captions, or its article."""
        which, line = passage_draws(len(images), seed, step)
        first, count = self._starts[images], self._starts[images + 1] - self._starts[images]
        takes_article = (count == 0) | (which < _ARTICLE_SHARE)
        return np.where(takes_article, self.articles(images), first + (line * count).astype(np.int64))

    def texts(self, passages: np.ndarray) -> tuple[np.ndarray, ...]:
        """The fields of `Texts`."""
        bags = self._bags[passages]
        towers = self.tower_vectors[passages] if self.tower_vectors else np.empty((len(passages), 0), np.float32)
        return bags["words"].copy(), bags["weights"].copy(), towers

    def matches(self, images: np.ndarray, passages: np.ndarray) -> np.ndarray:
        """float32 `[images, passages]`: 1 for an image's own caption or article."""
        is_caption = (self._starts[images, None] <= passages) & (passages < self._starts[images + 1, None])
        return (is_caption | (self.articles(images)[:, None] == passages)).astype(np.float32)

    def articles(self, images: np.ndarray) -> np.ndarray:
        """The passage of each image's article."""
        return self._starts[-1] + self._corpus.article_of_image[images]

    def _texts(self) -> Iterator[str]:
        for captions in itertools.islice(self._corpus.captions(), len(self._corpus)):
            yield from captions.splitlines()
        yield from self._corpus.texts()


class CachedJointText(JointText):
    """The tower does not run again on a text that the model was trained on, whose vector training has kept."""

    def _tower_vectors(self, openings: list[str]) -> np.ndarray:
        is_held, held = self._cache.find(text_hashes(openings))
        vectors = np.empty((len(openings), self._tower.width), np.float32)
        vectors[is_held], vectors[~is_held] = held, self._tower.embed(list(itertools.compress(openings, ~is_held)))
        return vectors

    @cached_property
    def _cache(self) -> FeatureFile:
        return _tower_cache(self._model.path / FEATURES, self._tower, DTYPES[self._model.summary["precision"]])


def _tower_cache(folder: Path, tower: TextTower, dtype: torch.dtype) -> FeatureFile:
    """Its keys are `text_hashes`."""
    return FeatureFile(folder / f"{digest([tower.fingerprint, str(dtype)])}.bin", tower.width)


def _mapped(file: IO[bytes]) -> np.ndarray:
    file.flush()
    return np.asarray(np.memmap(file, BAG, "r"))

"""The texts that the joint head learns from: each caption of each picture, and each article."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import torch

from ttn_fast.config.settings import TopicSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.data.feature_cache import FeatureFile
from ttn_fast.data.sampler import passage_draws
from ttn_fast.models.joint_text import TOWER_CHARACTERS
from ttn_fast.models.text_tower import TextTower
from ttn_fast.storage.artefact import digest
from ttn_fast.text.bags import BAG, TfIdf
from ttn_fast.text.tokeniser import count_corpus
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
        self._tower_vectors = np.empty((count, 0), np.float32)
        self.cache: Path | None = None

    def embed(self, folder: Path, dtype: torch.dtype) -> None:
        """Run the tower on the passages that the `cache` in `folder` lacks."""
        assert self.tower
        name = digest([self.tower.fingerprint, self._corpus.artefact.fingerprint, TOWER_CHARACTERS, str(dtype)])
        file, count = FeatureFile(folder / f"{name}.bin", self.tower.width), len(self._bags)
        folder.mkdir(exist_ok=True)
        file.path.touch()
        # Whole batches again, as rounding depends on a text's neighbours.
        lacking = {passage // _EMBEDDED_AT_ONCE for passage in file.lacking(range(count))}
        openings = (text[:TOWER_CHARACTERS] for text in itertools.islice(self._texts(), count))
        with file.path.open("r+b") as out, Progress("texts", count) as progress:
            for number, texts in enumerate(batched(openings, _EMBEDDED_AT_ONCE) if lacking else ()):
                if number in lacking:
                    file.write(out, number * _EMBEDDED_AT_ONCE + np.arange(len(texts)), self.tower.embed(texts, dtype))
                progress.advance(len(texts))
        self._tower_vectors, self.cache = file.rows()["features"], file.path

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
        return np.where(takes_article, self._articles(images), first + (line * count).astype(np.int64))

    def texts(self, passages: np.ndarray) -> tuple[np.ndarray, ...]:
        """The fields of `Texts`."""
        bags = self._bags[passages]
        return bags["words"].copy(), bags["weights"].copy(), self._tower_vectors[passages]

    def matches(self, images: np.ndarray, passages: np.ndarray) -> np.ndarray:
        """float32 `[images, passages]`: 1 for an image's own caption or article."""
        is_caption = (self._starts[images, None] <= passages) & (passages < self._starts[images + 1, None])
        return (is_caption | (self._articles(images)[:, None] == passages)).astype(np.float32)

    def _articles(self, images: np.ndarray) -> np.ndarray:
        return self._starts[-1] + self._corpus.article_of_image[images]

    def _texts(self) -> Iterator[str]:
        for captions in itertools.islice(self._corpus.captions(), len(self._corpus)):
            yield from captions.splitlines()
        yield from self._corpus.texts()


def _mapped(file: IO[bytes]) -> np.ndarray:
    file.flush()
    return np.asarray(np.memmap(file, BAG, "r"))

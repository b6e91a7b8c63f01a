"""Fitting word and document vectors, and centring them so that a network can learn them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gensim.models import Doc2Vec, FastText, Word2Vec
from gensim.models.doc2vec import TaggedDocument
from gensim.models.fasttext import ft_hash_bytes
from gensim.models.word2vec import MAX_WORDS_IN_BATCH
from threadpoolctl import threadpool_limits

from ttn_fast.config.settings import TopicSettings
from ttn_fast.text import document_vectors
from ttn_fast.text.encoders import (
    LONGEST_SUBWORD,
    SHORTEST_SUBWORD,
    Doc2VecEncoder,
    FastTextEncoder,
    VectorEncoder,
    WordVectorEncoder,
    subwords_of,
    unit,
)
from ttn_fast.text.glove import fit_glove
from ttn_fast.text.tokens import Spill
from ttn_fast.utils.log import Progress

_WORDS_TO_SEE = 5_000_000  # topics.passes=auto reads about this many
_BUCKETS_PER_WORD, _SUBWORDS_KEPT = 20, 2**17
_ARTICLES_TO_CENTRE_ON, _ROTATION_STEPS = 2000, 30


def fit_vectors(
    words: list[str], articles: Spill, settings: TopicSettings, seed: int, scratch: Path | None
) -> VectorEncoder:
    counts = sum(np.bincount(batch.words, minlength=len(words)) for batch in articles.batches())
    passes, size = _passes(settings, int(articles.lengths.sum())), settings.count_for(len(articles.lengths))
    uncentred = np.asarray(counts), np.zeros(size, np.float32), np.eye(size, dtype=np.float32)
    # gensim's threads race for the weights, so only one gives the same result twice.
    options: dict[str, Any] = {"vector_size": size, "epochs": passes, "seed": seed, "workers": 1, "min_count": 1}
    encoder: VectorEncoder
    with threadpool_limits(1):
        if settings.method == "glove":
            encoder = WordVectorEncoder(unit(fit_glove(len(words), articles, size, passes, seed, scratch)), *uncentred)
        elif settings.method == "word2vec":
            encoder = WordVectorEncoder(unit(_train(Word2Vec(sg=1, **options), words, articles).wv[words]), *uncentred)
        elif settings.method == "fasttext":
            sizes = {"min_n": SHORTEST_SUBWORD, "max_n": LONGEST_SUBWORD, "bucket": _BUCKETS_PER_WORD * len(words)}
            vectors = _train(FastText(sg=1, **sizes, **options), words, articles).wv
            encoder = FastTextEncoder(
                unit(vectors[words]), *uncentred, *_shared_subwords(words, vectors.vectors_ngrams)
            )
        else:
            options |= {"negative": document_vectors.NEGATIVES, "alpha": document_vectors.RATE, "sample": 0}
            model = _train(Doc2Vec(dm=0, **options), words, articles)
            encoder = Doc2VecEncoder(model.syn1neg[list(map(model.wv.get_index, words))], *uncentred)
        return _centred(encoder, articles, seed)


def _passes(settings: TopicSettings, words: int) -> int:
    if settings.passes != "auto":
        return settings.passes
    return min(max(_WORDS_TO_SEE // words, 15 if settings.method == "glove" else 5), 50)


@dataclass(frozen=True)
class _Sentences:
    """The articles as gensim reads them, in pieces because it drops what follows a text's 10,000th word."""

    words: np.ndarray
    articles: Spill
    order: np.ndarray
    tagged: bool
    progress: Progress

    def __iter__(self) -> Iterator[Any]:
        for article in self.order.tolist():
            text = self.words[self.articles.take([article]).words].tolist()
            for start in range(0, len(text), MAX_WORDS_IN_BATCH):
                piece = text[start : start + MAX_WORDS_IN_BATCH]
                yield TaggedDocument(piece, [article]) if self.tagged else piece
            self.progress.advance()


def _train(model: Any, words: list[str], articles: Spill) -> Any:
    order = np.random.default_rng(model.seed).permutation(len(articles.lengths))  # real corpora are sorted
    with Progress("vectors", (1 + model.epochs) * len(order)) as progress:
        sentences = _Sentences(np.array(words, object), articles, order, isinstance(model, Doc2Vec), progress)
        model.build_vocab(sentences)
        model.train(sentences, total_words=model.corpus_total_words, epochs=model.epochs)
    return model


def _shared_subwords(words: list[str], buckets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The n-grams that the most words have, and their vectors: a small part of gensim's hash table."""
    uses = Counter(subword for word in words for subword in subwords_of(word))
    subwords = sorted(subword for subword, _ in uses.most_common(_SUBWORDS_KEPT))
    rows = [ft_hash_bytes(subword.encode()) % len(buckets) for subword in subwords]
    return np.array(subwords, f"U{LONGEST_SUBWORD}"), buckets[rows].astype(np.float16)


def _centred(encoder: VectorEncoder, articles: Spill, seed: int) -> VectorEncoder:
    """Centred on the articles' mean, and rotated so that each axis points at a cluster of them.

    Uncentred, all articles would have nearly one target. Rotating changes no cosine, but gives each axis a subject.
    """
    sample = np.random.default_rng(seed).permutation(np.flatnonzero(articles.lengths))[:_ARTICLES_TO_CENTRE_ON]
    raw = encoder.raw(articles.take(sample))
    directions, rotation = unit(raw - raw.mean(axis=0)), encoder.rotation
    for _ in range(_ROTATION_STEPS):  # each raises the sum of the positive coordinates' cubes
        left, _, right = np.linalg.svd(directions.T @ np.maximum(directions @ rotation, 0) ** 2)
        rotation = left @ right
    return replace(encoder, centre=raw.mean(axis=0), rotation=rotation)

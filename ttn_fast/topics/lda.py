"""Fitting the topic model: gensim's online LDA, with our E-step in its inner loop."""

import logging
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from ttn_fast.progress import Progress
from ttn_fast.topics.estep import infer, word_weights
from ttn_fast.topics.settings import TopicSettings
from ttn_fast.topics.text_model import TextModel
from ttn_fast.topics.vocabulary import Counts, Vocabulary

_NMF_ARTICLES, _NMF_ITERATIONS = 10_000, 60
_ARTICLES_TO_SEE = 200_000  # what `auto` passes aims at


def as_counts(matrix: sparse.csr_array) -> Counts:
    return Counts(matrix.indptr, matrix.indices, matrix.data)


def fit_lda(vocabulary: Vocabulary, counts: sparse.csr_array, settings: TopicSettings, seed: int) -> TextModel:
    from gensim.models import LdaModel

    alpha = 1 / settings.count if settings.alpha == "auto" else float(settings.alpha)
    # Online updates assume a shuffled corpus, and real ones are sorted.
    order = np.random.RandomState(seed).permutation(np.flatnonzero(as_counts(counts).has_words))
    passes = min(max(_ARTICLES_TO_SEE // len(order), 2), 20) if settings.passes == "auto" else settings.passes

    class Lda(LdaModel):
        """Its documents are row numbers in `counts`."""

        def inference(self, chunk: list[int], collect_sstats: bool = False) -> tuple[np.ndarray, np.ndarray]:
            rows, weights = counts[chunk], word_weights(self.state.get_Elogbeta())
            gamma, topic_factors, word_factors = infer(as_counts(rows), weights, alpha)
            by_word = sparse.csr_array((word_factors, rows.indices, rows.indptr), shape=rows.shape, dtype=np.float64)
            progress.advance(len(chunk))
            return gamma.astype(np.float64), (by_word.T @ topic_factors.astype(np.float64) * weights).T

    logging.getLogger("gensim").setLevel(logging.ERROR)
    options: dict[str, Any] = {"alpha": alpha, "eval_every": None, "random_state": seed, "dtype": np.float64}
    lda = Lda(num_topics=settings.count, id2word=dict(enumerate(vocabulary.words)), **options)
    if settings.start == "nmf":
        sample = counts[order[:_NMF_ARTICLES]]
        lda.state.sstats = (
            0.1 * lda.state.sstats + _nmf_counts(sample, settings.count, seed) * len(order) / sample.shape[0]
        )
        lda.offset = 2.0  # at the default of 1, the first update would replace the start outright
    with Progress("topics", passes * len(order)) as progress:
        lda.update(order.tolist(), passes=passes)
    return TextModel(vocabulary, lda.get_topics().astype(np.float32), word_weights(lda.state.get_Elogbeta()), alpha)


def _nmf_counts(counts: sparse.csr_array, topics: int, seed: int) -> np.ndarray:
    """The words' counts, shared among topics as a factorisation of their tf-idf suggests.

    From a random start, variational LDA settles early on topics that mix subjects, and long articles outweigh the rest.
    """
    from sklearn.decomposition import NMF
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.feature_extraction.text import TfidfTransformer

    start = "nndsvda" if topics <= min(counts.shape) else "random"
    nmf = NMF(topics, init=start, max_iter=_NMF_ITERATIONS, random_state=seed)
    with threadpool_limits(1), warnings.catch_warnings():  # one thread: the result must not depend on their number
        warnings.simplefilter("ignore", ConvergenceWarning)
        articles_NK = nmf.fit_transform(TfidfTransformer(sublinear_tf=True).fit_transform(counts.astype(np.float64)))
    entries = counts.tocoo()
    predicted = sum(articles_NK[entries.row, k] * nmf.components_[k, entries.col] for k in range(topics))
    ratios = sparse.csr_array((entries.data / (predicted + 1e-12), entries.coords), shape=counts.shape)
    return (ratios.T @ articles_NK).T * nmf.components_

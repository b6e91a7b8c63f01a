"""Fitting the topic model: gensim's online LDA, with our E-step in its inner loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gensim.models.ldamodel import LdaModel, LdaState
from scipy import sparse
from scipy.special import psi

from ttn_fast.config.settings import TopicSettings
from ttn_fast.text.encoders import LdaEncoder
from ttn_fast.text.estep import infer, word_weights
from ttn_fast.text.nmf import topic_counts
from ttn_fast.text.tokens import Spill
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import map_ranges, thread_count

_NMF_ARTICLES, _NMF_WORDS = 5000, 2**21  # limits on the sample that NMF factorises
_ARTICLES_TO_SEE = 200_000  # topics.passes=auto reads about this many


def fit_lda(words: list[str], articles: Spill, settings: TopicSettings, seed: int) -> LdaEncoder:
    count = settings.count_for(len(articles.lengths))
    alpha = 1 / count if settings.alpha == "auto" else float(settings.alpha)
    # Online updates assume a shuffled corpus, and real ones are sorted.
    order = np.random.RandomState(seed).permutation(np.flatnonzero(articles.lengths))
    passes = min(max(_ARTICLES_TO_SEE // len(order), 2), 20) if settings.passes == "auto" else settings.passes

    class Lda(LdaModel):
        """Its documents are row numbers in `articles`."""

        def inference(self, chunk: list[int], collect_sstats: bool = False) -> tuple[np.ndarray, np.ndarray]:
            counts, weights = articles.take(chunk).counted(), _weights(self.state)
            gamma, topic_factors, word_factors = infer(counts, weights, alpha)
            by_word = sparse.csc_array((word_factors, counts.words, counts.starts), (len(words), len(chunk)))
            progress.advance(len(chunk))
            evidence = _by_topics(lambda some: (by_word @ topic_factors[:, some].astype(np.float64)).T, count)
            return gamma.astype(np.float64), evidence * weights.T

        def do_mstep(self, rho: float, other: LdaState, extra_pass: bool = False) -> None:
            """gensim's M-step, without what only its log and its own E-step need."""
            self.state.blend(rho, other)
            self.num_updates += 0 if extra_pass else other.numdocs

    options: dict[str, Any] = {"alpha": alpha, "eval_every": None, "random_state": seed, "dtype": np.float64}
    lda = Lda(num_topics=count, id2word=dict(enumerate(words)), **options)
    if settings.start == "nmf":
        sample = order[:_NMF_ARTICLES]
        sample = sample[: np.searchsorted(np.cumsum(articles.lengths[sample]), _NMF_WORDS) + 1]
        start = topic_counts(articles.take(sample).counted(), len(words), count, seed)
        lda.state.sstats = 0.1 * lda.state.sstats + start * (len(order) / len(sample))
        lda.offset = 2.0  # at the default of 1, the first update would replace the start outright
    with Progress("topics", passes * len(order)) as progress:
        lda.update(order, passes=passes)
    return LdaEncoder(lda.get_topics().astype(np.float32), _weights(lda.state), alpha)


def _weights(state: LdaState) -> np.ndarray:
    counts = state.get_lambda()
    return word_weights(_by_topics(lambda some: psi(counts[some]) - psi(counts[some].sum(1))[:, None], len(counts)))


def _by_topics(rows: Callable[[slice], np.ndarray], topics: int) -> np.ndarray:
    """`[topics, words]`, on every core. The result does not depend on the number of threads."""
    return np.concatenate(map_ranges(lambda *ends: rows(slice(*ends)), topics, -(-topics // thread_count())))

"""Every topic, with its words, the articles that carry it, and the pictures in which the network sees it."""

from typing import NamedTuple

import numpy as np

from ttn_fast.apps.report.run import NotApplicable, Picture, Run, Sample, from_corpus, largest
from ttn_fast.text.targets import Targets
from ttn_fast.text.text_model import why_no_text

LEAST_SHARE = 0.2  # of an article's words, for it to carry a topic
_WORDS, _IN_A_ROW, _IN_ALL_ROWS = 6, 6, 800
_VALUES_AT_ONCE = 2**22


class Word(NamedTuple):
    """Frequencies are shares of all the corpus's known words."""

    text: str
    overall: float
    in_topic: float


class Topic(NamedTuple):
    number: int
    share: float
    words: list[Word]
    articles: int  # how many carry it
    of_articles: list[tuple[Picture, float]]  # the best, each with the topic's share of its words
    predicted: list[Picture]


class Carriers(NamedTuple):
    """For each of K topics. A place in `best_KN` that no article has earned holds -1."""

    mean_K: np.ndarray  # its weight in the average article
    count_K: np.ndarray
    best_KN: np.ndarray


def topics(run: Run, sample: Sample) -> list[Topic]:
    """The largest first. Word frequencies are estimated as P(word | topic) · P(topic)."""
    if run.text_model is None:
        raise NotApplicable(why_no_text(run.model))
    if (words_KV := run.topic_words) is None:
        raise NotApplicable(f"The text model is {run.text_model.method}, whose dimensions are not topics.")
    targets, names = run.require_targets(), run.text_model.vocabulary.words
    in_a_row = min(max(_IN_ALL_ROWS // len(words_KV), 1), _IN_A_ROW)  # or hundreds of topics would swell the file
    prior = getattr(run.text_model.encoder, "alpha", 0.0)
    mean_K, count_K, best_KN = carriers(targets.rows, targets.has_words, prior, in_a_row)
    overall_V, pictures = mean_K @ words_KV, _first_pictures(targets, np.unique(best_KN[best_KN >= 0]))
    # A picture stands under one topic only, or the few that the network is least sure of would fill every row.
    excess_NK = sample.features["prob"] - sample.features["prob"].mean(0)
    topic_N = excess_NK.argmax(1)

    def topic(number: int) -> Topic:
        words = [
            Word(names[word], float(overall_V[word]), float(mean_K[number] * words_KV[number, word]))
            for word in largest(words_KV[number], _WORDS)
        ]
        best = best_KN[number, best_KN[number] >= 0]
        shares = word_shares(targets.rows[best], prior)[:, number]
        of_articles = [(pictures[best.item(place)], shares.item(place)) for place in largest(shares, len(best))]
        seen = np.flatnonzero(topic_N == number)
        seen = seen[largest(excess_NK[seen, number], in_a_row)]
        return Topic(number, float(mean_K[number]), words, int(count_K[number]), of_articles, sample.take(seen))

    return list(map(topic, largest(mean_K, len(mean_K)).tolist()))


def word_shares(weights_AK: np.ndarray, prior: float) -> np.ndarray:
    """An estimate of each topic's share of an article's words: its weight, less what LDA's prior gives every topic.

    That floor is highest in the shortest articles, so by weight alone they would lead every topic that is rare.
    """
    of_one_word = prior / (1 + prior * weights_AK.shape[1])  # the highest floor there can be
    above_AK = weights_AK - weights_AK.min(1, keepdims=True).clip(max=of_one_word)
    return above_AK / above_AK.sum(1, keepdims=True).clip(1e-12)


def carriers(weights_AK: np.ndarray, has_words_A: np.ndarray, prior: float, count: int) -> Carriers:
    """One pass over all the articles. Carriers rank by weight, which trusts many words more than a few."""
    topics = weights_AK.shape[1]
    total_K, count_K = np.zeros(topics), np.zeros(topics, np.int64)
    best_NK, scores_NK = np.full((count, topics), -1), np.zeros((count, topics), np.float32)
    for start in range(0, len(weights_AK), block := _VALUES_AT_ONCE // topics):
        articles = start + np.flatnonzero(has_words_A[start : start + block])
        carries = word_shares(weights := weights_AK[articles], prior) >= LEAST_SHARE
        total_K += weights.sum(0, np.float64)
        count_K += carries.sum(0)
        for topic in np.flatnonzero(carries.any(0)):
            own = carries[:, topic]
            scores = np.concatenate([scores_NK[:, topic], weights[own, topic]])
            order = largest(scores, count)
            scores_NK[:, topic] = scores[order]
            best_NK[:, topic] = np.concatenate([best_NK[:, topic], articles[own]])[order]
    return Carriers(total_K / has_words_A.sum(), count_K, best_NK.T)


def _first_pictures(targets: Targets, articles: np.ndarray) -> dict[int, Picture]:
    """A corpus lists its pictures in the order of their articles, each of which has one."""
    images = np.searchsorted(targets.corpus.article_of_image, articles)
    return dict(zip(articles.tolist(), from_corpus(targets.corpus, images), strict=True))

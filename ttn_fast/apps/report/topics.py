"""Each topic's words beside its pictures: the paper's Figures 5 and 6."""

from typing import NamedTuple

import numpy as np

from ttn_fast.apps.report.run import NotApplicable, Run
from ttn_fast.apps.report.sample import Picture, Sample, draw, largest
from ttn_fast.text.topic_space import TopicSpace

_MOST_TOPICS = 100

_WORDS, _PICTURES, _ARTICLES_FOR_SHARES = 6, 6, 5000


class Word(NamedTuple):
    """Frequencies are shares of all the corpus's known words."""

    text: str
    overall: float
    in_topic: float


class Topic(NamedTuple):
    number: int
    share: float
    words: list[Word]
    of_articles: list[Picture]
    predicted: list[Picture]


def topics(run: Run, sample: Sample, seed: int) -> list[Topic]:
    """Largest first. Frequencies are the model's estimates, P(word | topic) · P(topic), so no text is read again."""
    if run.text_model is None:
        raise NotApplicable("An imported model has no text side, so it has no topics.")
    if not isinstance(space := run.text_model.space, TopicSpace):
        raise NotApplicable(f"The text model is {run.text_model.method}, whose dimensions are not topics.")
    targets = run.require_targets()
    articles = np.flatnonzero(targets.has_words)
    shares_K = targets.rows[np.sort(articles[draw(len(articles), _ARTICLES_FOR_SHARES, seed)])].mean(axis=0)
    overall_V, names = shares_K @ space.topic_words, run.text_model.vocabulary.words
    return [
        Topic(
            topic,
            float(shares_K[topic]),
            [
                Word(names[word], float(overall_V[word]), float(shares_K[topic] * space.topic_words[topic, word]))
                for word in largest(space.topic_words[topic], _WORDS)
            ],
            [] if sample.targets is None else _one_per_article(sample, sample.targets[:, topic]),
            sample.take(largest(sample.features["prob"][:, topic], _PICTURES)),
        )
        for topic in largest(shares_K, _MOST_TOPICS).tolist()
    ]


def _one_per_article(sample: Sample, weights: np.ndarray) -> list[Picture]:
    """An article's pictures all tie, and would fill the row."""
    chosen: dict[str, Picture] = {}
    for picture in sample.take(largest(weights, len(weights))):
        chosen.setdefault(picture.row["title"], picture)
        if len(chosen) == _PICTURES:
            break
    return list(chosen.values())

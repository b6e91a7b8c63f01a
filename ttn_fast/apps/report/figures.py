"""Each topic's words and pictures, and nearest pictures by layer and by text: the paper's Figures 5, 6, 9 and 10."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ttn_fast.apps.report.run import NotApplicable, Picture, Run, Sample, draw, largest
from ttn_fast.index.backends import backend
from ttn_fast.text.text_model import TextModel, warn_of_ignored

_MOST_TOPICS = 100
_EXAMPLES, _BY_LAYER, _BY_TEXT = 4, 4, 12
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
    if (words_KV := run.topic_words) is None:
        raise NotApplicable(f"The text model is {run.text_model.method}, whose dimensions are not topics.")
    targets = run.require_targets()
    articles = np.flatnonzero(targets.has_words)
    shares_K = targets.rows[np.sort(articles[draw(len(articles), _ARTICLES_FOR_SHARES, seed)])].mean(axis=0)
    overall_V, names = shares_K @ words_KV, run.text_model.vocabulary.words
    return [
        Topic(
            topic,
            float(shares_K[topic]),
            [
                Word(names[word], float(overall_V[word]), float(shares_K[topic] * words_KV[topic, word]))
                for word in largest(words_KV[topic], _WORDS)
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


class Neighbours(NamedTuple):
    query: Picture
    by_layer: dict[str, list[Picture]]


def by_layer(run: Run, sample: Sample) -> list[Neighbours]:
    """From the last layer to the first."""
    examples = [Neighbours(picture, {}) for picture in sample.pictures[:_EXAMPLES]]
    for layer, vectors in reversed(sample.features.items()):
        rows = (run.backend if layer == "prob" else backend("cosine"))(vectors)
        for own, example in enumerate(examples):
            (places,) = rows.search(vectors[own], _BY_LAYER + 1)[1]
            example.by_layer[layer] = sample.take(places[places != own][:_BY_LAYER])
    return examples


def check_texts(run: Run, texts: Sequence[str]) -> None:
    """Refuses a query now, and not after the pictures are embedded."""
    if texts:
        (text_model := run.text_model or TextModel.of(run.model)).embed_queries(texts)
        warn_of_ignored(text_model.ignored(" ".join(texts)))


def by_text(run: Run, sample: Sample, texts: Sequence[str]) -> dict[str, list[Picture]]:
    """Without `texts`, each query is two words that the network gives a random picture."""
    if run.text_model is None:
        raise NotApplicable("An imported model has no text side, so words cannot search it.")
    texts = texts or run.text_model.example_queries(sample.features["prob"], _EXAMPLES)
    rows, queries = run.backend(sample.features["prob"]), run.text_model.embed_queries(texts)
    return {text: sample.take(rows.search(query, _BY_TEXT)[1][0]) for text, query in zip(texts, queries, strict=True)}

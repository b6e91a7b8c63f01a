"""`ttn topics`."""

import numpy as np

from ttn_fast.artefact import Artefact
from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.files import PathLike
from ttn_fast.output import Plan, open_output
from ttn_fast.progress import say
from ttn_fast.topics.counting import count_corpus
from ttn_fast.topics.lda import as_counts, fit_lda
from ttn_fast.topics.settings import TopicSettings
from ttn_fast.topics.targets import HAS_WORDS, TARGETS

MIN_ARTICLES = 8

_ARTICLES_AT_ONCE = 16_384


def fit_topics(corpus_path: PathLike, out: PathLike, settings: TopicSettings, seed: int, overwrite: bool) -> Artefact:
    corpus = Corpus(Artefact.open(corpus_path, "corpus"))
    source, articles = corpus.artefact, corpus.article_count
    if articles < MIN_ARTICLES:
        raise InputError(
            f"{source.path} has too few articles for a topic model: {articles}. "
            f"Ingest at least {MIN_ARTICLES}; clear topics take hundreds."
        )
    plan = Plan(settings.by_name() | {"seed": seed}, {"corpus": source.fingerprint}, {"corpus": source.path})
    with open_output(out, "targets", overwrite, reads=[source.path]) as output:
        if finished := output.up_to_date(plan):
            return finished
        vocabulary, counts = count_corpus(corpus.texts(), articles, settings)
        if not vocabulary.stop_words:
            say(f"No stop words are built in for {settings.language!r}: only topics.max_share removes common words.")
        model = fit_lda(vocabulary, counts, settings, seed)
        model.save(output.staging)

        targets = np.lib.format.open_memmap(output.staging / TARGETS, "w+", np.float32, (articles, settings.count))
        for start in range(0, articles, _ARTICLES_AT_ONCE):
            some = slice(start, start + _ARTICLES_AT_ONCE)
            targets[some] = model.topics(as_counts(counts[some]))
        targets.flush()
        del targets  # Windows cannot move a mapped file
        np.save(output.staging / HAS_WORDS, has_words := as_counts(counts).has_words)

        summary = {
            "articles": articles,
            "articles_without_known_words": int((~has_words).sum()),
            "vocabulary": len(vocabulary.words),
            "topics": model.top_words(model.topic_words_KV),
        }
        return output.publish(plan, summary)

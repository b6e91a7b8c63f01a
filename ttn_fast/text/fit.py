"""`ttn topics`."""

import logging
from pathlib import Path

import numpy as np

from ttn_fast.config.settings import TopicSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.text.counting import count_corpus
from ttn_fast.text.lda import fit_lda
from ttn_fast.text.spill import Spill
from ttn_fast.text.targets import HAS_WORDS, TARGETS
from ttn_fast.text.text_model import TextModel
from ttn_fast.text.vectors import fit_vectors
from ttn_fast.text.vocabulary import Vocabulary
from ttn_fast.text.words import has_lemmas, likelier_language, stop_words
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import Progress, logger

MIN_ARTICLES = 8


def fit_topics(corpus_path: PathLike, out: PathLike, settings: TopicSettings, seed: int, overwrite: bool) -> Artefact:
    corpus = Corpus(Artefact.open(corpus_path, "corpus"))
    source, count = corpus.artefact, corpus.article_count
    if count < MIN_ARTICLES:
        raise InputError(
            f"{source.path} has too few articles for a topic model: {count}. "
            f"Ingest at least {MIN_ARTICLES}; clear topics take hundreds."
        )
    plan = Plan(settings.by_name() | {"seed": seed}, {"corpus": source.fingerprint}, {"corpus": source.path})
    with open_output(out, "targets", overwrite, reads=[source.path]) as output:
        if finished := output.up_to_date(plan):
            return finished
        _advise_on_language(corpus, settings.language)
        with count_corpus(corpus.texts(), count, settings, output.staging) as (vocabulary, articles):
            model = fit_text_model(vocabulary, articles, settings, seed, output.staging)
            model.save(output.staging)
            _save_targets(model, articles, output.staging)
        summary = {
            "articles": count,
            "articles_without_known_words": int((articles.lengths == 0).sum()),
            "vocabulary": len(vocabulary.words),
            "method": settings.method,
            "topics": [model.topic_words(topic) for topic in range(settings.count)],
        }
        return output.publish(plan, summary)


def fit_text_model(
    vocabulary: Vocabulary, articles: Spill, settings: TopicSettings, seed: int, scratch: Path | None = None
) -> TextModel:
    level = (logger := logging.getLogger("gensim")).level
    logger.setLevel(logging.ERROR)
    try:
        if settings.method == "lda":
            return TextModel("lda", vocabulary, fit_lda(vocabulary.words, articles, settings, seed))
        return TextModel(settings.method, vocabulary, fit_vectors(vocabulary.words, articles, settings, seed, scratch))
    finally:
        logger.setLevel(level)


def _advise_on_language(corpus: Corpus, language: str) -> None:
    if not stop_words(language):
        logger.warning(f"There are no stop words for {language!r}: only topics.max_share removes common words.")
    elif other := likelier_language(corpus.texts(), language):
        logger.warning(
            f"The articles read more like {other!r} than {language!r}. If they are, --set topics.language={other}."
        )
    if not has_lemmas(language):
        logger.warning(f"There is no lemmatiser for {language!r}: each form of a word counts apart.")


def _save_targets(model: TextModel, articles: Spill, folder: Path) -> None:
    """Appended, not mapped, so that the rows don't stay resident."""
    shape = len(articles.lengths), model.space.dimensions
    with (folder / TARGETS).open("wb") as file, Progress("targets", shape[0]) as progress:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for batch in articles.batches():
            file.write(model.space.targets(batch).astype("<f4").tobytes())
            progress.advance(len(batch.lengths))
    np.save(folder / HAS_WORDS, articles.lengths > 0)

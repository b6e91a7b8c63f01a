"""`ttn topics`: count a corpus's words, fit the text encoder, and publish every article's target."""

import logging
from pathlib import Path

from ttn_fast.config.settings import TopicSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.text import text_encoder
from ttn_fast.text.targets import save_targets
from ttn_fast.text.text_model import TextModel
from ttn_fast.text.tokeniser import count_corpus
from ttn_fast.text.tokens import Spill
from ttn_fast.text.words import Vocabulary, has_lemmas, likelier_language, stop_words
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger

MIN_ARTICLES = 8


def fit_topics(corpus_path: PathLike, out: PathLike, settings: TopicSettings, seed: int, overwrite: bool) -> Artefact:
    text_encoder(settings.method)  # refuse an unknown one before the corpus is read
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
            save_targets(model.encoder, articles, corpus.texts(), output.staging)
        summary = {
            "articles": count,
            "articles_without_known_words": int((articles.lengths == 0).sum()),
            "vocabulary": len(vocabulary.words),
            "method": settings.method,
            "topics": [model.topic_words(topic) for topic in range(model.encoder.dimensions)],
        }
        return output.publish(plan, summary)


def fit_text_model(
    vocabulary: Vocabulary, articles: Spill, settings: TopicSettings, seed: int, scratch: Path | None = None
) -> TextModel:
    level = (gensim := logging.getLogger("gensim")).level
    gensim.setLevel(logging.ERROR)  # its warnings are about options that users don't have
    try:
        encoder = text_encoder(settings.method).fit(vocabulary.words, articles, settings, seed, scratch)
    finally:
        gensim.setLevel(level)
    return TextModel(settings.method, vocabulary, encoder)


def _advise_on_language(corpus: Corpus, language: str) -> None:
    if not stop_words(language):
        logger.warning(f"There are no stop words for {language!r}: only topics.max_share removes common words.")
    elif other := likelier_language(corpus.texts(), language):
        logger.warning(
            f"The articles read more like {other!r} than {language!r}. If they are, --set topics.language={other}."
        )
    if not has_lemmas(language):
        logger.warning(f"There is no lemmatiser for {language!r}: each form of a word counts apart.")

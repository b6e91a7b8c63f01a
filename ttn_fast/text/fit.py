"""`ttn topics`: count a corpus's words, fit the text encoder, and publish every article's target."""

import logging
from dataclasses import replace
from pathlib import Path

from ttn_fast.config.settings import TopicSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.text import language, text_encoder
from ttn_fast.text.targets import save_targets
from ttn_fast.text.text_model import TextModel
from ttn_fast.text.tokeniser import count_corpus
from ttn_fast.text.tokens import Spill
from ttn_fast.text.words import Vocabulary, has_lemmas, split_forms, stop_words
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger

MIN_ARTICLES = 8
_STOP_WORDS_IN_PROSE = 0.15  # their share of the words, at least


def fit_topics(corpus_path: PathLike, out: PathLike, settings: TopicSettings, seed: int, overwrite: bool) -> Artefact:
    text_encoder(settings.method)  # refuse an unknown one before the corpus is read
    corpus = Corpus(Artefact.open(corpus_path, "corpus"))
    source, count = corpus.artefact, corpus.article_count
    if count < MIN_ARTICLES:
        raise InputError(
            f"{source.path} has too few articles for a topic model: {count}. "
            f"Ingest at least {MIN_ARTICLES}; clear topics take hundreds."
        )
    settings = replace(settings, count=settings.count_for(count))  # the manifest names what `auto` came to
    if is_detected := settings.language == "auto":
        settings = replace(settings, language=_detected_language(corpus))
    plan = Plan(settings.by_name() | {"seed": seed}, {"corpus": source.fingerprint}, {"corpus": source.path})
    with open_output(out, "targets", overwrite, reads=[source.path]) as output:
        if finished := output.up_to_date(plan):
            return finished
        _warn_of_what_is_lacking(settings.language)
        if not is_detected:
            _warn_of_another_language(corpus, settings.language)
        with count_corpus(corpus.texts(), count, settings, output.staging) as (vocabulary, articles):
            model = fit_text_model(vocabulary, articles, settings, seed, output.staging)
            model.save(output.staging)
            save_targets(model.encoder, articles, corpus.texts(), output.staging)
        summary = {
            "articles": count,
            "articles_without_known_words": int((articles.lengths == 0).sum()),
            "vocabulary": len(vocabulary.words),
            "method": settings.method,
            "language": settings.language,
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


def _detected_language(corpus: Corpus) -> str:
    code = language.as_setting(detected := language.detect(language.sample(corpus)))
    why = "the articles' own is not clear" if detected is None else f"the articles read like {detected!r}"
    logger.info(f"Language: {code} ({'detected' if detected == code else why}). topics.language chooses another.")
    return code


def _warn_of_what_is_lacking(code: str) -> None:
    if not stop_words(code):
        logger.warning(f"There are no stop words for {code!r}: only topics.max_share removes common words.")
    if not has_lemmas(code):
        logger.warning(f"There is no lemmatiser for {code!r}: each form of a word counts apart.")


def _warn_of_another_language(corpus: Corpus, code: str) -> None:
    """Only if this one's stop words are scarce, as the detector takes a second to load."""
    if not (common := stop_words(code)):
        return
    texts = language.sample(corpus)
    forms = [form for text in texts for form in split_forms(text[:1000])]
    is_scarce = sum(form in common for form in forms) < _STOP_WORDS_IN_PROSE * len(forms)
    if is_scarce and (other := language.detect(texts)) not in (None, code):
        way_out = f"--set topics.language={language.as_setting(other)}"
        logger.warning(f"The articles read more like {other!r} than {code!r}. If they are, {way_out}.")

"""Names stay names, and URLs are no words."""

import numpy as np
import pytest
from tiny import write_jsonl

import ttn_fast
from ttn_fast.config.recipes import PAPER
from ttn_fast.config.settings import TopicSettings
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text import tokeniser
from ttn_fast.text.text_model import TextModel
from ttn_fast.utils.urls import without_urls

KEEP_ALL = TopicSettings(min_articles=1, max_share=1)


def counted(texts, settings=KEEP_ALL):
    with tokeniser.count_corpus(iter(texts), len(texts), settings) as (vocabulary, articles):
        stored = articles.take(range(len(texts)))
    assert vocabulary.tokens(texts).words.tolist() == stored.words.tolist()
    return vocabulary


def word(vocabulary, form):
    return None if (number := vocabulary.number(form)) is None else vocabulary.words[number]


@pytest.mark.parametrize("name", ["Mars", "Wales", "Paris", "Athens", "Windows", "Reading", "Jobs", "AIDS", "Ares"])
@pytest.mark.parametrize("sentence", ["They wrote about {}.", "{0} is far, unlike “{0}”", "it is {}’s turn"])
def test_a_name_is_its_own_word(name, sentence, monkeypatch):
    monkeypatch.setattr(tokeniser, "_BATCH_TEXTS", 1)
    vocabulary = counted([sentence.format(name), "They mar a window, read, and aid a job.", sentence.format(name)])
    assert word(vocabulary, name.lower()) == name.lower()


@pytest.mark.parametrize(
    ("language", "text", "form", "lemma"),
    [
        ("en", "Dogs bark at it. Dogs run!\nDogs: Dogs (a) Dogs", "dogs", "dog"),
        ("en", "Red Shoes And Hats", "shoes", "shoe"),
        ("en", "It is in Cats and Dogs. The dogs run.", "dogs", "dog"),
        ("en", "All the Romans took a Roman road.", "romans", "roman"),
        ("en", "All the Romans left.", "romans", "roman"),
        ("en", "All the Democrats chose one Democrat.", "democrats", "democrat"),
        ("en", "They saw Mars on 3 Mar and later.", "mars", "mars"),
        ("de", "Wir sehen die Berge und die Bäume.", "bäume", "baum"),
        ("ru", "Он уехал из Москвы, но это Москва.", "москвы", "москва"),
    ],
)
def test_other_capitals_change_nothing(language, text, form, lemma):
    assert word(counted([text + " ox, yak"] * 3, KEEP_ALL.changed({"topics.language": language})), form) == lemma


def test_a_name_that_is_left_out_is_not_taken_for_its_lemma():
    texts = ["go to Mars and Mars", "they mar boats", "they mar boats"]
    vocabulary = counted(texts, TopicSettings(min_articles=2, max_share=1))
    assert vocabulary.words == ["boat", "mar"]
    assert vocabulary.unknown("mars") == ["mars"]


def test_the_paper_knows_neither_names_nor_urls():
    texts = ["boats to Mars, at https://example.org/planet"] * 2
    assert counted(texts).words == ["boat", "mars"]
    paper = PAPER.topics.changed({"topics.min_articles": 1, "topics.max_share": 1})
    assert counted(texts, paper).words == ["boat", "example", "https", "mar", "org", "planet"]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("See HTTPS://a.org/b?c=d#e now\nor ftp://x", "See now or"),
        ("(at http://a.org/Io_(moon)) [b](https://c.de/f)", "(at ) [b]( )"),
        ("by www.nasa.gov and openstax.org/l/mars", "by and"),
        ("见http://a.cn/b。长城", "见 。长城"),
        *((text, text) for text in ["and/or km/h 1/2", "Amazon.com sells", "awww. So sweet", "node.js/npm"]),
    ],
)
def test_without_urls(text, left):
    assert without_urls(text).split() == left.split()


def test_a_stored_model_reads_a_text_as_its_corpus_was_read(tmp_path):
    texts = ["rovers on Mars https://a.org/boat", "boats and sails"] * 4
    table = write_jsonl(tmp_path / "t.jsonl", [{"id": id, "text": text} for id, text in enumerate(texts)])
    ttn_fast.ingest(table, tmp_path / "corpus", text_only=True)
    ttn_fast.fit_topics(tmp_path / "corpus", tmp_path / "targets", settings={"topics.count": 2})
    model = TextModel.of(Artefact.open(tmp_path / "targets", "targets"))
    assert model.vocabulary.words == ["boat", "mars", "rover", "sail"]
    ((vectors, _),) = model.embed_articles(texts)
    np.testing.assert_array_equal(vectors, np.load(tmp_path / "targets/targets.npy"))
    np.testing.assert_array_equal(*model.embed_queries(["mars", "Mars www.boat.com"]))

"""A new text encoder is one class and one entry in `TEXT_ENCODERS`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from tiny import TINY_FLAGS, read_jsonl

from ttn_fast.text import TEXT_ENCODERS


@dataclass(frozen=True)
class LetterEncoder:
    """A text is the distribution of its letters. It reads the strings, as an encoder with its own tokeniser would."""

    metric: ClassVar[str] = "kl"
    dimensions: ClassVar[int] = 26

    word_letters: np.ndarray  # saved with the model, like every field

    @classmethod
    def fit(cls, words, articles, settings, seed, scratch):
        return cls(letter_shares(words))

    def embed(self, texts):
        return letter_shares(texts.strings)

    def targets(self, vectors):
        return vectors

    def nearest_words(self, vector, count):
        return np.argsort(-self.word_letters @ vector)[:count]

    def can_embed(self, form):
        return True


def letter_shares(texts):
    counts = np.array([[text.lower().count(chr(ord("a") + n)) for n in range(26)] for text in texts], np.float32) + 0.01
    return counts / counts.sum(axis=1, keepdims=True)


def test_a_toy_encoder_decides_the_targets_and_the_search(ttn, source, tmp_path, monkeypatch):
    monkeypatch.setitem(TEXT_ENCODERS, "letters", LetterEncoder)
    result = ttn("run", source, "--out", tmp_path, *TINY_FLAGS, "--set=topics.method=letters", "--json").json
    articles = letter_shares(record["text"] for record in read_jsonl(source))
    assert (result["topics"]["method"], len(result["topics"]["topics"])) == ("letters", 26)
    np.testing.assert_allclose(np.load(tmp_path / "targets/targets.npy"), articles)

    query = letter_shares(["quokka"])[0]  # a word that no article has
    found = ttn("search", tmp_path / "index", "--text=quokka", "--find=articles", "-k3", "--json").json
    assert (found["topics"], found["ignored"]) == (query.tolist(), [])
    assert [hit["row"] for hit in found["results"]] == np.argsort(-np.log(articles) @ query)[:3].tolist()
    assert len(ttn("search", tmp_path / "index", "--text=quokka", "--json").json["results"]) == 10


@pytest.mark.parametrize("command", ["run", "topics"])
def test_an_unknown_method_is_refused_before_any_work(ttn, source, work, tmp_path, command):
    given = source if command == "run" else work / "corpus"
    refused = ttn(command, given, "--out", tmp_path / "out", "--set=topics.method=bert")
    assert (refused.status, (tmp_path / "out").exists()) == (2, False)
    assert "lda, word2vec, doc2vec, fasttext, glove, not 'bert'" in refused.err

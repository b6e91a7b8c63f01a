import tracemalloc

import numpy as np
import pytest

from ttn_fast.config.settings import TopicSettings
from ttn_fast.text import lda, tokeniser, tokens
from ttn_fast.text.fit import fit_text_model
from ttn_fast.text.tokeniser import count_corpus

WORDS = [f"{a}{b}" for a in "abcdefghijklmnopqrst" for b in "abcdefghijklmnopqrst"]


def peak_bytes(articles, method):
    """For articles of 200 words, which as int32 take 800 bytes each."""
    random = np.random.default_rng(0)
    texts = (" ".join([WORDS[word] for word in random.integers(400, size=20)] * 10) for _ in range(articles))
    settings = TopicSettings(method=method, count=2, passes=1, language="none")
    tracemalloc.start()
    try:
        with count_corpus(texts, articles, settings) as counted:
            fit_text_model(*counted, settings, seed=0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", ["lda", "glove"])
def test_an_article_costs_only_its_offsets(method, monkeypatch):
    monkeypatch.setattr(tokeniser, "_BATCH_TEXTS", 100)
    monkeypatch.setattr(tokens, "_BATCH_TEXTS", 100)
    monkeypatch.setattr(lda, "_NMF_ARTICLES", 100)
    peak_bytes(50, method)  # imports and compiles
    assert peak_bytes(6000, method) - peak_bytes(2000, method) < 4000 * 100

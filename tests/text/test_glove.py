import itertools
from collections import Counter

import numpy as np
import pytest

from ttn_fast.text import glove
from ttn_fast.text.tokens import Tokens, spilled


def random_texts(words, count=30):
    random = np.random.default_rng(words)
    return [random.integers(words, size=random.integers(40)).tolist() for _ in range(count)]


def plain_counts(texts):
    counts = Counter()
    for text in texts:
        for (here, word), (there, context) in itertools.permutations(enumerate(text), 2):
            if abs(here - there) <= 10:
                counts[word, context] += 1 / abs(here - there)
    return counts


def plain_descent(pairs, weights, squares):
    for i, j, count in pairs.tolist():
        word, context = weights[0, i], weights[1, j]
        error = min(count / 10, 1) ** 0.75 * (word[:-1] @ context[:-1] + word[-1] + context[-1] - np.log(count))
        gradients = 0.05 * error * np.array([[*context[:-1], 1], [*word[:-1], 1]])
        squares[[0, 1], [i, j]] += gradients**2
        weights[[0, 1], [i, j]] -= gradients / np.sqrt(squares[[0, 1], [i, j]])


@pytest.mark.parametrize(("words", "band_bytes"), [(2, 2**26), (37, 2**26), (70, 500)])
def test_every_pass_sees_every_pair_once_with_its_count(words, band_bytes, monkeypatch):
    texts, seen = random_texts(words), []
    monkeypatch.setattr(glove, "_BAND_BYTES", band_bytes)
    monkeypatch.setattr(glove, "descend", lambda pairs, *_: seen.extend(pairs.tolist()))
    with spilled([Tokens.of(texts)], None) as articles:
        glove.fit_glove(words, articles, dimensions=3, passes=2, seed=0, scratch=None)
    expected = [(*pair, count) for pair, count in plain_counts(texts).items()]
    np.testing.assert_allclose(sorted(seen), sorted(2 * expected), rtol=1e-4)


@pytest.mark.parametrize("dimensions", [2, 15, 16, 17, 40])
def test_the_descent_matches_plain_adagrad(dimensions):
    counts, random = plain_counts(random_texts(20)), np.random.default_rng(0)
    pairs = random.permutation(np.array([(*pair, count) for pair, count in counts.items()], glove._PAIR))
    weights = random.uniform(-0.5, 0.5, (2, 20, dimensions + 1)).astype(np.float32)
    ours, plain = (weights, np.ones_like(weights)), (weights.astype(np.float64), np.ones(weights.shape))
    glove.descend(pairs, *ours)
    plain_descent(pairs, *plain)
    np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-5)

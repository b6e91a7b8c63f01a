import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import rel_entr
from tiny import read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.apps.demo import draw_corpus
from ttn_fast.evaluate import metrics
from ttn_fast.evaluate.metrics import pair_ranks, recalls


@given(st.lists(st.integers(1, 3), min_size=1, max_size=12), st.integers(0, 99))
def test_ranks_against_a_plain_sort(images_per_article, seed):
    random, owners = np.random.default_rng(seed), np.repeat(np.arange(len(images_per_article)), images_per_article)
    texts, images = (random.dirichlet(np.ones(5), count) for count in (len(images_per_article), len(owners)))
    distances = rel_entr(texts[:, None], images[None]).sum(2)
    text_ranks, image_ranks = pair_ranks(texts, images, owners)
    assert text_ranks.tolist() == [owners[row.argsort()].tolist().index(a) + 1 for a, row in enumerate(distances)]
    assert image_ranks.tolist() == [
        column.argsort().tolist().index(a) + 1 for a, column in zip(owners, distances.T, strict=True)
    ]


@pytest.mark.parametrize("metric", ["kl", "cosine"])
def test_distances_are_scipys_and_equal_rows_tie_exactly(metric):
    texts, images = np.random.default_rng(0).dirichlet(np.ones(40), (2, 7))[:, np.arange(37) % 7]
    found = metrics.all_distances(texts, images, metric)
    expected = rel_entr(texts[:, None], images[None]).sum(2) if metric == "kl" else cdist(texts, images, "cosine")
    np.testing.assert_allclose(found, expected)
    assert len(np.unique(found)) == 7 * 7


def test_a_tie_counts_against_so_a_constant_model_scores_nothing(monkeypatch):
    monkeypatch.setattr(metrics, "_DISTANCES_AT_ONCE", 100)
    monkeypatch.setattr(metrics, "_PAIRS_AT_ONCE", 5)
    same = np.tile(np.random.default_rng(0).dirichlet(np.ones(40)), (37, 1))
    assert [set(found) for found in pair_ranks(same, same, np.arange(37))] == [{37}, {37}]


def test_recalls():
    assert recalls(np.array([1, 5, 10, 11])) == {
        "recall_at_1": 25,
        "recall_at_5": 50,
        "recall_at_10": 75,
        "median_rank": 7.5,
    }


def test_unseen_pairs(work, tmp_path):
    table = draw_corpus(tmp_path, 48, seed=1)  # 8 of each subject, so knowing the subject puts a pair in the top 10
    extra = [
        {"title": "wordless", "text": "quokka", "image": "images/sea-000.jpg"},
        {"title": "lost", "text": "boat", "image": "gone.jpg"},
    ]
    result = ttn_fast.evaluate_pairs(work / "model", write_jsonl(table, read_jsonl(table) + extra))
    assert 85 < result["text_to_image"]["recall_at_10"] < 98
    assert 85 < result["image_to_text"]["recall_at_10"] < 98
    assert (result["articles"], result["articles_without_known_words"], result["dropped"]["missing_image"]) == (
        49,
        1,
        1,
    )


def test_a_corpus_scores_as_its_source(work, tmp_path):
    ttn_fast.ingest(source := draw_corpus(tmp_path / "source", 12, seed=1), corpus := tmp_path / "corpus")
    assert ttn_fast.evaluate_pairs(work / "model", corpus) == ttn_fast.evaluate_pairs(work / "model", source)


def test_a_picture_in_two_articles_is_one_candidate_and_right_for_both(work, tmp_path):
    rows = read_jsonl(table := draw_corpus(tmp_path, 6, seed=1))
    shared = [{"id": text, "text": text, "image": rows[0]["image"]} for text in ("boat", "planet", "pine")]
    result = ttn_fast.evaluate_pairs(work / "model", write_jsonl(table, shared))
    assert (result["text_to_image"]["recall_at_1"], result["image_to_text"]["recall_at_1"]) == (100, 100)

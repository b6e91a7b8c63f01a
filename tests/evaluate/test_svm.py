import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import ttn_fast
from ttn_fast.evaluate import svm


@pytest.fixture
def clouds():
    """Three classes that overlap, on unequal scales, with one dead feature."""
    random = np.random.default_rng(0)
    labels = random.integers(3, size=150)
    return (random.normal(size=(3, 16))[labels] / 2 + random.normal(size=(150, 16)) + 5) * np.arange(16), labels


def test_caffenet_gets_the_authors_values_of_c():
    assert np.log2([svm.costs(9216), svm.costs(4096)]).tolist() == [[-18, -17, -16, -15, -14, -13]] * 2
    assert svm.costs(512).tolist() == (8 * svm.costs(4096)).tolist()


def test_classes_one_by_one_are_scikit_learns_one_against_the_rest(clouds):
    features, labels = clouds
    signs = np.where(labels[:100, None] == np.arange(3), 1, -1)
    found = svm.decisions(features[:100], signs, features[100:], svm.every_cost(3))
    for choice, cost in enumerate(svm.costs(16)):
        plain = make_pipeline(StandardScaler(), LinearSVC(C=cost)).fit(features[:100], labels[:100])
        np.testing.assert_allclose(found[:, :, choice], plain.decision_function(features[100:]), atol=1e-3)


def test_processes_give_the_same_bits(clouds, monkeypatch):
    features, labels = clouds
    arguments = features, np.where(labels[:, None] == np.arange(3), 1, -1), features, svm.every_cost(3)
    alone = svm.decisions(*arguments)
    monkeypatch.setattr(svm, "_WORTH_PROCESSES", 0)
    ttn_fast.set_threads(2)
    assert np.array_equal(svm.decisions(*arguments), alone)


def test_a_difficult_picture_is_not_fitted(clouds):
    features, labels = clouds
    signs = np.array([1, -1, 0])[labels]
    scaled, cost = StandardScaler().fit_transform(features), svm.costs(16)[5]
    plain = LinearSVC(C=cost).fit(scaled[labels < 2], signs[labels < 2])
    found = svm.decisions(features, signs[:, None], features, np.array([[5]]))
    np.testing.assert_allclose(found.ravel(), plain.decision_function(scaled), atol=1e-3)


def test_the_test_labels_decide_nothing(clouds):
    features, labels = clouds
    train, test = np.split(np.arange(150), [100])
    hidden = np.concatenate([labels[train], np.full(50, 7)])
    found, blind = (svm.classify_holding_out(features.__getitem__, each, train, test) for each in (labels, hidden))
    assert np.array_equal(found, blind)
    assert np.mean(found == labels[test]) > 0.7


def test_place_in_class():
    assert svm.place_in_class(np.array([5, 2, 5, 5, 2, 0])).tolist() == [0, 0, 1, 2, 1, 0]

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttn_fast.evaluate.metrics import classification_ap, eleven_point_ap, retrieval_map


def falling(count):
    return np.arange(count, 0, -1.0)


def test_eleven_point_ap_worked_by_hand():
    # Recall 1/3 at precision 1, 2/3 at 2/3 and 1 at 1/2: four, three and four of the eleven points.
    assert eleven_point_ap(falling(6), np.array([1, 0, 1, 0, 0, 1]), 3) == pytest.approx(100 * 8 / 11)
    # The later precision of 2/3 lifts the earlier 1/2, and recall ends at 1/2.
    assert eleven_point_ap(falling(3), np.array([0, 1, 1]), 4) == pytest.approx(100 * 6 * (2 / 3) / 11)


def test_a_recall_of_exactly_three_tenths_counts():
    assert eleven_point_ap(falling(3), np.ones(3), 10) == pytest.approx(100 * 4 / 11)


def test_nothing_scored_is_zero_and_nothing_to_find_is_undefined():
    assert eleven_point_ap(np.array([]), np.array([]), 2) == 0
    assert np.isnan(eleven_point_ap(falling(2), np.zeros(2), 0))


def test_a_difficult_picture_is_neither_right_nor_wrong():
    labels = np.array([0, -1, 1, 0])
    assert classification_ap(falling(4), labels) == pytest.approx(50)  # as a positive, 84.1; as a negative, 33.3


@pytest.mark.parametrize("labels", [[1, -1, -1, -1], [-1, -1, -1, 1]])
def test_equal_scores_give_the_share_of_positives_in_any_order(labels):
    assert classification_ap(np.zeros(4), np.array(labels)) == pytest.approx(25)


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=30), st.integers(1, 5))
def test_eleven_point_ap_follows_its_definition(items, unfound):
    positives, curve = sum(hit for _, hit in items) + unfound, []
    for threshold, _ in items:
        taken = [hit for score, hit in items if score >= threshold]
        curve.append((Fraction(sum(taken), positives), Fraction(sum(taken), len(taken))))
    expected = sum(max([p for r, p in curve if r >= Fraction(i, 10)], default=0) for i in range(11)) / 11
    assert eleven_point_ap(*map(np.array, zip(*items, strict=True)), positives) == pytest.approx(100 * float(expected))


def test_retrieval_map_worked_by_hand():
    distances, classes = np.array([[1, 2, 3, 4], [1, 2, 2, 3]]), np.array([0, 1, 0, 1])
    # Hits at ranks 1 and 3. Then a hit that ties for rank 3, and one at 4.
    expected = ((1 + 2 / 3) / 2 + (1 / 3 + 2 / 4) / 2) / 2
    assert retrieval_map(distances, np.array([0, 1]), classes) == pytest.approx(100 * expected)

"""Detection AP, against values worked out by hand and against the development kit's procedure as a plain loop."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from ttn_fast.evaluate.detection.boxes import Detections, Objects, detection_ap, from_voc, proposal_recall

A, B, C, NOWHERE = (1, 1, 10, 10), (21, 1, 30, 10), (41, 1, 50, 10), (71, 71, 80, 80)


def boxes(corners):
    return from_voc(torch.tensor(corners, dtype=torch.float32).view(-1, 4))


def objects(easy, difficult=(), number=0):
    flags = torch.tensor([False] * len(easy) + [True] * len(difficult), dtype=torch.bool)
    return Objects(boxes([*easy, *difficult]), torch.full([len(flags)], number), flags)


def found(*scored, number=0):
    scores = torch.tensor([score for score, _ in scored], dtype=torch.float32)
    return Detections(boxes([box for _, box in scored]), torch.full([len(scored)], number), scores)


@pytest.mark.parametrize(
    ("truth", "detections", "elevenths"),
    [
        pytest.param(objects([A, B]), found((0.9, A), (0.8, B)), 11, id="perfect"),
        pytest.param(objects([A, B]), found(), 0, id="nothing found"),
        pytest.param(objects([A, B]), found((0.9, A)), 6, id="an object that is never found still counts"),
        pytest.param(objects([A, B]), found((0.9, A), (0.8, A), (0.7, B)), 6 + 5 * 2 / 3, id="a duplicate is wrong"),
        pytest.param(objects([A]), found((0.5, A), (0.9, (1, 1, 10, 6))), 11, id="the higher score claims first"),
        pytest.param(objects([A], [B]), found((0.9, B), (0.8, B), (0.7, A)), 11, id="difficult: no claim counts"),
        pytest.param(objects([A], [B]), found((0.7, A)), 11, id="difficult: not missed"),
        pytest.param(objects([A], [B]), found((0.9, (21, 1, 30, 4)), (0.7, A)), 5.5, id="difficult: a near miss"),
        pytest.param(objects([A]), found((0.5, A), (0.5, NOWHERE)), 5.5, id="a tie, right one first"),
        pytest.param(objects([A]), found((0.5, NOWHERE), (0.5, A)), 5.5, id="a tie, wrong one first"),
        pytest.param(objects([A]), found((0.5, A), (0.5, A)), 5.5, id="a tie of duplicates"),
        pytest.param(objects([A]), found((0.9, (1, 1, 10, 5))), 11, id="half is enough, with both end pixels"),
        pytest.param(objects([A]), found((0.9, (1, 1, 7, 7))), 0, id="49 of 100 pixels are not"),
        pytest.param(objects([A, (1, 1, 10, 12)]), found((0.9, A), (0.8, A)), 6, id="no second choice of object"),
        pytest.param(objects([A]), found((0.9, A), number=1), 0, id="another class"),
    ],
)
def test_by_hand(truth, detections, elevenths):
    assert detection_ap([detections], [truth], 0) == pytest.approx(100 * elevenths / 11)


def test_an_object_is_found_only_in_its_own_picture():
    truth = [objects([A]), objects([A], number=1), objects([])]
    assert detection_ap([found((0.1, A)), found((0.9, A)), found((0.8, A))], truth, 0) == pytest.approx(100 / 3)


def test_a_class_with_only_difficult_objects_has_no_score():
    assert math.isnan(detection_ap([found((0.9, A))], [objects([], [A])], 0))


def test_proposal_recall():
    truth = [objects([A, B], [C]), objects([A, B]), objects([])]
    assert proposal_recall([boxes([(1, 1, 10, 5), C]), boxes([]), boxes([A])], truth) == 25


def plain_ap(detections, truth):
    """`detections` are (score, picture, box), and `truth` has (box, is difficult) for each picture."""

    def area(left, top, right, bottom):
        return max(right - left + 1, 0) * max(bottom - top + 1, 0)

    def overlap(a, b):
        shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
        return Fraction(shared, area(*a) + area(*b) - shared)

    taken, right, wrong, curve = set(), 0, 0, []
    positives = sum(not difficult for picture in truth for _, difficult in picture)
    for _, picture, box in sorted(detections, reverse=True):
        overlaps = [overlap(box, own) for own, _ in truth[picture]]
        best = overlaps.index(max(overlaps))
        if overlaps[best] >= 0.5 and truth[picture][best][1]:
            continue
        if overlaps[best] >= 0.5 and (picture, best) not in taken:
            taken.add((picture, best))
            right += 1
        else:
            wrong += 1
        curve.append((Fraction(right, positives), right / (right + wrong)))
    return 100 * np.mean([max((p for r, p in curve if r >= Fraction(i, 10)), default=0) for i in range(11)])


@pytest.mark.parametrize("seed", range(5))
def test_crowded_pictures_against_a_plain_loop(seed):
    rng = np.random.default_rng(seed)

    def box():
        return (*rng.integers(1, 9, 2).tolist(), *rng.integers(12, 20, 2).tolist())

    truth = [[(box(), place == 2) for place in range(3)] for _ in range(20)]
    detections = [(score / 256, int(rng.integers(20)), box()) for score in rng.permutation(150).tolist()]
    ours = detection_ap(
        [found(*((score, box) for score, where, box in detections if where == picture)) for picture in range(20)],
        [objects([a, b], [c]) for (a, _), (b, _), (c, _) in truth],
        0,
    )
    assert 10 < ours < 90
    assert ours == pytest.approx(plain_ap(detections, truth))

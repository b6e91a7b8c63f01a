"""Average precision, in percent. Equal scores pass a threshold together, so the data's order never matters."""

import numpy as np


def eleven_point_ap(scores: np.ndarray, hits: np.ndarray, positives: int) -> float:
    """VOC 2007's AP: the mean, over recalls of i/10, of the best precision at that recall or more.

    `hits` says which of the scored items are right, and `positives` how many there were to find. NaN if none.
    """
    if not positives:
        return float("nan")
    found, taken = _at_each_threshold(scores, hits)
    # In whole numbers, as 3 * 0.1 is more than 0.3.
    return 100 * float(np.mean([(found / taken)[10 * found >= i * positives].max(initial=0) for i in range(11)]))


def classification_ap(scores: np.ndarray, labels: np.ndarray) -> float:
    """Of one class, with VOC's labels: a picture marked 0, as difficult, is neither right nor wrong."""
    judged = labels != 0
    return eleven_point_ap(scores[judged], labels[judged] == 1, int((labels == 1).sum()))


def retrieval_map(distances_QD: np.ndarray, query_classes: np.ndarray, database_classes: np.ndarray) -> float:
    """The mean over queries of the precision at each item of the query's class, over the whole ranking."""
    precisions = []
    for distances, wanted in zip(distances_QD, query_classes, strict=True):
        found, taken = _at_each_threshold(-distances, database_classes == wanted)
        precisions.append(np.diff(found, prepend=0) @ (found / taken) / found[-1])
    return 100 * float(np.mean(precisions))


def _at_each_threshold(scores: np.ndarray, hits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the highest score down: how many hits, and how many items, score that much or more."""
    _, level, counts = np.unique(-np.asarray(scores, np.float64), return_inverse=True, return_counts=True)
    return np.bincount(level[np.asarray(hits, bool)], minlength=len(counts)).cumsum(), counts.cumsum()

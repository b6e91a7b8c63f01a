"""Average precision and ranks. Tied items are treated alike, so the order of the data changes nothing."""

import numpy as np

from ttn_fast.index.backends import backend

_DISTANCES_AT_ONCE, _PAIRS_AT_ONCE = 2**23, 256
_TIE = 1e-9  # a matrix product may round equal rows differently


def eleven_point_ap(scores: np.ndarray, hits: np.ndarray, positives: int) -> float:
    """VOC 2007's AP: the mean, over recalls of i/10, of the best precision at that recall or more.

    `hits` says which of the scored items are right, and `positives` how many there were to find. NaN if none.
    """
    if not positives:
        return float("nan")
    # From the highest score down: how many hits, and how many items, score that much or more.
    _, level, counts = np.unique(-np.asarray(scores, np.float64), return_inverse=True, return_counts=True)
    found, taken = np.bincount(level[np.asarray(hits, bool)], minlength=len(counts)).cumsum(), counts.cumsum()
    # In whole numbers, as 3 * 0.1 is more than 0.3.
    return 100 * float(np.mean([(found / taken)[10 * found >= i * positives].max(initial=0) for i in range(11)]))


def classification_ap(scores: np.ndarray, labels: np.ndarray) -> float:
    """Of one class, with VOC's labels: a picture marked 0, as difficult, is neither right nor wrong."""
    judged = labels != 0
    return eleven_point_ap(scores[judged], labels[judged] == 1, int((labels == 1).sum()))


def retrieval_map(distances_QD: np.ndarray, query_classes: np.ndarray, database_classes: np.ndarray) -> float:
    """The mean over queries of the precision at each item of the query's class, over the whole ranking."""
    from sklearn.metrics import average_precision_score

    queries = zip(distances_QD, query_classes, strict=True)
    return 100 * float(np.mean([average_precision_score(database_classes == own, -row) for row, own in queries]))


def pair_ranks(
    texts_AK: np.ndarray,
    images_IK: np.ndarray,
    article_of_pair: np.ndarray,
    metric: str = "kl",
    image_of_pair: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """From 1: each article's rank of its nearest own image, and each image's rank of its nearest own article.

    Without `image_of_pair`, each image is in one pair, and in the pairs' order.
    """
    image_of_pair = np.arange(len(images_IK)) if image_of_pair is None else image_of_pair
    nearest_image, nearest_text = np.full(len(texts_AK), np.inf), np.full(len(images_IK), np.inf)
    for start in range(0, len(image_of_pair), _PAIRS_AT_ONCE):
        articles, pictures = (each[start : start + _PAIRS_AT_ONCE] for each in (article_of_pair, image_of_pair))
        of_pairs = backend(metric)(images_IK[pictures]).distances(texts_AK[articles]).diagonal()
        np.minimum.at(nearest_image, articles, of_pairs)
        np.minimum.at(nearest_text, pictures, of_pairs)

    text_ranks, image_ranks = np.empty(len(texts_AK), np.int64), np.zeros(len(images_IK), np.int64)
    images, at_once = backend(metric)(images_IK), max(1, _DISTANCES_AT_ONCE // len(images_IK))
    for start in range(0, len(texts_AK), at_once):
        distances = images.distances(texts_AK[some := slice(start, start + at_once)])
        text_ranks[some] = (distances <= nearest_image[some, None] + _TIE).sum(axis=1)
        image_ranks += (distances <= nearest_text + _TIE).sum(axis=0)
    return text_ranks, image_ranks


def all_distances(texts_AK: np.ndarray, images_IK: np.ndarray, metric: str) -> np.ndarray:
    """`[texts, images]`. Equal rows are computed once, so that they tie exactly."""
    (texts, rows), (images, columns) = (np.unique(each, axis=0, return_inverse=True) for each in (texts_AK, images_IK))
    return backend(metric)(images).distances(texts)[np.ix_(rows.ravel(), columns.ravel())]


def recalls(ranks: np.ndarray) -> dict[str, float]:
    at_k = {f"recall_at_{k}": round(100 * float(np.mean(ranks <= k)), 2) for k in (1, 5, 10)}
    return at_k | {"median_rank": float(np.median(ranks))}

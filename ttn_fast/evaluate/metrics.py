"""Average precision and ranks. Equal scores count alike, so the order of the data changes nothing."""

import numpy as np

from ttn_fast.kernels.kl_reference import FLOOR
from ttn_fast.text.vector_space import unit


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


_DISTANCES_AT_ONCE = 2**23
_TIE = 1e-9  # a matrix product may round equal rows differently


def pair_ranks(
    texts_AK: np.ndarray,
    images_IK: np.ndarray,
    article_of_pair: np.ndarray,
    measure: str = "kl",
    image_of_pair: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """From 1: each article's rank of its nearest own image, and each image's rank of its nearest own article.

    Without `image_of_pair`, each image is in one pair, and in the pairs' order.
    """
    image_of_pair = np.arange(len(images_IK)) if image_of_pair is None else image_of_pair
    own_terms, texts, images = _terms(texts_AK, images_IK, measure)
    of_pairs = own_terms[article_of_pair] - (texts[article_of_pair] * images[image_of_pair]).sum(axis=1)
    nearest_image, nearest_text = np.full(len(texts), np.inf), np.full(len(images), np.inf)
    np.minimum.at(nearest_image, article_of_pair, of_pairs)
    np.minimum.at(nearest_text, image_of_pair, of_pairs)

    text_ranks, image_ranks = np.empty(len(texts), np.int64), np.zeros(len(images), np.int64)
    at_once = max(1, _DISTANCES_AT_ONCE // len(images))
    for start in range(0, len(texts), at_once):
        some = slice(start, start + at_once)
        distances = own_terms[some, None] - texts[some] @ images.T
        text_ranks[some] = (distances <= nearest_image[some, None] + _TIE).sum(axis=1)
        image_ranks += (distances <= nearest_text + _TIE).sum(axis=0)
    return text_ranks, image_ranks


def all_distances(texts_AK: np.ndarray, images_IK: np.ndarray, measure: str) -> np.ndarray:
    """`[texts, images]`. Not by BLAS, so that equal rows tie exactly."""
    own_terms, texts, images = _terms(texts_AK, images_IK, measure)
    return own_terms[:, None] - np.einsum("ak,ik->ai", texts, images)


def scores(ranks: np.ndarray) -> dict[str, float]:
    recalls = {f"recall_at_{k}": round(100 * float(np.mean(ranks <= k)), 2) for k in (1, 5, 10)}
    return recalls | {"median_rank": float(np.median(ranks))}


def _terms(texts_AK: np.ndarray, images_IK: np.ndarray, measure: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Either distance is a term of the text's own, less the product of the other two."""
    texts, images = texts_AK.astype(np.float64), images_IK.astype(np.float64)
    if measure == "kl":
        return (texts * np.log(np.maximum(texts, FLOOR))).sum(axis=1), texts, np.log(np.maximum(images, FLOOR))
    return np.ones(len(texts)), unit(texts), unit(images)

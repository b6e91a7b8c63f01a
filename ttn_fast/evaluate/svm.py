"""One-against-the-rest linear SVMs on standardised features, with the classes in parallel."""

import math
from collections.abc import Callable

import numpy as np
import psutil
from joblib import Parallel, delayed
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import thread_count

Rows = Callable[[np.ndarray], np.ndarray]  # the numbers of some pictures → their features

COSTS = "C from 2^-18 to 2^-13, doubled for each halving of the features below 4,096"

_PAPERS_WIDTH = 4096
_BYTES_PER_NUMBER = 24  # of memory for each feature value, in the copies that one fit makes
_WORTH_PROCESSES = 2**27  # feature values times fits. Less work than this is done sooner than a process starts


def costs(dimensions: int) -> np.ndarray:
    """The authors' values of C. Products of standardised rows grow with their width, so narrower ones need more."""
    return 2.0 ** (np.arange(-18, -12) + max(0, round(math.log2(_PAPERS_WIDTH / dimensions))))


def decisions(fitted: np.ndarray, signs_NC: np.ndarray, scored: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """`[scored pictures, classes, tries]`, where `choices[class, try]` picks from `costs`. A sign of 0 is ignored."""
    scaler = StandardScaler(copy=False)
    features, tried = scaler.fit_transform(fitted.astype(np.float64)), costs(fitted.shape[1])[choices]
    fitting = psutil.virtual_memory().available // (_BYTES_PER_NUMBER * features.size)
    workers = min(thread_count(), fitting) if features.size * tried.size > _WORTH_PROCESSES else 1
    # Processes, as liblinear's threads would share one random generator.
    jobs = (delayed(_planes)(features, signs, own) for signs, own in zip(signs_NC.T, tried, strict=True))
    planes = []
    with Progress("SVMs", len(tried)) as progress:
        for of_class in Parallel(max(workers, 1), return_as="generator")(jobs):
            planes += of_class
            progress.advance()
    weights = np.transpose(planes)
    return (scaler.transform(scored.astype(np.float64)) @ weights[:-1] + weights[-1]).reshape(-1, *tried.shape)


def every_cost(classes: int) -> np.ndarray:
    """The `choices` that try every C for every class."""
    return np.tile(np.arange(len(costs(_PAPERS_WIDTH))), (classes, 1))


def best(scores: np.ndarray) -> int:
    """The place of the highest score. Of several that tie, as they do on few pictures, the middle one."""
    tied = np.flatnonzero(scores == scores.max())
    return int(tied[len(tied) // 2])


def classify(
    rows: Rows, labels: np.ndarray, fit: np.ndarray, val: np.ndarray, test: np.ndarray, refit: bool
) -> np.ndarray:
    """A label for each of `test`, with the one C that does best on `val`. With `refit`, `val` then joins `fit`."""
    classes = np.unique(labels[fit])

    def predicted(fitted: np.ndarray, scored: np.ndarray, choices: np.ndarray) -> np.ndarray:
        signs = np.where(labels[fitted, None] == classes, 1, -1)
        return classes[decisions(rows(fitted), signs, rows(scored), choices).argmax(axis=1)]

    tries = predicted(fit, np.concatenate([val, test]), every_cost(len(classes)))
    choice = best((tries[: len(val)] == labels[val, None]).sum(axis=0))
    if refit:
        return predicted(np.concatenate([fit, val]), test, np.full((len(classes), 1), choice))[:, 0]
    return tries[len(val) :, choice]


def classify_holding_out(rows: Rows, labels: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """For a set without a validation split: every fifth picture of each class chooses C."""
    held = place_in_class(labels[train]) % 5 == 1  # never a class's only picture
    return classify(rows, labels, train[~held], train[held], test, refit=True)


def place_in_class(labels: np.ndarray) -> np.ndarray:
    """For each picture, how many earlier ones have its label."""
    order, places = np.argsort(labels, kind="stable"), np.empty(len(labels), np.int64)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places


def _planes(features: np.ndarray, signs: np.ndarray, tried: np.ndarray) -> list[np.ndarray]:
    """For each C, the weights and then the intercept."""
    if not signs.all():
        features, signs = features[signs != 0], signs[signs != 0]
    svms = (LinearSVC(C=cost, dual=True, max_iter=10_000, random_state=0).fit(features, signs) for cost in tried)
    return [np.append(svm.coef_, svm.intercept_) for svm in svms]

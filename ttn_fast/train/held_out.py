"""Scoring the held-out pictures, beside what guessing would score, and keeping the weights that do best on them.

A network that has memorised its pictures is above all too sure of itself on others. So before weights are compared,
their logits are drawn towards those of the mean target by one factor, the `confidence`. That is temperature scaling
(Guo et al. 2017), and it folds into fc8. Among a few articles some factor and some step will do well by luck, so both
choices rest on the `sure_gain` over guessing: the lower end of its 95% interval.
"""

import math

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from ttn_fast.index.backends import backend
from ttn_fast.models.losses import Loss

RECALL_AT = 10
FIGURES = ("held_out_loss", "baseline_loss", "sure_gain", "confidence", "held_out_recall", "chance_recall")
_CONFIDENCES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02)  # at 0, all pictures would look alike
_GROUPS = 32  # of whole articles, whose pictures are not independent. Their spread gives the interval


def loss_figures(
    loss: Loss, logits_NK: Tensor, targets_NK: Tensor, owners_N: np.ndarray, guess_K: Tensor, calibrates: bool
) -> dict[str, float]:
    """`guess_K` are the logits of the mean target. `owners_N` numbers the pictures' articles from 0."""
    groups = [np.flatnonzero(owners_N % _GROUPS == group) for group in range(min(owners_N.max() + 1, _GROUPS))]
    shares_G = np.array([len(group) for group in groups]) / len(owners_N)

    def losses_at(confidence: float) -> np.ndarray:
        scaled_NK = guess_K.lerp(logits_NK, confidence)
        return np.array([float(loss.function(scaled_NK[group], targets_NK[group])) for group in groups])

    def sure_gain(confidence: float) -> float:
        gains_G, freedom = baseline_G - tried[confidence], max(len(groups) - 1, 1)
        error = np.linalg.norm(shares_G * (gains_G - shares_G @ gains_G)) * math.sqrt(len(groups) / freedom)
        return float(shares_G @ gains_G - stdtrit(freedom, 0.975) * error)

    baseline_G, tried = losses_at(0), {each: losses_at(each) for each in (_CONFIDENCES if calibrates else [1])}
    confidence = max(tried, key=sure_gain)
    figures = {"held_out_loss": float(shares_G @ tried[confidence]), "baseline_loss": float(shares_G @ baseline_G)}
    return figures | {"sure_gain": max(sure_gain(confidence), 0)} | ({"confidence": confidence} if calibrates else {})


def recall_figures(texts_AD: np.ndarray, images_ND: np.ndarray, owners_N: np.ndarray, metric: str) -> dict[str, float]:
    """The share of the articles that find a picture of their own among the first ten. A tie counts against them."""
    distances_AN = backend(metric)(images_ND).distances(texts_AD)
    is_own_AN = owners_N == np.arange(len(texts_AD))[:, None]
    nearest_A1 = distances_AN.min(1, keepdims=True, where=is_own_AN, initial=np.inf)
    ahead_A = (~(distances_AN > nearest_A1) & ~is_own_AN).sum(1)
    count, shown = len(owners_N), min(RECALL_AT, len(owners_N))
    misses = [math.comb(count - own, shown) / math.comb(count, shown) for own in is_own_AN.sum(1).tolist()]
    return {"held_out_recall": float(np.mean(ahead_A < RECALL_AT)), "chance_recall": 1 - float(np.mean(misses))}


class BestWeights:
    """A copy of the latest weights whose gain reaches the highest `sure_gain` so far. Checkpoints hold its `state`.

    Where the held-out pictures cannot tell two apart, the later know the corpus's own better, and users search those.
    """

    def __init__(self, weights: dict[str, Tensor], guess_K: Tensor) -> None:
        self.weights, self._guess_K = {name: weight.clone() for name, weight in weights.items()}, guess_K
        self.step, self._gain = torch.tensor(0), torch.tensor(0, dtype=torch.float64)

    @property
    def state(self) -> dict[str, Tensor]:
        return {
            f"best/{name}": tensor for name, tensor in (self.weights | {"step": self.step, "gain": self._gain}).items()
        }

    def offer(self, step: int, weights: dict[str, Tensor], figures: dict[str, float]) -> None:
        if max(figures["baseline_loss"] - figures["held_out_loss"], 0) < self._gain:
            return
        self.step.fill_(step)
        self._gain.clamp_(min=figures["sure_gain"])
        for name, kept in self.weights.items():
            kept.copy_(weights[name])
        self.weights["fc8.weight"].mul_(figures["confidence"])
        (bias := self.weights["fc8.bias"]).lerp_(self._guess_K.to(bias.device), 1 - figures["confidence"])

"""Scoring the held-out pictures, beside what guessing would score, and keeping the weights that do best on them.

A network that has memorised its pictures is above all too sure of itself on others. So before weights are compared,
their logits are drawn towards those of the mean target, by the one factor that suits the held-out pictures. That is
temperature scaling (Guo et al. 2017), and it folds into fc8.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ttn_fast.index.backends import backend
from ttn_fast.models.losses import Loss

RECALL_AT = 10
_CONFIDENCES = [step / 20 for step in range(20, 1, -1)]  # never 0, at which all pictures would look alike


def loss_figures(
    loss: Loss, logits_NK: Tensor, targets_NK: Tensor, guess_K: Tensor, calibrates: bool
) -> dict[str, float]:
    """`guess_K` are the logits of the training set's mean target."""

    def loss_at(confidence: float) -> float:
        return float(loss.function(guess_K.lerp(logits_NK, confidence), targets_NK))

    confidence = min(_CONFIDENCES, key=loss_at) if calibrates else 1.0
    figures = {"held_out_loss": loss_at(confidence), "baseline_loss": loss_at(0)}
    return figures | ({"confidence": confidence} if calibrates else {})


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
    """A copy of the weights with the lowest held-out loss so far. Checkpoints hold its `state`."""

    def __init__(self, weights: dict[str, Tensor], guess_K: Tensor) -> None:
        self.weights, self._guess_K = {name: weight.clone() for name, weight in weights.items()}, guess_K
        self.step, self._loss = torch.tensor(0), torch.tensor(math.inf, dtype=torch.float64)

    @property
    def state(self) -> dict[str, Tensor]:
        return {
            f"best/{name}": tensor for name, tensor in (self.weights | {"step": self.step, "loss": self._loss}).items()
        }

    def offer(self, step: int, weights: dict[str, Tensor], figures: dict[str, float]) -> None:
        if not figures["held_out_loss"] <= self._loss:
            return
        self.step.fill_(step)
        self._loss.fill_(figures["held_out_loss"])
        for name, kept in self.weights.items():
            kept.copy_(weights[name])
        self.weights["fc8.weight"].mul_(figures["confidence"])
        (bias := self.weights["fc8.bias"]).lerp_(self._guess_K.to(bias.device), 1 - figures["confidence"])

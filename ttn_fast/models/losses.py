"""The losses. Each brings the activation that turns logits into `prob`, and the metric that `prob` is searched by.

A text search needs the metric, so torch is not imported until a loss is computed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ttn_fast.config.settings import ModelSettings
from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text import text_model

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Loss:
    function: Callable[[Tensor, Tensor], Tensor]  # of logits and targets, both [batch, outputs]; a mean over the batch
    activation: Callable[[Tensor], Tensor]  # logits → `prob`, in the space of the text encoder's vectors
    best_logits: Callable[[Tensor], Tensor]  # for these targets; a short run starts at those of the mean target
    metric: str  # a key of `index.backends.BACKENDS`
    name: str = ""


def _sigmoid_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    from ttn_fast.kernels.sigmoid_cross_entropy import sigmoid_cross_entropy

    return sigmoid_cross_entropy(logits, targets)


def _softmax_kl(logits: Tensor, targets: Tensor) -> Tensor:
    return (targets.xlogy(targets) - targets * logits.log_softmax(1)).sum(1).mean()


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(1)


def _log(targets: Tensor) -> Tensor:
    return targets.clamp(min=1e-6).log()


def _sigmoids_summing_to_one(logits: Tensor) -> Tensor:
    """Through their logarithms, which stay finite where the sigmoids all underflow."""
    from torch.nn.functional import logsigmoid

    return logsigmoid(logits).softmax(1)


def _signed_sigmoids(logits: Tensor) -> Tensor:
    return (logits / 2).tanh()


def _logit(targets: Tensor) -> Tensor:
    return targets.logit(eps=1e-6)


LOSSES = {
    "sigmoid": Loss(_sigmoid_cross_entropy, _sigmoids_summing_to_one, _logit, "kl", "sigmoid"),  # the paper's
    "signed-sigmoid": Loss(_sigmoid_cross_entropy, _signed_sigmoids, _logit, "cosine", "sigmoid"),  # for vectors in ±1
    "kl": Loss(_softmax_kl, _softmax, _log, "kl", "kl"),
}


def choose_loss(settings: ModelSettings, text: Artefact, name: str | None = None) -> Loss:
    """The network's own loss, or else `train.loss` for the text encoder of `text`, which is TARGETS or a MODEL.

    `name` is that setting. By default it is the MODEL's.
    """
    if settings.spec.loss:
        return LOSSES[settings.spec.loss]
    of_text = text_model.metric(text)
    if (name or text.settings.get("train.loss")) != "kl":
        return replace(
            LOSSES["sigmoid" if of_text == "kl" else "signed-sigmoid"], metric=of_text, name=name or "sigmoid"
        )
    if of_text != "kl":
        raise InputError(
            f"train.loss=kl needs targets that are distributions, such as LDA's, and {text.path} holds vectors. "
            "Use train.loss=sigmoid or joint."
        )
    return LOSSES["kl"]


def metric(model: Artefact, layer: str = "prob") -> str:
    """What a MODEL's vectors of that layer are compared by."""
    return choose_loss(ModelSettings.stored(model.settings), model).metric if layer == "prob" else "cosine"

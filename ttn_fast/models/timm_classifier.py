"""A timm model that a user trained with its own classifier, on inputs that they normalised their own way."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ttn_fast.models.plain import normalised
from ttn_fast.models.timm_net import TimmNet

NORMALISATION = "normalisation"  # among the weights, which tells them from a `TimmNet`'s


class TimmClassifier(TimmNet):
    """Its classifier is fc8. Nothing lies between that and pool5, so fc6 and fc7 are pool5 again."""

    normalisation: Tensor

    def add_dense_layers(self, inputs: int, topics: int) -> None:
        self.fc8 = nn.Linear(inputs, topics)
        self.register_buffer(NORMALISATION, torch.eye(3, 4))

    def dense_stages(self, pool5: Tensor) -> Iterator[tuple[str, Tensor]]:
        yield from ((name, pool5) for name in ("fc6", "fc7"))
        yield "prob", self.fc8(pool5)

    def _normalised(self, bgr: Tensor) -> Tensor:
        return normalised(bgr, self.normalisation)

"""What every network shares: the dense layers over pool5, and what training and embedding ask of it.

A network computes in the type of its weights. Mixed precision lowers those; biases, norms and heads stay in float32.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ttn_fast.config.settings import JOINT, ModelSettings, check_layer
from ttn_fast.errors import InputError
from ttn_fast.kernels.bias_relu_pool_lrn import bias_relu_pool_lrn
from ttn_fast.kernels.crop_flip_normalise import PACKED_CHANNELS, unpack
from ttn_fast.kernels.dropout import dropout
from ttn_fast.kernels.tensors import accumulator
from ttn_fast.models.joint import JointHead, Texts
from ttn_fast.models.losses import Loss
from ttn_fast.storage.artefact import Artefact

Trunk = Generator[tuple[str, Tensor], None, Tensor]  # yields the stages before pool5, and returns pool5
_HEADS_AND_BACKBONE = ("fc8.", "joint.", "backbone.")


class Network(nn.Module, ABC):
    """Takes `[n, 3, h, w]` BGR images on a 0–255 scale less the mean, or those packed, and gives topic logits.

    A subclass builds its layers, calls `add_dense_layers`, and defines `trunk`.
    """

    step: Tensor
    joint: JointHead | None
    first_sample = 0  # this rank's place in the whole batch, which dropout draws by
    seen = np.empty(0, np.uint64)  # hashes of the pictures that it had trained on when a user loaded it

    def __init__(self, settings: ModelSettings, outputs: int, seed: int, loss: Loss) -> None:
        super().__init__()
        self.settings, self.seed, self.loss = settings, seed, loss
        self.joint = None
        # Dropout's clock. It advances by itself, so the network also trains in a user's own loop.
        self.register_buffer("step", torch.tensor(0, device="cpu"), persistent=False)

    @abstractmethod
    def trunk(self, images: Tensor) -> Trunk: ...

    @property
    def is_clip_like(self) -> bool:
        """If so, pool5 lies in the space of a text tower."""
        return False

    @property
    def gains_from_int8(self) -> bool:
        return False

    def fc6_input(self, pool5: Tensor) -> Tensor:
        return pool5.flatten(1).to(self.fc6.weight.dtype)

    def initialise(self, mean_targets: Tensor) -> None:
        """Start by predicting the mean target, so that a short run spends no steps on learning it."""
        self.fc8.weight.mul_(0.1)
        self.fc8.bias.copy_(self.loss.best_logits(mean_targets))

    @classmethod
    def from_weights(cls, model: Artefact, weights: dict[str, Tensor], *arguments: Any) -> Self:
        """`arguments` are the constructor's."""
        (network := cls(*arguments)).load_state_dict(weights)
        return network

    def save_extras(self, folder: Path) -> None:
        """Write what `from_weights` needs beside the settings and the weights."""

    def unpacked(self, images: Tensor) -> Tensor:
        """`[n, 3, h, w]`, whichever form they came in."""
        return unpack(images, self.settings.crop_size) if images.shape[1] == PACKED_CHANNELS else images

    def forward(self, images: Tensor, texts: Texts | None = None) -> Any:
        """With `texts`, also the joint head's logits for each pair of a picture and a text."""
        found = {name: values for name, values in self.stages(images, texts is not None) if name in ("pool5", "prob")}
        return found["prob"] if texts is None else (found["prob"], self.joint_logits(found["pool5"], texts))

    def joint_logits(self, pool5: Tensor, texts: Texts) -> Tensor:
        assert self.joint
        x = self.joint_input(pool5)
        if self.training and self.settings.is_pretrained and not self.is_clip_like:  # with it, the others underfit
            x = dropout(x, self.settings.dropout, ~self.seed, self.step, self.first_sample)
        return self.joint(x, texts)

    def joint_input(self, pool5: Tensor) -> Tensor:
        return accumulator(self.fc6_input(pool5))

    def joint_vectors(self, pool5: Tensor) -> Tensor:
        if not self.joint:
            raise InputError("This network has no layer joint. Train it with --set model.joint=128.")
        return self.joint.encode_image(self.joint_input(pool5))

    def features(self, images: Tensor, layer: str) -> Tensor:
        """`[n, d]` float32 activations, after ReLU. `prob` is the loss's activation of the logits."""
        return self.features_of(images, [layer])[layer]

    def features_of(self, images: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        """`features` of several layers from one pass, which stops at the last of them. Also takes `max5`."""
        return self.features_from(self.pool5(images), layers)

    def features_from(self, pool5: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        wanted, found = {layer if layer == "max5" else check_layer(layer) for layer in layers}, {}
        if "max5" in wanted:  # conv5's global maximum, as pool5's windows cover all of it
            found["max5"] = pool5.amax((2, 3)).float()
        if JOINT in wanted:
            found[JOINT] = self.joint_vectors(pool5).float()
        for name, values in itertools.chain([("pool5", pool5)], self.dense_stages(pool5)):
            if name in wanted:
                found[name] = values.flatten(1).float()
            if len(found) == len(wanted):
                break
        if "prob" in found:
            found["prob"] = self.loss.activation(found["prob"])
        return found

    def pool5(self, images: Tensor) -> Tensor:
        return next(values for name, values in self.stages(images) if name == "pool5")

    def for_inference(self, dtype: torch.dtype, int8: bool = False) -> torch.dtype:
        """Like `compute_in`, for weights that never change again. Returns the type to give it images in."""
        self.compute_in(dtype)
        return dtype

    def compute_in(self, dtype: torch.dtype) -> Self:
        for weight in map(self.get_parameter, self.hidden_weights()):
            weight.data = weight.data.to(dtype)
        return self

    def compile_trunk(self) -> None:
        """Have `torch.compile` run the layers before pool5 in training."""
        raise InputError(
            f"train.compile is for a timm network or a fine-tuned backbone, and {self.settings.backbone} is neither. "
            "Leave it out."
        )

    def hidden_weights(self) -> list[str]:
        """The names of the matrices and filters that mixed precision lowers, and that Muon orthogonalises."""
        named = self.named_parameters()
        return [name for name, weight in named if weight.ndim > 1 and not name.startswith(_HEADS_AND_BACKBONE)]

    def add_dense_layers(self, inputs: int, topics: int) -> None:
        self.fc6 = nn.Linear(inputs, self.settings.hidden)
        self.fc7 = nn.Linear(self.settings.hidden, self.settings.hidden)
        self.fc8 = nn.Linear(self.settings.hidden, topics)

    def stages(self, images: Tensor, has_texts: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Each layer's output in turn, computed as it is asked for. The last is the logits.

        Under the `joint` loss only that head shapes pool5. Without texts, as in fine-tuning, the logits must.
        """
        x = yield from self.trunk(images)
        yield "pool5", x
        yield from self.dense_stages(x.detach() if has_texts and self.loss.name == "joint" else x)

    def dense_stages(self, pool5: Tensor) -> Iterator[tuple[str, Tensor]]:
        x = self.fc6_input(pool5)
        for name, layer, stream in (("fc6", self.fc6, 0), ("fc7", self.fc7, 1)):
            x = bias_relu_pool_lrn(F.linear(x, layer.weight)[:, :, None, None], layer.bias).flatten(1)
            yield name, x
            if self.training:
                x = dropout(x, self.settings.dropout, 2 * self.seed + stream, self.step, self.first_sample)
        if self.training:
            self.step += 1
        yield "prob", self.fc8(accumulator(x))

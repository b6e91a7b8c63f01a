"""CaffeNet on the fused operators. Its parameters have Caffe's names and shapes.

The network computes in the type of its weights. Mixed precision lowers those; biases, norms and fc8 stay in float32.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ttn_fast.kernels.bias_relu_pool_lrn import Pool, bias_relu_pool_lrn
from ttn_fast.kernels.crop_flip_normalise import CELL, PACKED_CHANNELS, pack
from ttn_fast.kernels.dropout import dropout
from ttn_fast.kernels.tensors import accumulator
from ttn_fast.model.settings import ModelSettings, check_layer

_POOL = Pool(window=3, stride=2)
_Trunk = Generator[tuple[str, Tensor], None, Tensor]


class CaffeNet(nn.Module):
    """Takes `[n, 3, h, w]` BGR images on a 0–255 scale less the mean, or those packed, and gives topic logits."""

    step: Tensor
    first_sample = 0  # this process's place in the whole batch, which dropout draws by

    def __init__(self, settings: ModelSettings, topics: int, seed: int = 0, measure: str = "kl") -> None:
        super().__init__()
        self.settings, self.seed, self.measure = settings, seed, measure
        self.has_batch_norm = settings.backbone == "caffenet-bn"
        c1, c2, c3, c4, c5 = settings.channels
        groups, bias = (1, False) if self.has_batch_norm else (2, True)
        pool5_side = _POOL.output_size(_POOL.output_size(_POOL.output_size((settings.crop_size - 11) // CELL + 1)))

        self.conv1 = nn.Conv2d(3, c1, 11, stride=CELL)
        self.conv2 = nn.Conv2d(c1, c2, 5, padding=2, groups=groups)
        self.conv3 = nn.Conv2d(c2, c3, 3, padding=1, bias=bias)
        self.conv4 = nn.Conv2d(c3, c4, 3, padding=1, groups=groups, bias=bias)
        self.conv5 = nn.Conv2d(c4, c5, 3, padding=1, groups=groups, bias=bias)
        self.fc6 = nn.Linear(c5 if self.has_batch_norm else c5 * pool5_side**2, settings.hidden)
        self.fc7 = nn.Linear(settings.hidden, settings.hidden)
        self.fc8 = nn.Linear(settings.hidden, topics)
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, settings.channels if self.has_batch_norm else ()))
        # Dropout's clock. It advances by itself, so the network also trains in a user's own loop.
        self.register_buffer("step", torch.tensor(0), persistent=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return next(values for name, values in self.stages(images) if name == "prob")

    def features(self, images: Tensor, layer: str) -> Tensor:
        """`[n, d]` float32 activations, after ReLU. `prob` is the sigmoids: summing to 1 for KL, else in ±1."""
        return self.features_of(images, [layer])[layer]

    def features_of(self, images: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        """`features` of several layers from one pass, which stops at the last of them."""
        wanted, found = set(map(check_layer, layers)), {}
        for name, values in self.stages(images):
            if name in wanted:
                found[name] = values.flatten(1).float()
            if len(found) == len(wanted):
                break
        if (logits := found.get("prob")) is not None:
            found["prob"] = F.logsigmoid(logits).softmax(1) if self.measure == "kl" else (logits / 2).tanh()
        return found

    def compute_in(self, dtype: torch.dtype) -> Self:
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1 and not name.startswith("fc8."):
                parameter.data = parameter.data.to(dtype)
        return self

    def stages(self, images: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each layer's output in turn, computed as it is asked for. The last is the logits."""
        yield "conv1", (x := self._conv1(images))
        x = yield from self._batch_norm_trunk(x) if self.has_batch_norm else self._caffe_trunk(x)
        yield "pool5", x
        x = x.mean((2, 3)) if self.has_batch_norm else x.flatten(1)
        for name, layer, stream in (("fc6", self.fc6, 0), ("fc7", self.fc7, 1)):
            x = bias_relu_pool_lrn(F.linear(x, layer.weight)[:, :, None, None], layer.bias).flatten(1)
            yield name, x
            if self.training:
                x = dropout(x, self.settings.dropout, 2 * self.seed + stream, self.step, self.first_sample)
        if self.training:
            self.step += 1
        yield "prob", self.fc8(accumulator(x))

    def _conv1(self, images: Tensor) -> Tensor:
        if images.shape[1] != PACKED_CHANNELS:
            # Leave out the last pixels that no 11×11 window reaches, or padding would add a window.
            height, width = (side - (side - 11) % CELL for side in images.shape[2:])
            images = pack(images[:, :, :height, :width])
        return F.conv2d(images.to(self.conv1.weight.dtype), pack(self.conv1.weight))

    def _caffe_trunk(self, x: Tensor) -> _Trunk:
        """A convolution that is pooled gets its bias and ReLU in the pooling."""
        yield "pool1", (x := bias_relu_pool_lrn(x, _bias(self.conv1), _POOL, lrn=True))
        yield "conv2", (x := _convolve(x, self.conv2))
        yield "pool2", (x := bias_relu_pool_lrn(x, _bias(self.conv2), _POOL, lrn=True))
        yield "conv3", (x := bias_relu_pool_lrn(_convolve(x, self.conv3), _bias(self.conv3)))
        yield "conv4", (x := bias_relu_pool_lrn(_convolve(x, self.conv4), _bias(self.conv4)))
        yield "conv5", (x := _convolve(x, self.conv5))
        return bias_relu_pool_lrn(x, _bias(self.conv5), _POOL)

    def _batch_norm_trunk(self, x: Tensor) -> _Trunk:
        yield "pool1", (x := self.norms[0](bias_relu_pool_lrn(x, _bias(self.conv1), _POOL)))
        yield "conv2", (x := _convolve(x, self.conv2))
        yield "pool2", (x := self.norms[1](bias_relu_pool_lrn(x, _bias(self.conv2), _POOL)))
        for name, norm in zip(("conv3", "conv4", "conv5"), self.norms[2:], strict=True):
            yield name, (x := norm(self.get_submodule(name)(x)).relu_())
        return F.max_pool2d(x, *_POOL, ceil_mode=True)


def _convolve(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Without the bias, which the next operator adds."""
    return F.conv2d(x, conv.weight, None, conv.stride, conv.padding, groups=conv.groups)


def _bias(conv: nn.Conv2d) -> Tensor:
    assert conv.bias is not None
    return conv.bias

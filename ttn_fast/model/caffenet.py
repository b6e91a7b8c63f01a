"""CaffeNet on the fused operators. Its parameters have Caffe's names and shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ttn_fast.kernels.bias_relu_pool_lrn import Pool, bias_relu_pool_lrn
from ttn_fast.kernels.crop_flip_normalise import CELL, PACKED_CHANNELS, pack
from ttn_fast.model.network import Network, Trunk
from ttn_fast.model.settings import ModelSettings

_POOL = Pool(window=3, stride=2)


class CaffeNet(Network):
    def __init__(self, settings: ModelSettings, topics: int, seed: int = 0, measure: str = "kl") -> None:
        super().__init__(settings, seed, measure)
        self.has_batch_norm = settings.backbone == "caffenet-bn"
        c1, c2, c3, c4, c5 = settings.channels
        groups, bias = (1, False) if self.has_batch_norm else (2, True)
        pool5_side = _POOL.output_size(_POOL.output_size(_POOL.output_size((settings.crop_size - 11) // CELL + 1)))

        self.conv1 = nn.Conv2d(3, c1, 11, stride=CELL)
        self.conv2 = nn.Conv2d(c1, c2, 5, padding=2, groups=groups)
        self.conv3 = nn.Conv2d(c2, c3, 3, padding=1, bias=bias)
        self.conv4 = nn.Conv2d(c3, c4, 3, padding=1, groups=groups, bias=bias)
        self.conv5 = nn.Conv2d(c4, c5, 3, padding=1, groups=groups, bias=bias)
        self._add_dense_layers(c5 if self.has_batch_norm else c5 * pool5_side**2, topics)
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, settings.channels if self.has_batch_norm else ()))
        self.to(memory_format=torch.channels_last)

    def _trunk(self, images: Tensor) -> Trunk:
        yield "conv1", (x := self._conv1(images))
        return (yield from self._batch_norm_trunk(x) if self.has_batch_norm else self._caffe_trunk(x))

    def _for_fc6(self, pool5: Tensor) -> Tensor:
        return pool5.mean((2, 3)) if self.has_batch_norm else pool5.flatten(1)

    def _conv1(self, images: Tensor) -> Tensor:
        if images.shape[1] != PACKED_CHANNELS:
            # Leave out the last pixels that no 11×11 window reaches, or padding would add a window.
            height, width = (side - (side - 11) % CELL for side in images.shape[2:])
            images = pack(images[:, :, :height, :width])
        return F.conv2d(images.to(self.conv1.weight.dtype), pack(self.conv1.weight))

    def _caffe_trunk(self, x: Tensor) -> Trunk:
        """A convolution that is pooled gets its bias and ReLU in the pooling."""
        yield "pool1", (x := bias_relu_pool_lrn(x, _bias(self.conv1), _POOL, lrn=True))
        yield "conv2", (x := _convolve(x, self.conv2))
        yield "pool2", (x := bias_relu_pool_lrn(x, _bias(self.conv2), _POOL, lrn=True))
        yield "conv3", (x := bias_relu_pool_lrn(_convolve(x, self.conv3), _bias(self.conv3)))
        yield "conv4", (x := bias_relu_pool_lrn(_convolve(x, self.conv4), _bias(self.conv4)))
        yield "conv5", (x := _convolve(x, self.conv5))
        return bias_relu_pool_lrn(x, _bias(self.conv5), _POOL)

    def _batch_norm_trunk(self, x: Tensor) -> Trunk:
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

"""The dense layers of CaffeNet on a pretrained backbone, whose one vector an image stands as pool5."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ttn_fast.config.settings import ModelSettings
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR, PACKED_CHANNELS, unpack
from ttn_fast.kernels.tensors import accumulator
from ttn_fast.models.network import Network, Trunk
from ttn_fast.models.plain import Backbone


class PretrainedNet(Network):
    """In place of images it also takes their pool5, `[n, d]`, which a frozen backbone computes only once."""

    def __init__(
        self, settings: ModelSettings, backbone: Backbone, topics: int, seed: int = 0, measure: str = "kl"
    ) -> None:
        super().__init__(settings, seed, measure)
        self.backbone = backbone
        self._add_dense_layers(backbone.description["width"], topics)
        self._lowered: torch.dtype | None = None

    def compute_in(self, dtype: torch.dtype) -> Self:
        """The backbone keeps its float32 weights, and autocast knows which of its operators bear less."""
        self._lowered = None if dtype == torch.float32 else dtype
        return super().compute_in(dtype)

    def _trunk(self, images: Tensor) -> Trunk:
        yield from ()
        if images.ndim == 2:
            return images
        bgr = accumulator(unpack(images, self.settings.crop_size) if images.shape[1] == PACKED_CHANNELS else images)
        rgb = (bgr + bgr.new_tensor(MEAN_BGR)[:, None, None]).flip(1)
        with torch.autocast(rgb.device.type, self._lowered, enabled=self._lowered is not None):
            return accumulator(self.backbone(rgb))

    def _for_fc6(self, pool5: Tensor) -> Tensor:
        """Backbones differ widely in scale."""
        return F.layer_norm(pool5, pool5.shape[1:]).to(self.fc6.weight.dtype)

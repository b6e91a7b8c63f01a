"""The dense layers of CaffeNet on a pretrained backbone, whose one vector an image stands as pool5."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ttn_fast.config.settings import ModelSettings
from ttn_fast.errors import InputError
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.kernels.tensors import accumulator
from ttn_fast.models.backbones import published_backbone, stored_backbone
from ttn_fast.models.joint import Texts
from ttn_fast.models.losses import LOSSES, Loss
from ttn_fast.models.network import Network, Trunk
from ttn_fast.models.operators import FrozenOperators, in_parts
from ttn_fast.models.plain import Backbone
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.private import public_name
from ttn_fast.utils.files import write_json

_BACKBONE = "backbone.json"


class PretrainedNet(Network):
    """In place of images it also takes their pool5, `[n, d]`, which a frozen backbone computes only once."""

    _mean_bgr: Tensor

    def __init__(
        self, settings: ModelSettings, outputs: int, seed: int, loss: Loss, backbone: Backbone | None = None
    ) -> None:
        super().__init__(settings, outputs, seed, loss)
        with torch.random.fork_rng(devices=[]):  # what its library draws must not change the dense layers' start
            self.backbone = backbone or published_backbone(settings)
        if outputs:
            self.add_dense_layers(self.backbone.description["width"], outputs)
        self._lowered: torch.dtype | None = None
        self._operators: FrozenOperators | None = None
        self._compiled: Callable[[Tensor], Tensor] | None = None
        self.register_buffer("_mean_bgr", torch.tensor(MEAN_BGR)[:, None, None], persistent=False)

    @property
    def is_clip_like(self) -> bool:
        return self.backbone.description.get("joint", False)

    @property
    def gains_from_int8(self) -> bool:
        """Only dense layers are lowered to it. A transformer's one convolution, of its patches, does little work."""
        dense, filters = ([w.numel() for w in self.backbone.parameters() if w.ndim == ndim] for ndim in (2, 4))
        return sum(dense) > sum(filters[1:])

    @classmethod
    def from_weights(cls, model: Artefact, weights: dict[str, Tensor], *arguments: Any) -> Self:
        own = {name.removeprefix("backbone."): weights[name] for name in weights if name.startswith("backbone.")}
        backbone = stored_backbone(arguments[0], json.loads(model.load(_BACKBONE, Path.read_bytes)), own)
        return super().from_weights(model, weights, *arguments, backbone)

    def save_extras(self, folder: Path) -> None:
        about = self.backbone.description
        write_json(folder / _BACKBONE, about | {"name": public_name(about["name"])})

    def compute_in(self, dtype: torch.dtype) -> Self:
        """The backbone keeps its float32 weights, and autocast knows which of its operators bear less."""
        self._lowered = None if dtype == torch.float32 else dtype
        learns = any(weight.requires_grad for weight in self.backbone.parameters())
        self._operators = None if learns else FrozenOperators()
        return super().compute_in(dtype)

    def compile_trunk(self) -> None:
        if self.settings.is_frozen:
            raise InputError("A frozen backbone takes no part in the steps. Drop train.compile, or set model.finetune.")
        self._compiled = torch.compile(self.backbone.forward, dynamic=False)

    def for_inference(self, dtype: torch.dtype, int8: bool = False) -> torch.dtype:
        super().for_inference(dtype)
        self._operators = FrozenOperators(int8)
        return dtype

    def pool5(self, images: Tensor) -> Tensor:
        if self._operators is None or images.ndim == 2 or not images.is_cpu:
            return super().pool5(images)
        with self._operators:
            return in_parts(super().pool5, images, self.settings.crop_size)

    def trunk(self, images: Tensor) -> Trunk:
        yield from ()
        if images.ndim == 2:
            return images
        bgr = accumulator(self.unpacked(images))
        rgb = (bgr + self._mean_bgr).flip(1)
        if images.dtype == torch.bfloat16:  # it tinted flat white, which moved a CLIP's vector of a diagram
            rgb = rgb.round()
        with torch.autocast(rgb.device.type, self._lowered, enabled=self._lowered is not None):
            return accumulator((self._compiled if self._compiled and self.training else self.backbone)(rgb))

    def fc6_input(self, pool5: Tensor) -> Tensor:
        """Backbones differ widely in scale."""
        return F.layer_norm(pool5, pool5.shape[1:]).to(self.fc6.weight.dtype)

    def joint_input(self, pool5: Tensor) -> Tensor:
        return F.normalize(pool5) if self.is_clip_like else F.layer_norm(pool5, pool5.shape[1:])


class PublishedNet(PretrainedNet):
    """A backbone alone. It has pool5 and, if it is CLIP-like, that vector at length 1 as `joint`."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, 0, 0, LOSSES["sigmoid"], published_backbone(settings, called="The model"))

    def forward(self, images: Tensor, texts: Texts | None = None) -> Tensor:
        return self.features(images, "pool5")

    def dense_stages(self, pool5: Tensor) -> Iterator[tuple[str, Tensor]]:
        yield from ()

    def joint_vectors(self, pool5: Tensor) -> Tensor:
        return self.joint_input(pool5)

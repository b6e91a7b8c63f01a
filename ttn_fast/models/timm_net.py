"""Any timm architecture, trained from random weights. Its pooled vector stands as pool5, under the dense layers."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ttn_fast.config import suggestion
from ttn_fast.config.settings import NETWORKS, ModelSettings
from ttn_fast.errors import InputError, require
from ttn_fast.kernels.tensors import accumulator, has_cpu_kernel
from ttn_fast.models.backbones import building, library_version, rebuilding
from ttn_fast.models.hub import refusing
from ttn_fast.models.losses import LOSSES, Loss
from ttn_fast.models.network import Network, Trunk
from ttn_fast.models.operators import TrainingOperators
from ttn_fast.models.plain import TIMM_DEVIATION, timm_architecture
from ttn_fast.storage.artefact import Artefact
from ttn_fast.utils.files import write_json

_DESCRIPTION = "timm.json"


class TimmNet(Network):
    """`timm` is timm's own model, with no classifier. It takes RGB less the mean, over `TIMM_DEVIATION`."""

    timm: Any

    def __init__(self, settings: ModelSettings, outputs: int, seed: int = 0, loss: Loss = LOSSES["sigmoid"]) -> None:
        super().__init__(settings, outputs, seed, loss)
        self.architecture, size = _architecture(settings.backbone), settings.crop_size
        self._lowered: torch.dtype | None = None
        self._compiled: Callable[[Tensor], Tensor] | None = None
        with self._refusing_size():
            self.timm = timm_architecture(self.architecture, size).to(memory_format=torch.channels_last)
        self._check_patches()
        with self._refusing_size(), torch.no_grad():
            _, width = self.timm.eval()(torch.zeros(1, 3, size, size)).shape
        self.add_dense_layers(width, outputs)
        self.train()

    def initialise(self, mean_targets: Tensor) -> None:
        """The trunk keeps timm's starting weights. One that takes no part is frozen, or DDP would wait for it."""
        super().initialise(mean_targets)
        buffers = [buffer.clone() for buffer in self.timm.buffers()]
        images, generator = torch.zeros(2, 3, *[self.settings.crop_size] * 2), torch.get_rng_state()
        with self._refusing_size(), torch.enable_grad():
            self.timm(images).sum().backward()
        if not torch.get_rng_state().equal(generator):
            raise InputError(
                f"{self.architecture} draws random numbers as it trains, so a run could not resume. Choose another."
            )
        for weight in self.timm.parameters():
            weight.requires_grad, weight.grad = weight.grad is not None, None
        for buffer, value in zip(self.timm.buffers(), buffers, strict=True):
            buffer.copy_(value)

    @classmethod
    def from_weights(cls, model: Artefact, weights: dict[str, Tensor], *arguments: Any) -> Self:
        description = json.loads(model.load(_DESCRIPTION, Path.read_bytes))
        with rebuilding("The network", description), building(description["name"], "timm"):
            return super().from_weights(model, weights, *arguments)

    def save_extras(self, folder: Path) -> None:
        write_json(
            folder / _DESCRIPTION, {"name": self.architecture, "library": "timm", "version": library_version("timm")}
        )

    def hidden_weights(self) -> list[str]:
        """Not the position embeddings, tokens and the like, nor depthwise filters, which mix no channels."""
        own = [f"timm.{name}.weight" for name, module in self.timm.named_modules() if _mixes_channels(module)]
        return [name for name in super().hidden_weights() if name in own or not name.startswith("timm.")]

    def compute_in(self, dtype: torch.dtype) -> Self:
        """Autocast finds the hidden weights lowered already, and knows which other operators bear less."""
        self._lowered = None if dtype == torch.float32 else dtype
        return super().compute_in(dtype)

    def compile_trunk(self) -> None:
        self._compiled = torch.compile(self._feature_map, dynamic=False)

    def trunk(self, images: Tensor) -> Trunk:
        yield "features", (x := (self._compiled if self._compiled and self.training else self._feature_map)(images))
        return self._pooled(x)

    def features_of(self, images: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        if "max5" not in layers:
            return super().features_of(images, layers)
        x, others = self._feature_map(images), [layer for layer in layers if layer != "max5"]
        return {"max5": self._maximum(x).float()} | self.features_from(self._pooled(x), others)

    def fc6_input(self, pool5: Tensor) -> Tensor:
        """Architectures differ widely in scale."""
        return F.layer_norm(pool5, pool5.shape[1:]).to(self.fc6.weight.dtype)

    def joint_input(self, pool5: Tensor) -> Tensor:
        return F.layer_norm(pool5, pool5.shape[1:])

    def _feature_map(self, images: Tensor) -> Tensor:
        rgb = self._normalised(self.unpacked(images)).contiguous(memory_format=torch.channels_last)
        has_kernels = self.training and not self._lowered and has_cpu_kernel(rgb)
        with self._autocast(rgb.device), TrainingOperators() if has_kernels else nullcontext():
            return self.timm.forward_features(rgb.to(self._lowered or self.fc8.weight.dtype))

    def _normalised(self, bgr: Tensor) -> Tensor:
        return bgr.flip(1) / TIMM_DEVIATION

    def _pooled(self, x: Tensor) -> Tensor:
        with self._autocast(x.device):
            return accumulator(self.timm.forward_head(x))

    def _maximum(self, x: Tensor) -> Tensor:
        """Of each channel, over a map's cells or a transformer's patches."""
        if x.ndim == 3:
            return x[:, getattr(self.timm, "num_prefix_tokens", 0) :].amax(1)
        return x.amax((2, 3) if x.shape[1] == self.timm.num_features else (1, 2))

    def _autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, self._lowered, self._lowered is not None, cache_enabled=False)

    def _refusing_size(self) -> AbstractContextManager[None]:
        import timm

        own = getattr(timm.get_pretrained_cfg(self.architecture), "input_size", [224])[-1]
        return refusing(
            f"{self.architecture} does not take a model.crop_size of {self.settings.crop_size}",
            f"It was designed for {own}: set model.crop_size and model.image_size to that, or try a multiple of 32",
        )

    def _check_patches(self) -> None:
        """timm would leave the pixels beyond the last whole patch unseen, and say nothing."""
        projection = getattr(getattr(self.timm, "patch_embed", None), "proj", None)
        size, patch = self.settings.crop_size, projection.stride[0] if isinstance(projection, nn.Conv2d) else 1
        if size % patch:
            raise InputError(
                f"model.crop_size must be a multiple of {patch} to fit the patches of {self.architecture}, such as "
                f"{size + -size % patch}, not {size}."
            )


def _architecture(name: str) -> str:
    """A prefix and a tag only say whose weights to take."""
    require("pretrained", f"The architecture {name}", "timm")
    import timm

    architecture = name.removeprefix("hf-hub:").removeprefix("timm/").partition(".")[0]
    if architecture not in (known := timm.list_models()):
        raise InputError(
            f"timm {timm.__version__} has no architecture {name}.{suggestion(architecture, [*known, *NETWORKS])} "
            "With model.pretrained=false, model.backbone takes a name from `timm.list_models()`."
        )
    return architecture


def _mixes_channels(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.in_channels > module.groups)

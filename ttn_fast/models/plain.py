"""A TextTopicNet in plain PyTorch. `ttn export --format torch` copies this file, so it imports nothing of ttn-fast.

    network = torch.hub.load(FOLDER, "model", source="local")
    pixels = torch.stack([network.preprocess(PIL.Image.open(path)) for path in paths])
    topics, fc7 = network(pixels), network(pixels, layer="fc7")

config.json states the preprocessing. A pretrained backbone also needs the library that config.json names, and a timm
architecture needs timm.
"""

import contextlib
import inspect
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageCms, ImageOps
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

dependencies = ["numpy", "PIL", "safetensors", "torch"]  # torch.hub checks these
TIMM_DEVIATION = 64  # a timm architecture sees pixels less their mean, over this


def model() -> "TextTopicNet":
    """The network that lies beside this file, in float32 and in eval mode."""
    folder = Path(__file__).parent
    network = TextTopicNet(json.loads((folder / "config.json").read_text(encoding="utf-8")))
    network.load_state_dict(load_file(folder / "model.safetensors"))
    return network.eval()


class TextTopicNet(nn.Module):
    """Takes RGB pixels, `[n, side, side, 3]` on a 0–255 scale. The centre crop and the normalisation are inside."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self._has_batch_norm = config, config["backbone"].startswith("caffenet-bn")
        if config["pretrained"]:
            self.backbone = Backbone(config["pretrained"])
        elif config["timm"]:
            self.timm = timm_architecture(config["timm"], config["crop_size"])
        else:
            c1, c2, c3, c4, c5 = config["channels"]
            groups, bias = (1, False) if self._has_batch_norm else (2, True)
            self._is_short = config["backbone"].startswith("caffenet-6")
            self.conv1 = nn.Conv2d(3, c3 if self._is_short else c1, 11, stride=4)
            if not self._is_short:
                self.conv2 = nn.Conv2d(c1, c2, 5, padding=2, groups=groups)
                self.conv3 = nn.Conv2d(c2, c3, 3, padding=1, bias=bias)
            self.conv4 = nn.Conv2d(c3, c4, 3, padding=1, groups=groups, bias=bias)
            self.conv5 = nn.Conv2d(c4, c5, 3, padding=1, groups=groups, bias=bias)
            self.norms = nn.ModuleList(map(nn.BatchNorm2d, config["channels"] if self._has_batch_norm else ()))
        if config["timm_classifier"]:
            self.normalisation: Tensor
            self.register_buffer("normalisation", torch.eye(3, 4))
        else:
            self.fc6 = nn.Linear(config["fc6_inputs"], config["hidden"])
            self.fc7 = nn.Linear(config["hidden"], config["hidden"])
        self.fc8 = nn.Linear(config["hidden"], config["topics"])
        if "joint" in config["outputs"]:
            self.joint = nn.ModuleDict({"image": nn.Linear(config["fc6_inputs"], config["outputs"]["joint"])})

    def preprocess(self, image: Image.Image) -> Tensor:
        """uint8 `[side, side, 3]`, made as ttn-fast makes it."""
        side = self.config["image_size"]
        image.draft(None, (side, side))
        image, profile = ImageOps.exif_transpose(image), image.info.get("icc_profile")
        if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, and not scale them
            levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 255 / 65535)
            image = Image.fromarray((levels.clip(0, 255) + 0.5).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if profile:
            with contextlib.suppress(ImageCms.PyCMSError):  # a browser ignores a broken profile too
                own = image if image.mode in ("L", "CMYK") else image.convert("RGB")
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(own, io.BytesIO(profile), srgb, outputMode="RGB") or image
        image = image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3)
        return torch.from_numpy(np.array(image))

    def forward(self, pixels: Tensor, layer: str = "prob") -> Tensor:
        """`[n, d]` from pool5, fc6, fc7, prob or joint, or the `logits` to train on."""
        return self.layers(pixels)[layer]

    def layers(self, pixels: Tensor) -> dict[str, Tensor]:
        side, size = self.config["image_size"], self.config["crop_size"]
        if tuple(pixels.shape[1:]) != (side, side, 3):
            raise ValueError(f"Expected RGB pixels of the shape [n, {side}, {side}, 3], not {list(pixels.shape)}.")
        crop = slice((side - size) // 2, (side - size) // 2 + size)
        rgb = pixels[:, crop, crop].permute(0, 3, 1, 2).to(self.fc8.weight.dtype)
        found = self._one_view(rgb)
        if self.config["average_flip"] and not self.training:
            found = {name: (found[name] + mirrored) / 2 for name, mirrored in self._one_view(rgb.flip(3)).items()}
        return {name: F.normalize(values) if name == "joint" else values for name, values in found.items()}

    def _one_view(self, rgb: Tensor) -> dict[str, Tensor]:
        mean_bgr = rgb.new_tensor(self.config["mean_bgr"])[:, None, None]
        if self.config["timm_classifier"]:  # trained in its author's own loop, with no dense layers but fc8
            logits = self.fc8(pool5 := self.timm(normalised(rgb.flip(1) - mean_bgr, self.normalisation)))
            return {"pool5": pool5, "fc6": pool5, "fc7": pool5, "prob": self._prob(logits), "logits": logits}
        if self.config["pretrained"]:
            pool5 = self.backbone(rgb)
            x = F.layer_norm(pool5, pool5.shape[1:])
        elif self.config["timm"]:
            pool5 = self.timm((rgb - mean_bgr.flip(0)) / TIMM_DEVIATION)
            x = F.layer_norm(pool5, pool5.shape[1:])
        else:
            pool5 = self._convolutions(rgb.flip(1) - mean_bgr)
            x = pool5.mean((2, 3)) if self._has_batch_norm else pool5.flatten(1)
        fc6 = self.fc6(x).relu()
        fc7 = self.fc7(F.dropout(fc6, self.config["dropout"], self.training)).relu()
        logits = self.fc8(F.dropout(fc7, self.config["dropout"], self.training))
        found = {"pool5": pool5.flatten(1), "fc6": fc6, "fc7": fc7, "prob": self._prob(logits), "logits": logits}
        if "joint" in self.config["outputs"]:
            is_clip_like = self.config["pretrained"] and self.config["pretrained"].get("joint")
            found["joint"] = F.normalize(self.joint["image"](F.normalize(pool5) if is_clip_like else x))
        return found

    def _prob(self, logits: Tensor) -> Tensor:
        if self.config["loss"] == "kl":
            return logits.softmax(1)
        # The sigmoids, scaled to sum to 1. Written so, it stays finite where they all underflow.
        return (-F.softplus(-logits)).softmax(1) if self.config["measure"] == "kl" else (logits / 2).tanh()

    def _convolutions(self, x: Tensor) -> Tensor:
        pooled, plain = ([self.conv1], []) if self._is_short else ([self.conv1, self.conv2], [self.conv3])
        for number, conv in enumerate(pooled):
            x = F.max_pool2d(conv(x).relu(), 3, 2, ceil_mode=True)
            x = self.norms[number](x) if self._has_batch_norm else _lrn(x)
        for number, conv in enumerate((*plain, self.conv4, self.conv5), 2):
            x = (self.norms[number](conv(x)) if self._has_batch_norm else conv(x)).relu()
        return F.max_pool2d(x, 3, 2, ceil_mode=True)


class Backbone(nn.Module):
    """A timm, transformers or open_clip model, from `[n, 3, h, w]` RGB on a 0–255 scale to one vector an image.

    If its description says `joint`, it is the image half of a CLIP-like model, and gives the projected embedding.
    It is always in eval mode: fine-tuning moves its weights, and leaves its batch statistics and dropout alone.
    """

    POOLING_KEYS = ("joint", "attention_pooling", "extra_tokens")  # older descriptions lack them, which means off
    model: Any
    mean: Tensor
    std: Tensor

    def __init__(self, description: dict[str, Any], weights: Path | None = None) -> None:
        """Without `weights`, the folder that its makers published, they are left for `load_state_dict`."""
        super().__init__()
        self.description, config = description, without_code(description["config"])
        if description["library"] == "transformers":
            self.model = transformers_model(config, weights, without=("text",) if description.get("joint") else ())
        else:
            self.model = (_timm_model if description["library"] == "timm" else _open_clip_model)(config, weights)
        embed = getattr(self.model, "get_image_features", None) if description.get("joint") else None
        resizes = "interpolate_pos_encoding" in inspect.signature(embed or self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        self._has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in self.state_dict())
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(description[key])[:, None, None], persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    def forward(self, rgb: Tensor) -> Tensor:
        x = (rgb - self.mean) / self.std
        if self.description["library"] != "transformers":
            return self.model(x)
        joint, attention_pooling, extra_tokens = (self.description.get(key, 0) for key in self.POOLING_KEYS)
        embed = self.model.get_image_features if joint else self.model
        output = embed(pixel_values=x, return_dict=True, **self._options)
        if joint or attention_pooling:
            return output.pooler_output
        if (x := output.last_hidden_state).ndim == 4:
            return x.mean((2, 3))
        return torch.cat([x[:, 0], x[:, 1 + extra_tokens :].mean(1)], 1) if self._has_class_token else x.mean(1)


def normalised(bgr: Tensor, matrix: Tensor) -> Tensor:
    """`matrix`, `[3, 4]`, has each new channel's weights for the three old ones, and then its offset."""
    blue, green, red, offsets = matrix.T[:, :, None, None]
    return blue * bgr[:, :1] + green * bgr[:, 1:2] + red * bgr[:, 2:] + offsets


def _lrn(x: Tensor) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # ONNX has the operator itself
        return torch.onnx.ops.symbolic("LRN", [x], {"size": 5, "alpha": 1e-4}, dtype=x.dtype, shape=x.shape)
    return F.local_response_norm(x, 5, alpha=1e-4)


def without_code(config: dict[str, Any]) -> dict[str, Any]:
    """Without the keys by which a configuration names code, kernels or other files to load."""
    named = ("auto_map", "_implementation", "quantization_config", "transformers_weights", "checkpoint_path")

    def kept(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if not any(name in key for name in named)}

    return json.loads(json.dumps(config), object_hook=kept)


def _known_to_timm(architecture: str) -> str:
    """timm would take other names for a repository or a folder to load."""
    import timm

    if architecture not in timm.list_models():
        raise ValueError(f"timm {timm.__version__} has no architecture {architecture}")
    return architecture


def timm_architecture(name: str, size: int) -> nn.Module:
    """With random weights and no classifier. Its dropout and stochastic depth are off: no run could resume them."""
    import timm

    is_fixed = getattr(timm.get_pretrained_cfg(_known_to_timm(name)), "fixed_input_size", False)
    sizes: dict[str, Any] = {"img_size": size} if is_fixed else {}
    found = timm.create_model(name, num_classes=0, **sizes)
    for module in found.modules():
        for rate in ("drop_prob", "drop_rate", *["p"] * isinstance(module, nn.Dropout)):
            if hasattr(module, rate):
                setattr(module, rate, 0.0)
    return found


def _timm_model(config: dict[str, Any], weights: Path | None) -> nn.Module:
    import timm

    source = {"state_dict": load_file(weights / "model.safetensors")} if weights else {}
    return timm.create_model(
        _known_to_timm(config["architecture"]),
        pretrained=bool(source),
        pretrained_cfg=config["pretrained_cfg"] | source,
        **config["model_args"] | {"num_classes": 0},
    )


def _open_clip_model(config: dict[str, Any], weights: Path | None) -> nn.Module:
    from open_clip.model import _build_vision_tower, resize_pos_embed

    vision = config["vision_cfg"] | {"timm_model_pretrained": False, "output_tokens": False}
    if vision.get("timm_model_name"):
        vision["timm_model_name"] = _known_to_timm(vision["timm_model_name"].partition(".")[0])
    tower = _build_vision_tower(config["embed_dim"], vision, config["quick_gelu"])
    if weights:
        clip = nn.ModuleDict({"visual": tower})
        own = open_clip_weights(weights, lambda name: name.startswith("visual."))
        resize_pos_embed(own, clip)
        clip.load_state_dict(own)
    return tower


def open_clip_weights(folder: Path, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    with safe_open(folder / "open_clip_model.safetensors", "pt") as file:
        return {name: file.get_tensor(name) for name in filter(is_wanted, file.keys())}


def transformers_config(config: dict[str, Any]) -> Any:
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no model type {config['model_type']}, and a model's own code is never run")
    return transformers.AutoConfig.for_model(**config)


def transformers_model(config: dict[str, Any], weights: Path | None, without: tuple[str, ...]) -> nn.Module:
    """The parts whose names start as in `without` are dropped: the other tower of a CLIP-like model."""
    from transformers import AutoModel
    from transformers.initialization import no_init_weights

    options = {"trust_remote_code": False, "dtype": torch.float32}
    parsed, missing = transformers_config(config), set()
    if weights:
        found, report = AutoModel.from_pretrained(
            weights, config=parsed, use_safetensors=True, local_files_only=True, output_loading_info=True, **options
        )
        missing = {name for name in report["missing_keys"] if "pooler." not in name}
    else:
        with no_init_weights():  # memory that is never written costs neither time nor space
            found = AutoModel.from_config(parsed, **options)
    for name in [name for name, _ in found.named_children() if name.startswith(without)]:
        delattr(found, name)
    if missing := missing & found.state_dict().keys():
        raise ValueError(f"its weights lack {min(missing)}")
    if any(name.startswith("pooler.") for name in found.state_dict()):
        found.pooler = None  # unused here, and random where a classifier was saved without it
    return found

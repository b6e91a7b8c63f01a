"""From `model.backbone` to a pretrained backbone. Only JSON and safetensors are read, and no code that comes with them.

A backbone's description holds all that rebuilding it takes, so a MODEL needs neither the hub nor the folder again.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ttn_fast.config import suggestion
from ttn_fast.config.settings import NETWORKS, ModelSettings
from ttn_fast.errors import InputError, require
from ttn_fast.models.plain import Backbone
from ttn_fast.storage.artefact import content_hash, digest
from ttn_fast.utils.log import logger

_CONFIG, _PREPROCESSOR, _WEIGHTS, _SHARDS = (
    "config.json",
    "preprocessor_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
)
_IMAGENET: dict[str, Any] = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_LABELS = ("id2label", "label2id", "label_names", "label_descriptions")


def published_backbone(settings: ModelSettings) -> Backbone:
    """With the weights that its makers published."""
    folder = find_backbone(settings.backbone)
    with _refusing(f"model.backbone {settings.backbone} cannot be used", "Give a timm or transformers image model"):
        config = _read(folder / _CONFIG)
        described = (_from_timm if "architecture" in config else _from_transformers)(config, folder, settings.crop_size)
        backbone = _build(described | {"name": settings.backbone}, folder)
    way_out = "Give an image model, and set model.crop_size and model.image_size to a size that it takes"
    with _refusing(f"{settings.backbone} does not embed a picture of {settings.crop_size} px", way_out):
        _, width = backbone(_black(settings)).shape
    backbone.description |= {"width": width, "version": version(described["library"])}
    return _frozen_or_not(backbone, settings)


def stored_backbone(settings: ModelSettings, description: dict[str, Any], weights: dict[str, Tensor]) -> Backbone:
    library = f"{description['library']}=={description['version']}"
    with _refusing(f"The backbone {description['name']} cannot be rebuilt", f"It was saved with {library}: try that"):
        backbone = _build(description, None)
        backbone.load_state_dict(weights)
    return _frozen_or_not(backbone, settings)


def find_backbone(name: str) -> Path:
    """A folder, or else a hub name as `owner/model`, or else a timm name, which are downloaded."""
    require("pretrained", f"model.backbone {name}", "huggingface_hub", "timm", "transformers")
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
            raise InputError(f"model.backbone {name} is not a folder. Give the one with {_CONFIG} and {_WEIGHTS}.")
        folder = _download(name.removeprefix("hf-hub:") if "/" in name else _hub_name(name))
    if not (folder / _CONFIG).is_file():
        raise InputError(f"model.backbone {name} has no {_CONFIG}. Give a model as timm or transformers saves it.")
    if not any((folder / file).is_file() for file in (_WEIGHTS, _SHARDS)):
        raise InputError(
            f"model.backbone {name} has no {_WEIGHTS}. Pickled weights (.bin, .pth) can run code, so they are never "
            "read. Convert them to safetensors, or choose another model."
        )
    return folder


def local_fingerprint(settings: ModelSettings) -> dict[str, str]:
    """A folder's name, unlike a hub's, says nothing of what is in it."""
    if not (settings.is_pretrained and (folder := Path(settings.backbone).expanduser()).is_dir()):
        return {}
    files = sorted([*folder.glob("*config.json"), *folder.glob("*.safetensors")])
    return {"backbone": digest(list(map(content_hash, files)))}


def _hub_name(timm_name: str) -> str:
    import timm

    known = timm.list_pretrained()
    if timm_name not in known and timm_name not in timm.list_models():
        raise InputError(
            f"There is no backbone {timm_name}.{suggestion(timm_name, [*NETWORKS, *known])} "
            f"Give {', '.join(NETWORKS)}, a timm name, a Hugging Face name as owner/model, or a folder."
        )
    if not (name := getattr(timm.get_pretrained_cfg(timm_name), "hf_hub_id", None)):
        raise InputError(f"timm has no weights for {timm_name} on the Hugging Face hub. Choose another backbone.")
    return name


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    files = [_CONFIG, _PREPROCESSOR, _WEIGHTS, _SHARDS, "model-*.safetensors"]
    way_out = "Check the name and the connection, or give a folder that holds the model"
    with _refusing(f"model.backbone {name} is no folder, and cannot be downloaded from Hugging Face", way_out):
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=files))


def _from_timm(config: dict[str, Any], _folder: Path, size: int) -> dict[str, Any]:
    made_for, arguments = config["pretrained_cfg"], config.get("model_args") or {}
    arguments |= {"img_size": size} if made_for.get("fixed_input_size") else {}
    arguments |= {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    config = {"architecture": config["architecture"], "pretrained_cfg": made_for, "model_args": arguments}
    return {"library": "timm", "config": config} | _levels(made_for["mean"], made_for["std"], 1 / 255)


def _from_transformers(config: dict[str, Any], folder: Path, _size: int) -> dict[str, Any]:
    if "vision_config" in config:  # CLIP and its like have a text tower too
        config = {"model_type": f"{config['model_type']}_vision_model"} | config["vision_config"]
    if "mask_ratio" in config:  # an MAE would hide a random three quarters of each picture
        config = config | {"mask_ratio": 0.0}
    if not (has_own := (folder / _PREPROCESSOR).is_file()):
        logger.warning(f"{folder} has no {_PREPROCESSOR}, so pixels are normalised as for ImageNet.")
    steps = _read(folder / _PREPROCESSOR) if has_own else _IMAGENET
    if steps.get("do_flip_channel_order") or steps.get("rescale_offset"):
        raise ValueError("it prepares its pixels by more than a mean and a deviation")
    mean, deviation = (steps["image_mean"], steps["image_std"]) if steps.get("do_normalize", True) else (0, 1)
    scale = steps.get("rescale_factor", 1 / 255) if steps.get("do_rescale", True) else 1
    return {"library": "transformers", "config": config} | _levels(mean, deviation, scale)


def _levels(mean: Any, deviation: Any, scale: float) -> dict[str, list[float]]:
    """Those of each colour, on the 0–255 scale."""
    levels = {"mean": torch.tensor(mean), "std": torch.tensor(deviation)}
    return {key: [round(level / scale, 4) for level in value.expand(3).tolist()] for key, value in levels.items()}


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes(), object_hook=lambda table: {k: v for k, v in table.items() if k not in _LABELS})


def _build(description: dict[str, Any], weights: Path | None) -> Backbone:
    require("pretrained", f"The backbone {description['name']}", description["library"])
    if description["library"] == "timm":
        return Backbone(description, weights)
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # it would list a classifier's weights, which are left out on purpose
    logging.disable_progress_bar()
    try:
        return Backbone(description, weights)
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


@torch.enable_grad()
def _frozen_or_not(backbone: Backbone, settings: ModelSettings) -> Backbone:
    """A weight that takes no part, such as a mask token, stays frozen: it would have no gradient to learn from."""
    if settings.finetune:
        backbone(_black(settings)).sum().backward()
    for weight in backbone.parameters():
        weight.requires_grad, weight.grad = weight.grad is not None, None
    return backbone


def _black(settings: ModelSettings) -> Tensor:
    return torch.zeros(1, 3, settings.crop_size, settings.crop_size)


@contextmanager
def _refusing(what: str, way_out: str) -> Iterator[None]:
    """On another's files, these libraries raise almost any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise InputError(f"{what}: {cause.rstrip('.')}. {way_out}.") from None

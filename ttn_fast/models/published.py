"""A published model in the place of a MODEL, with no training; and which layers a model has. It needs no torch."""

import os
from pathlib import Path

from ttn_fast.config.settings import JOINT, LAYERS, ModelSettings, check_layer
from ttn_fast.errors import InputError, is_installed
from ttn_fast.models import hub
from ttn_fast.storage.artefact import MANIFEST, Artefact
from ttn_fast.text.text_model import has_text
from ttn_fast.utils.files import PathLike

WEIGHTS = "model.safetensors"


def open_model(name: PathLike) -> Artefact:
    """A MODEL; or else a published model's folder, its name on Hugging Face, or its timm name."""
    path = Path(name)
    has_config = any((path / file).is_file() for file in (hub.CONFIG, hub.OPEN_CLIP_CONFIG))
    if (has_config and not (path / MANIFEST).exists()) or (isinstance(name, str) and _is_hub_name(name)):
        return _published(os.fspath(name))
    return Artefact.open(path, "model")


def model_of(index: Artefact) -> Artefact:
    """The model that an INDEX was made with, refused if it has changed since."""
    if not (name := index.summary.get("published")):
        return index.input("model")
    if link := index.inputs["model"].get("path"):
        name = os.path.normpath(index.path.resolve() / link)
        if not Path(name).is_dir():
            raise InputError(f"{index.path} needs its model at {name}, which is gone. Move the two folders together.")
    if (model := _published(name)).fingerprint != index.inputs["model"]["fingerprint"]:
        raise InputError(f"{name} has changed since {index.path} was made. Run `ttn embed` again, with --overwrite.")
    model.summary.update(index.provenance)
    return model


def is_published(model: Artefact) -> bool:
    return "published" in model.summary


def links(model: Artefact) -> dict[str, Path]:
    """For the `Plan` of an index. A model from the hub is found again by its name, wherever the cache lies."""
    return {} if model.summary.get("is_from_hub") else {"model": model.path}


def layers(model: Artefact) -> list[str]:
    has_joint = bool(model.settings.get("model.joint"))
    return [*(["pool5"] if is_published(model) else LAYERS), *[JOINT] * has_joint]


def text_layers(model: Artefact) -> list[str]:
    """Those that it embeds a text in, the best first."""
    return [JOINT] * (JOINT in layers(model)) + ["prob"] * has_text(model)


def default_layers(model: Artefact) -> list[str]:
    """Those that a text can search, or else the only one."""
    return [layer for layer in layers(model) if layer in ("prob", JOINT)] or ["pool5"]


def require_layer(model: Artefact, layer: str) -> str:
    if check_layer(layer) not in layers(model):
        trainable = layer == JOINT and not is_published(model)
        way_out = " The `small` and `pretrained` recipes train one, and so does --set model.joint=128." * trainable
        raise InputError(f"{name_of(model)} has no layer {layer}, only {', '.join(layers(model))}.{way_out}")
    return layer


def name_of(model: Artefact) -> str:
    return model.summary["pretrained"] if is_published(model) else str(model.path)


def _is_hub_name(name: str) -> bool:
    """A mistyped path, such as out/modle or oot/model, is not sent to the hub."""
    first, *others = name.split("/")
    if not first or first[0] in ".~" or Path(first).exists() or len(others) > 1 or others == ["model"]:
        return False
    if not others and is_installed("timm"):
        import timm

        return timm.is_model(name)
    return bool(others)


def _published(name: str) -> Artefact:
    """It has no manifest and no files of ours, so it exists only in memory."""
    folder = hub.find_backbone(name, called="The model")
    image_size, crop_size = hub.own_size(folder)
    settings = ModelSettings(
        backbone=str(folder.absolute()),
        image_size=image_size,
        crop_size=crop_size,
        joint=int(hub.has_text_tower(folder)),
    )
    summary = {"pretrained": name, "published": hub.pinned(name, folder), "is_from_hub": not Path(name).is_dir()}
    return Artefact(folder, "model", hub.folder_fingerprint(folder), settings.by_name(), {}, summary, {}, {}, {})

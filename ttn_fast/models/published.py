"""Opening a MODEL from a folder or from Hugging Face, or a published model in its place; and its layers. No torch."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ttn_fast.config.settings import JOINT, LAYERS, ModelSettings, check_layer
from ttn_fast.errors import InputError, is_installed
from ttn_fast.models import hub
from ttn_fast.models.fetching import HubModel, fetch_model
from ttn_fast.storage.artefact import MANIFEST, Artefact
from ttn_fast.text.text_model import has_text
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger

WEIGHTS, TRAINED_ON = "model.safetensors", "trained_on.npz"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?", re.ASCII)


def open_model(name: PathLike) -> Artefact:
    """A MODEL, as for `open_trained`; or else a published model's folder, name on Hugging Face, or timm name."""
    path = Path(name)
    if is_hub_name(name):
        return fetch_model(os.fspath(name)) or _published(os.fspath(name))
    if (hub.has_config(path) and not (path / MANIFEST).exists()) or _is_timm_name(name):
        return _published(os.fspath(name))
    return open_trained(name)


def open_trained(name: PathLike) -> Artefact:
    """A MODEL's folder, or its name on Hugging Face as `owner/name[@revision]`."""
    if is_hub_name(name):
        if model := fetch_model(os.fspath(name)):
            return model
        raise InputError(f"{name} is a published model. This command needs one that `ttn train` wrote.")
    if isinstance(name, str) and _HUB_NAME.fullmatch(name) and not Path(name).exists():
        raise InputError(
            f"{name} does not exist. Give the folder that `ttn train` wrote, or {hub.PREFIX}{name} if it is a name on "
            "Hugging Face."
        )
    return Artefact.open(name, "model")


def is_hub_name(name: PathLike) -> bool:
    """A `Path` never is. Nor is a string that looks like a mistyped path, such as out/modle or oot/model."""
    if not isinstance(name, str) or Path(name).exists() or not _HUB_NAME.fullmatch(name.removeprefix(hub.PREFIX)):
        return False
    owner, _, rest = name.partition("/")
    return name.startswith(hub.PREFIX) or not (Path(owner).exists() or rest == "model")


def model_of(index: Artefact) -> Artefact:
    """The model that an INDEX was made with, refused if it has changed since."""
    if name := index.inputs.get("model", {}).get("hub"):
        if (model := open_trained(hub.PREFIX + name)).fingerprint != index.inputs["model"]["fingerprint"]:
            raise _changed(name, index)
        return model
    if not (name := index.summary.get("published")):
        return index.input("model")
    if link := index.inputs["model"].get("path"):
        name = os.path.normpath(index.path.resolve() / link)
        if not Path(name).is_dir():
            raise InputError(f"{index.path} needs its model at {name}, which is gone. Move the two folders together.")
    if (model := _published(name)).fingerprint != index.inputs["model"]["fingerprint"]:
        raise _changed(name, index)
    model.summary.update(index.provenance)
    return model


def is_published(model: Artefact) -> bool:
    return "published" in model.summary


def links(model: Artefact) -> dict[str, Path | str]:
    """For the `Plan` of an index. A model from the hub is found again by its name, wherever the cache lies."""
    if isinstance(model, HubModel):
        return {"model": model.name}
    return {} if model.summary.get("is_from_hub") else {"model": model.path}


def layers(model: Artefact) -> list[str]:
    has_joint = bool(model.settings.get("model.joint"))
    return [*(["pool5"] if is_published(model) else LAYERS), *[JOINT] * has_joint]


def text_layers(model: Artefact) -> list[str]:
    """Those that it embeds a text in, the best first."""
    return [JOINT] * (JOINT in layers(model)) + ["prob"] * has_text(model)


def confidence(summary: Mapping[str, Any]) -> float:
    """Below 1, `prob` was drawn towards the corpus's mean, as not all that was learned held for held-out pictures."""
    return summary.get("confidence") or 1


def warn_if_unsure(summary: Mapping[str, Any]) -> None:
    if confidence(summary) <= 0.2:
        logger.warning(
            "Little of what the model learned holds for new pictures, so their topics stay near the corpus's mean. "
            "`--recipe pretrained` needs fewer pictures, and `--set train.keep=last` keeps the memorised topics."
        )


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
    if isinstance(model, HubModel):
        return model.name
    return model.summary["pretrained"] if is_published(model) else str(model.path)


def _changed(name: str, index: Artefact) -> InputError:
    return InputError(f"{name} has changed since {index.path} was made. Run `ttn embed` again, with --overwrite.")


def _is_timm_name(name: PathLike) -> bool:
    if not isinstance(name, str) or "/" in name or Path(name).exists() or not is_installed("timm"):
        return False
    import timm

    return timm.is_model(name)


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

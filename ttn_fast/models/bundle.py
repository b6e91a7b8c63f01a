"""The MODEL on disk: the network's weights and the text model. Alone, it embeds both an image and a text."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ttn_fast.config.settings import ModelSettings
from ttn_fast.models.backbones import stored_backbone
from ttn_fast.models.caffenet import CaffeNet
from ttn_fast.models.network import Network
from ttn_fast.models.pretrained import PretrainedNet
from ttn_fast.storage.artefact import FORMAT_1, Artefact
from ttn_fast.text.text_model import measure
from ttn_fast.utils.files import naming_full_disk, write_json

WEIGHTS = "model.safetensors"
RUN = "run.json"  # only in a folder that `ttn train` has begun
FORMAT_KEY = "ttn-fast"  # in a safetensors file's metadata
_BACKBONE = "backbone.json"


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes files that only their owner can read
    with naming_full_disk(path):  # here already, as the other processes of a run are told only of an OSError
        save_file(
            {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, {FORMAT_KEY: str(FORMAT_1)}
        )
    path.chmod(usual_mode)


def save_network(network: Network, weights: dict[str, Tensor], folder: Path) -> None:
    """`weights` are its float32 ones."""
    save_tensors(weights, folder / WEIGHTS)
    if isinstance(network, PretrainedNet):
        write_json(folder / _BACKBONE, network.backbone.description)


def load_network(model: Artefact) -> Network:
    weights, settings = model.load(WEIGHTS, load_file), ModelSettings.stored(model.settings)
    rest = len(weights["fc8.bias"]), model.settings["seed"], measure(model)
    if settings.is_pretrained:
        own = {name.removeprefix("backbone."): weights[name] for name in weights if name.startswith("backbone.")}
        description = json.loads(model.load(_BACKBONE, Path.read_bytes))
        network = PretrainedNet(settings, stored_backbone(settings, description, own), *rest)
        network.load_state_dict(weights)
        return network.eval()
    with torch.device("meta"):  # drawing 57M random weights would take longer than loading them
        caffenet = CaffeNet(settings, *rest)
    caffenet.load_state_dict({name: mapped.clone() for name, mapped in weights.items()}, assign=True)
    return caffenet.to(memory_format=torch.channels_last).eval()

"""The MODEL on disk: the network's weights and the text model. Alone, it embeds both an image and a text."""

from pathlib import Path
from pkgutil import resolve_name

from safetensors.torch import load_file, save_file
from torch import Tensor

from ttn_fast.config.settings import ModelSettings
from ttn_fast.models.losses import choose_loss
from ttn_fast.models.network import Network
from ttn_fast.storage.artefact import FORMAT_1, Artefact
from ttn_fast.utils.files import naming_full_disk

WEIGHTS = "model.safetensors"
RUN = "run.json"  # only in a folder that `ttn train` has begun
FORMAT_KEY = "ttn-fast"  # in a safetensors file's metadata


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
    network.save_extras(folder)


def load_network(model: Artefact) -> Network:
    weights, settings = model.load(WEIGHTS, load_file), ModelSettings.stored(model.settings)
    arguments = settings, len(weights["fc8.bias"]), model.settings["seed"], choose_loss(settings, model)
    return resolve_name(settings.spec.network).from_weights(model, weights, *arguments).eval()

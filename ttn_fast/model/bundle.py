"""The MODEL on disk: the network's weights and the text model. Alone, it embeds both an image and a text."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from ttn_fast.artefact import FORMAT, Artefact
from ttn_fast.model.caffenet import CaffeNet
from ttn_fast.model.settings import ModelSettings
from ttn_fast.topics.text_model import measure

WEIGHTS = "model.safetensors"


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes files that only their owner can read
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, {"ttn-fast": str(FORMAT)})
    path.chmod(usual_mode)


def load_network(model: Artefact) -> CaffeNet:
    weights = load_file(model.path / WEIGHTS)
    settings, topics = ModelSettings().changed(model.settings), len(weights["fc8.bias"])
    network = CaffeNet(settings, topics, model.settings["seed"], measure(model.path))
    network.load_state_dict(weights)
    return network.eval()

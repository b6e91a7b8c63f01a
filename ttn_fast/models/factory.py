"""Making a network, new or from a MODEL, and writing a MODEL's weights and what they were trained on."""

from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ttn_fast.config.settings import ModelSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.models.joint import JointHead
from ttn_fast.models.losses import LOSSES, Loss, choose_loss
from ttn_fast.models.network import Network
from ttn_fast.models.pretrained import PublishedNet
from ttn_fast.models.published import TRAINED_ON, WEIGHTS, is_published
from ttn_fast.models.timm_classifier import NORMALISATION, TimmClassifier
from ttn_fast.storage.artefact import FORMAT_1, Artefact
from ttn_fast.utils.files import naming_full_disk

RUN = "run.json"  # only in a folder that `ttn train` has begun
FORMAT_KEY = "ttn-fast"  # in a safetensors file's metadata


@torch.no_grad()
def new_network(settings: ModelSettings, mean_targets: Tensor, seed: int, loss: Loss | None = None) -> Network:
    """The registered network of `settings.backbone`, with the weights that training starts from."""
    loss = loss or LOSSES[settings.spec.loss or "sigmoid"]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = resolve_name(settings.spec.network)(settings, len(mean_targets), seed, loss)
        network.initialise(mean_targets)
    return network


def add_joint_head(network: Network, words: int, tower_width: int) -> None:
    inputs, is_aligned = network.fc6.in_features, network.is_clip_like
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(network.seed + 2**32)  # other numbers than the first layers'
        network.joint = JointHead(
            inputs, inputs if is_aligned else network.settings.joint, words, tower_width, is_aligned
        )


def untrained_like(network: Network) -> Network:
    """The same network, from its starting weights."""
    if network.settings.is_pretrained:
        raise InputError("This model has a pretrained backbone, so it never was untrained. Leave out --untrained.")
    outputs, loss = network.fc8.out_features, network.loss
    mean_targets = torch.full([outputs], 1 / outputs if loss.metric == "kl" else 0.5)
    return new_network(network.settings, mean_targets, network.seed, loss)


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
    settings = ModelSettings.stored(model.settings)
    if is_published(model):
        return PublishedNet(settings).eval()
    weights = model.load(WEIGHTS, load_file)
    joint = {name.removeprefix("joint."): weights.pop(name) for name in list(weights) if name.startswith("joint.")}
    arguments = settings, len(weights["fc8.bias"]), model.settings["seed"], choose_loss(settings, model)
    kind = TimmClassifier if settings.is_timm and NORMALISATION in weights else resolve_name(settings.spec.network)
    network: Network = kind.from_weights(model, weights, *arguments)
    network.joint = JointHead.from_weights(joint, network.is_clip_like) if joint else None
    return network.eval()


class TrainedOn(NamedTuple):
    """The pictures that a model was trained on, by content, so that an evaluation can leave them out."""

    hashes: np.ndarray  # each picture's `jpeg_hash`, as a corpus stores it
    quality: int  # of those JPEGs, which is the only setting that changes them

    @classmethod
    def of(cls, corpus: Corpus, images: np.ndarray) -> Self:
        return cls(np.unique(corpus.hashes_of(images)), corpus.quality)


def save_trained_on(corpus: Corpus, images: np.ndarray, folder: Path, seen: np.ndarray = Network.seen) -> None:
    hashes, quality = TrainedOn.of(corpus, images)
    np.savez(folder / TRAINED_ON, hashes=np.union1d(hashes, seen), quality=quality)


def load_trained_on(model: Artefact) -> TrainedOn | None:
    """None for a model of format 1, or an imported one."""
    if TRAINED_ON not in model.files:
        return None
    with np.load(model.checked_file(TRAINED_ON)) as stored:
        return TrainedOn(stored["hashes"], int(stored["quality"]))

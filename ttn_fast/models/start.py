"""The weights that training starts from."""

from pkgutil import resolve_name

import torch
from torch import Tensor

from ttn_fast.config.settings import ModelSettings
from ttn_fast.errors import InputError
from ttn_fast.models.losses import LOSSES, Loss
from ttn_fast.models.network import Network


@torch.no_grad()
def new_network(settings: ModelSettings, mean_targets: Tensor, seed: int, loss: Loss = LOSSES["sigmoid"]) -> Network:
    """The registered network of `settings.backbone`, with the weights that training starts from."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        (network := resolve_name(settings.spec.network)(settings, len(mean_targets), seed, loss)).initialise(
            mean_targets
        )
    return network


def untrained_like(network: Network) -> Network:
    """The same network, from its starting weights."""
    if network.settings.is_pretrained:
        raise InputError("This model has a pretrained backbone, so it never was untrained. Leave out --untrained.")
    outputs, loss = network.fc8.out_features, network.loss
    return new_network(
        network.settings, torch.full([outputs], 1 / outputs if loss.metric == "kl" else 0.5), network.seed, loss
    )

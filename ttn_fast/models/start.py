"""The weights that training starts from."""

import torch
from torch import Tensor, nn

from ttn_fast.config.settings import ModelSettings
from ttn_fast.errors import InputError
from ttn_fast.models.backbones import published_backbone
from ttn_fast.models.caffenet import CaffeNet
from ttn_fast.models.network import Network
from ttn_fast.models.pretrained import PretrainedNet


@torch.no_grad()
def new_network(settings: ModelSettings, mean_targets: Tensor, seed: int) -> Network:
    backbone, topics = published_backbone(settings) if settings.is_pretrained else None, len(mean_targets)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = PretrainedNet(settings, backbone, topics, seed) if backbone else CaffeNet(settings, topics, seed)
        if isinstance(network, CaffeNet) and not network.has_batch_norm:
            for name, weight in network.named_parameters():
                if name.endswith(".weight"):
                    nn.init.normal_(weight, std=0.005 if name.startswith(("fc6", "fc7")) else 0.01)
                else:
                    weight.fill_(0 if name.startswith(("conv1", "conv3", "fc8")) else 1)
        else:
            # Start by predicting each topic's frequency, so that a short run spends no steps on learning it.
            network.fc8.weight *= 0.1
            network.fc8.bias.copy_(mean_targets.logit(eps=1e-6))
    return network


def untrained_like(network: Network) -> Network:
    """The same network, from its starting weights."""
    if network.settings.is_pretrained:
        raise InputError("This model has a pretrained backbone, so it never was untrained. Leave out --untrained.")
    topics, measure = network.fc8.out_features, network.measure
    fresh = new_network(network.settings, torch.full([topics], 1 / topics if measure == "kl" else 0.5), network.seed)
    fresh.measure = measure
    return fresh

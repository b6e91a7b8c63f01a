"""Whether the graphed step learns what the eager one does, on this card."""

from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from ttn_fast.config.settings import ModelSettings, TrainSettings
from ttn_fast.kernels.selftest import at_most
from ttn_fast.models.start import new_network
from ttn_fast.train.cuda_graph import WARM_UP
from ttn_fast.train.distributed import ALONE, Team
from ttn_fast.train.learner import Learner
from ttn_fast.utils.devices import DTYPES

_BATCH_SIZE, _TOPICS, _REPLAYS = 8, 8, 4


def difference(device: torch.device, backbone: str, optimizer: Any, precision: str, has_ddp: bool) -> dict[str, float]:
    """Of a small network's weights, as a share of how far the replayed steps moved them. Raises if they differ."""
    torch.backends.cudnn.deterministic = True
    team = ALONE
    if has_ddp:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", rank=0, world_size=1, store=dist.HashStore()
        )
        team = Team(decisions=dist.group.WORLD)
    model = ModelSettings(backbone=backbone, channels=(16,) * 5, hidden=256, crop_size=67)
    settings = TrainSettings(batch_size=_BATCH_SIZE, optimizer=optimizer, cuda_graph=False)

    def weights_by_step(is_graphed: bool) -> list[torch.Tensor]:
        network, chance = new_network(model, torch.full([_TOPICS], 1 / _TOPICS), 0), torch.Generator().manual_seed(0)
        with closing(Learner(network, settings, device, DTYPES[precision], team)) as learner:
            if is_graphed:
                learner.use_graph()
            found = []
            for step in range(1, WARM_UP + _REPLAYS + 1):  # each with a batch and a rate of its own
                images = 50 * torch.randn(_BATCH_SIZE, 3, 67, 67, generator=chance)
                targets = torch.randn(_BATCH_SIZE, _TOPICS, generator=chance).softmax(1)
                learner.step(images.to(device), targets.to(device), rate=1e-4 * step)
                found.append(torch.cat([weight.flatten() for weight in learner.optimiser.weights.values()]))
            return found

    eager, graphed = weights_by_step(False), weights_by_step(True)
    return at_most(
        0.01, {"difference": ((graphed[-1] - eager[-1]).norm() / (eager[-1] - eager[WARM_UP - 1]).norm()).item()}
    )

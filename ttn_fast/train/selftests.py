"""Whether the graphed step learns what the eager one does, on this card."""

from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from ttn_fast.config.settings import ModelSettings, TrainSettings
from ttn_fast.kernels import cuda
from ttn_fast.kernels.selftest import at_most
from ttn_fast.models.factory import add_joint_head, new_network
from ttn_fast.train.cuda_graph import WARM_UP
from ttn_fast.train.distributed import SINGLE_PROCESS, DistributedContext
from ttn_fast.train.trainer import Trainer
from ttn_fast.utils.devices import DTYPES

_BATCH_SIZE, _TOPICS, _WORDS, _REPLAYS = 8, 8, 32, 4


def difference(
    device: torch.device,
    backbone: str,
    has_joint: bool,
    optimizer: Any,
    precision: str,
    has_ddp: bool,
    failed_kernels: list[str],
    side: int = 67,
) -> dict[str, float]:
    """Of each of a small network's weights and momenta, as a share of how far the replayed steps moved it.

    A timm architecture has no small form, so it is tested whole, at the run's own `side`.
    """
    cuda.assume_failures(device, failed_kernels)
    torch.backends.cudnn.deterministic = True
    context = SINGLE_PROCESS
    if has_ddp:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", rank=0, world_size=1, store=dist.HashStore()
        )
        context = DistributedContext(control_group=dist.group.WORLD)
    sizes: dict[str, Any] = {"channels": (16,) * 5, "hidden": 256, "image_size": side, "crop_size": side}
    model = ModelSettings(backbone=backbone, pretrained=False, joint=16 * has_joint, **sizes)
    settings = TrainSettings(batch_size=_BATCH_SIZE, optimizer=optimizer, cuda_graph=False)

    def states(is_graphed: bool) -> list[dict[str, torch.Tensor]]:
        """Before the replays and after them."""
        network, chance = new_network(model, torch.full([_TOPICS], 1 / _TOPICS), 0), torch.Generator().manual_seed(0)
        if has_joint:
            add_joint_head(network, _WORDS, tower_width=0)
        with closing(Trainer(network, settings, device, DTYPES[precision], context)) as trainer:
            if is_graphed:
                trainer.use_graph()
            found = []
            for step in range(1, WARM_UP + _REPLAYS + 1):  # each with a batch and a rate of its own
                images = 50 * torch.randn(_BATCH_SIZE, 3, side, side, generator=chance)
                targets = torch.randn(_BATCH_SIZE, _TOPICS, generator=chance).softmax(1)
                batch = [images, targets, *(_texts(chance) if has_joint else ())]
                trainer.step(*(tensor.to(device) for tensor in batch), learning_rate=1e-4 * step)
                if step in (WARM_UP, WARM_UP + _REPLAYS):
                    found.append({name: each.clone() for name, each in trainer.state_dict().items() if each.ndim > 1})
            return found

    eager, graphed = states(False), states(True)
    apart = {name: (graphed[-1][name] - tensor).norm() for name, tensor in eager[-1].items()}
    moved = {name: (eager[0][name] - tensor).norm() for name, tensor in eager[-1].items()}
    return at_most(0.01, {name: (apart[name] / moved[name]).item() if apart[name] else 0 for name in apart})


def _texts(chance: torch.Generator) -> list[torch.Tensor]:
    """A text for each picture, as `TopicTask` gives them."""
    words = torch.randint(_WORDS, (_BATCH_SIZE, 4), generator=chance, dtype=torch.int32)
    return [torch.eye(_BATCH_SIZE), words, torch.rand(words.shape, generator=chance), torch.empty(_BATCH_SIZE, 0)]

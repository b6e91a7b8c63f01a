"""Calls a second of the loss with its gradient, in float32: ttn-fast's against `binary_cross_entropy_with_logits`.

Both sides have the same allocator: the default one, or with the settings that `ttn train` makes.
"""

from collections.abc import Callable
from typing import Any

import race
import torch
from torch import Tensor

from ttn_fast.apps.profile.trials import seconds_per_call
from ttn_fast.kernels.sigmoid_cross_entropy import reference, sigmoid_cross_entropy
from ttn_fast.utils.devices import tune_process


def speed(
    loss: Callable[[Tensor, Tensor], Tensor], device: torch.device, shape: tuple[int, int], our_allocator: bool
) -> race.Measures:
    if our_allocator:
        tune_process(device)
    torch.manual_seed(0)
    logits = (2 * torch.randn(shape) - 4).to(device).requires_grad_()
    targets = (3 * torch.randn(shape)).softmax(1).to(device)
    return {"speed": 1 / seconds_per_call(lambda: torch.autograd.grad(loss(logits, targets), logits), device, 2, 5)}


def compare(device: torch.device, rounds: int, shape: tuple[int, int], our_allocator: bool = False) -> dict[str, Any]:
    sides = {race.OURS: sigmoid_cross_entropy, "torch": reference}
    contenders = {name: race.apart(speed, loss, device, shape, our_allocator) for name, loss in sides.items()}
    work = {f"{device.type} bytes": 3 * 4 * shape[0] * shape[1]}  # logits and targets in, the gradient out
    return race.race(contenders, rounds, "calls") | {"work": work}

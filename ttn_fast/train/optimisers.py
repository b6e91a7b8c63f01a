"""The optimisers own the float32 weights. The network holds copies in the type that it computes in.

Each update writes its copy as it goes, so no step casts a weight, and gradients arrive in the lower precision.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ttn_fast.config.settings import TrainSettings
from ttn_fast.errors import InputError
from ttn_fast.kernels.sgd_update import sgd_update
from ttn_fast.models.network import Network

HOW_TO_BUILD_APEX = (
    "`APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation .` in a clone of https://github.com/NVIDIA/apex"
)
_STEPS, _LINEAR, _CUBIC, _QUINTIC = 3, 3.4445, -4.7750, 2.0315  # of Muon's Newton–Schulz polynomial
_DECAYING_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.MultiheadAttention)


class Optimiser(ABC):
    reads_rate = False  # as a Python number, which a captured graph would freeze

    def __init__(self, network: Network, settings: TrainSettings, dtype: torch.dtype) -> None:
        self.settings = settings
        self._shares = {
            "backbone": settings.backbone_rate,
            "joint": network.joint.share_of_rate if network.joint else 1,
        }
        self.weights = {name: weight.data for name, weight in network.named_parameters() if weight.requires_grad}
        self.frozen = {name: weight.data for name, weight in network.named_parameters() if not weight.requires_grad}
        lowered = dict(network.compute_in(dtype).named_parameters())
        self.copies = {name: lowered[name].data for name in self.weights if lowered[name].dtype != torch.float32}
        self.state = {f"{name}/velocity": torch.zeros_like(weight) for name, weight in self.weights.items()}

    def share_of_rate(self, name: str) -> float:
        return self._shares.get(name.partition(".")[0], 1)

    @abstractmethod
    def update(self, gradients: dict[str, Tensor], rate: Tensor, unscale: Tensor | None = None) -> None:
        """Move the weights that `gradients` names.

        With a scaled loss, `unscale` multiplies the gradients. If it is zero they overflowed, and nothing may change.
        """


class CaffeSgd(Optimiser):
    def update(self, gradients: dict[str, Tensor], rate: Tensor, unscale: Tensor | None = None) -> None:
        for name, gradient in gradients.items():
            weight = self.weights[name]
            own_rate, decay = (rate, self.settings.weight_decay) if weight.ndim > 1 else (2 * rate, 0.0)
            if (share := self.share_of_rate(name)) != 1:
                own_rate = share * own_rate
            velocity, momentum = self.state[f"{name}/velocity"], float(self.settings.momentum)
            sgd_update(weight, velocity, gradient, self.copies.get(name), own_rate, momentum, float(decay), unscale)


class ApexSgd(Optimiser):
    """Caffe's SGD on NVIDIA's FusedSGD, whose velocities lack the rate. They are rescaled when the rate changes."""

    reads_rate = True

    def __init__(self, network: Network, settings: TrainSettings, dtype: torch.dtype) -> None:
        super().__init__(network, settings, dtype)
        if network.settings.finetune:
            raise InputError("model.finetune needs train.optimizer=muon, adamw or sgd, which give it its own rate.")
        groups = [
            {"params": [w for w in self.weights.values() if w.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [w for w in self.weights.values() if w.ndim == 1], "weight_decay": 0.0},
        ]
        self._sgd = fused_sgd(network.fc8.weight.device)(groups, lr=1.0, momentum=settings.momentum)
        self._velocities = list(self.state.values())
        for weight, velocity in zip(self.weights.values(), self._velocities, strict=True):
            self._sgd.state[weight]["momentum_buffer"] = velocity
        self.state["last_rate"] = torch.zeros(())

    def update(self, gradients: dict[str, Tensor], rate: Tensor, unscale: Tensor | None = None) -> None:
        if unscale is not None and not unscale.item():
            return
        gradients = _unscaled(gradients, unscale)
        last, now = self.state["last_rate"].item(), rate.item()
        for velocity in self._velocities if now and last != now else ():
            velocity *= last / now
        self.state["last_rate"].fill_(now)
        self._sgd.param_groups[0]["lr"], self._sgd.param_groups[1]["lr"] = now, 2 * now
        for name, weight in self.weights.items():
            weight.grad = torch.empty_like(weight).copy_(gradients[name])  # it wants the weight's type and layout
        self._sgd.step()
        for name, copy in self.copies.items():
            copy.copy_(self.weights[name])


def fused_sgd(device: torch.device) -> Callable[..., torch.optim.Optimizer]:
    try:
        import amp_C  # noqa: F401  (apex's CUDA extension, which a plain build leaves out)
        from apex.optimizers import FusedSGD
    except ImportError:
        raise InputError(
            "train.optimizer=apex needs NVIDIA's apex with its CUDA extensions; PyPI's `apex` is another project. "
            f"Run {HOW_TO_BUILD_APEX}, or use train.optimizer=sgd, which learns the same."
        ) from None
    if device.type != "cuda":
        raise InputError("train.optimizer=apex runs only on a GPU. Use --device cuda, or train.optimizer=sgd.")
    return FusedSGD


class AdamW(Optimiser):
    """torch's fused AdamW, with `momentum` as its first beta. Only dense layers' matrices and filters decay."""

    def __init__(self, network: Network, settings: TrainSettings, dtype: torch.dtype) -> None:
        super().__init__(network, settings, dtype)
        self._groups: dict[tuple[float, float], list[str]] = {}  # by their share of the rate, and their decay
        for name, group in self._grouped(network).items():
            self._groups.setdefault(group, []).append(name)
            weight = self.weights[name]
            self.state[f"{name}/square"], self.state[f"{name}/count"] = torch.zeros_like(weight), weight.new_zeros(())

    def _grouped(self, network: Network) -> dict[str, tuple[float, float]]:
        def decays(name: str) -> bool:
            owner = network.get_submodule(name.rpartition(".")[0])
            return self.weights[name].ndim > 1 and isinstance(owner, _DECAYING_LAYERS)

        return {name: (self.share_of_rate(name), self.settings.weight_decay * decays(name)) for name in self.weights}

    def update(self, gradients: dict[str, Tensor], rate: Tensor, unscale: Tensor | None = None) -> None:
        self._adamw(_unscaled(gradients, unscale), rate, None if unscale is None else (unscale == 0).float())

    def _adamw(self, gradients: dict[str, Tensor], rate: Tensor, overflowed: Tensor | None) -> None:
        for (share, decay), group in self._groups.items():
            if not (names := [name for name in group if name in gradients]):
                continue
            velocities, squares, counts = (
                [self.state[f"{name}/{part}"] for name in names] for part in ("velocity", "square", "count")
            )
            adamw(
                [self.weights[name] for name in names],
                [gradients[name].to(self.weights[name].dtype) for name in names],
                velocities,
                squares,
                [],
                counts,
                fused=True,
                found_inf=overflowed,
                amsgrad=False,
                beta1=self.settings.momentum,
                beta2=0.999,
                lr=rate * share,
                weight_decay=decay,
                eps=1e-8,
                maximize=False,
            )
            if lowered := [name for name in names if name in self.copies]:
                torch._foreach_copy_([self.copies[name] for name in lowered], [self.weights[name] for name in lowered])


class Muon(AdamW):
    """Muon (Jordan et al. 2024) moves each hidden layer along its momentum, orthogonalised. AdamW takes the rest.

    torch.optim.Muon takes no convolution, and always works in bf16, which most laptops only emulate.
    """

    _ADAM_SHARE_OF_RATE = 0.1
    # A dead unit's numbers fade to subnormals, which make a step on an Intel CPU several times slower.
    _NEGLIGIBLE = 1e-12

    def __init__(self, network: Network, settings: TrainSettings, dtype: torch.dtype) -> None:
        self._dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self._hidden = network.hidden_weights()
        super().__init__(network, settings, dtype)

    def _grouped(self, network: Network) -> dict[str, tuple[float, float]]:
        rest = [name for name in self.weights if name not in self._hidden]
        return {name: (self._ADAM_SHARE_OF_RATE * self.share_of_rate(name), 0.0) for name in rest}

    def update(self, gradients: dict[str, Tensor], rate: Tensor, unscale: Tensor | None = None) -> None:
        gradients, momentum = _unscaled(gradients, unscale), self.settings.momentum
        fresh: Any = 1 - momentum  # the gradient's share of the new velocity
        overflowed = None if unscale is None else (unscale == 0).float()
        if overflowed is not None:
            rate, fresh = rate * (1 - overflowed), fresh * (1 - overflowed)
        for name in filter(gradients.__contains__, self._hidden):
            weight, gradient, velocity = map(
                _as_matrix, (self.weights[name], gradients[name].float(), self.state[f"{name}/velocity"])
            )
            torch.hardshrink(velocity.lerp_(gradient, fresh), self._NEGLIGIBLE, out=velocity)
            direction = _orthogonalised(gradient.lerp(velocity, momentum), self._dtype)
            weight.mul_(1 - rate * self.settings.weight_decay).addcmul_(direction, rate, value=-1)
            torch.hardshrink(weight, self._NEGLIGIBLE, out=weight)
            if name in self.copies:
                self.copies[name].copy_(self.weights[name])
        self._adamw(gradients, rate, overflowed)


OPTIMISERS: dict[str, type[Optimiser]] = {"sgd": CaffeSgd, "apex": ApexSgd, "adamw": AdamW, "muon": Muon}


def _unscaled(gradients: dict[str, Tensor], unscale: Tensor | None) -> dict[str, Tensor]:
    if unscale is None:
        return gradients
    return {name: (gradient.float() * unscale).where(unscale != 0, 0) for name, gradient in gradients.items()}


def _as_matrix(weight: Tensor) -> Tensor:
    """One row per output. For a channels-last filter this is a view."""
    return weight.permute(0, 2, 3, 1).flatten(1) if weight.ndim == 4 else weight


def _orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """A few Newton–Schulz steps, which bring the larger singular values near 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix / (matrix.norm() + 1e-7)).to(dtype)
    x = x.T if tall else x
    if dtype == torch.float32 and x.shape[1] >= 2 * len(x):
        x = _all_steps(x @ x.T) @ x
    else:
        for _ in range(_STEPS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x.T if tall else x


def _all_steps(gram: Tensor) -> Tensor:
    """The steps as one matrix, from small products alone. It halves a wide filter's cost, but needs float32."""
    factors: list[Tensor] = []
    for _ in range(_STEPS):
        gram = factors[0] @ gram @ factors[0] if factors else gram
        factors.insert(0, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC))
        factors[0].diagonal().add_(_LINEAR)
    return functools.reduce(torch.mm, factors)

"""Packed JPEGs → pixels on the device, in three ways behind one protocol."""

from collections.abc import Generator, Iterable, Sequence
from importlib import import_module
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ttn_fast.devices import install_command
from ttn_fast.errors import InputError
from ttn_fast.extras import is_installed

NAMES = ("dali", "nvjpeg", "cpu")


class Decoder(Protocol):
    def decode(self, batches: Iterable[Sequence[bytes]]) -> Generator[Tensor, None, None]:
        """Each batch as uint8 RGB `[n, 256, 256, 3]`, reading ahead. None is larger than the first.

        Raises `Unusable` for damaged bytes.
        """


def choose_decoder(name: str, device: torch.device) -> tuple[Decoder, str, str]:
    """The decoder `cpu`, `dali` or `nvjpeg`, or for `auto` the best that is there, with its name and the reason."""
    why = "as asked"
    if name == "auto":
        name, why = _best(device)
    elif name not in NAMES:
        raise InputError(f"The loader must be auto, {', '.join(NAMES)}, not {name!r}.")
    elif problem := missing(name, device):
        raise InputError(f"The {name} loader cannot run: {problem}")
    return import_module(f"{__name__}.{name}").Decoder(device), name, why


def missing(name: str, device: torch.device) -> str:
    """What that decoder lacks here, and how to get it. Empty if it can run."""
    if name == "dali" and not is_installed("nvidia.dali"):
        return f"DALI is not installed. Install it with {install_command()}."
    if name == "nvjpeg" and device.type != "cuda":
        return "it decodes on a GPU. Use --device cuda, or feed.loader=cpu."
    if name == "nvjpeg" and not is_installed("torchvision"):
        return "torchvision is not installed. Install it with `pip install torchvision`."
    return ""


def resized(pixels_NHWC: Tensor, side: int) -> Tensor:
    """Every decoder's pictures shrink here, so that all give the same pixels."""
    if pixels_NHWC.shape[1] == side:
        return pixels_NHWC
    images = pixels_NHWC.permute(0, 3, 1, 2)
    images = F.interpolate(images if images.is_cpu else images.float(), (side, side), mode="bicubic", antialias=True)
    images = images if images.is_cpu else images.round_().clamp_(0, 255).byte()  # only the CPU resizes bytes
    return images.permute(0, 2, 3, 1).contiguous()


def _best(device: torch.device) -> tuple[str, str]:
    if device.type != "cuda":
        return "cpu", "there is no GPU in use"
    if not (problem := missing("dali", device)):
        return "dali", "DALI is installed"
    return "cpu" if missing("nvjpeg", device) else "nvjpeg", problem.removesuffix(".")

from dataclasses import dataclass
from typing import Literal

from ttn_fast.config import Settings, setting
from ttn_fast.errors import InputError

LAYERS = ("pool5", "fc6", "fc7", "prob")


def check_layer(layer: str) -> str:
    if layer not in LAYERS:
        raise InputError(f"There is no layer {layer!r}. Choose from {', '.join(LAYERS)}.")
    return layer


@dataclass(frozen=True)
class ModelSettings(Settings):
    """The defaults are the paper's CaffeNet."""

    section = "model"

    backbone: Literal["caffenet", "caffenet-bn"] = setting(
        "caffenet", "`caffenet-bn` has batch norm for LRN, no groups, and pool5 averaged over the picture before fc6."
    )
    channels: tuple[int, int, int, int, int] = setting(
        (96, 256, 384, 384, 256), "Widths of conv1 to conv5.", least=2, most=8192
    )
    hidden: int = setting(4096, "Width of fc6 and fc7.", least=1, most=65_536)
    dropout: float = setting(0.5, "Share of fc6 and fc7 that training drops.", least=0, most=0.95)
    image_size: int = setting(256, "Side that pictures are squashed to.", least=67, most=256)
    crop_size: int = setting(227, "Side of the crop that the network sees.", least=67, most=256)
    average_flip: bool = setting(False, "Embed the mean of a picture and its mirror image, at twice the cost.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_size > self.image_size:
            raise InputError(f"model.crop_size, {self.crop_size}, must not exceed model.image_size, {self.image_size}.")
        if self.crop_size % 4 != 3:
            raise InputError(
                f"model.crop_size must be 3 more than a multiple of 4 to fit conv1, such as {self.crop_size | 3}."
            )
        if any(width % 2 for width in self.channels):
            raise InputError(f"model.channels must be even, not {list(self.channels)}.")

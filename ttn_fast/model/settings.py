from dataclasses import dataclass

from ttn_fast.config import Settings, setting
from ttn_fast.errors import InputError

LAYERS = ("pool5", "fc6", "fc7", "prob")
CAFFENETS = ("caffenet", "caffenet-bn", "caffenet-6")


def check_layer(layer: str) -> str:
    if layer not in LAYERS:
        raise InputError(f"There is no layer {layer!r}. Choose from {', '.join(LAYERS)}.")
    return layer


@dataclass(frozen=True)
class ModelSettings(Settings):
    """The defaults are the paper's CaffeNet."""

    section = "model"

    backbone: str = setting(
        "caffenet",
        "`caffenet`; `caffenet-bn`, with batch norm for LRN, no groups, and pool5 averaged before fc6; `caffenet-6`, "
        "without conv1 and conv2, for small images; or a pretrained model's timm name, Hugging Face name or folder.",
    )
    finetune: bool = setting(False, "Train a pretrained backbone too. Otherwise its features are computed once.")
    channels: tuple[int, int, int, int, int] = setting(
        (96, 256, 384, 384, 256), "Widths of conv1 to conv5. `caffenet-6` takes the last three.", least=2, most=8192
    )
    hidden: int = setting(4096, "Width of fc6 and fc7.", least=1, most=65_536)
    dropout: float = setting(0.5, "Share of fc6 and fc7 that training drops.", least=0, most=0.95)
    image_size: int = setting(256, "Side that pictures are squashed to.", least=67, most=256)
    crop_size: int = setting(227, "Side of the crop that the network sees.", least=67, most=256)
    average_flip: bool = setting(False, "Embed the mean of a picture and its mirror image, at twice the cost.")

    @property
    def is_pretrained(self) -> bool:
        return self.backbone not in CAFFENETS

    @property
    def is_frozen(self) -> bool:
        return self.is_pretrained and not self.finetune

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_size > self.image_size:
            raise InputError(f"model.crop_size, {self.crop_size}, must not exceed model.image_size, {self.image_size}.")
        if not self.backbone:
            raise InputError(f"model.backbone is empty. Give {', '.join(CAFFENETS)}, or a pretrained model.")
        if self.finetune and not self.is_pretrained:
            raise InputError(f"model.finetune is for a pretrained backbone, and {self.backbone} trains from scratch.")
        if self.crop_size % 4 != 3 and not self.is_pretrained:
            raise InputError(
                f"model.crop_size must be 3 more than a multiple of 4 to fit conv1, such as {self.crop_size | 3}."
            )
        if any(width % 2 for width in self.channels):
            raise InputError(f"model.channels must be even, not {list(self.channels)}.")

from dataclasses import dataclass

from ttn_fast.config import Settings, setting


@dataclass(frozen=True)
class DetectSettings(Settings):
    """The defaults are Fast R-CNN's."""

    section = "detect"

    short_side: int = setting(600, "Pictures are scaled to this shorter side.", least=32, most=2000)
    long_side: int = setting(1000, "Or less, to keep the longer side within this.", least=32, most=4000)
    regions: int = setting(64, "Regions that a step draws from each picture.", least=4, most=4096)

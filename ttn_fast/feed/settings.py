from dataclasses import dataclass
from typing import Literal

from ttn_fast.config import Settings, setting


@dataclass(frozen=True)
class FeedSettings(Settings):
    section = "feed"

    loader: Literal["auto", "dali", "dali+cpu", "nvjpeg", "nvjpeg+cpu", "resident", "cpu"] = setting(
        "auto", "What decodes the pictures. `+cpu` adds the cores. `resident` decodes once, and keeps them in memory."
    )
    held_out: float = setting(
        0.02, "Share of the articles, at most 1,000, kept out of training to report a loss on.", least=0, most=0.5
    )

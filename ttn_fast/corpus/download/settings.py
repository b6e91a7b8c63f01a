from dataclasses import dataclass
from typing import Literal

from ttn_fast.config import Settings, setting


@dataclass(frozen=True)
class DownloadSettings(Settings):
    section = "download"

    host: str = setting("https://upload.wikimedia.org", "Where `--download` gets a dump's images: this, or a mirror.")
    width: Literal[120, 250, 330, 500, 960, 1280] = setting(
        500, "Of the thumbnails. Wikimedia serves only some widths."
    )

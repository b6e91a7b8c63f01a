from dataclasses import dataclass
from typing import Literal

from ttn_fast.config import Settings, setting


@dataclass(frozen=True)
class IngestSettings(Settings):
    section = "ingest"

    language: str = setting("en", "Whose articles to take from a set of several languages: WIT or ImageCLEF.")
    min_words: int = setting(1, "Drop articles with fewer words.", least=1)
    min_side: int = setting(1, "Drop images whose shorter side has fewer pixels.", least=1)
    jpeg_only: bool = setting(False, "Drop images whose content is not JPEG.")
    max_repeats: int = setting(
        10, "In a site or wiki, drop an image that is in more articles than this, or in most. 0 keeps all.", least=0
    )
    max_damaged: float | Literal["auto"] = setting(
        "auto", "Stop if a larger share of the records or images is damaged. auto: 0.1, but allow 10.", least=0, most=1
    )
    quality: int = setting(90, "JPEG quality of the packed images.", least=1, most=100)

from dataclasses import dataclass

from ttn_fast.config import Settings, setting


@dataclass(frozen=True)
class IngestSettings(Settings):
    section = "ingest"

    min_words: int = setting(1, "Drop articles with fewer words.", least=1)
    min_side: int = setting(1, "Drop images whose shorter side has fewer pixels.", least=1)
    jpeg_only: bool = setting(False, "Drop images whose content is not JPEG.")
    quality: int = setting(90, "JPEG quality of the packed images.", least=1, most=100)

"""Recognising a picture across corpora whose JPEGs differ in quality, and so in every hash."""

from pathlib import Path

from ttn_fast.corpus.pictures import Unusable, as_stored, open_picture
from ttn_fast.corpus.store import Corpus, jpeg_hash


def hash_at_quality(corpus: Corpus, image: int, original: str, quality: int) -> int | None:
    """The image's `jpeg_hash` in a corpus of that quality. None if its `original` file is gone or has changed."""
    try:
        picture = open_picture(Path(original))
    except Unusable:
        return None
    is_same = jpeg_hash(as_stored(picture, corpus.quality)) == corpus.hash_of(image)
    return jpeg_hash(as_stored(picture, quality)) if is_same else None

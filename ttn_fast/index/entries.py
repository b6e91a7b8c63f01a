"""A picture on its way to the encoder."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ttn_fast.corpus.store import Corpus
from ttn_fast.sources.pictures import pack_picture


class Entry(NamedTuple):
    row: dict[str, Any]  # its name and other metadata
    jpeg: Callable[[], bytes]  # as a corpus stores it, so that a file and its ingested copy embed alike


def file_entry(path: Path) -> Entry:
    return Entry({"name": str(path)}, partial(pack_picture, path))


def corpus_entries(corpus: Corpus) -> Iterator[Entry]:
    return (Entry(row, partial(corpus.jpeg, image)) for image, row in enumerate(corpus.images()))

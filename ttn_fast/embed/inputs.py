"""What `ttn embed` is given (images, folders, corpora) as one stream of pictures."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ttn_fast.artefact import MANIFEST, Artefact
from ttn_fast.corpus.pictures import SUFFIXES, pack_picture
from ttn_fast.corpus.store import Corpus
from ttn_fast.files import MARKER, existing, stamp, walk


class Entry(NamedTuple):
    row: dict[str, Any]  # its name and other metadata
    jpeg: Callable[[], bytes]  # as a corpus stores it, so that a file and its ingested copy embed alike


def file_entry(path: Path) -> Entry:
    return Entry({"name": str(path), "path": str(path.absolute())}, partial(pack_picture, path))


def corpus_entries(corpus: Corpus) -> Iterator[Entry]:
    return (Entry(row, partial(corpus.jpeg, image)) for image, row in enumerate(corpus.images()))


def is_artefact(path: Path) -> bool:
    """A user's folder may hold a manifest.json of its own."""
    return (path / MARKER).exists() or ((path / MANIFEST).exists() and (path / "offsets.npy").exists())


class Inputs:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._sources = [
            Corpus(Artefact.open(path, "corpus")).require_images() if is_artefact(existing(path)) else path
            for path in paths
        ]
        self.corpora = [source for source in self._sources if isinstance(source, Corpus)]

    def entries(self, index: Path) -> Iterator[Entry]:
        for source in self._sources:
            if isinstance(source, Corpus):
                link = os.path.relpath(source.artefact.path.resolve(), index.resolve())
                for place, (row, jpeg) in enumerate(corpus_entries(source)):
                    yield Entry(row | {"corpus": link, "place": place, "stamp": source.artefact.fingerprint}, jpeg)
            else:
                yield from (file_entry(file) for file, is_picture in _files(source) if is_picture)

    def survey(self) -> tuple[str, int, int]:
        """A fingerprint, the number of pictures, and the number of other files."""
        digest, pictures, others = hashlib.sha256(), sum(map(len, self.corpora)), 0
        for source in self._sources:
            if isinstance(source, Corpus):
                digest.update(source.artefact.fingerprint.encode())
                continue
            for file, is_picture in _files(source):
                pictures, others = pictures + is_picture, others + (not is_picture)
                digest.update(json.dumps([str(file), stamp(file)]).encode() if is_picture else b"")
        return digest.hexdigest()[:32], pictures, others


def _files(path: Path) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it may be a picture. One that was named itself, or has no suffix, may."""
    if not path.is_dir():
        return iter([(path, True)])
    return ((file, not file.suffix or file.suffix.lower() in SUFFIXES) for files in walk(path) for file in files)

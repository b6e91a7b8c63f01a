"""What `ttn embed` is given, listed as inputs: a picture, a video, a tar, or a run of a corpus's images.

An input is embedded whole, by one rank, and again only when its key changes.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from ttn_fast.corpus.store import Corpus, is_artefact
from ttn_fast.errors import InputError
from ttn_fast.index import video
from ttn_fast.index.format import file_stamp
from ttn_fast.sources import pictures, webdataset
from ttn_fast.sources.file_names import listed
from ttn_fast.storage.artefact import Artefact, digest
from ttn_fast.utils.files import existing, walk_names

RUN = 512  # images of a corpus in one input, and loose pictures that go to one rank together

_LIST_SUFFIXES = (".txt", ".lst", ".list")
_LONGEST_LINE = 32_768

Kind = Literal["picture", "video", "tar", "corpus"]


class Input(NamedTuple):
    kind: Kind
    key: str
    name: str  # as the user spelled it; the names of its rows start with it
    path: str  # absolute, but a corpus's is relative to the index, so that the two can move together
    stamp: str
    origin: str  # the path on the command line that it comes from
    start: int = 0
    size: int = 1


class Inputs:
    """Lists the inputs in the paths. `corpora` is keyed by `Input.path`, and `other_files` is counted on the way."""

    def __init__(self, paths: Sequence[Path], index: Path, fps: float) -> None:
        self.paths, self._index, self._fps = paths, index, fps
        self.corpora = {
            self._link(path): Corpus(Artefact.open(path, "corpus")).require_images()
            for path in paths
            if is_artefact(existing(path))
        }
        self.corpora_fingerprint = digest([corpus.artefact.fingerprint for corpus in self.corpora.values()])
        self.other_files = 0
        self._resolved = functools.lru_cache(maxsize=256)(os.path.realpath)

    def __iter__(self) -> Iterator[Input]:
        for path in self.paths:
            if is_artefact(path):
                yield from self._runs(self._link(path))
            else:
                origin = self._resolved(path) if path.is_dir() else self._absolute(str(path))
                for name, file, kind in _files(path):
                    if kind is None or (kind == "video" and not self._fps):
                        self.other_files += 1
                    else:
                        yield self._file(kind, name, self._absolute(file), origin)

    def _runs(self, link: str) -> Iterator[Input]:
        corpus = self.corpora[link]
        for start in range(0, len(corpus), RUN):
            stamp, size = corpus.artefact.fingerprint, min(RUN, len(corpus) - start)
            yield Input("corpus", digest([stamp, start, size]), "", link, stamp, link, start, size)

    def _file(self, kind: Kind, name: str, path: str, origin: str) -> Input:
        stamp = file_stamp(Path(path))
        return Input(kind, digest([path, stamp, self._fps if kind == "video" else 0]), name, path, stamp, origin)

    def _absolute(self, file: str) -> str:
        """Links among its folders are resolved, so that every spelling gives one path. A link to a file is not."""
        folder, name = os.path.split(file)
        return os.path.join(self._resolved(folder), name)  # noqa: PTH118  (Path is slow, and this runs for every file)

    def _link(self, corpus: Path) -> str:
        return Path(os.path.relpath(corpus.resolve(), self._index.resolve())).as_posix()


def _files(path: Path) -> Iterator[tuple[str, str, Kind | None]]:
    """Each file's name, path and kind. One that was named, itself or in a list, may be a picture under any suffix."""
    if path.is_dir():
        for folder, names in walk_names(path):
            for name in names:
                file = Path(folder, name)
                yield str(file), str(file), _kind(file)
    elif path.suffix.lower() in _LIST_SUFFIXES:
        for line in _lines(path):
            yield line, str(file := listed(path.parent, line)), _kind(file) or "picture"
    else:
        yield str(path), str(path), _kind(path) or "picture"


def _kind(file: Path) -> Kind | None:
    if not file.suffix or file.suffix.lower() in pictures.SUFFIXES:
        return "picture"
    if video.is_video(file, partial(_first_bytes, file)):
        return "video"
    return "tar" if file.name.lower().endswith(webdataset.SUFFIXES) else None


def _first_bytes(file: Path) -> bytes:
    if not file.is_file():  # a pipe would block
        raise FileNotFoundError(file)
    with file.open("rb") as content:
        return content.read(4096)


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            if "\0" in line or len(line) == _LONGEST_LINE:
                raise InputError(f"{path}, line {number} is no path. Save the list as UTF-8, with one path on a line.")
            if name := line.strip().strip('"'):  # Windows copies paths in quotes
                yield name

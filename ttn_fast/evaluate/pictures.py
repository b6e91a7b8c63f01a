"""A data set's pictures, from files or from arrays."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from PIL import Image

from ttn_fast.config.settings import IngestSettings
from ttn_fast.corpus.store import jpeg_hash
from ttn_fast.evaluate.cache import cache_folder, cached_array
from ttn_fast.evaluate.datasets import refuse_unreadable
from ttn_fast.index.entries import Entry
from ttn_fast.sources.base import fingerprint_files
from ttn_fast.sources.pictures import Unusable, pack_picture
from ttn_fast.storage.artefact import FORMAT, digest
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import map_ahead

T = TypeVar("T")
R = TypeVar("R")


def read_all(label: str, read: Callable[[T], R], items: Sequence[T], names: Sequence[object]) -> Iterator[R]:
    """`read` of each item, on every core. It goes on past an unreadable picture, so that one message names them all."""

    def attempt(item: T) -> R | Unusable:
        try:
            return read(item)
        except Unusable as why:
            return why

    unreadable = []
    with Progress(label, len(items)) as progress:
        for name, result in zip(names, map_ahead(attempt, items), strict=True):
            if isinstance(result, Unusable):
                unreadable.append(f"{name}: {result}")
            else:
                yield result
            progress.advance()
    refuse_unreadable(unreadable, len(items))


@dataclass(frozen=True)
class Pictures:
    """In the order of the features' rows."""

    names: list[str]
    originals: Sequence[Path | np.ndarray]
    fingerprint: str

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> Self:
        return cls(list(map(str, files)), files, _fingerprint(files))

    @classmethod
    def of_arrays(cls, arrays: dict[Path, np.ndarray]) -> Self:
        """Each file's uint8 RGB `[pictures, height, width, 3]`."""
        names = [f"{file}[{row}]" for file, array in arrays.items() for row in range(len(array))]
        return cls(names, [pixels for array in arrays.values() for pixels in array], _fingerprint(arrays))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def entries(self) -> list[Entry]:
        pairs = zip(self.names, self.originals, strict=True)
        return [Entry({"name": name}, partial(_packed, original, IngestSettings())) for name, original in pairs]

    def hashes(self, quality: int, cache: PathLike | None) -> np.ndarray:
        """Each one's `jpeg_hash` in a corpus of that quality."""
        settings = IngestSettings(quality=quality)

        def compute() -> np.ndarray:
            jpegs = read_all("hashes", lambda original: _packed(original, settings), self.originals, self.names)
            return np.fromiter(map(jpeg_hash, jpegs), np.uint64)

        return cached_array(cache_folder(cache) / f"hashes-{digest([FORMAT, self.fingerprint, quality])}.npy", compute)


def _fingerprint(files: Iterable[Path]) -> str:
    paths = [file.absolute() for file in files]
    return fingerprint_files(Path(paths[0].anchor), paths)


def _packed(original: Path | np.ndarray, settings: IngestSettings) -> bytes:
    if isinstance(original, Path):
        return pack_picture(original, settings)
    Image.fromarray(original).save(file := io.BytesIO(), "BMP")
    return pack_picture(file.getvalue(), settings)

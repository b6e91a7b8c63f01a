"""A data set's pictures and their frozen features, which are kept in a cache that is safe to delete."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self, TypeVar

import numpy as np
from PIL import Image

from ttn_fast.config.settings import IngestSettings
from ttn_fast.corpus.store import jpeg_hash
from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import refuse_unreadable
from ttn_fast.index.encoder import BATCH_SIZE, Encoder
from ttn_fast.index.readers import Entry
from ttn_fast.models.factory import load_network, untrained_like
from ttn_fast.sources.pictures import Unusable, pack_picture
from ttn_fast.storage.arrays import ArrayWriter
from ttn_fast.storage.artefact import FORMAT, Artefact, digest
from ttn_fast.storage.checksums import append_checksum, is_whole
from ttn_fast.utils.devices import choose_device, choose_precision, restoring_torch_settings, tune_process
from ttn_fast.utils.files import PathLike, fingerprint_files, naming_full_disk, sync
from ttn_fast.utils.log import Progress, logger
from ttn_fast.utils.parallel import map_ahead

T = TypeVar("T")
R = TypeVar("R")


def cache_folder(cache: PathLike | None) -> Path:
    folder = Path(cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ttn-fast"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --cache.") from None
    return folder


def _is_cached(file: Path) -> bool:
    """Whether the file exists and matches its checksum."""
    if not file.exists():
        return False
    if not (is_usable := is_whole(file)):
        logger.warning(f"{file} is damaged, so it is computed again.")
    return is_usable


@contextmanager
def _caching(files: Sequence[Path]) -> Iterator[list[Path]]:
    """Gives a scratch path for each `.npy`, then moves them into the cache, each with a checksum that NumPy ignores."""
    # A scratch folder of its own, as runs may share a cache.
    with naming_full_disk(files[0].parent), TemporaryDirectory(prefix=".partial-", dir=files[0].parent) as scratch:
        yield (partial_files := [Path(scratch, file.name) for file in files])
        for written, file in zip(partial_files, files, strict=True):
            append_checksum(written)
            sync(written)
            written.replace(file)


def cached_array(file: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if _is_cached(file):
        return np.load(file)
    array = compute()
    with _caching([file]) as (written,):
        np.save(written, array)
    return array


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
    """A data set's pictures, from files or from arrays, in the order of their features' rows."""

    names: list[str]
    originals: Sequence[Path | np.ndarray]
    fingerprint: str

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> Self:
        return cls(list(map(str, files)), files, _fingerprint(files))

    @classmethod
    def of_arrays(cls, arrays: dict[Path, np.ndarray]) -> Self:
        """`arrays` holds each file's uint8 RGB `[pictures, height, width, 3]`."""
        names = [f"{file}[{row}]" for file, array in arrays.items() for row in range(len(array))]
        return cls(names, [pixels for array in arrays.values() for pixels in array], _fingerprint(arrays))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def entries(self) -> list[Entry]:
        pairs = zip(self.names, self.originals, strict=True)
        return [Entry({"name": name}, partial(_packed, original, IngestSettings())) for name, original in pairs]

    def hashes(self, quality: int, cache: PathLike | None) -> np.ndarray:
        """The `jpeg_hash` that each picture would have in a corpus of that quality."""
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


def extract(
    model: Artefact, pictures: Pictures, layers: Sequence[str], untrained: bool, device: str, cache: PathLike | None
) -> dict[str, np.ndarray]:
    """Each layer's float32 `[pictures, d]`, memory-mapped. Those that are not in the cache come from one pass."""
    on, folder = choose_device(device), cache_folder(cache)
    key = digest([FORMAT, model.fingerprint, untrained, choose_precision("auto", on)[0], pictures.fingerprint])
    files = {layer: folder / f"features-{key}-{layer}.npy" for layer in layers}
    if missing := [layer for layer, file in files.items() if not _is_cached(file)]:
        network = load_network(model)
        encoder = Encoder(untrained_like(network) if untrained else network, on, "auto")
        logger.info(f"Embedding {len(pictures):,} pictures{' untrained' * untrained} {encoder.description}.")
        with restoring_torch_settings(), _caching([files[layer] for layer in missing]) as written:
            tune_process(on)
            _write(encoder, pictures, dict(zip(missing, written, strict=True)))
    return {layer: np.load(file, mmap_mode="r") for layer, file in files.items()}


def _write(encoder: Encoder, pictures: Pictures, files: dict[str, Path]) -> None:
    """Goes on past an unreadable picture, so that one message names them all."""
    unreadable: list[str] = []
    batches = encoder.encode_layers(
        pictures.entries, list(files), lambda entry, why: unreadable.append(f"{entry.row['name']}: {why}"), BATCH_SIZE
    )
    with ExitStack() as stack, Progress("features", len(pictures)) as progress:
        writers = {layer: stack.enter_context(ArrayWriter(file, "<f4")) for layer, file in files.items()}
        for entries, features in batches:
            for layer, rows in features.items():
                writers[layer].add(rows)
            progress.advance(len(entries))
    refuse_unreadable(unreadable, len(pictures))

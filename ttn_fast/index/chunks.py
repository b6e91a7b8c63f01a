"""A part is a few seconds' work on disk: whole units, in the files of an index. A kill loses only the open one."""

import fnmatch
import itertools
import json
import shutil
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ttn_fast.config import Settings, setting
from ttn_fast.config.settings import check_layer
from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.index.entries import Entry
from ttn_fast.index.format import CollectionWriter, input_table
from ttn_fast.index.inputs import Unit
from ttn_fast.index.model import new_encoder
from ttn_fast.index.readers import entries as read_entries
from ttn_fast.index.video import require_ffmpeg
from ttn_fast.sources.pictures import Unusable
from ttn_fast.storage.artefact import Artefact, DamagedRecord, content_hash, read_sealed, write_sealed
from ttn_fast.utils.files import sync
from ttn_fast.utils.log import Progress, logger
from ttn_fast.utils.parallel import local_process_count, map_ahead, thread_count

SECONDS = 10.0
_MOST_FPS = 240


@dataclass(frozen=True)
class IndexSettings(Settings):
    """The options that change the stored vectors, as a manifest names them."""

    section = ""

    layer: str = setting("prob", "The layers, with commas between them.")
    dtype: str = setting("float32", "What the vectors are stored as.")
    precision: str = setting("auto", "What the network computes in.")
    fps: float = setting(1.0, "Frames taken from each second of a video.")


@dataclass(frozen=True)
class Options:
    layers: Sequence[str] = ("prob",)
    dtype: str = "float32"
    precision: str = "auto"
    fps: float = 1.0
    batch_size: int = 64
    device: str = "auto"
    loader: str = "auto"

    def __post_init__(self) -> None:
        for layer in self.layers or [""]:
            check_layer(layer)
        if self.batch_size < 1:
            raise InputError(f"The batch size must be 1 or more, not {self.batch_size}.")
        if not (self.fps == 0 or 0.001 <= self.fps <= _MOST_FPS):
            raise InputError(f"--fps must be from 0.001 to {_MOST_FPS}, or 0 to pass over videos, not {self.fps}.")

    @property
    def settings(self) -> dict[str, Any]:
        return IndexSettings(",".join(self.layers), self.dtype, self.precision, self.fps).by_name()


_HASHES = "hashes.json"


def done_parts(folder: Path) -> Iterator[Path]:
    return folder.glob("part-*")


def drop_damaged_parts(folder: Path, pattern: str = "*") -> list[Path]:
    """Remove the parts whose size is wrong, or whose files of that pattern have changed, and return them."""
    parts = list(done_parts(folder))
    is_damaged = map_ahead(lambda part: not _is_whole(part, pattern), parts)
    for part in (damaged := list(itertools.compress(parts, is_damaged))):
        logger.warning(f"{part} is damaged, so its pictures are embedded again.")
        shutil.rmtree(part)
    return damaged


def _is_whole(part: Path, pattern: str) -> bool:
    """A part's name ends with its size. One of format 1 has only that, and no hashes."""
    if not part.name.endswith(f"-{_size(part)}"):
        return False
    try:
        hashes = read_sealed(part / _HASHES, "")["sha256"] if (part / _HASHES).exists() else {}
    except DamagedRecord:
        return False
    return all(content_hash(part / name) == hashes[name] for name in fnmatch.filter(hashes, pattern))


def _size(part: Path) -> int:
    return sum(file.stat().st_size for file in part.iterdir())


@dataclass(eq=False)
class _Tally:
    unit: Unit
    rows: int = 0
    skipped: list[dict[str, str]] = field(default_factory=list)


class PartWriter:
    """Follows units through the encoder, which reads ahead: a unit is complete once a later one's vectors arrive."""

    def __init__(self, folder: Path, scratch: Path, layers: Sequence[str], dtype: str, progress: Progress) -> None:
        self._folder, self._scratch, self._layers, self._dtype = folder, scratch / "part", layers, dtype
        self._progress, self._rows = progress, 0
        self._begun: deque[_Tally] = deque()
        self._open()

    def follow(self, units: Iterable[Unit], entries: Callable[[Unit], Iterable[Entry]]) -> Generator[Entry, None, None]:
        for unit in units:
            self._begun.append(tally := _Tally(unit))
            yield from (Entry(row | {"tally": tally}, jpeg) for row, jpeg in entries(unit))

    def skip(self, entry: Entry, why: Unusable) -> None:
        entry.row["tally"].skipped.append({"name": entry.row["name"], "reason": why.reason, "detail": why.detail})

    def write(self, batches: Iterable[tuple[list[Entry], Mapping[str, np.ndarray]]]) -> None:
        try:
            for entries, vectors in batches:
                self._add(entries, {layer: self._stored(entries, layer, vectors[layer]) for layer in self._layers})
            self._complete_until(None)
            self._seal()
        finally:
            self._files.close()

    def _add(self, entries: list[Entry], vectors: Mapping[str, np.ndarray]) -> None:
        start = 0
        for tally, run in itertools.groupby((entry.row for entry in entries), lambda row: row["tally"]):
            self._complete_until(tally)
            stop = start + len(rows := list(run))
            self._images.add(rows, {layer: values[start:stop] for layer, values in vectors.items()})
            tally.rows, start = tally.rows + len(rows), stop
        self._rows += len(entries)
        self._progress.note = f"{self._rows:,} rows"
        self._progress.advance(0)

    def _stored(self, entries: list[Entry], layer: str, vectors: np.ndarray) -> np.ndarray:
        fits = (np.abs(vectors) <= np.finfo(self._dtype).max).all(axis=1)  # false of NaN too
        if not fits.all():
            raise InputError(
                f"{entries[fits.argmin()].row['name']}: {layer} holds a value that is NaN or beyond {self._dtype}. "
                "Embed with --precision fp32, and without --float16."
            )
        return vectors.astype(self._dtype, copy=False)

    def _complete_until(self, current: _Tally | None) -> None:
        while self._begun and self._begun[0] is not current:
            tally = self._begun.popleft()
            skipped = json.dumps(tally.skipped) if tally.skipped else ""
            self._inputs.add(tally.unit._asdict() | {"rows": tally.rows, "skipped": skipped})
            self._progress.advance(tally.unit.size)
            if time.monotonic() - self._opened >= SECONDS:
                self._seal()
                self._open()

    def _open(self) -> None:
        self._scratch.mkdir()
        self._files, self._opened = ExitStack(), time.monotonic()
        self._images = self._files.enter_context(CollectionWriter(self._scratch, "images", self._layers))
        self._inputs = self._files.enter_context(input_table(self._scratch))

    def _seal(self) -> None:
        self._files.close()
        for file in (files := list(self._scratch.iterdir())):
            sync(file)
        write_sealed(self._scratch / _HASHES, {"sha256": {file.name: content_hash(file) for file in files}})
        self._scratch.rename(self._folder / f"part-{uuid.uuid4().hex}-{_size(self._scratch)}")


def embed_units(
    model: Artefact,
    to_do: Callable[[], Iterator[Unit]],
    corpora: Mapping[str, Corpus],
    options: Options,
    parts: Path,
    scratch: Path,
) -> None:
    """`to_do` is called twice, first to count. With nothing to do, torch is not loaded."""
    counts = Counter[str]()
    for unit in to_do():
        if unit.kind == "video" and not counts["video"]:
            require_ffmpeg(Path(unit.name))
        counts["picture" if unit.kind == "corpus" else unit.kind] += unit.size
    if not counts:
        return
    encoder = new_encoder(model, options.device, options.precision, loader=options.loader)
    what = ", ".join(f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in counts.items())
    logger.info(f"Embedding {what} {encoder.description}.")
    with _tuned(options.device), Progress("embed", counts.total()) as progress:
        writer = PartWriter(parts, scratch, options.layers, options.dtype, progress)
        read = partial(read_entries, corpora=corpora, fps=options.fps, scratch=scratch)
        with closing(writer.follow(to_do(), read)) as stream:
            writer.write(encoder.encode_layers(stream, options.layers, writer.skip, options.batch_size, pad=True))


@contextmanager
def _tuned(device: str) -> Iterator[None]:
    import torch

    from ttn_fast.utils.devices import choose_device, restoring_torch_settings, tune_process

    with restoring_torch_settings():
        tune_process(choose_device(device))
        if local_process_count() > 1:  # torchrun leaves each process one thread
            torch.set_num_threads(thread_count())
        yield

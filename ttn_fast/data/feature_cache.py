"""A frozen backbone's features of a corpus: computed once, kept with the MODEL, and served in place of images."""

import hashlib
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash
from torch import Tensor

from ttn_fast.config.settings import FeedSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.data.decoders import choose_decoder
from ttn_fast.data.loaders import DecodingLoader, Loader
from ttn_fast.data.sampler import Samples, in_order
from ttn_fast.kernels.cuda import upload
from ttn_fast.models.pretrained import PretrainedNet
from ttn_fast.storage.artefact import digest
from ttn_fast.utils.log import Progress, logger

FEATURES = "features"  # the folder in a MODEL
_BATCH = 64  # `ttn embed`'s, since rounding depends on a batch's size


@dataclass(frozen=True)
class FeatureFile:
    """Rows in the corpus's order, each with a checksum. One that is missing or damaged is computed again."""

    path: Path
    width: int

    @property
    def _row(self) -> np.dtype:
        return np.dtype([("features", "<f4", self.width), ("checksum", "<u8")])

    def rows(self) -> np.ndarray:
        count = self.path.stat().st_size // self._row.itemsize if self.path.exists() else 0
        return np.asarray(np.memmap(self.path, self._row, "r", shape=count)) if count else np.empty(0, self._row)

    def lacking(self, images: Iterable[int]) -> list[int]:
        features, checksums = (rows := self.rows())["features"], rows["checksum"]
        return [i for i in images if i >= len(rows) or checksums.item(i) != _checksum(i, features[i])]

    def write(self, file: BinaryIO, images: np.ndarray, features: np.ndarray) -> None:
        for image, values in zip(images.tolist(), features.astype("<f4"), strict=False):
            file.seek(image * self._row.itemsize)
            file.write(values.tobytes() + _checksum(image, values).to_bytes(8, "little"))


def _checksum(image: int, features: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(features.data, seed=image)


@dataclass(frozen=True)
class FeatureStore:
    """The features in a MODEL's folder."""

    model: Path
    network: PretrainedNet
    dtype: torch.dtype

    def file(self, corpus: str) -> FeatureFile:
        """Its name is a hash of all that decides its content. `corpus` is a fingerprint."""
        settings, about = self.network.settings, self.network.backbone.description
        how = [about["config"], about["mean"], about["std"], settings.image_size, settings.crop_size, str(self.dtype)]
        how += [{key: about[key]} for key in self.network.backbone.POOLING_KEYS if about.get(key)]
        name = digest([self._weights, corpus, *how, "with checksums"])  # format 1 had none, so its rows are not used
        return FeatureFile(self.model / FEATURES / f"{name}.bin", about["width"])

    def find(self, rows: Sequence[Mapping[str, Any]]) -> np.ndarray | None:
        """The pool5 of an index's rows, if they are all pictures of the corpus that training computed it for."""
        stamps = {row.get("stamp") if "place" in row else None for row in rows}
        if len(stamps) != 1 or not (stamp := stamps.pop()):
            return None
        file, places = self.file(stamp), [row["place"] for row in rows]
        return None if file.lacking(places) else file.rows()["features"][places]

    @cached_property
    def _weights(self) -> str:
        weights = hashlib.sha256()
        for tensor in self.network.backbone.state_dict().values():
            weights.update(tensor.cpu().contiguous().numpy())
        return weights.hexdigest()


@dataclass(frozen=True)
class FeatureLoader:
    """Gives each sample's pool5, of its centre crop."""

    source: DecodingLoader
    network: PretrainedNet
    model_folder: Path

    def load(self, batches: Iterable[Samples]) -> Generator[tuple[Samples, Tensor], None, None]:
        rows, device = self._rows, self.network.step.device  # computed now, not in the first step
        return ((samples, upload(rows[samples.ids], device)) for samples in batches)

    def keeping(self, images: np.ndarray) -> Loader:
        return self

    @cached_property
    def file(self) -> FeatureFile:
        store = FeatureStore(self.model_folder, self.network, self.source.dtype)
        return store.file(self.source.corpus.artefact.fingerprint)

    @cached_property
    def _rows(self) -> np.ndarray:
        count = len(self.source.corpus)
        if len(lacking := self.file.lacking(range(count))) < count:
            logger.info(f"The features of {count - len(lacking):,} of the {count:,} images are there already.")
        if lacking:
            self._compute(np.array(lacking))
        return self.file.rows()["features"]

    @torch.no_grad()
    def _compute(self, images: np.ndarray) -> None:
        self.file.path.parent.mkdir(exist_ok=True)
        self.file.path.touch()
        filled_up = np.pad(images, (0, -len(images) % _BATCH), "edge")
        with (
            self.file.path.open("r+b") as out,
            closing(self.source.load(in_order(filled_up, _BATCH, self.network.settings))) as batches,
            Progress("features", len(images)) as progress,
        ):
            for start, (_, pixels) in zip(range(0, len(images), _BATCH), batches, strict=True):
                own = images[start : start + _BATCH]
                self.file.write(out, own, self.network.features(pixels, "pool5").cpu().numpy())
                progress.advance(len(own))


def remove_others(model: Path, used: Collection[Path | None]) -> None:
    """The features of an earlier backbone, tower or corpus, once the model that used them has been replaced."""
    for other in set((model / FEATURES).glob(f"{'[0-9a-f]' * 32}.bin")) - set(used):
        other.unlink()


def choose_feature_loader(
    feed: FeedSettings, corpus: Corpus, network: PretrainedNet, device: torch.device, dtype: torch.dtype, folder: Path
) -> tuple[Loader, str]:
    """Each picture is decoded once, so none is kept resident."""
    decoders, name, why = choose_decoder("auto" if feed.loader == "resident" else feed.loader, device)
    loader = FeatureLoader(DecodingLoader(decoders, corpus, network.settings, dtype), network, folder)
    return loader, f"{name} ({why}), for features that are computed once"

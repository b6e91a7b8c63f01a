"""A frozen backbone's features of a corpus: computed once, kept with the MODEL, and served in place of images."""

import hashlib
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ttn_fast.artefact import digest
from ttn_fast.corpus.store import Corpus
from ttn_fast.feed.decoders import choose_decoder
from ttn_fast.feed.loaders import DecodingLoader, Loader
from ttn_fast.feed.samples import Samples, in_order
from ttn_fast.feed.settings import FeedSettings
from ttn_fast.kernels.cuda import upload
from ttn_fast.model.pretrained import PretrainedNet
from ttn_fast.progress import Progress, say

_BATCH = 64  # `ttn embed`'s, since rounding depends on a batch's size
_BATCHES_BETWEEN_SYNCS = 16


@dataclass(frozen=True)
class FeatureFile:
    """float32 rows in the corpus's order, end to end. It only grows, so whatever a killed run left is right."""

    path: Path
    width: int

    def __len__(self) -> int:
        return self.path.stat().st_size // (4 * self.width) if self.path.exists() else 0

    def rows(self) -> np.ndarray:
        return np.memmap(self.path, "<f4", "r", shape=(len(self), self.width))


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
        return FeatureFile(self.model / "features" / f"{digest([self._weights, corpus, *how])}.bin", about["width"])

    def find(self, rows: Sequence[Mapping[str, Any]]) -> np.ndarray | None:
        """The pool5 of an index's rows, if they are all pictures of the corpus that training computed it for."""
        stamps = {row.get("stamp") if "place" in row else None for row in rows}
        if len(stamps) != 1 or not (stamp := stamps.pop()):
            return None
        file, places = self.file(stamp), [row["place"] for row in rows]
        return np.asarray(file.rows()[places]) if max(places) < len(file) else None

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
        return ((samples, upload(np.asarray(rows[samples.ids]), device)) for samples in batches)

    def keeping(self, images: np.ndarray) -> Loader:
        return self

    @cached_property
    def _rows(self) -> np.ndarray:
        corpus = self.source.corpus
        file = FeatureStore(self.model_folder, self.network, self.source.dtype).file(corpus.artefact.fingerprint)
        file.path.parent.mkdir(exist_ok=True)
        for other in set(file.path.parent.glob(f"{'[0-9a-f]' * 32}.bin")) - {file.path}:
            other.unlink()
        if done := len(file):
            say(f"The features of {done:,} of the {len(corpus):,} images are there already.")
        if done < len(corpus):
            self._compute(file, done)
        return file.rows()

    @torch.no_grad()
    def _compute(self, file: FeatureFile, done: int) -> None:
        count = len(self.source.corpus)
        ids = np.arange(done, count + -(count - done) % _BATCH).clip(max=count - 1)  # the last batch is filled up
        with (
            file.path.open("ab") as out,
            closing(self.source.load(in_order(ids, _BATCH, self.network.settings))) as batches,
            Progress("features", count, done) as progress,
        ):
            out.truncate(done * 4 * file.width)
            for number, (_, images) in enumerate(batches, 1):
                rows = self.network.features(images, "pool5")[: count - done].cpu().numpy()
                out.write(rows.astype("<f4").tobytes())
                out.flush()
                done += len(rows)
                if number % _BATCHES_BETWEEN_SYNCS == 0 or done == count:
                    os.fsync(out.fileno())
                progress.advance(len(rows))


def choose_feature_loader(
    feed: FeedSettings, corpus: Corpus, network: PretrainedNet, device: torch.device, dtype: torch.dtype, folder: Path
) -> tuple[Loader, str]:
    """Each picture is decoded once, so none is kept resident."""
    decoders, name, why = choose_decoder("auto" if feed.loader == "resident" else feed.loader, device)
    loader = FeatureLoader(DecodingLoader(decoders, corpus, network.settings, dtype), network, folder)
    return loader, f"{name} ({why}), for features that are computed once"

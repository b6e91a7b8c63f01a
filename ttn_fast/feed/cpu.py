"""The `cpu` loader: threads decode and crop the next batches while the step runs."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ttn_fast.corpus.pictures import Unusable, decode_packed
from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.feed.samples import Samples
from ttn_fast.kernels.crop_flip_normalise import crop_flip_normalise_into, empty_packed
from ttn_fast.model.settings import ModelSettings
from ttn_fast.threads import map_ahead, thread_count

_IMAGES_PER_JOB = 16


@dataclass(frozen=True)
class CpuLoader:
    corpus: Corpus
    model: ModelSettings
    device: torch.device
    dtype: torch.dtype

    def load(self, batches: Iterable[Samples]) -> Generator[tuple[Samples, Tensor], None, None]:
        jobs = map_ahead(self._fill, self._jobs(batches), ahead=max(16, 2 * thread_count()))
        for samples, packed, rows in jobs:
            if rows.stop >= len(packed):
                yield samples, packed.to(self.device, non_blocking=True)

    def _jobs(self, batches: Iterable[Samples]) -> Iterator[tuple[Samples, Tensor, slice]]:
        for samples in batches:
            packed = empty_packed(len(samples.ids), self.model.crop_size, self.dtype)
            for start in range(0, len(packed), _IMAGES_PER_JOB):
                yield samples, packed, slice(start, start + _IMAGES_PER_JOB)

    def _fill(self, job: tuple[Samples, Tensor, slice]) -> tuple[Samples, Tensor, slice]:
        samples, packed, rows = job
        pixels = torch.from_numpy(np.stack([self._decode(image) for image in samples.ids[rows]]))
        crop_flip_normalise_into(packed[rows], pixels, torch.from_numpy(samples.crops[rows]), self.model.crop_size)
        return job

    def _decode(self, image: int) -> np.ndarray:
        try:
            return decode_packed(self.corpus.jpeg(image), self.model.image_size)
        except Unusable as why:
            raise InputError(
                f"Image {image} of {self.corpus.artefact.path} cannot be decoded ({why.detail}). "
                "Copy the corpus again, or remove it and ingest again."
            ) from None

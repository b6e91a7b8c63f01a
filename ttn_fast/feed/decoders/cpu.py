"""Decoding on threads. simplejpeg gives Pillow's pixels, but releases the GIL for the whole call."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import simplejpeg
import torch
from torch import Tensor

from ttn_fast.corpus.pictures import SIDE, Unusable
from ttn_fast.threads import map_ahead, thread_count

_IMAGES_PER_JOB = 16

_Job = tuple[Sequence[bytes], Tensor, int]  # a batch, its pixels, and the first image to decode


@dataclass(frozen=True)
class Decoder:
    device: torch.device

    def decode(self, batches: Iterable[Sequence[bytes]]) -> Generator[Tensor, None, None]:
        for _, pixels, start in map_ahead(_fill, self._jobs(batches), ahead=max(16, 2 * thread_count())):
            if start + _IMAGES_PER_JOB >= len(pixels):
                yield pixels.to(self.device, non_blocking=True)

    def _jobs(self, batches: Iterable[Sequence[bytes]]) -> Iterator[_Job]:
        for jpegs in batches:
            pixels = torch.empty(len(jpegs), SIDE, SIDE, 3, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            yield from ((jpegs, pixels, start) for start in range(0, len(jpegs), _IMAGES_PER_JOB))


def _fill(job: _Job) -> _Job:
    jpegs, pixels, start = job
    for jpeg, picture in zip(jpegs[start : start + _IMAGES_PER_JOB], pixels.numpy()[start:], strict=False):
        try:
            if simplejpeg.decode_jpeg(jpeg, buffer=picture).shape != picture.shape:
                raise ValueError("a picture has another size")
        except ValueError as error:
            raise Unusable("unreadable_image", str(error)) from None
    return job

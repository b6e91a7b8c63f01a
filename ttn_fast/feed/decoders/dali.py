"""Decoding with DALI: nvJPEG and the hardware decoder on a GPU, and the same graph on DALI's CPU operators without.

DALI is handed the bytes, so its reader and its random operators decide nothing.
"""

import itertools
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from torch import Tensor

from ttn_fast.corpus.pictures import SIDE, Unusable
from ttn_fast.devices import is_gpu_fault
from ttn_fast.threads import thread_count

_BATCHES_AHEAD = 4
_MOST_THREADS = 16


@dataclass(frozen=True)
class Decoder:
    device: torch.device

    def decode(self, batches: Iterable[Sequence[bytes]]) -> Generator[Tensor, None, None]:
        arrays = (list(map(_whole, jpegs)) for jpegs in batches)
        if (first := next(arrays, None)) is None:
            return
        pipeline = self._pipeline(itertools.chain([first], arrays), len(first))
        pipeline.build()
        while (pixels := self._next(pipeline)) is not None:
            yield pixels

    def _pipeline(self, batches: Iterable[list[np.ndarray]], batch_size: int) -> Pipeline:
        on_gpu, threads = self.device.type == "cuda", min(thread_count(), _MOST_THREADS)
        pipeline = Pipeline(
            batch_size, threads, self.device.index if on_gpu else None, prefetch_queue_depth=_BATCHES_AHEAD
        )
        with pipeline:
            pixels = fn.decoders.image(
                fn.external_source(batches, dtype=types.UINT8, ndim=1),
                device="mixed" if on_gpu else "cpu",
                jpeg_fancy_upsampling=True,  # as the CPU decoder does
                preallocate_width_hint=SIDE,
                preallocate_height_hint=SIDE,
            )
            pipeline.set_outputs(pixels)
        return pipeline

    def _next(self, pipeline: Pipeline) -> Tensor | None:
        """Given torch's stream, DALI orders its output and the copy on it, and the host waits for neither."""
        stream: Any = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        try:
            decoded = pipeline.run(stream)[0].as_tensor()
        except StopIteration:
            return None
        except (RuntimeError, ValueError) as error:
            if "decoders.image" not in str(error) or is_gpu_fault(error):
                raise
            raise Unusable("unreadable_image", str(error).strip().splitlines()[-1]) from None
        return feed_ndarray(decoded, torch.empty(decoded.shape(), dtype=torch.uint8, device=self.device), stream)


def _whole(jpeg: bytes) -> np.ndarray:
    """DALI can crash, rather than raise, on bytes that are no image. Parsing each header here would slow the feed."""
    if not (jpeg.startswith(b"\xff\xd8\xff") and jpeg.endswith(b"\xff\xd9")):
        raise Unusable("unreadable_image", "a picture lacks the first or the last bytes of a JPEG")
    return np.frombuffer(jpeg, np.uint8)

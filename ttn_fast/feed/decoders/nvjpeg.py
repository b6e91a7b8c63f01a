"""Decoding with nvJPEG through torchvision, on a thread and a stream of its own, so that it overlaps the step."""

import warnings
from collections.abc import Generator, Iterable, Sequence

import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from ttn_fast.corpus.pictures import Unusable
from ttn_fast.devices import is_gpu_fault
from ttn_fast.threads import map_ahead

_BATCHES_AHEAD = 3

warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"torchvision\.io\.image")


class Decoder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)  # torch.cpu has stand-ins for streams
        self._stream = self._backend.Stream(device)

    def decode(self, batches: Iterable[Sequence[bytes]]) -> Generator[Tensor, None, None]:
        # One thread: torchvision has one decoder, behind a lock.
        for pixels in map_ahead(self._decode, batches, ahead=_BATCHES_AHEAD, threads=1):
            if pixels.is_cuda:  # its memory must not return to our stream while the step reads it
                pixels.record_stream(torch.cuda.current_stream(self._device))
            yield pixels

    def _decode(self, jpegs: Sequence[bytes]) -> Tensor:
        data = torch.frombuffer(bytearray().join(jpegs), dtype=torch.uint8).split([len(jpeg) for jpeg in jpegs])
        with self._backend.stream(self._stream):
            # torchvision allocates on this stream but writes from another, without waiting (pytorch/vision#9606).
            # So this one is drained on both sides: it has nothing queued that could still use that memory.
            self._drain()
            try:
                pictures = decode_jpeg(list(data), ImageReadMode.RGB, self._device)
            except RuntimeError as error:
                if is_gpu_fault(error):
                    raise
                raise Unusable("unreadable_image", str(error)) from None
            pixels = torch.stack(pictures).permute(0, 2, 3, 1).contiguous()
            self._drain()
        return pixels

    def _drain(self) -> None:
        if self._device.type == "cuda":
            self._stream.synchronize()

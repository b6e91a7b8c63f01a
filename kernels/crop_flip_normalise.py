"""Crop, flip, RGB → BGR, subtract the mean, and write the result packed for conv1, in one pass.

Packed means space-to-depth: each 4×4 cell of pixels becomes 48 channels, ordered (row, column, colour), and stored
channels-last. An 11×11 convolution of stride 4 on 3 channels is then a 3×3 one on 48, which fills the vector units.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ttn_fast.kernels.simd import LANES, kernel, load, shuffler, store
from ttn_fast.kernels.tensors import as_array, has_cpu_kernel
from ttn_fast.threads import map_ranges

CELL = 4
PACKED_CHANNELS = 3 * CELL * CELL
MEAN_BGR = (104.007, 116.669, 122.679)

_RUN = 3 * CELL  # one row of a cell, in values
_MEANS = np.resize(np.array(MEAN_BGR, np.float32), LANES)
_IMAGES_PER_PIECE = 32

_to_bgr = shuffler([i - i % 3 + 2 - i % 3 for i in range(_RUN)] + [0] * (LANES - _RUN))
_to_flipped_bgr = shuffler([*reversed(range(_RUN))] + [0] * (LANES - _RUN))


def crop_flip_normalise(pixels_NHWC: Tensor, crops_N3: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """uint8 RGB pictures → packed `[N, 48, ⌈size/4⌉, ⌈size/4⌉]`. A crop is (top, left, flipped)."""
    packed = empty_packed(len(pixels_NHWC), size, dtype, pixels_NHWC.device)

    def fill(start: int, stop: int) -> None:
        crop_flip_normalise_into(packed[start:stop], pixels_NHWC[start:stop], crops_N3[start:stop], size)

    map_ranges(fill, len(packed), _IMAGES_PER_PIECE)
    return packed


def empty_packed(count: int, size: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    cells = -(-size // CELL)
    return torch.empty(count, cells, cells, PACKED_CHANNELS, dtype=dtype, device=device).permute(0, 3, 1, 2)


def crop_flip_normalise_into(packed: Tensor, pixels_NHWC: Tensor, crops_N3: Tensor, size: int) -> None:
    """The same on the calling thread, so that a decoding thread can finish its pictures while they are in cache."""
    if has_cpu_kernel(packed):
        _crop(as_array(pixels_NHWC), as_array(crops_N3), size, as_array(packed.permute(0, 2, 3, 1)))
    else:
        packed.copy_(reference(pixels_NHWC, crops_N3, size, packed.dtype))


def reference(pixels_NHWC: Tensor, crops_N3: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    crops = []
    for picture, (top, left, flipped) in zip(pixels_NHWC, crops_N3.tolist(), strict=True):
        crop = picture[top : top + size, left : left + size]
        crops.append(crop.flip(1) if flipped else crop)
    mean = torch.tensor(MEAN_BGR, dtype=torch.promote_types(dtype, torch.float32), device=pixels_NHWC.device)
    return pack((torch.stack(crops).flip(3) - mean).to(dtype).permute(0, 3, 1, 2))


def pack(images_NCHW: Tensor) -> Tensor:
    """Space-to-depth, padded with zeros to whole cells. It packs conv1's filters too."""
    count, _, height, width = images_NCHW.shape
    padded = F.pad(images_NCHW, (0, -width % CELL, 0, -height % CELL))
    cells = padded.unflatten(2, (-1, CELL)).unflatten(4, (-1, CELL)).permute(0, 2, 4, 3, 5, 1)
    return cells.reshape(count, cells.shape[1], cells.shape[2], PACKED_CHANNELS).permute(0, 3, 1, 2)


def unpack(packed: Tensor, size: int) -> Tensor:
    """The inverse of `pack`, for square images of that size."""
    cells = packed.unflatten(1, (CELL, CELL, 3)).permute(0, 4, 1, 5, 2, 3)
    images = cells.flatten(3, 4).flatten(1, 2)[:, :size, :size].permute(0, 3, 1, 2)
    return images.contiguous(memory_format=torch.channels_last)


@kernel
def _crop(pixels: np.ndarray, crops: np.ndarray, size: int, packed: np.ndarray) -> None:
    count, height, width, _ = pixels.shape
    cells, means = packed.shape[1], load(_MEANS, 0, LANES)
    for n in range(count):
        top, left, flipped = crops[n, 0], crops[n, 1], crops[n, 2]
        if not (0 <= top <= height - size and 0 <= left <= width - size):
            raise ValueError("A crop reaches outside its picture.")
        for y in range(cells * CELL):
            for cell in range(cells):
                at = ((n * cells + y // CELL) * cells + cell) * PACKED_CHANNELS + y % CELL * _RUN
                x = cell * CELL
                columns = min(CELL, size - x) if y < size else 0
                first = left + size - x - CELL if flipped else left + x
                if columns == CELL:
                    run = load(pixels, ((n * height + top + y) * width + first) * 3, _RUN)
                    store(packed, at, _RUN, (_to_flipped_bgr(run) if flipped else _to_bgr(run)) - means)
                    continue
                store(packed, at, _RUN, means * 0)
                for i in range(columns):  # the last cell of a row, when the size is no multiple of 4
                    source = first + CELL - 1 - i if flipped else first + i
                    pixel = load(pixels, ((n * height + top + y) * width + source) * 3, 3)
                    store(packed, at + 3 * i, 3, _to_bgr(pixel) - means)

"""Crop, flip, RGB → BGR, subtract the mean, and write the result packed for conv1, in one pass.

Packed means space-to-depth: each 4×4 cell of pixels becomes 48 channels, ordered (row, column, colour), and stored
channels-last. An 11×11 convolution of stride 4 on 3 channels is then a 3×3 one on 48, which fills the vector units.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from ttn_fast.kernels import cuda
from ttn_fast.kernels.simd import LANES, load, parallel_kernel, shuffler, store
from ttn_fast.kernels.tensors import has_cpu_kernel, launch

CELL = 4
PACKED_CHANNELS = 3 * CELL * CELL
MEAN_BGR = (104.007, 116.669, 122.679)

RUN = 3 * CELL  # one row of a cell, in values
MEANS = np.resize(np.array(MEAN_BGR, np.float32), LANES)
VALUES_PER_THREAD = 8  # of the CUDA kernel

to_bgr = shuffler([i - i % 3 + 2 - i % 3 for i in range(RUN)] + [0] * (LANES - RUN))
_to_flipped_bgr = shuffler([*reversed(range(RUN))] + [0] * (LANES - RUN))


def crop_flip_normalise(
    pixels_NHWC: Tensor, crops_N3: np.ndarray, size: int, dtype: torch.dtype, pictures: np.ndarray | None = None
) -> Tensor:
    """uint8 RGB pictures → packed `[N, 48, ⌈size/4⌉, ⌈size/4⌉]`, on their device.

    A crop is (top, left, flipped). `pictures` says which one each crop is of, where that is not one each in order.
    """
    available, height, width, _ = pixels_NHWC.shape
    samples = np.column_stack([np.arange(len(crops_N3)) if pictures is None else pictures, crops_N3]).astype(np.int64)
    if (samples < 0).any() or (samples > [available - 1, height - size, width - size, 1]).any():
        raise ValueError("A crop reaches outside the pictures.")
    return packed_crops("crop_flip_normalise", _crop, reference, pixels_NHWC, samples, size, dtype)


def packed_crops(
    cuda_kernel: str,
    cpu_kernel: Any,
    plain: Callable[[Tensor, np.ndarray, int, torch.dtype], Tensor],
    pixels_NHWC: Tensor,
    samples: np.ndarray,
    size: int,
    dtype: torch.dtype,
) -> Tensor:
    """By whichever form suits the device. A row of `samples` is a picture's number and then its crop, checked."""
    cells, (_, height, width, _) = -(-size // CELL), pixels_NHWC.shape
    packed = pixels_NHWC.new_empty(len(samples), cells, cells, PACKED_CHANNELS, dtype=dtype)
    if cuda.has_kernel(cuda_kernel, packed):
        per_image = cuda.blocks(packed[0].numel() // VALUES_PER_THREAD)
        arguments = cuda.upload(samples, packed.device), height, width, size, *MEAN_BGR, per_image, packed
        cuda.launch(cuda_kernel, "crop", [dtype], len(samples) * per_image, pixels_NHWC, *arguments)
    elif has_cpu_kernel(packed):
        launch(cpu_kernel, pixels_NHWC, samples, size, packed)
    else:
        return plain(pixels_NHWC[cuda.upload(samples[:, 0], packed.device)], samples[:, 1:], size, dtype)
    return packed.permute(0, 3, 1, 2)


def reference(pixels_NHWC: Tensor, crops_N3: np.ndarray, size: int, dtype: torch.dtype) -> Tensor:
    crops = []
    for picture, (top, left, flipped) in zip(pixels_NHWC, crops_N3.tolist(), strict=True):
        crop = picture[top : top + size, left : left + size]
        crops.append(crop.flip(1) if flipped else crop)
    mean = cuda.upload(np.array(MEAN_BGR), pixels_NHWC.device).to(torch.promote_types(dtype, torch.float32))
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


@parallel_kernel
def _crop(pixels: np.ndarray, samples: np.ndarray, size: int, packed: np.ndarray) -> None:
    _, height, width, _ = pixels.shape
    for line in prange(len(samples)):
        n, cells, means = np.int64(line), packed.shape[1], load(MEANS, 0, LANES)
        top, left, flipped = samples[n, 0] * height + samples[n, 1], samples[n, 2], samples[n, 3]
        for y in range(cells * CELL):
            for cell in range(cells):
                at = ((n * cells + y // CELL) * cells + cell) * PACKED_CHANNELS + y % CELL * RUN
                x = cell * CELL
                columns = min(CELL, size - x) if y < size else 0
                first = left + size - x - CELL if flipped else left + x
                if columns == CELL:
                    run = load(pixels, ((top + y) * width + first) * 3, RUN)
                    store(packed, at, RUN, (_to_flipped_bgr(run) if flipped else to_bgr(run)) - means)
                    continue
                store(packed, at, RUN, means * 0)
                for i in range(columns):  # the last cell of a row, when the size is no multiple of 4
                    source = first + CELL - 1 - i if flipped else first + i
                    pixel = load(pixels, ((top + y) * width + source) * 3, 3)
                    store(packed, at + 3 * i, 3, to_bgr(pixel) - means)

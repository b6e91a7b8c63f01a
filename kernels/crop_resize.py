"""Crop a box, resize it, flip, RGB → BGR, subtract the mean, and write the result packed for conv1, in one pass.

The resizing is bilinear, with no antialiasing: a box is at most a little larger than the result, and mostly smaller.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from ttn_fast.kernels import cuda
from ttn_fast.kernels.crop_flip_normalise import (
    CELL,
    MEAN_BGR,
    MEANS,
    PACKED_CHANNELS,
    RUN,
    pack,
    packed_crops,
    to_bgr,
)
from ttn_fast.kernels.simd import LANES, fma, inlined, load, parallel_kernel, store


def crop_resize(
    pixels_NHWC: Tensor, boxes_N5: np.ndarray, size: int, dtype: torch.dtype, pictures: np.ndarray | None = None
) -> Tensor:
    """As `crop_flip_normalise`, for boxes of any shape. A box is (top, left, flipped, height, width)."""
    available, height, width, _ = pixels_NHWC.shape
    samples = np.column_stack([np.arange(len(boxes_N5)) if pictures is None else pictures, boxes_N5]).astype(np.int64)
    ends = samples[:, 1:3] + samples[:, 4:]
    if (samples < [0, 0, 0, 0, 1, 1]).any() or (samples[:, 0] >= available).any() or (ends > [height, width]).any():
        raise ValueError("A box is empty, or reaches outside the pictures.")
    return packed_crops("crop_resize", _crop, reference, pixels_NHWC, samples, size, dtype)


def reference(pixels_NHWC: Tensor, boxes_N5: np.ndarray, size: int, dtype: torch.dtype) -> Tensor:
    exact, crops = torch.promote_types(dtype, torch.float32), []
    for picture, (top, left, flipped, height, width) in zip(pixels_NHWC, boxes_N5.tolist(), strict=True):
        box = picture[None, top : top + height, left : left + width].permute(0, 3, 1, 2).to(exact)
        crop = F.interpolate(box, (size, size), mode="bilinear")
        crops.append(crop.flip(3) if flipped else crop)
    mean = cuda.upload(np.array(MEAN_BGR), pixels_NHWC.device).to(exact)
    return pack((torch.cat(crops).flip(1) - mean[:, None, None]).to(dtype))


@inlined
def _source(at: int, length: int, size: int) -> tuple[int, np.float32]:
    """The old pixel at or before the centre of new pixel `at`, and the share of the next. Integers keep it exact."""
    place = min(max((2 * at + 1) * length - size, 0), 2 * size * (length - 1))
    return place // (2 * size), np.float32(place % (2 * size)) / np.float32(2 * size)


@parallel_kernel
def _crop(pixels: np.ndarray, samples: np.ndarray, size: int, packed: np.ndarray) -> None:
    _, height, width, _ = pixels.shape
    for line in prange(len(samples)):
        n, cells, means = np.int64(line), packed.shape[1], load(MEANS, 0, LANES)
        top, left, flipped = samples[n, 0] * height + samples[n, 1], samples[n, 2], samples[n, 3]
        rows, columns = samples[n, 4], samples[n, 5]
        starts, shares = np.empty(size, np.int64), np.empty(size, np.float32)
        for x in range(size):
            column, shares[x] = _source(size - 1 - x if flipped else x, columns, size)
            starts[x] = 3 * column
        # A row of the result, before and after its columns are resized. There is room to move whole vectors.
        old, new = np.zeros(3 * columns + 2 * LANES, np.float32), np.zeros(cells * RUN + LANES, np.float32)
        for y in range(cells * CELL):
            row, share = _source(y, rows, size)
            upper, lower = ((top + row) * width + left) * 3, ((top + min(row + 1, rows - 1)) * width + left) * 3
            for i in range(0, 3 * columns, LANES):
                a, b = load(pixels, upper + i, 3 * columns - i), load(pixels, lower + i, 3 * columns - i)
                store(old, i, LANES, fma(b - a, share, a))
            for x in range(size):  # three lanes count, and the next pixel overwrites the rest
                a, b = load(old, starts[x], LANES), load(old, starts[x] + 3, LANES)
                store(new, 3 * x, LANES, fma(b - a, shares[x], a))
            for cell in range(cells):
                at = ((n * cells + y // CELL) * cells + cell) * PACKED_CHANNELS + y % CELL * RUN
                run = to_bgr(load(new, cell * RUN, LANES)) - means
                if y < size and (cell + 1) * CELL <= size:
                    store(packed, at, RUN, run)
                else:  # the padding, when the size is no multiple of 4
                    store(packed, at, RUN, means * 0)
                    store(packed, at, 3 * (size - cell * CELL) if y < size else 0, run)

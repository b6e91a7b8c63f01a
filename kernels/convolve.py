"""Convolution of stride 1. In float32 on a CPU it is Winograd's (Lavin and Gray 2016), with a third of the products.

Each tile of the input, and each filter, is taken to n×n points by a small matrix on both sides. There the convolution
is one matrix product over the channels for each point, and a third matrix brings the result back. The backward pass
runs the same maps transposed. Its error is about 1e-5 of the output's size: ten times a direct convolution's, and a
three-hundredth of bfloat16's.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from ttn_fast.kernels.simd import LANES, fma, inlined, load, parallel_kernel, splat, store
from ttn_fast.kernels.tensors import as_output, has_cpu_kernel, launch
from ttn_fast.utils.devices import cpu_flags

_POINTS = (0, 1, -1, 2, -0.5, -2, 0.5)  # and infinity. More would cost too much precision.
MOST = len(_POINTS) + 1
_FEWEST_TILES, FEWEST_FILTERS = 64, 96  # with fewer, going to the points and back costs more than it saves
_NARROWING = 1 if "avx512f" in cpu_flags() else 2  # without it, the products that are saved take twice as long
_TILES_AT_ONCE = 1024

_Runs = tuple[int, int, int, int]  # where run 0 starts, how far apart they are, and the range of them that exists


def convolve(x_NCHW: Tensor, weight: Tensor, padding: int = 0, groups: int = 1) -> Tensor:
    """Square filters, and no bias."""
    is_float32 = x_NCHW.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_float32 and has_cpu_kernel(x_NCHW, weight) and x_NCHW.shape[1] == weight.shape[1] * groups:
        tiling = tiling_for(*x_NCHW.shape[2:], weight.shape[2], padding)
        if len(x_NCHW) * tiling.per_image >= _FEWEST_TILES and len(weight) // groups >= FEWEST_FILTERS / _NARROWING:
            return _Winograd.apply(x_NCHW, weight, tiling, groups)
    return reference(x_NCHW, weight, padding, groups)


def reference(x_NCHW: Tensor, weight: Tensor, padding: int = 0, groups: int = 1) -> Tensor:
    return F.conv2d(x_NCHW, weight, padding=padding, groups=groups)


class _Map(NamedTuple):
    """From a grid of tiles, `step` apart and starting `padding` before the first pixel, to their points."""

    matrix: np.ndarray  # [a tile's side, points]
    rows: int
    columns: int
    step: int
    padding: int

    def to_points(self, x_NHWC: Tensor, groups: int) -> Tensor:
        """`[points² × groups, tiles, channels of a group]`."""
        shape = self.matrix.shape[1] ** 2 * groups, len(x_NHWC) * self.rows * self.columns, x_NHWC.shape[3] // groups
        points = x_NHWC.new_empty(shape)
        launch(_to_points, x_NHWC, padded_matrix(self.matrix), *self.matrix.shape, self[1:], points)
        return points

    def from_points(self, points: Tensor, x_NHWC: Tensor) -> None:
        """The transpose of `to_points`."""
        launch(_from_points, points, padded_matrix(self.matrix.T), *self.matrix.shape, self[1:], x_NHWC)


class _Tiling(NamedTuple):
    inputs: _Map
    filters: _Map
    outputs: _Map
    height: int
    width: int

    @property
    def per_image(self) -> int:
        return self.inputs.rows * self.inputs.columns

    def runs(self, images: int, filters: int) -> list[slice]:
        """Few enough images at a time that their points stay in the cache, on which a narrow layer depends most."""
        tiles = _TILES_AT_ONCE if filters >= FEWEST_FILTERS else _TILES_AT_ONCE // 4
        size = -(-images // max(images * self.per_image // tiles, 1))
        return [slice(start, start + size) for start in range(0, images, size)]


@functools.lru_cache(maxsize=256)
def tiling_for(height: int, width: int, side: int, padding: int) -> _Tiling:
    """With the number of points that needs the fewest products. A filter is a polynomial, evaluated at each."""
    height, width = (max(size + 2 * padding - side + 1, 0) for size in (height, width))

    def grid(count: int) -> tuple[int, int, int]:
        step = count - side + 1
        return -(-height // step), -(-width // step), step

    count = min(range(side, MOST + 1), key=lambda count: grid(count)[0] * grid(count)[1] * count**2)
    finite = np.array(_POINTS[: count - 1], np.float64)

    def powers(terms: int) -> np.ndarray:
        return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]]).T

    scales = np.append((finite[:, None] - finite + np.eye(count - 1)).prod(1), 1)  # they make the inputs' matrix exact
    inputs = _Map((np.linalg.inv(powers(count).T) * scales).round(9), *grid(count), padding)
    filters, outputs = _Map(powers(side) / scales, 1, 1, side, 0), _Map(powers(inputs.step), *grid(count), 0)
    return _Tiling(inputs, filters, outputs, height, width)


def padded_matrix(matrix: np.ndarray) -> np.ndarray:
    padded = np.zeros((MOST, MOST), np.float32)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_NCHW: Tensor, weight: Tensor, tiling: _Tiling, groups: int) -> Tensor:
        x, weight = (tensor.permute(0, 2, 3, 1).contiguous() for tensor in (x_NCHW, weight))
        filters = tiling.filters.to_points(weight, 1).view(-1, len(weight) // groups, weight.shape[3])
        y = x.new_empty(len(x), tiling.height, tiling.width, len(weight))
        for run in tiling.runs(len(x), filters.shape[1]):
            tiling.outputs.from_points(tiling.inputs.to_points(x[run], groups) @ filters.mT, y[run])
        ctx.save_for_backward(x, filters)
        ctx.tiling, ctx.groups, ctx.weight_shape = tiling, groups, weight.shape
        return as_output(y)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy_NCHW: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (x, filters), tiling, dy = ctx.saved_tensors, ctx.tiling, dy_NCHW.permute(0, 2, 3, 1).contiguous()
        needs_dx, needs_dw = ctx.needs_input_grad[:2]
        dx, d_filters, dw = torch.empty_like(x), torch.empty_like(filters), x.new_empty(ctx.weight_shape)
        for run in tiling.runs(len(x), filters.shape[1]):
            d_points = tiling.outputs.to_points(dy[run], ctx.groups)
            if needs_dx:
                tiling.inputs.from_points(d_points @ filters, dx[run])
            if needs_dw:
                d_filters.baddbmm_(d_points.mT, tiling.inputs.to_points(x[run], ctx.groups), beta=int(run.start > 0))
        if needs_dw:
            tiling.filters.from_points(d_filters.view(-1, len(dw), dw.shape[3]), dw)
        return dx.permute(0, 3, 1, 2) if needs_dx else None, dw.permute(0, 3, 1, 2) if needs_dw else None, None, None


@parallel_kernel
def _to_points(
    x: np.ndarray, matrix: np.ndarray, side: int, count: int, grid: tuple[int, int, int, int], points: np.ndarray
) -> None:
    """A row of tiles at a time: down the columns into `band`, then along its lines."""
    images, height, width, channels = x.shape
    (rows, columns, step, padding), (_, tiles, share) = grid, points.shape
    line, plane = width * channels, tiles * channels
    for image in prange(images):
        band = np.empty(count * line, np.float32)
        for row in range(rows):
            top, first_tile = row * step - padding, (np.int64(image) * rows + row) * columns
            pixels = (np.int64(image) * height + top) * line, line, max(-top, 0), min(side, height - top)
            _mix(matrix, x, pixels, band, (0, line, 0, count), line, False)
            for i in range(count):
                for group in range(channels // share):
                    for column in range(columns):
                        left, to = column * step - padding, (group * tiles + first_tile + column) * share
                        tile = (
                            i * line + left * channels + group * share,
                            channels,
                            max(-left, 0),
                            min(side, width - left),
                        )
                        _mix(matrix, band, tile, points, (i * count * plane + to, plane, 0, count), share, False)


@parallel_kernel
def _from_points(
    points: np.ndarray, matrix: np.ndarray, side: int, count: int, grid: tuple[int, int, int, int], x: np.ndarray
) -> None:
    """The same steps in reverse. Where tiles overlap, they add up."""
    images, height, width, channels = x.shape
    (rows, columns, step, padding), (_, tiles, share) = grid, points.shape
    line, plane, overlap = width * channels, tiles * channels, side > step
    for image in prange(images):
        band = np.empty(count * line, np.float32)
        if overlap:
            x[image].fill(0)
        for row in range(rows):
            top, first_tile = row * step - padding, (np.int64(image) * rows + row) * columns
            if overlap:
                band.fill(0)
            for i in range(count):
                for group in range(channels // share):
                    for column in range(columns):
                        left, at = column * step - padding, (group * tiles + first_tile + column) * share
                        tile = (
                            i * line + left * channels + group * share,
                            channels,
                            max(-left, 0),
                            min(side, width - left),
                        )
                        _mix(matrix, points, (i * count * plane + at, plane, 0, count), band, tile, share, overlap)
            pixels = (np.int64(image) * height + top) * line, line, max(-top, 0), min(side, height - top)
            _mix(matrix, band, (0, line, 0, count), x, pixels, line, overlap)


@inlined
def _mix(
    matrix: np.ndarray, source: np.ndarray, inputs: _Runs, target: np.ndarray, outputs: _Runs, length: int, add: bool
) -> None:
    """Output run o is the sum over i of `matrix[i, o]` times input run i."""
    at, stride, first, stop = inputs
    for c in range(0, length, LANES):
        lanes = length - c
        sums = mixed(matrix, source, (at + c, stride, first, stop), lanes)
        for o in range(MOST):
            if outputs[2] <= o < outputs[3]:
                to = outputs[0] + o * outputs[1] + c
                store(target, to, lanes, sums[o] + load(target, to, lanes) if add else sums[o])


@inlined
def mixed(matrix: np.ndarray, source: np.ndarray, inputs: _Runs, lanes: int) -> tuple[Any, ...]:
    """One vector of each output run."""
    at, stride, first, stop = inputs
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
    for i in range(first, stop):
        v, m = load(source, at + i * stride, lanes), np.uint64(i)
        s0, s1 = fma(v, matrix[m, 0], s0), fma(v, matrix[m, 1], s1)
        s2, s3 = fma(v, matrix[m, 2], s2), fma(v, matrix[m, 3], s3)
        s4, s5 = fma(v, matrix[m, 4], s4), fma(v, matrix[m, 5], s5)
        s6, s7 = fma(v, matrix[m, 6], s6), fma(v, matrix[m, 7], s7)
    return s0, s1, s2, s3, s4, s5, s6, s7

"""Each CUDA kernel's error against float64, as a multiple of PyTorch's own. Up to twice is right."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ttn_fast.kernels import (
    bias_relu_pool_lrn,
    crop_flip_normalise,
    crop_resize,
    cuda,
    dropout,
    kl_reference,
    kl_topk,
    resize_planes,
    sgd_update,
    sigmoid_cross_entropy,
)
from ttn_fast.kernels.bias_relu_pool_lrn import NO_POOL, Pool
from ttn_fast.kernels.selftest import at_most
from ttn_fast.utils.devices import DTYPES

_Run = Callable[[Callable, torch.dtype], Sequence[Tensor]]  # an operator's results, computed in that type
_Case = tuple[str, Callable, Callable, _Run]  # its name, our operator, the reference, and how to run either


def errors(device: torch.device, source: str, batch: int = 8) -> dict[str, float]:
    """Of the kernels in csrc/`source`.cu, in every type. Raises if one is wrong."""
    cuda.assume_failures(device, [])
    torch.manual_seed(0)
    found = {}
    for precision, dtype in DTYPES.items():
        for name, ours, reference, run in _cases(source, device, dtype, batch):
            results = zip(run(ours, dtype), run(reference, dtype), run(reference, torch.float64), strict=True)
            found[f"{name}, {precision}"] = float(np.max([_relative_error(*each) for each in results]))
    return at_most(2, found)


def _relative_error(ours: Tensor, pytorch: Tensor, exact: Tensor) -> float:
    """PyTorch may be exact by luck, so its error counts as one rounding at least."""
    error, allowed = ((values.double() - exact).abs().max().item() for values in (ours, pytorch))
    return error and error / max(allowed, torch.finfo(ours.dtype).eps / 2 * exact.abs().max().item(), 1e-300)


def _cases(source: str, device: torch.device, dtype: torch.dtype, batch: int) -> Iterator[_Case]:
    def random(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, device=device)).to(dtype)

    run: _Run
    if source == "sigmoid_cross_entropy":
        run = partial(_losses, random(24, batch, 40, scale=4), torch.rand(24, batch, 40, device=device).softmax(2))
        yield "loss", sigmoid_cross_entropy.sigmoid_cross_entropy, sigmoid_cross_entropy.reference, run
    elif source == "crop_flip_normalise":
        pixels = torch.randint(256, (batch, 256, 256, 3), dtype=torch.uint8, device=device)
        run = partial(_cropped, pixels, np.random.default_rng(0).integers((30, 30, 2), size=(batch, 3)))
        yield "crop", crop_flip_normalise.crop_flip_normalise, crop_flip_normalise.reference, run
    elif source == "crop_resize":
        pixels = torch.randint(256, (batch, 256, 256, 3), dtype=torch.uint8, device=device)
        boxes = np.random.default_rng(0).integers((0, 0, 0, 60, 60), (9, 9, 2, 249, 249), (batch, 5))
        yield "resized crop", crop_resize.crop_resize, crop_resize.reference, partial(_cropped, pixels, boxes)
    elif source == "bias_relu_pool_lrn":
        for shape, pool, lrn in [
            ((96, 55, 55), Pool(), True),
            ((384, 13, 13), NO_POOL, False),
            ((256, 13, 13), Pool(), False),
            ((19, 14, 9), Pool(padding=1), True),
        ]:
            run = partial(_pooled, random(batch, *shape, scale=60), random(shape[0], scale=20).float(), pool, lrn)
            yield f"pool {shape}", bias_relu_pool_lrn.bias_relu_pool_lrn, bias_relu_pool_lrn.reference, run
    elif source == "dropout":
        yield "dropout", dropout.dropout, dropout.reference, partial(_dropped, random(batch, 4096))
    elif source == "sgd_update":
        for size, unscale in [((batch * 32, batch * 72), None), ((70_001,), 0.25), ((8, 8), 0.0)]:
            weight, speed = torch.randn(2, *size, device=device)
            run = partial(_updated, weight, speed, random(*size), unscale)
            yield f"SGD {size}", sgd_update.sgd_update, sgd_update.reference, run
    elif source == "resize_planes":
        sizes = [(375, 500), (40, 23), (64, 64)]
        run = partial(_resized, [torch.randint(256, (3, *size), dtype=torch.uint8, device=device) for size in sizes])
        yield "resize", resize_planes.resize_planes, resize_planes.reference, run
    elif source != "kl_topk":
        raise KeyError(f"csrc/{source}.cu has no self-test")
    elif dtype == torch.float32:
        queries, database = (random(rows, 40, scale=2).softmax(1) for rows in (19, 1000 * batch + 3))
        for reverse, k in [(False, 10), (True, 50)]:
            run = partial(_nearest, queries, database, k, reverse)
            yield f"KL top-{k}{', reversed' * reverse}", kl_topk.kl_topk, kl_reference.reference, run


def _cropped(pixels: Tensor, crops: np.ndarray, crop: Callable, dtype: torch.dtype) -> Sequence[Tensor]:
    return [crop(pixels, crops, 227, dtype)]


def _resized(pictures: list[Tensor], resize: Callable, _: torch.dtype) -> Sequence[Tensor]:
    """In bfloat16, where one rounding is one level."""
    return [resize(pictures, 64).bfloat16()]


def _dropped(units: Tensor, drop: Callable, dtype: torch.dtype) -> Sequence[Tensor]:
    return [drop(units.to(dtype), 0.3, 7, torch.tensor(519_999, device=units.device), 96)]


def _losses(logits: Tensor, targets: Tensor, loss: Callable, dtype: torch.dtype) -> Sequence[Tensor]:
    """Many batches, because one loss is one number, which either side may round well by luck."""
    logits = logits.to(dtype, copy=True).requires_grad_()
    losses = torch.stack([loss(*batch) for batch in zip(logits, targets, strict=True)])
    return losses.detach(), *torch.autograd.grad(losses.sum(), logits)


def _pooled(x: Tensor, bias: Tensor, pool: Pool, lrn: bool, layer: Callable, dtype: torch.dtype) -> Sequence[Tensor]:
    inputs = x.to(dtype, copy=True), bias.to(torch.promote_types(dtype, torch.float32), copy=True)
    y = layer(*(tensor.requires_grad_() for tensor in inputs), pool, lrn)
    slopes = torch.arange(y.numel(), device=y.device).view(y.shape).double().sin().bfloat16().to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, inputs, slopes)


def _updated(
    weight: Tensor, speed: Tensor, slope: Tensor, unscale: float | None, update: Callable, dtype: torch.dtype
) -> Sequence[Tensor]:
    weight, speed = (tensor.to(torch.promote_types(dtype, torch.float32), copy=True) for tensor in (weight, speed))
    copy, factor = weight.to(dtype, copy=True), None if unscale is None else weight.new_full((), unscale)
    update(weight, speed, slope.to(dtype), copy, weight.new_full((), 0.125), 0.9, 5e-4, factor)
    return weight, speed, copy


def _nearest(queries: Tensor, rows: Tensor, k: int, reverse: bool, top: Callable, dtype: torch.dtype) -> list[Tensor]:
    """A wrong row shows as a wrong distance."""
    return [top(queries.to(dtype), rows.to(dtype), k, reverse)[0]]

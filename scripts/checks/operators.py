"""Each kernel's error against float64, as a multiple of PyTorch's own. Up to twice is right."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from checks import Bench, at_most
from ttn_fast.devices import DTYPES
from ttn_fast.kernels import (
    bias_relu_pool_lrn,
    crop_flip_normalise,
    cuda,
    dropout,
    kl_reference,
    kl_topk,
    sgd_update,
    sigmoid_cross_entropy,
)
from ttn_fast.kernels.bias_relu_pool_lrn import NO_POOL, Pool

_Run = Callable[[Callable, torch.dtype], Sequence[Tensor]]  # an operator's results, computed in that type
_Case = tuple[str, Callable, Callable, _Run]  # its name, our operator, the reference, and how to run either


def kernels(bench: Bench) -> dict[str, float]:
    if bench.device.type == "cuda" and (problem := cuda.why_unavailable()):
        raise AssertionError(f"{problem}, so the references would be checked against themselves")
    torch.manual_seed(0)
    errors = {}
    for precision, dtype in DTYPES.items():
        for name, ours, reference, run in _cases(bench, dtype):
            results = zip(run(ours, dtype), run(reference, dtype), run(reference, torch.float64), strict=True)
            errors[f"{name}, {precision}"] = float(np.max([_relative_error(*each) for each in results]))
    return at_most(2, errors)


def _relative_error(ours: Tensor, pytorch: Tensor, exact: Tensor) -> float:
    error, allowed = ((values.double() - exact).abs().max().item() for values in (ours, pytorch))
    return error and error / (allowed or 1e-300)


def _cases(bench: Bench, dtype: torch.dtype) -> Iterator[_Case]:
    batch, device = 2 if bench.is_small else 128, bench.device

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, device=device)).to(dtype)

    logits, targets = random(24, batch, 40, scale=4), torch.rand(24, batch, 40, device=device).softmax(2)
    module = sigmoid_cross_entropy
    yield "sigmoid cross-entropy", module.sigmoid_cross_entropy, module.reference, partial(_losses, logits, targets)

    pixels = torch.randint(256, (batch, 256, 256, 3), dtype=torch.uint8, device=device)
    crops = np.random.default_rng(0).integers((30, 30, 2), size=(batch, 3))
    module = crop_flip_normalise
    yield "crop", module.crop_flip_normalise, module.reference, lambda crop, kind: [crop(pixels, crops, 227, kind)]

    module = bias_relu_pool_lrn
    for shape, pool, lrn in [
        ((96, 55, 55), Pool(), True),
        ((384, 13, 13), NO_POOL, False),
        ((256, 13, 13), Pool(), False),
        ((19, 14, 9), Pool(padding=1), True),
    ]:
        run = partial(_pooled, random(batch, *shape, scale=60), random(shape[0], scale=20).float(), pool, lrn)
        yield f"bias-ReLU-pool-LRN {shape}", module.bias_relu_pool_lrn, module.reference, run

    units, draw = random(batch, 4096), (0.3, 7, torch.tensor(519_999, device=device), 96)
    yield "dropout", dropout.dropout, dropout.reference, lambda drop, kind: [drop(units.to(kind), *draw)]

    for shape in [(batch * 32, 9216 if batch > 2 else 64), (70_001,)]:
        run = partial(_updated, *torch.randn(2, *shape, device=device), random(*shape))
        yield f"SGD {shape}", sgd_update.sgd_update, sgd_update.reference, run

    if dtype == torch.float32:
        queries, database = (random(rows, 40, scale=2).softmax(1) for rows in (19, 1000 * batch + 3))
        for reverse, k in [(False, 10), (True, 50)]:
            run = partial(_nearest, queries, database, k, reverse)
            yield f"KL top-{k}{', reversed' * reverse}", kl_topk.kl_topk, kl_reference.reference, run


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


def _updated(weight: Tensor, speed: Tensor, slope: Tensor, update: Callable, dtype: torch.dtype) -> Sequence[Tensor]:
    weight, speed = (tensor.to(torch.promote_types(dtype, torch.float32), copy=True) for tensor in (weight, speed))
    copy = torch.full_like(weight, torch.nan, dtype=dtype)
    update(weight, speed, slope.to(dtype), copy, weight.new_full((), 0.125), 0.9, 5e-4)
    return weight, speed, copy


def _nearest(queries: Tensor, rows: Tensor, k: int, reverse: bool, top: Callable, dtype: torch.dtype) -> list[Tensor]:
    """A wrong row shows as a wrong distance."""
    return [top(queries.to(dtype), rows.to(dtype), k, reverse)[0]]

import math

import pytest
import torch
from error_rule import assert_error_rule

from ttn_fast.kernels.sgd_update import reference, sgd_update


@pytest.mark.parametrize("shape", [(1,), (70_001,), (40, 512), (8, 3, 11, 11)])
def test_error_rule(shape, dtype):
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    weight, velocity, gradient = (torch.randn(shape).contiguous(memory_format=layout) for _ in range(3))
    gradient = gradient.to(dtype)

    def step(update, wide, narrow):
        w, v, copy = weight.to(wide, copy=True), velocity.to(wide, copy=True), torch.empty_like(weight, dtype=narrow)
        update(w, v, gradient.to(narrow), copy, torch.tensor(0.125, dtype=wide), 0.9, 5e-4)
        assert torch.equal(copy, w.to(narrow))
        return w, v, copy

    runs = (
        step(sgd_update, torch.float32, dtype),
        step(reference, torch.float32, dtype),
        step(reference, torch.float64, torch.float64),
    )
    for results in zip(*runs, strict=True):
        assert_error_rule(*results)


def test_the_rate_is_inside_the_velocity():
    weight, velocity = torch.zeros(1), torch.zeros(1)
    for rate in (1.0, 0.1):
        sgd_update(weight, velocity, torch.ones(1), None, torch.tensor(rate), 0.9, 0.0)
    assert weight.item() == pytest.approx(-(1 + 0.9 + 0.1))  # torch.optim.SGD gives -(1 + 0.19)


@pytest.mark.launches_nothing
def test_a_gradient_in_another_layout():
    weight = torch.zeros(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    gradient = torch.randn(2, 3, 4, 4)
    sgd_update(weight, torch.zeros_like(weight), gradient, None, torch.tensor(1.0), 0.9, 0.0)
    assert torch.equal(weight, -gradient)


def test_the_bf16_copy_rounds_as_torch_does():
    weight = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -0.0, 0.0])
    weight[-1:].view(torch.int32).fill_(0x7FFFFFFF)  # the NaN that a careless carry turns into zero
    copy = torch.empty(5, dtype=torch.bfloat16)
    sgd_update(weight, torch.zeros(5), torch.zeros(5), copy, torch.tensor(0.0), 0.0, 0.0)
    assert copy[:4].tolist() == [1, 1 + 2**-6, math.inf, 0]
    assert copy[4].isnan()

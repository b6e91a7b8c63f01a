import pytest
import torch
from error_rule import assert_error_rule

from ttn_fast.kernels.dropout import dropout, reference


def kept(seed=0, step=0, first_sample=0, samples=64, rate=0.5):
    return dropout(torch.ones(samples, 4096), rate, seed, torch.tensor(step), first_sample) != 0


@pytest.mark.parametrize(("shape", "rate"), [((1, 1), 0.0), ((5, 37), 0.3), ((16, 4096), 0.5)])
def test_error_rule(shape, rate, dtype):
    x, draw = torch.randn(shape).to(dtype), (rate, 2**31 + 5, torch.tensor(519_999), 96)
    assert_error_rule(dropout(x, *draw), reference(x, *draw), reference(x.double(), *draw))


def test_backward_keeps_the_mask_when_the_step_has_moved_on():
    x, step = torch.ones(8, 100, requires_grad=True), torch.tensor(3)
    y = dropout(x, 0.5, 0, step)
    step += 1
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_part_of_a_batch_draws_its_part():
    assert torch.equal(kept(first_sample=40, samples=24), kept()[40:])


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_the_rate_holds(rate):
    assert kept(rate=rate).float().mean().item() == pytest.approx(1 - rate, abs=0.005)


def test_masks_are_independent_along_every_key():
    for other in (kept(seed=1), kept(step=1), kept(first_sample=1), kept().roll(1, 1)):
        assert (kept() == other).float().mean().item() == pytest.approx(0.5, abs=0.005)


def test_a_view_that_starts_off_a_vectors_boundary(dtype):
    x, draw = torch.randn(65).to(dtype)[1:].view(4, 16), (0.5, 0, torch.tensor(1))
    assert torch.equal(dropout(x, *draw), reference(x, *draw))

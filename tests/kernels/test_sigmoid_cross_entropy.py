import math
import multiprocessing

import pytest
import torch
from error_rule import assert_error_rule

from ttn_fast.errors import InputError
from ttn_fast.kernels.sigmoid_cross_entropy import reference, sigmoid_cross_entropy


def loss_and_gradient(operator, logits, targets, scale=1.0):
    logits = logits.clone().requires_grad_()
    loss = operator(logits, targets)
    (loss * scale).backward()
    return loss.detach(), logits.grad


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (128, 40), (257, 301)])
@pytest.mark.parametrize("outliers", [False, True])
def test_error_rule(shape, outliers, dtype):
    # Many batches, because one loss is one number, which either side may round well by luck.
    logits, targets = (4 * torch.randn(24, *shape)).to(dtype), torch.rand(24, *shape).softmax(2)
    if outliers:
        logits.view(-1)[::7], logits.view(-1)[3::11] = 1e4, -90

    def run(operator, logits):
        results = [loss_and_gradient(operator, x, t) for x, t in zip(logits, targets, strict=True)]
        return map(torch.stack, zip(*results, strict=True))

    runs = run(sigmoid_cross_entropy, logits), run(reference, logits), run(reference, logits.double())
    for results in zip(*runs, strict=True):
        assert_error_rule(*results)


def test_summed_over_topics_and_averaged_over_the_batch():
    loss, gradient = loss_and_gradient(sigmoid_cross_entropy, torch.zeros(8, 40), torch.full((8, 40), 0.25), scale=3)
    assert loss.item() == pytest.approx(40 * math.log(2))
    assert torch.equal(gradient, torch.full((8, 40), 3 * 0.25 / 8))


def test_nan_is_not_swallowed(dtype):
    logits = torch.zeros(4, 5, dtype=dtype)
    logits[2, 3] = math.nan
    loss, gradient = loss_and_gradient(sigmoid_cross_entropy, logits, torch.rand(4, 5))
    assert loss.isnan()
    assert torch.equal(gradient.isnan(), logits.isnan())


def test_strided_inputs():
    logits, targets = torch.randn(40, 9).T, torch.rand(9, 80)[:, ::2]
    torch.testing.assert_close(*(loss_and_gradient(f, logits, targets) for f in (sigmoid_cross_entropy, reference)))


@pytest.mark.launches_nothing
def test_shapes_must_agree():
    with pytest.raises(InputError, match=r"\[4, 5\] and \[4, 6\]"):
        sigmoid_cross_entropy(torch.zeros(4, 5), torch.zeros(4, 6))


def test_it_works_in_a_forked_child():
    def check():
        torch.set_num_threads(1)
        assert sigmoid_cross_entropy(torch.zeros(1, 1), torch.zeros(1, 1)).item() == pytest.approx(math.log(2))

    sigmoid_cross_entropy(torch.zeros(1, 1), torch.zeros(1, 1))
    (child := multiprocessing.get_context("fork").Process(target=check)).start()
    child.join()
    assert child.exitcode == 0

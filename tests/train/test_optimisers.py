import copy

import pytest
import torch
from tiny import TINY

from ttn_fast.model.start import new_network
from ttn_fast.recipes import PAPER, SMALL
from ttn_fast.train.learner import Learner
from ttn_fast.train.optimisers import CaffeSgd, Muon

RECIPE = SMALL.changed(TINY)


def network():
    return new_network(RECIPE.model, torch.full((6,), 1 / 6), seed=0)


def test_the_papers_schedule():
    rates = [PAPER.train.rate_at(step, 520_000) for step in (0, 249_999, 250_000, 500_000)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5])
    assert (PAPER.train.total_steps(10), PAPER.train.batch_size) == (520_000, 128)


def test_biases_get_twice_the_rate_and_no_decay():
    ours = network()
    start = copy.deepcopy(ours)
    gradients = {name: torch.full_like(parameter, 1e-5) for name, parameter in ours.named_parameters()}
    CaffeSgd(ours, PAPER.train, torch.float32).update(gradients, torch.tensor(100.0))
    for name, before in start.named_parameters():
        expected = before - 2e-3 if before.ndim == 1 else before - 1e-3 - 100 * 5e-4 * before
        torch.testing.assert_close(ours.get_parameter(name), expected)


def test_muon_against_its_definition_on_singular_values():
    ours = network()
    start = copy.deepcopy(ours).double()
    gradients = {name: torch.randn_like(parameter) for name, parameter in ours.named_parameters()}
    Muon(ours, RECIPE.train, torch.float32).update(gradients, torch.tensor(0.02))
    for name, before in start.named_parameters():
        gradient = gradients[name].double()
        if before.ndim > 1 and name != "fc8.weight":
            u, s, vh = torch.linalg.svd(gradient.flatten(1) / gradient.norm(), full_matrices=False)
            for _ in range(3):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            expected = before * (1 - 0.02 * RECIPE.train.weight_decay) - 0.02 * (u * s @ vh).view(before.shape)
        else:
            expected = before - 0.002 * gradient / (gradient.abs() + 1e-8)  # Adam's first step
        torch.testing.assert_close(ours.get_parameter(name), expected.float(), atol=1e-6, rtol=0)


def test_an_fp16_overflow_skips_the_step_and_halves_the_scale():
    learner = Learner(network(), RECIPE.train, torch.device("cpu"), torch.float16)
    learner.state()["loss_scale"].fill_(2.0**40)
    before = learner.weights()["fc6.weight"].clone()
    assert learner.step(torch.randn(2, 3, 67, 67), torch.eye(6)[:2], rate=0.1).isfinite()
    assert torch.equal(learner.weights()["fc6.weight"], before)
    assert learner.state()["loss_scale"] == 2.0**39

import copy
import sys

import pytest
import torch
from tiny import TINY

import ttn_fast
from ttn_fast.config.recipes import PAPER, SMALL
from ttn_fast.models.factory import new_network
from ttn_fast.train import optimisers
from ttn_fast.train.optimisers import AdamW, ApexSgd, CaffeSgd, Muon
from ttn_fast.train.trainer import Trainer

RECIPE, CPU = SMALL.changed(TINY), torch.device("cpu")


def network():
    return new_network(RECIPE.model, torch.full((6,), 1 / 6), seed=0)


def test_the_papers_schedule():
    rates = [PAPER.train.learning_rate_at(step, 520_000) for step in (0, 249_999, 250_000, 500_000)]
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


def test_adamw_is_torchs_with_no_decay_of_biases_and_norms():
    theirs, ours = network(), AdamW(network(), RECIPE.train, torch.bfloat16)
    matrices, others = ([each for each in theirs.parameters() if (each.ndim > 1) == decays] for decays in (True, False))
    groups = [{"params": matrices, "weight_decay": RECIPE.train.weight_decay}, {"params": others, "weight_decay": 0}]
    stock = torch.optim.AdamW(groups, foreach=False)
    for rate in (0.02, 0.01, 0.003):
        for weight in theirs.parameters():
            weight.grad = torch.randn_like(weight)
        for group in stock.param_groups:
            group["lr"] = rate
        ours.update({name: weight.grad for name, weight in theirs.named_parameters()}, torch.tensor(rate))
        stock.step()
    torch.testing.assert_close(ours.weights, {name: weight.data for name, weight in theirs.named_parameters()})
    assert ours.copies["fc6.weight"].equal(ours.weights["fc6.weight"].bfloat16())


@pytest.mark.parametrize(("kind", "decay"), [(Muon, 25), (CaffeSgd, 0)])
def test_a_dead_unit_fades_to_zero_and_never_to_subnormals(kind, decay):
    settings = RECIPE.changed({"train.momentum": 0.6, "train.weight_decay": decay}).train
    optimiser = kind(network(), settings, torch.float32)
    gradients = {name: torch.randn_like(weight) for name, weight in optimiser.weights.items()}
    faded = optimiser.state["fc7.weight/velocity"][0], optimiser.weights["fc7.weight"][0]
    for _ in range(220):
        optimiser.update(gradients, torch.tensor(0.02))
        gradients["fc7.weight"][0] = 0
        assert not any((row.abs() < torch.finfo().tiny).logical_and(row).any() for row in faded)
    assert not faded[0].any()


@pytest.mark.parametrize("optimizer", ["sgd", "muon", "adamw", "apex", "sgd on the CUDA kernel"])
def test_an_fp16_overflow_skips_the_whole_update_and_halves_the_scale(request, monkeypatch, optimizer):
    monkeypatch.setattr(optimisers, "fused_sgd", lambda device: torch.optim.SGD)
    if "CUDA" in optimizer:
        request.getfixturevalue("host_gpu").install(monkeypatch)
    settings = RECIPE.changed({"train.optimizer": optimizer.split()[0]}).train
    trainer, batch = Trainer(network(), settings, CPU, torch.float16), (torch.randn(2, 3, 67, 67), torch.eye(6)[:2])

    def learned():
        optimiser = trainer.optimiser
        return copy.deepcopy([optimiser.weights, optimiser.copies, optimiser.state])

    trainer.state_dict()["loss_scale"].fill_(16)
    trainer.step(*batch, learning_rate=0.01)
    before = learned()
    assert all(velocity.any() for name, velocity in before[2].items() if "velocity" in name)
    trainer.state_dict()["loss_scale"].fill_(2.0**40)
    assert trainer.step(*batch, learning_rate=0.1).isfinite()
    torch.testing.assert_close(learned(), before, atol=0, rtol=0)
    assert trainer.state_dict()["loss_scale"] == 2.0**39


@pytest.mark.parametrize("kind", [CaffeSgd, Muon, AdamW, ApexSgd])
def test_the_loss_scale_changes_nothing_that_is_learned(monkeypatch, kind):
    monkeypatch.setattr(optimisers, "fused_sgd", lambda device: torch.optim.SGD)
    plain, scaled = (kind(network(), RECIPE.train, torch.float32) for _ in range(2))
    for _ in range(2):
        gradients = {name: torch.randn_like(weight) for name, weight in plain.weights.items()}
        plain.update(gradients, torch.tensor(0.02))
        scaled.update({name: 64 * gradients[name] for name in gradients}, torch.tensor(0.02), torch.tensor(1 / 64))
    torch.testing.assert_close([scaled.weights, scaled.state], [plain.weights, plain.state])


def test_apex_learns_as_caffe_does_across_a_drop(monkeypatch):
    """torch's SGD stands in: FusedSGD documents the same rule, and keeps its velocity under the same name."""
    monkeypatch.setattr(optimisers, "fused_sgd", lambda device: torch.optim.SGD)
    pair = [kind(network(), PAPER.train, torch.bfloat16) for kind in (CaffeSgd, ApexSgd)]
    for rate in (0.1, 0.1, 0.01, 0.01):
        gradients = {name: torch.randn_like(weight) for name, weight in pair[0].weights.items()}
        for optimiser in pair:
            optimiser.update(gradients, torch.tensor(rate))
    torch.testing.assert_close(pair[1].weights, pair[0].weights)
    torch.testing.assert_close(pair[1].copies, pair[0].copies)


def test_a_missing_apex_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "amp_C", None)
    with pytest.raises(ttn_fast.InputError, match=r"PyPI's `apex` is another project.*github.com/NVIDIA/apex"):
        ApexSgd(network(), PAPER.train, torch.float32)

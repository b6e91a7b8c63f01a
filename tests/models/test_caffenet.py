"""The fast network against a plain nn.Sequential CaffeNet, at the paper's size."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ttn_fast
from benchmarks.stock import stock_caffenet
from ttn_fast.config.recipes import PAPER, SMALL
from ttn_fast.kernels import dropout
from ttn_fast.kernels.crop_flip_normalise import pack
from ttn_fast.models.factory import new_network
from ttn_fast.train.trainer import Trainer


class SameMask(nn.Module):
    """Plain dropout, with the mask that the fast network draws."""

    def __init__(self, stream):
        super().__init__()
        self.stream, self.step = stream, 0

    def forward(self, x):
        self.step += 1
        return x * dropout.reference(torch.ones_like(x), 0.5, self.stream, torch.tensor(self.step - 1))


@pytest.fixture(scope="module")
def started():
    return new_network(PAPER.model, torch.full((40,), 1 / 40), seed=0)


@pytest.fixture
def fast(started):
    return copy.deepcopy(started)


@pytest.fixture
def plain(started):
    network = stock_caffenet()
    network.load_state_dict(started.state_dict())
    network.drop6, network.drop7 = SameMask(0), SameMask(1)
    return network


def batch(seed, size=3):
    torch.manual_seed(seed)
    return 60 * torch.randn(size, 3, 227, 227), torch.randn(size, 40).softmax(1)


def plain_loss(network, images, targets):
    return F.binary_cross_entropy_with_logits(network(images), targets, reduction="sum") / len(images)


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def test_the_papers_size_and_start(started):
    assert sum(parameter.numel() for parameter in started.parameters()) == 57_032_104
    expected = {"conv1": 0, "conv2": 1, "conv3": 0, "conv4": 1, "conv5": 1, "fc6": 1, "fc7": 1, "fc8": 0}
    for name, bias in expected.items():
        layer = getattr(started, name)
        assert (layer.bias == bias).all()
        assert layer.weight.std().item() == pytest.approx(0.005 if name in ("fc6", "fc7") else 0.01, rel=0.02)


def test_loss_and_every_gradient(fast, plain):
    """On some batches, rounding flips one near-tie in a pool or a ReLU, which moves a gradient by up to 1%.

    The plain network does the same against itself in float64. A fault would show on every batch.
    """
    errors = []
    for seed in range(12):
        images, targets = batch(seed, size=1)
        ours = ttn_fast.sigmoid_cross_entropy(fast(pack(images) if seed % 2 else images), targets)
        theirs = plain_loss(plain, images, targets)
        assert ours.item() == pytest.approx(theirs.item(), rel=1e-6)
        gradients = (
            torch.autograd.grad(ours, list(fast.parameters())),
            torch.autograd.grad(theirs, list(plain.parameters())),
        )
        errors.append(list(map(relative_error, *gradients)))
    worst_of_each_batch = torch.tensor(errors).amax(1)
    assert worst_of_each_batch.median() < 1e-5
    assert worst_of_each_batch.max() < 0.05


def test_weights_after_steps_across_a_drop_in_the_rate(started, fast, plain):
    settings = replace(PAPER.train, drop_every=2)
    trainer = Trainer(fast, settings, torch.device("cpu"), torch.float32)
    history = {name: 0 for name, _ in plain.named_parameters()}
    for step, rate in enumerate([1e-3, 1e-3, 1e-4, 1e-4]):
        images, targets = batch(step)
        trainer.step(pack(images), targets, learning_rate=settings.learning_rate_at(step, 4))
        plain.zero_grad()
        plain_loss(plain, images, targets).backward()
        for name, parameter in plain.named_parameters():
            change = 2 * parameter.grad if name.endswith("bias") else parameter.grad + 5e-4 * parameter.data
            history[name] = 0.9 * history[name] + rate * change
            parameter.data -= history[name]
    # Flipped near-ties set this bound. torch.optim.SGD's momentum rule would miss by over 40%.
    for name, start in started.state_dict().items():
        assert relative_error(trainer.weights()[name] - start, plain.state_dict()[name] - start) < 0.02, name


@torch.no_grad()
def test_each_layers_features(fast, plain):
    images, names = batch(0)[0], [name for name, _ in plain.named_children()]
    plain.drop6 = plain.drop7 = nn.Identity()
    for layer, last in [("pool5", "flatten"), ("fc6", "relu6"), ("fc7", "relu7")]:
        assert relative_error(fast.eval().features(images, layer), plain[: names.index(last) + 1](images)) < 1e-5
    assert relative_error(fast.features(images, "prob"), F.normalize(plain(images).sigmoid(), p=1)) < 1e-5


@pytest.mark.parametrize("size", [(224, 224), (130, 301)])
@torch.no_grad()
def test_the_convolutions_take_any_image_size(fast, plain, size):
    images = 60 * torch.randn(1, 3, *size)
    assert relative_error(fast.features(images, "pool5"), plain[:16](images)) < 1e-5


@torch.no_grad()
def test_bf16_is_close(fast, plain):
    images = batch(0)[0]
    assert relative_error(fast.compute_in(torch.bfloat16)(images), plain(images)) < 0.02


def test_dropout_moves_on_in_a_users_own_loop():
    network, images = new_network(SMALL.model, torch.full((40,), 1 / 40), seed=0), torch.randn(2, 3, 115, 115)
    assert not torch.equal(network(images), network(images))
    assert torch.equal(network.eval()(images), network(images))

"""timm architectures from scratch, on tiny ones: a ResNet, which has batch norm, and a ViT."""

import copy

import pytest
import torch
from torch import nn

from ttn_fast.models.operators import TrainingOperators

timm = pytest.importorskip("timm")


def operators_behind(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in found:
            found.add(node)
            waiting += [before for before, _ in node.next_functions]
    return [node.name() for node in found]


@pytest.mark.parametrize(
    ("options", "is_winograd"),
    [
        ({}, True),
        ({"bias": False, "groups": 2}, True),
        ({"stride": (1, 2)}, False),
        ({"dilation": 2}, False),
        ({"padding": (1, 0)}, False),
        ({"padding": "same"}, False),
        ({"kernel_size": (3, 1)}, False),
    ],
)
def test_only_a_plain_convolution_is_winograds(options, is_winograd):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(64, 192, **{"kernel_size": 3, "padding": 1} | options), torch.randn(16, 64, 8, 8)
    exact = copy.deepcopy(conv).double()
    with TrainingOperators():
        found = conv(x)
    assert ("_WinogradBackward" in operators_behind(found)) == is_winograd
    for y in (found, expected := exact(x.double())):
        y.square().mean().backward()
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    for ours, theirs in zip(conv.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()

"""The network under PyTorch's compilers, which cannot follow a kernel of ours."""

from dataclasses import replace

import pytest
import torch

from ttn_fast.config.recipes import SMALL
from ttn_fast.models.factory import new_network


@pytest.fixture(params=["caffenet", "caffenet-bn"])
def network(request):
    return new_network(replace(SMALL.model, backbone=request.param), torch.full((5,), 0.2), seed=0).eval()


@pytest.fixture
def images():
    return 50 * torch.randn(4, 3, 115, 115, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compile(network, images, mode):
    torch.compiler.reset()
    with mode():
        compiled = torch.compile(network, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(images), network(images), atol=1e-4, rtol=1e-4)


def test_export(network, images):
    exported = torch.export.export(network, (torch.zeros_like(images),)).module()
    torch.testing.assert_close(exported(images), network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_trace(network, images):
    traced = torch.jit.trace(network, torch.zeros_like(images))
    torch.testing.assert_close(traced(images), network(images), atol=1e-4, rtol=1e-4)

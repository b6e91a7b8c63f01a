import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_outputs():
    """In this mode torch fills new tensors with NaN, so an element that a kernel skips cannot pass."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param

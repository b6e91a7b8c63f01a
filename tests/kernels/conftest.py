import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_outputs(two_threads):
    """In this mode torch fills new tensors with NaN, so an element that a kernel skips cannot pass."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True, scope="module", params=["numba", "cuda"])
def backend(request):
    """Every test here runs on the Numba kernels, and on the CUDA sources built for the host."""
    if request.param == "numba":
        yield request.param
        return
    gpu = request.getfixturevalue("host_gpu")
    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu.install(monkeypatch)
        yield request.param


@pytest.fixture(autouse=True)
def cuda_really_launched(request, backend):
    """An operator that fell back on its reference would pass every comparison with it."""
    gpu = request.getfixturevalue("host_gpu") if backend == "cuda" else None
    before = gpu and gpu.launches
    yield
    assert not gpu or gpu.launches > before or request.node.get_closest_marker("launches_nothing")


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request, backend):
    return request.param

"""The graphed step, on the CUDA sources built for the host and a stand-in that keeps a CUDA graph's rules.

It replays the recorded operators on the recorded memory, and no Python. So a rate, a step count or a batch that was
frozen at capture shows as a difference from the eager step, and reading a tensor's value is an error.
"""

import pkgutil
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock, call

import pytest
import torch
from tiny import TIMM, TINY
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ttn_fast.config.recipes import PAPER, SMALL
from ttn_fast.kernels import cuda, selftest
from ttn_fast.kernels.crop_flip_normalise import pack
from ttn_fast.kernels.selftest import Result
from ttn_fast.models.factory import new_network
from ttn_fast.train import cuda_graph, selftests
from ttn_fast.train.metrics import Meter
from ttn_fast.train.optimisers import CaffeSgd
from ttn_fast.train.trainer import Trainer

SIZES = TINY | {"model.channels": [8, 8, 8, 8, 8], "model.hidden": 16, "train.batch_size": 3}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        needs_host = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        assert not needs_host, f"{operator} waits for the GPU"
        assert operator is not torch.ops.aten.lift_fresh.default, "a tensor is copied from the host"
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def reset(self):
        self.calls.clear()

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@pytest.fixture
def stand_in(host_gpu, monkeypatch):
    """From here on, `Trainer.use_graph` works. It gives what the two streams of a step were told, in order."""
    host_gpu.install(monkeypatch)
    streams, learners, real = Mock(), [], Trainer.use_graph

    @contextmanager
    def capture(tape, **_options):
        state = [*learners[-1].state_dict().values(), *learners[-1].optimiser.copies.values()]
        before, run = [tensor.clone() for tensor in state], cuda.run
        with monkeypatch.context() as patch, tape:
            patch.setattr(cuda, "run", lambda *launch: (run(*launch), tape.calls.append((run, launch, {}, None))))
            yield
        for tensor, value in zip(state, before, strict=True):  # a real capture computes nothing
            tensor.copy_(value)

    fake = Mock(CUDAGraph=Tape, graph=capture, device=nullcontext, stream=nullcontext)
    monkeypatch.setattr(cuda_graph, "torch", Mock(cuda=fake, zeros_like=torch.zeros_like))
    monkeypatch.setattr(cuda_graph, "WARM_UP", 1)
    monkeypatch.setattr(Trainer, "use_graph", lambda self: learners.append(self) or real(self))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: streams.side)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: streams.main)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return streams


def graphed(*arguments):
    (made := Trainer(*arguments)).use_graph()
    return made


def trained(make, recipe, dtype):
    network, side = new_network(recipe.model, torch.full((6,), 1 / 6), seed=0), recipe.model.crop_size
    it, chance, losses = make(network, recipe.train, torch.device("cpu"), dtype), torch.Generator().manual_seed(0), []
    for rate in (0.01, 0.01, 0.001, 0.003):
        images, targets = 50 * torch.randn(4, 3, side, side, generator=chance), torch.rand(4, 6, generator=chance)
        mixup = [torch.rand((), generator=chance)] if recipe.train.mixup else []
        losses.append(it.step(pack(images).to(dtype), targets, *mixup, learning_rate=rate))
    it.close()
    return it.state_dict() | {"losses": torch.stack(losses)}


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [(PAPER, torch.bfloat16), (PAPER, torch.float16), (SMALL, torch.float32), (SMALL, torch.float16)],
)
def test_a_replayed_step_is_the_eager_step(stand_in, recipe, dtype):
    eager = trained(Trainer, recipe.changed(SIZES), dtype)
    replayed = trained(graphed, recipe.changed(SIZES), dtype)
    torch.testing.assert_close(replayed, eager, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("backbone", "optimizer", "dtype"), [("test_resnet", "muon", torch.float16), ("test_vit", "adamw", torch.bfloat16)]
)
def test_so_is_a_timm_networks(stand_in, backbone, optimizer, dtype):
    recipe = SMALL.changed(TIMM | {"model.backbone": backbone, "train.optimizer": optimizer})
    torch.testing.assert_close(trained(graphed, recipe, dtype), trained(Trainer, recipe, dtype), atol=0, rtol=0)


def test_the_dense_layers_are_updated_on_a_side_stream_before_the_convolutions_backward_pass(stand_in):
    recipe = PAPER.changed(SIZES)
    it = graphed(new_network(recipe.model, torch.ones(6), 0), recipe.train, torch.device("cpu"), torch.bfloat16)
    it.optimiser.update = lambda gradients, *_: stand_in.update(*gradients)
    it.network.conv5.weight.register_hook(lambda _: stand_in.conv5_gradient() and None)
    it.step(torch.randn(3, 3, 67, 67), torch.rand(3, 6), learning_rate=0.1)
    fork, join = call.side.wait_stream(stand_in.main), call.main.wait_stream(stand_in.side)
    *early, rest = stand_in.mock_calls
    assert early == [fork, call.update("fc7.weight"), fork, call.update("fc6.weight"), call.conv5_gradient(), join]
    assert set(rest.args) == set(it.optimiser.weights) - {"fc6.weight", "fc7.weight"}


@pytest.mark.parametrize("fault", ["", "a frozen rate", "conv1 left out"])
def test_the_self_test_catches_a_graph_that_learns_otherwise(stand_in, monkeypatch, fault):
    def update(self, gradients, rate, *_):
        if torch.utils._python_dispatch._get_current_dispatch_mode():  # it is being captured
            rate = torch.full((), 2e-4) if fault == "a frozen rate" else rate
            gradients = {name: each for name, each in gradients.items() if not fault.startswith(name.split(".")[0])}
        real(self, gradients, rate)

    real = CaffeSgd.update
    monkeypatch.setattr(CaffeSgd, "update", update)
    monkeypatch.setattr(cuda, "is_gpu", lambda device: False)
    monkeypatch.setattr(cuda, "is_traced", lambda: True)  # the references, which the tape can see, and are quick
    monkeypatch.setattr(selftests, "WARM_UP", 1)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    with pytest.raises(AssertionError, match=r"over 0\.01.*conv1") if fault else nullcontext():
        assert set(selftests.difference(torch.device("cpu"), "caffenet", True, "sgd", "fp32", False, []).values()) == {
            0
        }


def test_a_graph_that_failed_its_self_test_gives_way(monkeypatch):
    asked = []
    monkeypatch.setattr(selftest, "results", lambda _, tests, device: asked.append(tests) or {"graph": Result("NaN")})
    monkeypatch.setattr(cuda, "why_unavailable", lambda: "")
    monkeypatch.setattr(cuda, "failures", lambda device: {"dropout": "wrong"})
    why = cuda_graph.why_eager(PAPER.model, PAPER.train, torch.device("cuda"), torch.bfloat16, has_ddp=False)
    assert why == "it failed its self-test: NaN"
    ((function, *arguments),) = asked[0].values()
    assert pkgutil.resolve_name(function) is selftests.difference
    assert arguments == ["caffenet", False, "sgd", "bf16", False, ["dropout"]]


def test_a_rate_that_is_read_on_the_host_is_caught(stand_in, monkeypatch):
    monkeypatch.setattr(Trainer, "_eager_step", lambda self, *batch: self._learning_rate.item() * batch[1].sum())
    with pytest.raises(AssertionError, match="waits for the GPU"):
        trained(graphed, PAPER.changed(SIZES), torch.float32)


def test_the_whole_network_learns_alike_on_the_cuda_and_numba_kernels(host_gpu, monkeypatch):
    on_numba, launches = trained(Trainer, PAPER.changed(SIZES), torch.float32), host_gpu.launches
    host_gpu.install(monkeypatch)
    torch.testing.assert_close(trained(Trainer, PAPER.changed(SIZES), torch.float32), on_numba, atol=1e-6, rtol=1e-4)
    assert host_gpu.launches - launches > 4 * 30


def test_the_host_stays_at_most_three_steps_ahead_of_a_gpu(monkeypatch):
    meter, events = Meter(torch.device("cuda", 0), 1), []
    monkeypatch.setattr(meter, "_event", lambda: events.append(Mock()) or events[-1])
    for _ in range(6):
        with meter.waiting_for_data():
            pass
    assert [event.synchronize.called for event in events[1::2]] == [True, True, False, False, False, False]

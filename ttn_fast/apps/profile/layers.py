"""Where a step's time goes, and how near that comes to the device's matrix product."""

import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity
from torch.utils.flop_counter import FlopCounterMode

from ttn_fast.apps.profile.trials import seconds_per_call
from ttn_fast.models.joint import Texts
from ttn_fast.train.run import TopicTrainer

_Mark = Callable[[str, str], None]  # a layer's forward or backward pass has just been queued


def matrix_product_flops(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """The best of a few square sizes."""
    speeds = []
    for side in (4096, 8192) if device.type == "cuda" else (512, 1024, 2048):
        matrix = torch.randn(side, side, device=device).to(dtype)
        speeds.append(2 * side**3 / seconds_per_call(partial(torch.mm, matrix, matrix), device, seconds / 3))
    return max(speeds)


def time_layers(trainer: TopicTrainer, seconds: float) -> list[dict[str, Any]]:
    """Median milliseconds of each layer, the loss and the optimiser, with the arithmetic of each."""
    with closing(trainer.task.batches(0)) as batches:
        batch = next(batches)
    flops = _flops(trainer, batch)
    times, deadline = defaultdict(list), time.perf_counter() + seconds
    for passes in itertools.count(1):
        for key, milliseconds in _timed_pass(trainer, batch, list(flops)).items():
            times[key].append(milliseconds)
        if passes >= 2 and time.perf_counter() > deadline:
            break
    rows: dict[str, dict[str, Any]] = {}
    for (name, direction), measured in times.items():
        row = rows.setdefault(name, {"name": name, "forward_ms": 0, "backward_ms": 0, "flop": flops.get(name, 0)})
        row[f"{direction}_ms"] = statistics.median_low(measured)
    return list(rows.values())


def write_trace(trainer: TopicTrainer, path: Path) -> None:
    """One eager step with its loading, in Chrome's trace format."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's tracer otherwise chatters on stderr
    kinds = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (trainer.device.type == "cuda")]
    with closing(trainer.task.batches(0)) as batches:
        names = list(_flops(trainer, next(batches)))
        with torch.profiler.profile(activities=kinds, record_shapes=True, acc_events=True) as profiler:
            with _span("load", trainer):
                batch = next(batches)
            _pass(trainer, batch, names, lambda *_: None)
            torch.get_device_module(trainer.device).synchronize()
    profiler.export_chrome_trace(str(path))


def _pass(trainer: TopicTrainer, batch: tuple[Tensor, ...], names: list[str], mark: _Mark) -> None:
    """A step taken apart. The gradient of one layer's output is ready when the next layer's backward pass ends."""
    learning: list[str] = []

    def forward(images: Tensor, texts: Texts | None = None) -> Any:
        mark("mixup" if trainer.task.mixup else "", "forward")
        stages, outputs = trainer.network.stages(images, texts is not None), {}
        for place, name in enumerate(names):
            with _span(name, trainer):
                outputs[name] = output = next(stages)[1]
            mark(name, "forward")
            if output.requires_grad:
                output.register_hook(lambda _, later=[*names, "loss"][place + 1]: mark(later, "backward"))
                learning.append(name)
        return output if texts is None else (output, trainer.network.joint_logits(outputs["pool5"], texts))

    mark("", "")
    loss = trainer.loss(forward, *batch)
    mark("loss", "forward")
    with _span("backward", trainer):
        loss.backward()
    mark(learning[0], "backward")
    with _span("optimiser", trainer):
        trainer.update()
    mark("optimiser", "backward")


def _timed_pass(trainer: TopicTrainer, batch: tuple[Tensor, ...], names: list[str]) -> dict[tuple[str, str], float]:
    device = trainer.device
    marks: list[tuple[str, str, Any]] = []

    def mark(name: str, direction: str) -> None:
        if device.type == "cpu":
            marks.append((name, direction, time.perf_counter()))
            return
        if not marks:  # keep the GPU busy while the host queues the pass, or its launches would be timed
            matrix = torch.ones(8192, 8192, device=device)
            torch.mm(matrix, matrix)
        marks.append((name, direction, torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))))

    _pass(trainer, batch, names, mark)
    torch.get_device_module(device).synchronize(device)
    return {
        (name, direction): 1000 * (end - start) if device.type == "cpu" else start.elapsed_time(end)
        for (*_, start), (name, direction, end) in itertools.pairwise(marks)
        if name
    }


def _flops(trainer: TopicTrainer, batch: tuple[Tensor, ...]) -> dict[str, int]:
    """Matrix arithmetic in a step. The gradients of a layer's weights and of its input each cost as much as it does."""
    flops, counted, model = {}, 0, trainer.network.settings
    has_input_gradient = model.is_timm or model.is_pretrained  # their first stage is the whole trunk
    with FlopCounterMode(display=False) as counter:
        for name, output in trainer.network.stages(batch[0]):
            forward, counted = counter.get_total_flops() - counted, counter.get_total_flops()
            flops[name] = forward * (1 + output.requires_grad + has_input_gradient)
            has_input_gradient = output.requires_grad
    return flops


@contextmanager
def _span(name: str, trainer: TopicTrainer) -> Iterator[None]:
    nvtx = torch.cuda.nvtx.range(name) if trainer.device.type == "cuda" else nullcontext()
    with torch.profiler.record_function(name), nvtx:
        yield

"""Images per second of the loader alone, the step alone, and the trainer's own loop."""

import copy
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import psutil
import torch

from ttn_fast.data.loaders import DecodingLoader, ResidentLoader
from ttn_fast.train.cuda_graph import WARM_UP
from ttn_fast.train.run import RunConfig, TopicTrainer

_IMAGES_KEPT = 1024
_FEWEST_CALLS = 2
_WINDOWS = 5


def new_trainer(config: RunConfig) -> TopicTrainer:
    """A loader that prepares every picture beforehand gets only the first few, or this would take as long as that."""
    config = config.changed({"feed.held_out": 0})
    if isinstance(loader := config.loader()[0], DecodingLoader):
        return TopicTrainer(config)
    targets = copy.copy(config.targets)
    targets.corpus = targets.corpus.first(int(config.images[0][:_IMAGES_KEPT][-1]) + 1)
    trainer = TopicTrainer(replace(config, targets=targets))
    if isinstance(loader, ResidentLoader) and isinstance(small := trainer.task.loader, ResidentLoader):
        # These few would always fit the GPU, where the whole corpus may have to stay on the host.
        trainer.task = replace(trainer.task, loader=replace(small, home=loader.home))
    return trainer


def seconds_per_call(work: Callable[[], object], device: torch.device, seconds: float, warm_up: int = 1) -> float:
    def finished() -> float:
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    for _ in range(warm_up):
        work()
    started, calls = finished(), 0
    while calls < _FEWEST_CALLS or time.perf_counter() - started < seconds:
        work()
        calls += 1
        if calls.bit_count() == 1:  # or the host could queue far more than `seconds` of work
            finished()
    return (finished() - started) / calls


def loader_alone(trainer: TopicTrainer, seconds: float) -> float:
    with closing(trainer.task.batches(0)) as batches:
        return trainer.settings.batch_size / seconds_per_call(lambda: next(batches), trainer.device, seconds)


def step_alone(trainer: TopicTrainer, seconds: float) -> dict[str, float]:
    """Its speed, and the memory in use: the GPU's peak, or this process's."""
    device = trainer.device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with closing(trainer.task.batches(0)) as batches:
        batch = next(batches)
    each = seconds_per_call(lambda: trainer.step(*batch, learning_rate=1e-6), device, seconds, _warm_up(trainer))
    used = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    return {"images_per_second": trainer.settings.batch_size / each, "memory_gb": used / 1e9}


def together(trainer: TopicTrainer, seconds: float, expected_speed: float) -> dict[str, float]:
    """The loop's own figures, less its first window, in which the loader's queue fills."""
    train, log = trainer.config.train, _Log()
    window = max(round(seconds * expected_speed / train.batch_size / (_WINDOWS + 1)), _warm_up(trainer))
    trainer.settings = replace(train, log_every=window, checkpoint_every=2**62)
    trainer.train(trainer.task, window * (_WINDOWS + 1), None, log)
    return {name: statistics.median(line[name] for line in log[1:]) for name in ("images_per_second", "data_wait")}


class _Log(list[dict[str, Any]]):
    def add(self, step: int, values: dict[str, float], durable: bool) -> None:
        self.append(values)


def _warm_up(trainer: TopicTrainer) -> int:
    return 1 if trainer.device.type == "cpu" else WARM_UP + 2

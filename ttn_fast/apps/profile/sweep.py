"""Trying the loaders, precisions and batch sizes that this machine has, and choosing among them."""

import gc
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import torch

from ttn_fast.apps.profile import layers, trials
from ttn_fast.data import decoders
from ttn_fast.errors import InputError
from ttn_fast.train.run import RunConfig, TopicTrainer
from ttn_fast.utils.devices import DTYPES, choose_precision, describe_device, free_memory
from ttn_fast.utils.log import logger, muted

T = TypeVar("T")

_LOADERS = (*decoders.NAMES, "resident")
_GAIN_WORTH_A_FLAG = 1.05  # less may be noise
_WAIT_THAT_BLAMES_THE_LOADER = 0.25
# Shares of the time allowed, for each trial of the kind.
_LOADER, _STEP, _LAYERS, _MATRIX, _TOGETHER = 0.025, 0.05, 0.05, 0.04, 0.17


def run_sweep(asked: RunConfig, seconds: float, folder: Path) -> dict[str, Any]:
    device, batch_size = asked.device, asked.train.batch_size
    loader, precision = asked.loader()[1].split()[0], choose_precision(asked.train.precision, device)[0]
    as_set = _with(asked, loader, precision)

    logger.info("Timing the loaders alone.")
    loaders, unavailable = _loaders(as_set, seconds * _LOADER)
    best_loader = _best(loaders, loader)

    logger.info("Timing the step alone.")
    steps = {
        (name, batch_size): _step(_with(asked, best_loader, name), seconds) for name in _precisions(as_set, precision)
    }
    best_precision = _best({name: step["images_per_second"] for (name, _), step in steps.items() if step}, precision)
    advised = _with(asked, best_loader, best_precision)
    for size in (batch_size // 2, batch_size * 2):
        if size and _may_fit(size / batch_size * steps[best_precision, batch_size].get("memory_gb", 0), device):
            steps[best_precision, size] = _step(advised.changed({"train.batch_size": size}), seconds)

    def run(loader: str, precision: str) -> dict[str, Any]:
        alone = {"loader": loaders[loader], "step": steps[precision, batch_size].get("images_per_second", 0)}
        if not alone["step"]:
            raise torch.OutOfMemoryError
        speed = _trial(_with(asked, loader, precision), trials.together, seconds * _TOGETHER, min(alone.values()))
        waits = alone["loader"] < alone["step"] or speed["data_wait"] > _WAIT_THAT_BLAMES_THE_LOADER
        limit = "loader" if waits else "step"
        return {"loader": loader, "precision": precision, **speed, "alone": alone, "limit": limit}

    logger.info("Timing the two together.")
    current = run(loader, precision)
    other = current if (best_loader, best_precision) == (loader, precision) else run(best_loader, best_precision)
    best = other if other["images_per_second"] > _GAIN_WORTH_A_FLAG * current["images_per_second"] else current

    logger.info("Timing each layer.")
    rows = _trial(_with(asked, best["loader"], best["precision"]), _layers_and_trace, seconds * _LAYERS, folder)
    peak = layers.matrix_product_flops(device, DTYPES[best["precision"]], seconds * _MATRIX)
    decoding = max(speed for name, speed in loaders.items() if name != "resident" or len(loaders) == 1)
    preparing = len(asked.targets.corpus) / decoding if best["loader"] == "resident" else 0
    return {
        "device": describe_device(device),
        "recipe": asked.recipe,
        "batch_size": batch_size,
        "loaders": loaders,
        "unavailable": unavailable,
        "step_trials": [{"precision": name, "batch_size": size, **step} for (name, size), step in steps.items()],
        "layers": rows,
        "flops": sum(row["flop"] for row in rows) / batch_size * best["alone"]["step"],
        "matrix_product_flops": peak,
        "as_set": current,
        "advised": best,
        "limit": current["limit"],
        "flags": ["--set", f"feed.loader={best['loader']}", "--set", f"train.precision={best['precision']}"],
        "images_per_second": best["images_per_second"],
        "steps": asked.steps,
        "seconds": preparing + asked.steps * batch_size / best["images_per_second"],
    }


def _with(config: RunConfig, loader: str, precision: str) -> RunConfig:
    return config.changed({"feed.loader": loader, "train.precision": precision})


def _trial(config: RunConfig, measure: Callable[..., T], *arguments: Any) -> T:
    gc.collect()  # the last trial's network and graph
    with muted(), closing(trials.new_trainer(config)) as trainer:
        return measure(trainer, *arguments)


def _loaders(config: RunConfig, seconds: float) -> tuple[dict[str, float], dict[str, str]]:
    speeds, unavailable = {}, {}
    for name in _LOADERS:
        try:
            _, chosen = (changed := config.changed({"feed.loader": name})).loader()
        except InputError as error:
            unavailable[name] = str(error)
            continue
        if chosen.split()[0] == name:
            speeds[name] = _trial(changed, trials.loader_alone, seconds)
        else:
            unavailable[name] = f"It gives way to {chosen}."
    return speeds, unavailable


def _step(config: RunConfig, seconds: float) -> dict[str, float]:
    """Empty if it does not fit the GPU."""
    try:
        return _trial(config, trials.step_alone, seconds * _STEP)
    except torch.OutOfMemoryError:
        return {}


def _precisions(config: RunConfig, as_set: str) -> list[str]:
    """Those that the device computes in itself. An emulated one would only waste the minute."""
    native = choose_precision("auto", config.device)[0]
    return list(dict.fromkeys([as_set, native, "fp32", *(["fp16"] if config.device.type == "cuda" else [])]))


def _may_fit(gigabytes: float, device: torch.device) -> bool:
    """A GPU says when it is full. A host swaps, or kills the process."""
    return device.type == "cuda" or gigabytes * 1e9 < free_memory(device)


def _best(speeds: dict[str, float], as_set: str) -> str:
    return max(speeds, key=lambda name: speeds[name] * (_GAIN_WORTH_A_FLAG if name == as_set else 1), default=as_set)


def _layers_and_trace(trainer: TopicTrainer, seconds: float, folder: Path) -> list[dict[str, Any]]:
    rows = layers.time_layers(trainer, seconds)
    layers.write_trace(trainer, folder / "trace.json")
    return rows

"""Whether the results are right: the kernels, and the loaders, the trainer and the encoder, through the public API."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import train
from safetensors.torch import load_file

import ttn_fast
from checks import Bench, Skipped
from ttn_fast.data.decoders import NAMES, missing, timings
from ttn_fast.data.decoders import selftests as decoder_selftests
from ttn_fast.data.sampler import split
from ttn_fast.errors import is_installed
from ttn_fast.kernels import cuda, selftests
from ttn_fast.kernels.selftest import at_most
from ttn_fast.text.targets import Targets
from ttn_fast.train.cuda_graph import WARM_UP, Graphed

SMALL_NETWORK = {
    "model.channels": [16, 16, 16, 16, 32],
    "model.hidden": 32,
    "model.crop_size": 67,
    "model.image_size": 80,
    "train.batch_size": 16,
}
_TIMM = {"ResNet": ("resnet18", "test_resnet"), "ViT": ("vit_small_patch16_224", "test_vit")}  # and its small form
_STEPS = 2 * (WARM_UP + 4)  # either half replays the graph
_COMPARABLE = {"train.steps": _STEPS, "train.precision": "fp32", "train.drop_every": _STEPS - 3, "feed.held_out": 0}


def kernels(bench: Bench) -> dict[str, dict[str, float]]:
    """The self-tests, at the sizes of a real step."""
    if bench.device.type == "cuda" and (problem := cuda.why_unavailable()):
        raise AssertionError(f"{problem}, so the references would be checked against themselves")
    return {source: selftests.errors(bench.device, source, 2 if bench.is_small else 128) for source in cuda.SOURCES}


def first_use(bench: Bench) -> dict[str, Any]:
    """What `auto` finds on a card that it has not met. Nothing may have to give way."""
    os.environ["XDG_CACHE_HOME"] = str(bench.scratch)
    decoders, failures = timings(bench.device), cuda.failures(bench.device) if bench.device.type == "cuda" else {}
    if failures := failures | {name: result.problem for name, result in decoders.items() if result.problem}:
        raise AssertionError(failures)
    return {name: round(result.measured) for name, result in decoders.items()}


def loaders(bench: Bench) -> dict[str, Any]:
    """The pictures' mean differences from the `cpu` loader's, in levels of 255, across an epoch's end."""

    def taken(loader: str) -> list[Any]:
        start = max(len(Targets(bench.targets).corpus) // 48 - 3, 0)
        options = {"recipe": "paper", "settings": {"train.batch_size": 48}, "device": str(bench.device)}
        return list(itertools.islice(ttn_fast.batches(bench.targets, loader=loader, start=start, **options), 6))

    expected, differences = taken("cpu"), {}
    for name in [*(name for name in NAMES[1:] if not missing(name, bench.device)), "resident"]:
        pairs = list(zip(taken(name), expected, strict=True))
        for ours, theirs in pairs:
            torch.testing.assert_close((ours.ids, ours.targets), (theirs.ids, theirs.targets), atol=0, rtol=0)
        each = torch.cat([(ours.images - theirs.images).abs().mean((1, 2, 3)) for ours, theirs in pairs])
        # nvJPEG does not interpolate colour, which in a saturated diagram alone makes 4 levels.
        differences[name] = at_most(1.5, {"median": each.median().item()}) | at_most(8, {"worst": each.max().item()})
    return differences


def squashing(bench: Bench) -> dict[str, float]:
    """How far from Pillow's each GPU loader's pictures are, when it decodes and resizes files of any size."""
    if not (names := [name for name in NAMES[1:] if not missing(name, bench.device)]):
        raise Skipped("there is no GPU loader")
    return {name: decoder_selftests.squashing(bench.device, name) for name in names}


def graph(bench: Bench) -> dict[str, float]:
    eager = _trained(bench, "eager", _COMPARABLE | {"train.cuda_graph": False})
    return _alike(bench, _graphed(bench, "graphed"), eager)


def one_rank(bench: Bench) -> dict[str, float]:
    """DDP and its all-reduces inside the graph, on a group of one. Batch norm adds all-reduces of its own."""
    models = {"caffenet": {}, "caffenet-bn": {"model.backbone": "caffenet-bn"}}
    alone = {name: _trained(bench, f"{name} alone", _COMPARABLE | model) for name, model in models.items()}
    backend = "nccl" if bench.device.type == "cuda" else "gloo"
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    torch.distributed.init_process_group(backend, rank=0, world_size=1, store=torch.distributed.HashStore())
    return {
        name: _alike(bench, _graphed(bench, name, model), alone[name], model)["difference"]
        for name, model in models.items()
    }


def resume(bench: Bench) -> dict[str, float]:
    _trained(bench, "resumed", _COMPARABLE | {"train.steps": _STEPS // 2})
    return _alike(bench, _trained(bench, "resumed", _COMPARABLE), _trained(bench, "unbroken", _COMPARABLE))


def two_processes(bench: Bench) -> dict[str, float]:
    if bench.device.type == "cuda" and torch.cuda.device_count() < 2:
        raise Skipped("NCCL needs two GPUs")
    flags = [f"--set={name}={value}" for name, value in _settings(bench, _COMPARABLE).items()]
    agent = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = ["-m", "ttn_fast", "train", bench.targets, "--out", bench.scratch / "two", "--recipe=paper", *flags]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*agent, *rendezvous, *command, f"--device={bench.device.type}"], check=True, stdout=sys.stderr)
    return _alike(bench, bench.scratch / "two", _trained(bench, "one", _COMPARABLE))


def loss_falls(bench: Bench) -> dict[str, float]:
    """The last fifth's loss as a share of the first's."""
    runs = [("paper", "auto"), ("small", "auto"), *[("paper", "fp16")] * (bench.device.type == "cuda")]
    shares = {}
    for recipe, precision in runs:
        steps = (50 if bench.is_small else 250) * (3 if recipe == "small" else 1)  # that starts from the mean target
        settings = {"train.steps": steps, "train.log_every": steps // 5, "train.precision": precision}
        first, *_, last = _losses(_trained(bench, recipe + precision, settings, recipe))
        shares[f"{recipe}, {precision}"] = last / first
    return at_most(0.99, shares)


def resnet_learns(bench: Bench) -> dict[str, float]:
    return _learns(bench, "ResNet")


def vit_learns(bench: Bench) -> dict[str, float]:
    return _learns(bench, "ViT")


def timm_network(bench: Bench, kind: str) -> tuple[str, int]:
    """Its name in timm, and the side of its crops."""
    if not is_installed("timm"):
        raise Skipped("timm would have to be installed")
    return _TIMM[kind][bench.is_small], 80 if bench.is_small else 224


def embedding(bench: Bench) -> dict[str, float]:
    """How far the device's fc7 is from the CPU's in fp32, as a share of how far the pictures are from each other."""
    model, rows = _trained(bench, "model", {"train.steps": _STEPS}, "small"), []
    files = bench.files(min(len(Targets(bench.targets).corpus), 500))[0].parent
    for name, device, precision in [("device", str(bench.device), "auto"), ("cpu", "cpu", "fp32")]:
        ttn_fast.build_index(model, files, out := bench.scratch / name, layer="fc7", device=device, precision=precision)
        rows.append(np.concatenate([np.load(shard) for shard in sorted(out.glob("images-fc7-*.npy"))]))
    spread = np.linalg.norm(rows[1] - rows[1].mean(0))
    return at_most(0.1, {"fc7": float(np.linalg.norm(rows[0] - rows[1]) / spread)})


def profiler(bench: Bench) -> dict[str, Any]:
    options = {"recipe": "paper", "settings": _settings(bench, {}), "seconds": 1 if bench.is_small else 10}
    profile = ttn_fast.profile_training(bench.targets, out := bench.scratch / "p", device=str(bench.device), **options)
    kind = "kernel" if bench.device.type == "cuda" else "cpu_op"
    if not any(event.get("cat") == kind for event in json.loads((out / "trace.json").read_text())["traceEvents"]):
        raise AssertionError(f"the trace has no {kind}")
    if not all(layer["forward_ms"] + layer["backward_ms"] > 0 for layer in profile["layers"] if layer["flop"]):
        raise AssertionError(f"a layer took no time: {profile['layers']}")
    return profile


def _learns(bench: Bench, kind: str) -> dict[str, float]:
    """The last fifth's loss from scratch, on a scale where the targets themselves score 0 and their mean scores 1."""
    steps, (backbone, side) = 25 if bench.is_small else 1000, timm_network(bench, kind)
    course = {"train.steps": steps, "train.log_every": steps // 5, "train.warmup": steps // 10, "feed.held_out": 0}
    settings = train.timm_settings(backbone, side) | course | {"train.precision": "auto", "train.schedule": "cosine"}
    models = {"graphed": _graphed(bench, "graphed", settings), "compiled": _compiled(bench, "compiled", settings)}
    targets = Targets(bench.targets)
    rows = torch.from_numpy(targets.of_images(split(targets, 0, 0)[0]))
    least, guessing = (
        torch.nn.functional.binary_cross_entropy(answer.expand_as(rows), rows, reduction="sum").item() / len(rows)
        for answer in (rows, rows.mean(0))
    )
    return at_most(0.95, {way: (_losses(model)[-1] - least) / (guessing - least) for way, model in models.items()})


def _losses(model: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (model / "metrics.jsonl").read_text().splitlines()]


def _settings(bench: Bench, settings: dict[str, Any]) -> dict[str, Any]:
    """`cpu` starts at once, and gives the same pixels in every run."""
    return (SMALL_NETWORK if bench.is_small else {}) | {"feed.loader": "cpu"} | settings


def _graphed(bench: Bench, name: str, model: Mapping[str, Any] = {}) -> Path:
    """A run that has given way to the eager step would pass unnoticed."""
    with patch.object(Graphed, "_capture", autospec=True, side_effect=Graphed._capture) as capture:
        out = _trained(bench, name, {**_COMPARABLE, **model})
    if bench.device.type == "cuda" and not capture.called:
        raise AssertionError("no graph was captured: the run's messages say why")
    return out


def _compiled(bench: Bench, name: str, settings: dict[str, Any]) -> Path:
    from torch._dynamo.utils import counters

    out = _trained(bench, name, settings | {"train.compile": True})
    if not counters["stats"]["unique_graphs"]:
        raise AssertionError("torch.compile compiled nothing")
    return out


def _trained(bench: Bench, name: str, settings: dict[str, Any], recipe: str = "paper") -> Path:
    out = bench.scratch / name
    ttn_fast.train_model(
        bench.targets, out, recipe=recipe, settings=_settings(bench, settings), device=str(bench.device)
    )
    return out


def _alike(bench: Bench, model: Path, expected: Path, network: Mapping[str, Any] = {}) -> dict[str, float]:
    """The weights' difference, as a share of how far training moved them."""
    start = _trained(
        bench, f"{expected.name} start", {**_COMPARABLE, **network, "train.steps": 1, "train.learning_rate": 0}
    )
    ours, theirs, first = (load_file(folder / "model.safetensors") for folder in (model, expected, start))
    names = [name for name in first if first[name].ndim > 1]
    last_bits = {name: 2**-23 * theirs[name].abs() for name in names}  # a layer may have moved by little more
    apart = torch.stack([((ours[name] - theirs[name]).abs() - last_bits[name]).relu().norm() for name in names])
    moved = torch.stack([(first[name] - theirs[name]).norm() for name in names])
    worst = (apart / moved).where(apart != 0, 0).max().item()  # the dense layers alone would decide the whole
    return at_most(0.01, {"difference": (apart.norm() / moved.norm()).item()}) | at_most(0.05, {"worst layer": worst})

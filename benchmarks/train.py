"""Images a second of the `paper` network at batch 128: ttn-fast against stock PyTorch, on the same JPEGs.

On a CPU, ours decodes every batch. Stock is fp32 behind a DataLoader, and `torch.compile` adds channels-last, fused SGD
and bf16 where the processor has it. Both run again with the allocator settings that ours makes.
On a GPU, ours runs with each loader that is there, and with apex if it is. Stock has AMP, channels-last, fused SGD,
cuDNN's search, a worker for each core and pinned bytes that the GPU normalises.

A timm network from scratch races timm's own set-up: `create_loader` with its prefetcher, channels-last and fused AdamW.
Both take random resized crops of the same size and scale, with flips, in the same batch and precision.
"""

import itertools
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import race
import torch
from stock import flop_per_image, stock_caffenet

import ttn_fast
from ttn_fast.data.decoders import NAMES, missing
from ttn_fast.errors import is_installed
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.text.targets import Targets
from ttn_fast.utils.devices import DTYPES, choose_precision, tune_process
from ttn_fast.utils.parallel import thread_count

_MOST_FILES = 20_000
_CROP_SCALE = 0.35


class Course(NamedTuple):
    """The first `warm_up` windows of `window` steps are not timed."""

    batch_size: int
    window: int
    warm_up: int
    windows: int


ON_A_CPU, ON_A_GPU, LARGE_BATCH = Course(128, 1, 2, 3), Course(128, 40, 2, 10), Course(1024, 20, 1, 3)
TIMM_ON_A_CPU = Course(64, 1, 2, 4)


def ours(targets: Path, device: torch.device, course: Course, settings: dict[str, Any]) -> race.Measures:
    """The real trainer, timed by its own metrics. One more step follows, so the last timed one still decodes ahead."""
    steps = course.window * (course.warm_up + course.windows) + 1
    timed = {"train.steps": steps, "train.log_every": course.window, "train.batch_size": course.batch_size}
    with TemporaryDirectory() as model:
        settings = settings | timed | {"feed.held_out": 0}
        ttn_fast.train_model(targets, model, recipe="paper", settings=settings, device=str(device))
        records = map(json.loads, Path(model, "metrics.jsonl").read_text().splitlines()[course.warm_up : -1])
        return _with_memory(statistics.harmonic_mean(record["images_per_second"] for record in records))


def stock(
    files: Path,
    device: torch.device,
    course: Course,
    workers: int,
    tuned: bool = False,
    compiled: bool = False,
    our_allocator: bool = False,
) -> race.Measures:
    from torchvision import datasets
    from torchvision.transforms import v2

    torch.backends.cudnn.benchmark = True
    if our_allocator:
        tune_process(device)
    targets, size = torch.from_numpy(np.load(files / "targets.npy")), course.batch_size
    images = datasets.ImageFolder(files, v2.Compose([v2.PILToTensor(), v2.RandomCrop(227), v2.RandomHorizontalFlip()]))
    images.samples = [(path, targets[int(Path(path).stem)]) for path, _ in images.samples]
    steps = course.window * (course.warm_up + course.windows)
    sampler = torch.utils.data.RandomSampler(images, num_samples=size * (steps + 2 * workers))
    options = {"pin_memory": device.type == "cuda", "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(images, size, sampler=sampler, num_workers=workers, **options))

    layout = torch.channels_last if tuned else torch.contiguous_format
    dtype = DTYPES[choose_precision("auto", device)[0]] if tuned else torch.float32
    network = stock_caffenet(targets.shape[1]).to(device, memory_format=layout)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9, weight_decay=5e-4, fused=tuned or None)
    mean = torch.tensor(MEAN_BGR[::-1], device=device).view(3, 1, 1)
    moved = ([part.to(device, non_blocking=True) for part in batch] for batch in batches)
    inputs = ((pixels.contiguous(memory_format=layout) - mean, topics) for pixels, topics in moved)
    return _timed_loop(torch.compile(network) if compiled else network, optimiser, inputs, device, dtype, course)


def timm_settings(backbone: str, size: int) -> dict[str, Any]:
    """With these, `ours` does what `timm_peer` does, and trains fc6 and fc7 besides."""
    model = {"model.backbone": backbone, "model.pretrained": False, "model.hidden": 512}
    sizes = {"model.image_size": 256, "model.crop_size": size}
    return model | sizes | {"train.optimizer": "adamw", "train.crop_scale": _CROP_SCALE}


def timm_peer(
    files: Path,
    device: torch.device,
    course: Course,
    workers: int,
    backbone: str,
    size: int,
    compiled: bool = False,
    our_allocator: bool = False,
) -> race.Measures:
    import timm.data
    import timm.optim
    from torchvision.datasets import ImageFolder

    torch.backends.cudnn.benchmark = True
    if our_allocator:
        tune_process(device)
    multiprocessing.set_start_method("fork", force=True)  # timm's loader takes no context
    targets, images = torch.from_numpy(np.load(files / "targets.npy")).to(device), ImageFolder(files)
    numbered = itertools.cycle((path, int(Path(path).stem)) for path, _ in images.samples)
    steps = course.window * (course.warm_up + course.windows)
    images.samples = list(itertools.islice(numbered, course.batch_size * (steps + 2 * workers + 1)))  # one long epoch
    augmentation = {"is_training": True, "scale": (_CROP_SCALE, 1), "color_jitter": None, "interpolation": "bilinear"}
    feeding = {"num_workers": workers, "persistent_workers": False, "pin_memory": device.type == "cuda"}
    loader = timm.data.create_loader(images, size, course.batch_size, device=device, **augmentation, **feeding)

    sizes = {"img_size": size} if getattr(timm.get_pretrained_cfg(backbone), "fixed_input_size", False) else {}
    network = timm.create_model(backbone, num_classes=targets.shape[1], **sizes)
    network.to(device, memory_format=torch.channels_last)
    optimiser = timm.optim.create_optimizer_v2(network, "adamw", lr=0.001, weight_decay=5e-4, fused=True)
    inputs = ((pixels.contiguous(memory_format=torch.channels_last), targets[rows]) for pixels, rows in loader)
    dtype = DTYPES[choose_precision("auto", device)[0]]
    return _timed_loop(torch.compile(network) if compiled else network, optimiser, inputs, device, dtype, course)


def _timed_loop(
    forward: Callable[[torch.Tensor], torch.Tensor],
    optimiser: torch.optim.Optimizer,
    batches: Iterator[tuple[torch.Tensor, torch.Tensor]],
    device: torch.device,
    dtype: torch.dtype,
    course: Course,
) -> race.Measures:
    scaler, size, finished = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16), course.batch_size, []
    for step in range(1, course.window * (course.warm_up + course.windows) + 1):
        images, topics = next(batches)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = torch.nn.functional.binary_cross_entropy_with_logits(forward(images), topics, reduction="sum") / size
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        if step % course.window == 0:
            loss.item()
            finished.append(time.perf_counter())
    return _with_memory(course.windows * course.window * size / (finished[-1] - finished[course.warm_up - 1]))


def _with_memory(speed: float) -> race.Measures:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"speed": speed, "peak_memory_gb": peak / 1e9}


def unpack(targets: Targets, files: Path) -> None:
    """The corpus's own JPEGs, as ImageFolder wants them."""
    images = np.arange(min(len(targets.corpus), _MOST_FILES))
    np.save(files / "targets.npy", targets.of_images(images))
    (files / "all").mkdir()
    for image in images.tolist():
        (files / f"all/{image}.jpg").write_bytes(targets.corpus.jpeg(image))


def gpu_contenders(targets: Path, files: Path, device: torch.device, course: Course, **sizes: Any) -> race.Contenders:
    """On a CPU these only serve to check this script, for which `sizes` may shrink our network."""
    loaders = [name for name in NAMES if not missing(name, device)] + ["resident"]
    rows = {name: sizes | {"feed.loader": name} for name in loaders}
    if device.type == "cuda" and is_installed("amp_C"):
        rows["resident, apex"] = {"feed.loader": "resident", "train.optimizer": "apex"}
    found = {f"{race.OURS}, {name}": race.apart(ours, targets, device, course, row) for name, row in rows.items()}
    return found | {"stock PyTorch with AMP": race.apart(stock, files, device, course, thread_count(), tuned=True)}


def contenders(targets: Path, files: Path, device: torch.device, course: Course) -> race.Contenders:
    if device.type == "cuda":
        compiled = race.apart(stock, files, device, course, thread_count(), tuned=True, compiled=True)
        return {**gpu_contenders(targets, files, device, course), "torch.compile": compiled}
    peer = partial(race.apart, stock, files, device, course, min(thread_count(), 4))
    return {
        race.OURS: race.apart(ours, targets, device, course, {"feed.loader": "cpu"}),
        "stock PyTorch": peer(),
        "stock PyTorch, our allocator settings": peer(our_allocator=True),
        "torch.compile": peer(tuned=True, compiled=True),
        "torch.compile, our allocator settings": peer(tuned=True, compiled=True, our_allocator=True),
    }


def timm_contenders(
    backbone: str, size: int, targets: Path, files: Path, device: torch.device, course: Course
) -> race.Contenders:
    """On a CPU, ours decodes every batch. Workers and threads share its cores, so timm also runs with no worker."""
    peer = partial(race.apart, timm_peer, files, device, course, backbone=backbone, size=size)
    own, settings = partial(race.apart, ours, targets, device, course), timm_settings(backbone, size)
    if device.type == "cuda":
        workers = thread_count()
        return {race.OURS: own(settings), "timm": peer(workers), "timm, compiled": peer(workers, compiled=True)}
    workers = min(thread_count(), 4)
    return {
        race.OURS: own(settings | {"feed.loader": "cpu"}),
        "timm": peer(workers),
        "timm, no workers": peer(0),
        "timm, our allocator settings": peer(workers, our_allocator=True),
    }


def compare_timm(
    path: Path, device: torch.device, rounds: int, backbone: str = "resnet18", course: Course | None = None
) -> dict[str, Any]:
    """At timm's usual crop on a GPU, and at the `small` recipe's on a CPU."""
    size, usual = (224, ON_A_GPU) if device.type == "cuda" else (112, TIMM_ON_A_CPU)
    result = compare(path, device, rounds, course or usual, partial(timm_contenders, backbone, size))
    del result["work"]  # CaffeNet's
    return result | {"backbone": backbone, "crop_size": size, "batch_size": (course or usual).batch_size}


def compare(
    path: Path,
    device: torch.device,
    rounds: int,
    course: Course | None = None,
    field: Callable[[Path, Path, torch.device, Course], race.Contenders] = contenders,
) -> dict[str, Any]:
    targets, course = Targets(path), course or (ON_A_GPU if device.type == "cuda" else ON_A_CPU)
    with TemporaryDirectory() as files:
        unpack(targets, Path(files))
        result = race.race(field(path, Path(files), device, course), rounds, "images")
    with torch.device("meta"):
        work = {f"{choose_precision('auto', device)[0]} FLOP": flop_per_image(stock_caffenet(), trains=True)}
    return result | {"work": work, "images": len(targets.corpus), "steps": course.window * course.windows}

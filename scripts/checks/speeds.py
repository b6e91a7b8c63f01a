"""How fast it is: the loaders alone, the host's share of a step, and training, embedding and search beside peers."""

import ctypes
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import backbones
import embed
import embed_host
import feed
import numpy as np
import psutil
import race
import search
import torch
import train

from checks import Bench, Missed, Skipped
from checks.runs import SMALL_NETWORK, timm_network
from ttn_fast.apps.profile.trials import seconds_per_call
from ttn_fast.config.settings import FeedSettings, ModelSettings
from ttn_fast.data.decoders import NAMES, choose_decoder, missing
from ttn_fast.data.loaders import choose_loader
from ttn_fast.data.sampler import Sampler, split
from ttn_fast.errors import is_installed
from ttn_fast.text.targets import Targets
from ttn_fast.utils.devices import DTYPES, choose_precision
from ttn_fast.utils.parallel import thread_count

_TIMES_STOCK = 3  # at least, for a loader that decodes every batch
_NVJPEG_BACKEND_HARDWARE = 3
_FILES_FOR_CAFFENET, _FILES_FOR_A_BACKBONE, _FILES_FOR_THE_HOST = 50_000, 10_000, 50_000


def loader_speed(bench: Bench) -> dict[str, Any]:
    """Each installed loader alone, and how busy it kept the hardware decoder."""
    targets, model, device, found = Targets(bench.targets), ModelSettings(), bench.device, {}
    dtype = DTYPES[choose_precision("auto", device)[0]]
    for name in [*(name for name in NAMES if not missing(name, device)), "resident"]:
        for size in (2, 8) if bench.is_small else (128, 1024):
            loader, chosen = choose_loader(FeedSettings(loader=name), targets.corpus, model, size, device, dtype)
            samples = Sampler(split(targets, 0, 0)[0], size, model, 0).starting_at(0)
            with closing(loader.load(samples)) as batches, _jpeg_engine_load(device) as loads:
                seconds = seconds_per_call(batches.__next__, device, 0.05 if bench.is_small else 3, warm_up=8)
            found[f"{name}, {size}"] = {
                "loader": chosen,
                "images_per_second": round(size / seconds),
                "hardware_decoder_percent": max(loads, default=None),
            }
    loads = [row["hardware_decoder_percent"] for row in found.values() if row["hardware_decoder_percent"] is not None]
    is_there = device.type == "cuda" and _has_hardware_decoder()
    was_used = max(loads) > 0 if loads else None if is_there else False  # None: this driver does not tell
    return {"hardware_decoder": {"is_there": is_there, "was_used": was_used}, "loaders": found}


def host(bench: Bench) -> dict[str, Any]:
    course = feed.Course(1000, 21, 2, hidden=8) if bench.is_small else feed.Course()
    return feed.measure(bench.targets, bench.device, 1, course)


def training_128(bench: Bench) -> dict[str, Any]:
    return _training(bench, train.Course(2, 1, 1, 1) if bench.is_small else train.ON_A_GPU)


def training_1024(bench: Bench) -> dict[str, Any]:
    return _training(bench, train.Course(4, 1, 1, 1) if bench.is_small else train.LARGE_BATCH)


def training_resnet(bench: Bench) -> dict[str, Any]:
    result = _beside_timm(bench, "ResNet", compiled=False)
    if _has_real_speeds(bench) and (ratio := result["ratios"]["timm"]["median"]) < 1:
        raise Missed(f"it has {ratio:.2f} of the speed of timm's own set-up", result)
    return result


def training_resnet_compiled(bench: Bench) -> dict[str, Any]:
    return _beside_timm(bench, "ResNet", compiled=True)


def training_vit(bench: Bench) -> dict[str, Any]:
    return _beside_timm(bench, "ViT", compiled=False)


def training_vit_compiled(bench: Bench) -> dict[str, Any]:
    return _beside_timm(bench, "ViT", compiled=True)


def search_speed(bench: Bench) -> dict[str, Any]:
    rows = 20_000 if bench.is_small else search.ROWS
    return {
        f"{count} at once": search.compare(bench.targets, bench.device, 1, count, rows, search.GPU_PEERS)
        for count in (256, 1)
    }


def cosine_speed(bench: Bench) -> dict[str, Any]:
    """On blends of random vectors."""
    rows, vectors = 2_000 if bench.is_small else search.ROWS, bench.scratch / "vectors.npy"
    np.save(vectors, np.random.default_rng(0).standard_normal((5000, 512), np.float32))
    return {
        f"{count} at once": search.compare(vectors, bench.device, 1, count, rows, search.GPU_PEERS, search.COSINE)
        for count in ((256,) if bench.is_small else (256, 1))
    }


def embedding_host(bench: Bench) -> dict[str, Any]:
    kinds, count = (["files"], 20) if bench.is_small else (["files", "tars"], _FILES_FOR_THE_HOST)
    return {kind: embed_host.compare(bench.targets, bench.device, 1, kind, count) for kind in kinds}


def embedding_caffenet(bench: Bench) -> dict[str, Any]:
    files, settings = (2, SMALL_NETWORK) if bench.is_small else (_FILES_FOR_CAFFENET, {})
    return embed.compare(bench.targets, bench.device, 1, bench.files(files), settings, embed.GPU_PEERS)


def embedding_dinov2(bench: Bench) -> dict[str, Any]:
    return _backbone(bench, "DINOv2")


def embedding_clip(bench: Bench) -> dict[str, Any]:
    return _backbone(bench, "CLIP")


def _backbone(bench: Bench, name: str) -> dict[str, Any]:
    if lacking := [library for library in ("transformers", "timm") if not is_installed(library)]:
        raise Skipped(f"{' and '.join(lacking)} would have to be installed")
    sizes = {"num_hidden_layers": 1, "hidden_size": 96} if bench.is_small else {}
    backbones.save_with_random_weights(name, folder := bench.scratch / name, **sizes)
    files = bench.files(2 if bench.is_small else _FILES_FOR_A_BACKBONE)
    return backbones.compare(str(folder), list(map(str, files)), bench.device, 1)


def _training(bench: Bench, course: train.Course) -> dict[str, Any]:
    field = partial(train.gpu_contenders, **SMALL_NETWORK if bench.is_small else {})
    result = train.compare(bench.targets, bench.device, 1, course, field)
    speeds = {name: measures["speed"]["median"] for name, measures in result["results"].items()}
    stock = speeds.pop("stock PyTorch with AMP")
    result["from_jpeg"] = max(speed for name, speed in speeds.items() if "resident" not in name) / stock
    if _has_real_speeds(bench) and result["from_jpeg"] < _TIMES_STOCK:
        raise Missed(f"from JPEG it is {result['from_jpeg']:.1f} times stock PyTorch, not {_TIMES_STOCK}", result)
    return result


def _beside_timm(bench: Bench, kind: str, compiled: bool) -> dict[str, Any]:
    """Both sides decode every batch. Ours is a CUDA graph unless both are compiled."""
    (backbone, side), loader = timm_network(bench, kind), choose_decoder("auto", bench.device, may_mix=True)[1]
    settings = train.timm_settings(backbone, side) | {"feed.loader": loader, "train.compile": compiled}

    def field(targets: Path, files: Path, device: torch.device, course: train.Course) -> race.Contenders:
        return {
            race.OURS: race.apart(train.ours, targets, device, course, settings),
            "timm": race.apart(train.timm_peer, files, device, course, thread_count(), backbone, side, compiled),
        }

    course = train.Course(2, 1, 1, 1) if bench.is_small else train.ON_A_GPU
    result = train.compare(bench.targets, bench.device, 1, course, field)
    del result["work"]  # CaffeNet's
    return result | {"backbone": backbone, "crop_size": side, "batch_size": course.batch_size, "loader": loader}


def _has_real_speeds(bench: Bench) -> bool:
    return bench.device.type == "cuda" and not bench.is_small


@contextmanager
def _jpeg_engine_load(device: torch.device) -> Iterator[list[int]]:
    """Its percentages while the block ran, which are there once it ends. Older drivers and cards give none."""
    loads: list[int] = []
    if device.type != "cuda" or not shutil.which("nvidia-smi"):
        yield loads
        return
    card = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    command = ["nvidia-smi", card, "--query-gpu=utilization.jpeg", "--format=csv,noheader,nounits", "--loop-ms=250"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield loads
        finally:
            monitor.terminate()
        lines = monitor.communicate()[0].split()
    loads += [int(line) for line in lines[len(lines) // 2 :] if line.isdecimal()]  # the first may be the last loader's


def _has_hardware_decoder() -> bool:
    """The decoders' libraries ask nvJPEG in the same way. One of them has loaded it by now."""
    paths = [mapped.path for mapped in psutil.Process().memory_maps() if "libnvjpeg" in mapped.path]
    for nvjpeg in (ctypes.CDLL(path) for path in paths if "nvjpeg2k" not in path and "_ext" not in path):
        handle = ctypes.c_void_p()
        if nvjpeg.nvjpegCreateEx(_NVJPEG_BACKEND_HARDWARE, None, None, 0, ctypes.byref(handle)) == 0:
            nvjpeg.nvjpegDestroy(handle)
            return True
    return False

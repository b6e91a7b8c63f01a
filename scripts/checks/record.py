"""Running the parts, each in a process of its own, into a record that later calls go on with."""

import json
import multiprocessing
import os
import pickle
import platform
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import race
import torch

from checks import Bench, Missed, Skipped, runs, speeds
from ttn_fast.kernels import selftest
from ttn_fast.text.targets import Targets
from ttn_fast.utils.devices import describe_device
from ttn_fast.utils.files import write_json

SECONDS_A_CALL, SECONDS_A_PART = 450, 240
# Imported once for all the parts. None of them touches the GPU, which a forked process could then not use.
_IMPORTED = ["torch._dynamo", "timm", "ttn_fast.api", "ttn_fast.index.build", "ttn_fast.train.run"]

_RIGHT = (
    runs.kernels,
    runs.first_use,
    runs.loaders,
    runs.squashing,
    runs.graph,
    runs.one_rank,
    runs.resume,
    runs.loss_falls,
    runs.resnet_learns,
    runs.vit_learns,
)
_FAST = (
    speeds.loader_speed,
    speeds.training_1024,
    speeds.training_128,
    speeds.training_resnet,
    speeds.training_vit,
    speeds.training_resnet_compiled,
    speeds.training_vit_compiled,
    speeds.host,
    speeds.search_speed,
    speeds.cosine_speed,
    speeds.embedding_host,
    speeds.embedding_caffenet,
    speeds.embedding_dinov2,
    speeds.embedding_clip,
)
PARTS = {part.__name__: part for part in (*_RIGHT, *_FAST, runs.embedding, runs.profiler, runs.two_processes)}


def check(bench: Bench, only: Sequence[str], out: Path) -> dict[str, str]:
    """Run those parts, or else the ones that `out` lacks, for as long as a call lasts. Every part's status."""
    deadline, about = time.monotonic() + SECONDS_A_CALL, _about(bench)
    earlier = json.loads(out.read_bytes()) if out.exists() else {}
    parts = earlier.pop("parts") if earlier.get("parts") and earlier | about == earlier else {}
    if earlier and not parts:
        print(f"{out} is of other sources, settings or hardware, so it is begun again.")
    for name in only:
        parts.pop(name, None)
    for name in only or [name for name in PARTS if name not in parts]:
        if time.monotonic() + SECONDS_A_PART > deadline:
            break
        with TemporaryDirectory() as scratch:
            parts[name] = outcome(PARTS[name], replace(bench, scratch=Path(scratch)), SECONDS_A_PART)
        print(f"{name}: {parts[name]['status']} {parts[name].get('why', '')}".rstrip(), flush=True)
        write_json(out, about | {"parts": parts})
    return {name: parts.get(name, {"status": "left"})["status"] for name in only or PARTS}


def outcome(part: Callable[[Bench], Any], bench: Bench, seconds: float) -> dict[str, Any]:
    """A CUDA error spoils its process, and a hang would spoil the rest."""
    context, started = multiprocessing.get_context("forkserver"), time.monotonic()
    context.set_forkserver_preload(_IMPORTED)
    answers, answer = context.Pipe(duplex=False)
    (process := context.Process(target=_attempt, args=(part, bench, answer))).start()
    answer.close()
    try:
        result = answers.recv() if answers.poll(seconds) else {"status": "failed", "why": "it ran out of time"}
    except EOFError:
        result = {"status": "failed", "why": "its process died"}
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()
    process.join()
    return result | {"seconds": round(time.monotonic() - started, 1)}


def _attempt(part: Callable[[Bench], Any], bench: Bench, answer: Connection) -> None:
    if part not in _FAST:  # so that fp32 runs can be compared, torchrun's too
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if part in PARTS.values() and bench.device.type == "cpu":
        _rehearse(part)
    try:
        answer.send({"status": "passed", "measured": part(bench)})
    except Skipped as why:
        answer.send({"status": "skipped", "why": str(why)})
    except Missed as why:
        answer.send({"status": "failed", "why": str(why), "measured": why.measured})
    except Exception as error:
        traceback.print_exc()
        answer.send({"status": "failed", "why": f"{type(error).__name__}: {error}"})


def _rehearse(part: Callable[[Bench], Any]) -> None:
    """Speeds mean nothing here. So torch.compile at most traces, and one race stands for all in starting processes."""
    if part in _FAST:
        torch.compiler.set_stance("force_eager")
    else:
        torch.compiler.set_stance(force_backend="eager")
    if part is not speeds.cosine_speed:
        race.in_new_process = lambda _, job: pickle.loads(pickle.dumps(job))()


def _about(bench: Bench) -> dict[str, Any]:
    return {
        "device": describe_device(bench.device),
        "gpus": torch.cuda.device_count(),
        "host": describe_device(torch.device("cpu")),
        "small": bench.is_small,
        "images": len(Targets(bench.targets).corpus),
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda, **selftest.library_versions()},
        "sources": selftest.source_hashes(),
    }

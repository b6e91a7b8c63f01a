"""Contenders that take turns, each in a new process so that none inherits another's allocator or caches."""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch

from ttn_fast.devices import describe_device

T = TypeVar("T")


def race(contenders: Mapping[str, Callable[[], float]], rounds: int, unit: str) -> dict[str, dict[str, Any]]:
    """Each contender returns its speed. The result has the median, every round and the peak memory."""
    measured: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            measured[name].append(in_new_process(contender))
            print(f"{name}: {measured[name][-1][0]:,.1f} {unit.replace('_', ' ')}", file=sys.stderr)
    return {
        name: {
            unit: round(statistics.median(speed for speed, _ in each), 1),
            "rounds": [round(speed, 1) for speed, _ in each],
            "peak_memory_gb": round(max(peak for _, peak in each), 2),
        }
        for name, each in measured.items()
    }


def ratios(results: Mapping[str, Mapping[str, Any]], unit: str) -> dict[str, float]:
    """Each of ours to the fastest peer."""
    best_peer = max(result[unit] for name, result in results.items() if not name.startswith("ttn-fast"))
    return {name: round(result[unit] / best_peer, 2) for name, result in results.items() if name.startswith("ttn-fast")}


def in_new_process(job: Callable[[], T]) -> tuple[T, float]:
    """Its result, and its peak memory in gigabytes."""
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_with_peak_memory, job).result()


def machine(device: torch.device, *packages: str) -> dict[str, Any]:
    instructions = {"instructions": torch.backends.cpu.get_cpu_capability()} if device.type == "cpu" else {}
    versions = {name: metadata.version(name) for name in ("torch", *packages)}
    return {"hardware": describe_device(device), **instructions, "versions": versions}


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("targets", type=Path, help="TARGETS, such as out/targets")
    made.add_argument("--device", default="auto")
    made.add_argument("--rounds", type=int, default=3)
    made.add_argument("--out", type=Path, help="write the result here too")
    return made


def report(record: Mapping[str, Any], out: Path | None) -> None:
    print(text := json.dumps(record, indent=1))
    if out:
        out.write_text(text + "\n")


def _with_peak_memory(job: Callable[[], T]) -> tuple[T, float]:
    result, peak = job(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak * (1 if sys.platform == "darwin" else 1024) / 1e9

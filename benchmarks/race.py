"""Contenders that take turns, each in a new process so that none inherits another's allocator or caches.

This imports nothing heavy, because in some races a process's start is timed.
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

OURS = "ttn-fast"

Measures = dict[str, float]  # `speed`, and whatever else the race records
Contenders = Mapping[str, Callable[[], Measures]]


def race(contenders: Contenders, rounds: int, unit: str) -> dict[str, Any]:
    """Every round's measures, their medians, and the ratio of the fastest of ours to each peer, round by round."""
    measured: dict[str, list[Measures]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            measured[name].append(contender())
            print(f"{name}: {measured[name][-1]['speed']:,.1f} {unit}/s", file=sys.stderr)
    results = {
        name: {measure: spread([one[measure] for one in each]) for measure in each[0]}
        for name, each in measured.items()
    }
    best = max((name for name in results if name.startswith(OURS)), key=lambda name: results[name]["speed"]["median"])
    ratios = {
        peer: spread([ours["speed"] / theirs["speed"] for ours, theirs in zip(measured[best], each, strict=True)])
        for peer, each in measured.items()
        if not peer.startswith(OURS)
    }
    return {"unit": unit, "ours": best, "ratios": ratios, "results": results}


def spread(rounds: list[float]) -> dict[str, Any]:
    return {"median": float(f"{statistics.median(rounds):.4g}"), "rounds": [float(f"{one:.4g}") for one in rounds]}


def apart(job: Callable[..., T], *arguments: Any, **options: Any) -> Callable[[], T]:
    """A contender that times itself, in a process that has imported torch already."""
    return partial(in_new_process, "forkserver", partial(job, *arguments, **options))


def seconds_from_cold(job: Callable[[], object]) -> float:
    """With the interpreter's start, the imports and the exit, as a user waits for them."""
    started = time.perf_counter()
    in_new_process("spawn", job)
    return time.perf_counter() - started


def in_new_process(method: str, job: Callable[[], T]) -> T:
    multiprocessing.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as process:
        return process.submit(job).result()

"""The parts of gpu_check.py. Each takes a `Bench`, returns what it measured, and raises if that is wrong."""

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Bench:
    targets: Path
    device: torch.device
    scratch: Path
    is_small: bool


class Skipped(Exception):
    """This machine lacks what the part needs."""


def at_most(limit: float, measured: dict[str, float]) -> dict[str, float]:
    if over := {name: value for name, value in measured.items() if not value <= limit}:  # NaN is over too
        raise AssertionError(f"over {limit}: {over}")
    return measured

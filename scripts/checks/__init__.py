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


class Missed(Exception):
    """The part ran, but its figures are short of the target. They go into the record all the same."""

    def __init__(self, why: str, measured: object) -> None:
        super().__init__(why)
        self.measured = measured

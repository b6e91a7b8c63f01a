"""metrics.jsonl and its TensorBoard mirror."""

import json
import os
import statistics
from pathlib import Path
from typing import Any, Self

from torch.utils.tensorboard import SummaryWriter

from ttn_fast.errors import TrainingError
from ttn_fast.files import atomic


class Metrics:
    """Opening it forgets what was logged after `step`, which a resumed run is about to do again."""

    def __init__(self, model_folder: Path, step: int) -> None:
        self._path, events = model_folder / "metrics.jsonl", model_folder / "tensorboard"
        lines = self._path.read_text().splitlines(keepends=True) if step and self._path.exists() else []
        lines = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        with atomic(self._path) as temporary:
            temporary.write_text("".join(lines))
        for old in () if step else events.glob("events.out.tfevents.*.ttn"):
            old.unlink()
        self._records: list[dict[str, Any]] = [json.loads(line) for line in lines]
        self._board = SummaryWriter(events, purge_step=step + 1, filename_suffix=".ttn")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._board.close()

    def add(self, step: int, values: dict[str, float], durable: bool) -> None:
        self._records.append({"step": step, **values})
        try:
            with self._path.open("a") as file:
                print(json.dumps(self._records[-1]), file=file, flush=True)
                if durable:
                    os.fsync(file.fileno())
            for name, value in values.items():
                self._board.add_scalar(name, value, step)
        except OSError as error:
            raise TrainingError(
                f"Cannot write {self._path}: {error}. The same command resumes from the last checkpoint."
            ) from None

    def summary(self) -> dict[str, float | None]:
        last = self._records[-1] if self._records else {}
        speeds = [record["images_per_second"] for record in self._records]
        return {
            "loss": last.get("loss"),
            "held_out_loss": last.get("held_out_loss"),
            "images_per_second": statistics.median(speeds) if speeds else None,
        }

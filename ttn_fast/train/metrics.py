"""metrics.jsonl and its TensorBoard mirror."""

import json
import os
import statistics
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ttn_fast.errors import TrainingError
from ttn_fast.utils.files import atomic
from ttn_fast.utils.log import logger

_EVENTS = "tensorboard"


class Metrics:
    """Opening it forgets what was logged after `step`, which a resumed run is about to do again.

    Its files stay open, so they may be moved meanwhile.
    """

    def __init__(self, model_folder: Path, step: int) -> None:
        self._path, events = model_folder / "metrics.jsonl", model_folder / _EVENTS
        logged = _read(self._path) if step else []
        self._records = [record for record in logged if record["step"] <= step]
        with atomic(self._path) as temporary:
            temporary.write_text("".join(f"{json.dumps(record)}\n" for record in self._records))
        for old in () if step else event_files(model_folder):
            old.unlink()
        events.mkdir(exist_ok=True)
        self._log = self._path.open("a")
        # Not SummaryWriter, whose thread dies with a traceback on a full disk.
        self._board = RecordWriter((events / f"events.out.tfevents.{time.time():.6f}.ttn").open("wb"))
        self._event(step + 1, file_version="brain.Event:2")
        self._event(step + 1, session_log=SessionLog(status=SessionLog.START))  # hides what is to be done again

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError), closing(self._board):  # all is flushed, unless `add` has raised already
            self._log.close()

    def add(self, step: int, values: dict[str, float], durable: bool) -> None:
        self._records.append({"step": step, **values})
        try:
            print(json.dumps(self._records[-1]), file=self._log, flush=True)
            if durable:
                os.fsync(self._log.fileno())
            scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
            self._event(step, summary=Summary(value=scalars))
        except OSError as error:
            raise TrainingError(
                f"Cannot write {self._path}: {error}. The same command resumes from the last checkpoint."
            ) from None

    def _event(self, step: int, **content: Any) -> None:
        self._board.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self._board.flush()

    def summary(self) -> dict[str, float | None]:
        last = self._records[-1] if self._records else {}
        speeds = [record["images_per_second"] for record in self._records]
        return {
            "loss": last.get("loss"),
            "held_out_loss": last.get("held_out_loss"),
            "images_per_second": statistics.median(speeds) if speeds else None,
        }


def event_files(model_folder: Path) -> list[Path]:
    return list((model_folder / _EVENTS).glob("events.out.tfevents.*.ttn"))


def _read(log: Path) -> list[dict[str, Any]]:
    """Training needs none of it, so damage costs only those lines."""
    lines, records = log.read_bytes().splitlines() if log.exists() else [], []
    for line in lines:
        with suppress(ValueError):
            match record := json.loads(line):
                case {"step": int(), "images_per_second": float()}:
                    records.append(record)
    if len(records) < len(lines):
        logger.warning(f"{log} is cut off or damaged, so {len(lines) - len(records):,} of its lines are left out.")
    return records

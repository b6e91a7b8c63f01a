"""Measuring a run, and logging that to metrics.jsonl and TensorBoard."""

import json
import os
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ttn_fast.errors import TrainingError
from ttn_fast.train.held_out import FIGURES
from ttn_fast.utils.files import atomic
from ttn_fast.utils.log import logger

_EVENTS = "tensorboard"
_MOST_STEPS_QUEUED = 3  # enough to keep a GPU busy; each holds a batch's memory


class Meter:
    """The loss, speed and wait for data of the steps since the last `reset`."""

    NOTE = "loss {loss:.3f}, {images_per_second:,.0f} images/s, data wait {data_wait:.0%}"

    def __init__(self, device: torch.device, batch_size: int) -> None:
        self._device, self._batch_size, self._own_wait = device, batch_size, 0.0
        self._gaps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self.reset()

    def reset(self) -> None:
        self._started, self._data_wait, self._losses = time.perf_counter(), 0.0, list[float]()

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """The host runs ahead of a GPU, so its clock says little there: two events on the GPU's stream time the gap."""
        if self._device.type == "cuda":
            if len(self._gaps) > _MOST_STEPS_QUEUED:
                self._gaps[-_MOST_STEPS_QUEUED - 1][1].synchronize()
            before = self._event()
            yield
            self._gaps.append((before, self._event()))
        else:
            started = time.perf_counter()
            yield
            self._own_wait += time.perf_counter() - started

    def take_data_wait(self) -> float:
        """This rank's seconds since the last call. It waits for the GPU."""
        for before, after in self._gaps:
            after.synchronize()
            self._own_wait += before.elapsed_time(after) / 1000
        seconds, self._own_wait, self._gaps = self._own_wait, 0.0, []
        return seconds

    def add(self, losses: Iterable[float], data_wait: float) -> None:
        """Means over the ranks."""
        self._losses += map(float, losses)
        self._data_wait += float(data_wait)

    def values(self, learning_rate: float, steps_left: int) -> dict[str, float]:
        seconds, count = time.perf_counter() - self._started, len(self._losses)
        return {
            "loss": sum(self._losses) / count,
            "learning_rate": learning_rate,
            "images_per_second": count * self._batch_size / seconds,
            "data_wait": min(self._data_wait / seconds, 1),
            "seconds_left": steps_left * seconds / count,
        }

    def _event(self) -> torch.cuda.Event:
        """Waiting for it sleeps, and leaves the core to the decoders."""
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        return torch.cuda.current_stream(self._device).record_event(event)


class MetricLogger(Protocol):
    def add(self, step: int, values: dict[str, float], durable: bool) -> None: ...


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
        self._board = RecordWriter(_new_event_file(model_folder).open("ab"))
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

    def summary(self, kept_step: int) -> dict[str, float | None]:
        """The held-out figures are those of the weights that are kept."""
        last = self._records[-1] if self._records else {}
        kept = next((record for record in self._records if record["step"] == kept_step), {})
        speeds = [record["images_per_second"] for record in self._records]
        return {
            "kept_step": kept_step,
            "loss": last.get("loss"),
            **{name: kept.get(name) for name in FIGURES},
            "images_per_second": statistics.median(speeds) if speeds else None,
        }


def event_files(model_folder: Path) -> list[Path]:
    return list((model_folder / _EVENTS).glob("events.out.tfevents.*.ttn"))


def _new_event_file(model_folder: Path) -> Path:
    if "wandb" not in sys.modules:
        return model_folder / _EVENTS / f"events.out.tfevents.{time.time():.6f}.ttn"
    # W&B's `sync_tensorboard` hooks this class, and follows only the files that it has begun.
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    earlier = event_files(model_folder)
    EventFileWriter(str(model_folder / _EVENTS), filename_suffix=".ttn").close()
    return next(file for file in event_files(model_folder) if file not in earlier)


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

"""How long the device waits for its batches."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_MOST_STEPS_QUEUED = 3  # enough to keep a GPU busy; each holds a batch's memory


class Waits:
    """The host runs ahead of a GPU, so its clock says little there: two events on the GPU's own stream time the gap."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._gaps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def timed(self) -> Iterator[None]:
        if self._device.type == "cuda":
            if len(self._gaps) > _MOST_STEPS_QUEUED:
                self._gaps[-_MOST_STEPS_QUEUED - 1][1].synchronize()
            before = self._event()
            yield
            self._gaps.append((before, self._event()))
        else:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started

    def take(self) -> float:
        """The seconds since the last call. It waits for the GPU."""
        for before, after in self._gaps:
            after.synchronize()
            self._seconds += before.elapsed_time(after) / 1000
        seconds, self._seconds, self._gaps = self._seconds, 0.0, []
        return seconds

    def _event(self) -> torch.cuda.Event:
        """Waiting for it sleeps, and leaves the core to the decoders."""
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True, blocking=True))

"""Messages and progress. They go to standard error, unless a host program gives the `ttn_fast` logger a handler."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 15


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """The stream is looked up each time, as a progress bar replaces it to keep messages above itself."""
        print(printable(self.format(record)), file=sys.stderr, flush=True)


logger, _default_handler = logging.getLogger("ttn_fast"), _StandardError()
if not logger.handlers:
    logger.addHandler(_default_handler)
    logger.propagate = False
logger.setLevel(logger.level or logging.INFO)


def printable(text: str) -> str:
    """`text` without the control characters that a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def muted() -> Iterator[None]:
    """Log only errors, as on every rank but the primary."""
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)


def counted(count: int, noun: str) -> str:
    """Such as "1 image" and "1,200 images"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Progress:
    def __init__(self, label: str, total: int | None = None, done: int = 0) -> None:
        from rich import console, progress

        self._label, self._total, self._done, self._done_at_start = label, total, done, done
        self._started = self._last_line = time.monotonic()
        self._on_terminal = (
            sys.stderr.isatty() and _default_handler in logger.handlers and logger.isEnabledFor(logging.INFO)
        )
        self._bar = progress.Progress(
            progress.TextColumn(label, markup=False),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)
        self.note = ""

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()

    def advance(self, count: int = 1) -> None:
        self._done += count
        if self._on_terminal:
            self._bar.update(self._task, completed=self._done, description=self._status())
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            logger.info(f"{self._label}: {self._status()}")

    def counting(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def _status(self) -> str:
        if not self._total:
            return f"{self._done:,}"
        each = (time.monotonic() - self._started) / max(self._done - self._done_at_start, 1)
        left = f"{duration(each * (self._total - self._done))} left"
        return ", ".join(filter(None, [f"{self._done:,}/{self._total:,}", self.note, left]))

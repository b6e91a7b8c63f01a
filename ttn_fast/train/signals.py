"""SIGTERM, SIGUSR1 and Ctrl-C ask a run to checkpoint and stop. A second Ctrl-C stops it at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def stop_requests(listens: bool) -> Iterator[list[signal.Signals]]:
    """The signals that have come so far. Python lets only the main thread listen."""
    received: list[signal.Signals] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(signal.Signals(number))

    listens = listens and threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in _SIGNALS if listens}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

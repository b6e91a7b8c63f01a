"""Work on every core: on threads at first, and in processes once the GIL has kept cores idle for long."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

SECONDS_ON_THREADS = 2.0  # a few times what it takes to start the processes
_BUSY_ENOUGH = 0.9  # of the cores, as when large photographs are decoded


class Workers:
    def __init__(self, count: int) -> None:
        self._count, self._started, self._cpu_before = count, time.monotonic(), time.process_time()
        self._threads = ThreadPoolExecutor(count)
        self._processes: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._processes:
            self._processes.shutdown()

    def run(self, jobs: Iterable[tuple[T, Callable[[], R]]]) -> Iterator[tuple[T, R]]:
        """Each job's label with its result, in order and only a little ahead. A job is pickled, its label is not."""
        pending: deque[tuple[T, Future[R]]] = deque()
        try:
            for label, job in jobs:
                pending.append((label, self._pool().submit(job)))
                if len(pending) > 3 * self._count:
                    label, future = pending.popleft()
                    yield label, future.result()
            for label, future in pending:
                yield label, future.result()
        except BrokenExecutor as error:
            raise ChildProcessError(
                "A worker died, perhaps for lack of memory. Run the same command again, with fewer --threads."
            ) from error

    def _threads_fall_short(self) -> bool:
        seconds, cpu_seconds = time.monotonic() - self._started, time.process_time() - self._cpu_before
        return seconds >= SECONDS_ON_THREADS and cpu_seconds < _BUSY_ENOUGH * self._count * seconds

    def _pool(self) -> Executor:
        if not self._processes and self._count > 1 and self._threads_fall_short():
            # Unlike multiprocessing, loky neither forks this process's threads nor runs the user's script again.
            from joblib.externals.loky import ProcessPoolExecutor

            one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._processes = ProcessPoolExecutor(
                self._count, initializer=_follow, initargs=[os.getpid()], env=one_thread
            )
        return self._processes or self._threads


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()

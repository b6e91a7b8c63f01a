"""How many cores the work may use, and the ways that it is spread over them.

These are Python threads: the work given to them (Pillow, NumPy, Numba) releases the GIL.
"""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar, cast

from ttn_fast.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

_NICENESS = 10  # a tenth of a busy core

_limit: int | None = None


def set_threads(count: int | None) -> None:
    """Limit every later call to `count` cores. `None` lifts the limit."""
    global _limit
    if count is not None and count < 1:
        raise InputError(f"threads must be 1 or more, not {count}.")
    _limit = count


def thread_limit() -> int | None:
    return _limit


def thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _limit or max((usable or 1) // local_process_count(), 1)


def launcher_number(name: str, default: int) -> int:
    """A number that torchrun or SLURM has put in the environment."""
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise InputError(f"{name} must be a whole number, not {os.environ[name]!r}.") from None


def process_count() -> int:
    return launcher_number("WORLD_SIZE", 1)


def local_process_count() -> int:
    """How many of torchrun's processes share this machine."""
    return max(launcher_number("LOCAL_WORLD_SIZE", 1), 1)


def is_follower() -> bool:
    return process_count() > 1 and launcher_number("RANK", 0) > 0


def low_priority_thread() -> ThreadPoolExecutor:
    """For long work that is in no hurry, and should not take a core from the decoders or the step."""
    is_per_thread = sys.platform == "linux"  # elsewhere the whole process would give way
    return ThreadPoolExecutor(1, initializer=(lambda: os.nice(_NICENESS)) if is_per_thread else None)


def map_ahead(
    work: Callable[[T], R], items: Iterable[T], ahead: int | None = None, threads: int | None = None
) -> Generator[R, None, None]:
    """`map` on every core, or on `threads`, in order, holding at most `ahead` results, so that memory stays flat."""
    ahead = ahead or 8 * thread_count()
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads or thread_count())
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch(items: Iterable[T], ahead: int) -> Generator[T, None, None]:
    """`items`, which another thread reads up to `ahead` in advance. Closing this closes them."""
    source, end = _generator(items), object()
    with closing(source), closing(map_ahead(lambda _: next(source, end), itertools.count(), ahead, 1)) as fetched:
        yield from cast(Iterator[T], itertools.takewhile(lambda item: item is not end, fetched))


def map_ranges(work: Callable[[int, int], R], total: int, size: int) -> list[R]:
    """`work(start, stop)` over `range(total)` in pieces of `size`. A single piece runs on the calling thread."""
    if total <= size:
        return [work(0, total)]
    return list(map_ahead(lambda start: work(start, min(start + size, total)), range(0, total, size)))


def _generator(items: Iterable[T]) -> Generator[T, None, None]:
    yield from items

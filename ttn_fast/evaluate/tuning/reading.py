"""Reading every picture before training starts, so that a bad one costs no run."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ttn_fast.corpus.pictures import Unusable
from ttn_fast.evaluate.datasets.layout import refuse_unreadable
from ttn_fast.progress import Progress
from ttn_fast.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")


def read_all(label: str, read: Callable[[T], R], items: Sequence[T], names: Sequence[object]) -> Iterator[R]:
    """`read` of each item, on every core. It goes on past an unreadable picture, so that one message names them all."""

    def attempt(item: T) -> R | Unusable:
        try:
            return read(item)
        except Unusable as why:
            return why

    unreadable = []
    with Progress(label, len(items)) as progress:
        for name, result in zip(names, map_ahead(attempt, items), strict=True):
            if isinstance(result, Unusable):
                unreadable.append(f"{name}: {result}")
            else:
                yield result
            progress.advance()
    refuse_unreadable(unreadable, len(items))

"""The long lists of a JSON document, an element at a time."""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from ttn_fast.corpus.sources.base import ReadOptions
from ttn_fast.errors import InputError

_MAX_DEPTH = 16
_DEEPER = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def elements(path: Path, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Of the lists in a top-level object, each with its list's key; or of a top-level list, with an empty key."""
    key, depth, list_depth, element = "", 0, None, ijson.ObjectBuilder()
    for event, value in _events(path, options):
        if (depth := depth + _DEEPER.get(event, 0)) > _MAX_DEPTH:
            raise InputError(f"{path} is nested over {_MAX_DEPTH} deep, so it is not the list that its format has.")
        if list_depth is None:
            key = value if event == "map_key" and depth == 1 else key
            list_depth = depth if event == "start_array" and depth <= 2 else None
        elif depth < list_depth:
            list_depth = None
        else:
            element.event(event, value)
            if depth == list_depth:
                yield key, element.value
                element = ijson.ObjectBuilder()


def _events(path: Path, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    with options.open_text(path) as text:
        try:
            yield from ijson.basic_parse(SimpleNamespace(read=lambda size: text.read(size).encode()), use_float=True)
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} is cut off, or not one JSON document ({cause}). Download it again.") from None

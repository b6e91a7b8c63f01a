"""The long lists of a JSON document, an element at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ttn_fast.errors import InputError
from ttn_fast.sources.base import MAX_DEPTH, ReadOptions

MAX_ELEMENT = 2**24  # characters; the parser's time grows with the square of a string's length
_CHUNK = 2**18
_DEEPER = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def elements(path: Path, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Of the lists in a top-level object, each with its list's key; or of a top-level list, with an empty key."""
    import ijson

    key, depth, list_depth, element = "", 0, None, ijson.ObjectBuilder()
    with options.open_text(path) as text:
        for event, value in (document := _Document(path, text)).events():
            if (depth := depth + _DEEPER.get(event, 0)) > MAX_DEPTH:
                raise InputError(f"{path} is nested over {MAX_DEPTH} deep, so it is not the list that its format has.")
            if list_depth is None:
                key = value if event == "map_key" and depth == 1 else key
                list_depth = depth if event == "start_array" and depth <= 2 else None
                document.held = 0
            elif depth < list_depth:
                list_depth = None
            else:
                element.event(event, value)
                if depth == list_depth:
                    yield key, element.value
                    element, document.held = ijson.ObjectBuilder(), 0


class _Document:
    def __init__(self, path: Path, text: TextIO) -> None:
        self._path, self._text = path, text
        self.held = 0  # characters read for the element that is being built

    def events(self) -> Iterator[tuple[str, Any]]:
        import ijson

        try:
            yield from ijson.basic_parse(self, buf_size=_CHUNK, use_float=True)
        except ijson.JSONError as error:
            cause, near, *_ = (*str(error).splitlines(), "")
            place = f" near {near.strip()!r}" if near.strip() else ""
            raise InputError(
                f"{self._path} is cut off, or not one JSON document{place} ({cause.rstrip('.')}). "
                "Mend it, or download it again."
            ) from None

    def read(self, size: int) -> bytes:
        if self.held > MAX_ELEMENT:
            raise InputError(f"{self._path} has a record of over {MAX_ELEMENT:,} characters. Shorten or remove it.")
        self.held += size
        return self._text.read(size).encode()

"""JSON Lines, or one JSON list of objects. Records may differ in their keys."""

import codecs
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.sources.base import Dropped, ReadOptions, Source, lines
from ttn_fast.sources.columns import Columns, Row, malformed
from ttn_fast.sources.grouping import grouped
from ttn_fast.sources.json_lists import elements


def recognises(path: Path, start: bytes) -> bool:
    opens_an_object = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    return opens_an_object or path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def source(path: Path, options: ReadOptions, scratch: Path) -> Source:
    return grouped(_rows(path, options), path, options, scratch)


def _rows(path: Path, options: ReadOptions) -> Iterator[Row | Dropped]:
    columns_of = functools.lru_cache(64)(lambda keys: Columns(keys, options))
    closest: Columns | None = None
    for place, record in _records(path, options):
        if isinstance(record, dict):
            columns = columns_of(tuple(record))
            closest = min(closest or columns, columns, key=lambda candidate: len(candidate.missing))
            yield columns.row(record, place, path)
        else:
            yield malformed(path, place, str(record) if isinstance(record, Exception) else "not a JSON object")
    if closest:
        closest.require(path)


def _records(path: Path, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Each one's place, with its value or the error that its line gave."""
    with options.open_text(path) as text:
        start = text.read(4096).lstrip()
    if start.startswith("["):
        yield from ((f"record {number}", value) for number, (_, value) in enumerate(elements(path, options), 1))
        return
    if start.partition("\n")[0].strip() == "{":
        raise InputError(f"{path} is one JSON object. Write a list of objects, or one object a line.")
    for number, line in enumerate(lines(path, options), 1):
        if line := line.strip():
            try:
                yield f"line {number}", json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                yield f"line {number}", error

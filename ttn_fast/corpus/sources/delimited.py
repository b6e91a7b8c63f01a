"""CSV and TSV as spreadsheets save them: any usual separator, and titles or empty rows above the header."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ttn_fast.corpus.sources.base import MAX_RECORD, Dropped, ReadOptions, lines
from ttn_fast.corpus.sources.columns import Columns, Row, malformed
from ttn_fast.errors import InputError

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 100  # lines


def rows(path: Path, options: ReadOptions) -> Iterator[Row | Dropped]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    header_line, separator, columns = _find_header(path, options)
    columns.require(path)

    def reader(**dialect: Any) -> Any:
        body = itertools.islice(lines(path, options), header_line, None)
        return csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True, **dialect)

    # Spreadsheets quote TSV as they do CSV. Other programs don't, and a quotation mark is then just text.
    records = reader(quoting=csv.QUOTE_NONE) if separator == "\t" and not _parses(reader()) else reader()
    width, place = len(columns.header), f"line {header_line + 1}"
    try:
        for cells in records:
            if any(cell.strip() for cell in cells[width:]):
                yield malformed(
                    path, place, f"{len(cells)} cells under {width} columns; quote text that holds {separator!r}"
                )
            elif any(cell.strip() for cell in cells) and cells != columns.header:  # joined files repeat the header
                yield columns.row(dict(zip(columns.header, cells, strict=False)), place, path)
            place = f"line {header_line + records.line_num + 1}"
    except csv.Error as error:
        raise InputError(
            f'{path}, {place}: a quotation mark is unbalanced ({error}). Inside a quoted cell, write it as "".'
        ) from None


def _find_header(path: Path, options: ReadOptions) -> tuple[int, str, Columns]:
    """The first line that names the needed columns, or failing that the likeliest, for the error to list."""
    candidates = []
    for number, line in enumerate(itertools.islice(lines(path, options), _HEADER_WITHIN), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            candidates.append((number, separator, Columns(cells, options)))
    if not candidates:
        raise InputError(f"{path} is empty. A table needs a header, and a row for each image or article.")

    def likeliness(candidate: tuple[int, str, Columns]) -> tuple[int, bool, int]:
        number, _, columns = candidate
        return -len(columns.missing), sum(map(bool, columns.header)) > 1, -number

    return max(candidates, key=likeliness)


def _parses(records: Iterator[list[str]]) -> bool:
    try:
        deque(records, maxlen=0)
    except csv.Error:
        return False
    return True

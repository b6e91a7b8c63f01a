"""Parquet tables of text, written and read a batch at a time."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from ttn_fast.errors import InputError
from ttn_fast.files import storable

_GROUP_ROWS, _GROUP_CHARACTERS = 8192, 2**24


class TableWriter:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._schema = pa.schema([(column, pa.string()) for column in columns])
        self._writer = pq.ParquetWriter(path, self._schema, compression="zstd", write_page_checksum=True)
        self._rows: list[dict[str, str]] = []
        self._characters = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        self._writer.close()

    def add(self, row: Mapping[str, str]) -> None:
        self._rows.append({column: storable(row.get(column, "")) for column in self._schema.names})
        self._characters += sum(map(len, row.values()))
        if len(self._rows) >= _GROUP_ROWS or self._characters >= _GROUP_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        if self._rows:
            self._writer.write_table(pa.Table.from_pylist(self._rows, self._schema))
        self._rows, self._characters = [], 0


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as table:
            yield table
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged: {error} Copy it again, or make it again with --overwrite.") from None


def read_rows(path: Path, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    with _opened(path) as table:
        for group in range(table.num_row_groups):
            yield from table.read_row_group(group, columns=list(columns)).to_pylist()


def take_rows(path: Path, rows: Sequence[int]) -> list[dict[str, str]]:
    """Those rows, reading only the groups that hold them."""
    found: dict[int, dict[str, str]] = {}
    with _opened(path) as table:
        sizes = (table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))
        starts = [0, *itertools.accumulate(sizes)]
        for group, wanted in itertools.groupby(sorted(rows), lambda row: bisect.bisect(starts, row) - 1):
            content = table.read_row_group(group)
            found |= {row: content.slice(row - starts[group], 1).to_pylist()[0] for row in wanted}
    return [found[row] for row in rows]

"""Parquet tables, written and read a batch at a time."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ttn_fast.errors import InputError
from ttn_fast.utils.files import storable

_GROUP_ROWS, _GROUP_CHARACTERS = 8192, 2**24
_ROWS_AT_ONCE = 64  # as Python strings, a whole group takes several times its size


class TableWriter(AbstractContextManager["TableWriter"]):
    """A column holds text, unless `numbers` names its type. What a row lacks is empty text or a null number."""

    def __init__(
        self, path: Path, columns: Sequence[str], numbers: Mapping[str, str] | None = None, group_rows: int = 0
    ) -> None:
        self._schema = pa.schema([(column, (numbers or {}).get(column, "string")) for column in columns])
        self._texts = [column for column in columns if column not in (numbers or {})]
        self._group_rows = group_rows or _GROUP_ROWS
        self._writer = pq.ParquetWriter(path, self._schema, compression="zstd", write_page_checksum=True)
        self._rows: list[dict[str, Any]] = []
        self._characters = 0

    def __exit__(self, *_: object) -> None:
        with self._writer:
            self._flush()

    def add(self, row: Mapping[str, Any]) -> None:
        texts = {column: storable(row.get(column, "")) for column in self._texts}
        self._rows.append({**row, **texts})
        self._characters += sum(map(len, texts.values()))
        if len(self._rows) >= self._group_rows or self._characters >= _GROUP_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        if self._rows:
            self._writer.write_table(pa.Table.from_pylist(self._rows, self._schema))
        self._rows, self._characters = [], 0


class TableReader:
    """An open table, for reading rows by their numbers. It is not thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _naming_damage(path):
            self._table = pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True)
        sizes = (self._table.metadata.row_group(group).num_rows for group in range(self._table.num_row_groups))
        self._starts = [0, *itertools.accumulate(sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def take(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Those rows, reading only the groups that hold them."""
        found: dict[int, dict[str, Any]] = {}
        with _naming_damage(self._path):
            for group, own in itertools.groupby(sorted(rows), lambda row: bisect.bisect(self._starts, row) - 1):
                content = self._table.read_row_group(group, use_threads=False)
                for _, run in itertools.groupby(enumerate(own), lambda pair: pair[1] - pair[0]):  # of adjacent rows
                    numbers = [row for _, row in run]
                    values = content.slice(numbers[0] - self._starts[group], len(numbers)).to_pylist()
                    found |= zip(numbers, values, strict=True)
        return [found[row] for row in rows]


def read_rows(path: Path, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    """A column that was added since the table was written is empty text."""
    with _naming_damage(path), pq.ParquetFile(path, page_checksum_verification=True) as table:
        absent = [column for column in columns if column not in table.schema_arrow.names]
        for group in range(table.num_row_groups):
            rows = table.read_row_group(group, [name for name in columns if name not in absent], use_threads=False)
            for column in absent:
                rows = rows.append_column(column, pa.repeat("", table.metadata.row_group(group).num_rows))
            for batch in rows.to_batches(_ROWS_AT_ONCE):
                yield from batch.to_pylist()


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged: {error} Copy it again, or make it again with --overwrite.") from None

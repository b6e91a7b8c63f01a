"""Reading a user's vectors from a `.npy` or Parquet file. Neither is held in memory, and nothing is unpickled."""

import fnmatch
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ttn_fast.errors import InputError
from ttn_fast.sources import parquet
from ttn_fast.storage.arrays import ArrayWriter
from ttn_fast.utils.log import logger

ROW = "row"  # the column of row numbers in the corpus's table
_ROWS_AT_ONCE = 1024
_UNNAMED_INDEX = "__index_level_0__"  # as pandas writes it
_NUMBERED = re.compile(r"\s*(\D*)(\d+)\s*")


@dataclass(frozen=True)
class Vectors:
    name: str  # for messages
    rows: np.ndarray
    labels: dict[str, Callable[[], Iterable[object]]] = field(default_factory=dict)  # columns of text or integers
    identifiers: tuple[str, ...] = ()  # those of them that may say whose each row is
    is_reordered: bool = False  # its pandas index shows that it was sorted or shuffled


def read_vectors(path: Path, column: str | None, key: str | None, scratch: Path) -> Vectors:
    """A Parquet file's vectors are unpacked into the file `scratch`."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give one .npy or Parquet file that holds all the vectors.")
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return of_array(_mapped(path), str(path), column)
    if parquet.recognises(path, start):
        return _from_parquet(path, column, key, scratch)
    raise InputError(
        f"{path} is neither a .npy array nor Parquet. Save the vectors with `numpy.save` or `DataFrame.to_parquet`."
    )


def of_array(rows: np.ndarray, name: str, column: str | None) -> Vectors:
    if column:
        raise InputError(f"--column is for Parquet, and {name} is an array. Leave it out.")
    if rows.dtype.kind not in "biuf":
        raise InputError(f"{name} holds values of the type {rows.dtype}. Give real numbers, such as float32.")
    if rows.ndim != 2:
        raise InputError(
            f"{name} has the shape {list(rows.shape)}. Give [rows, dimensions], with a vector in each row."
        )
    return Vectors(name, rows)


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError, OverflowError, SyntaxError, TokenError) as error:
        if "Python objects" in str(error):
            raise InputError(
                f"{path} holds pickled objects, which are never loaded. Save `numpy.stack(vectors)` in their place."
            ) from None
        raise InputError(f"{path} is damaged or cut off: {error}. Copy or save it again.") from None


def _from_parquet(path: Path, column: str | None, key: str | None, scratch: Path) -> Vectors:
    with parquet.opened(path) as table:
        parquet.check_expansion(path, table)
        schema, count = table.schema_arrow, table.metadata.num_rows
    types = {each.name: _plain(each.type) for each in schema}
    if len(types) < len(schema):
        raise InputError(f"{path} has two columns named {max(types, key=schema.names.count)!r}. Rename one of them.")
    if not count:
        raise InputError(f"{path} has no rows.")
    index = _pandas_index(schema)
    reserved = [name for name in types if name in (key, *index) or re.fullmatch(r"(.*[_ ])?id|row", name.lower())]
    columns = _vector_columns(path, types, column, reserved)
    with ArrayWriter(scratch, np.float32) as writer:
        for rows in _unpacked(path, columns):
            writer.add(rows)

    texts = [name for name, kind in types.items() if _is_text(kind)]
    integers = [name for name, kind in types.items() if pa.types.is_integer(kind) and name not in columns]
    labels: dict[str, Callable[[], Iterable[object]]] = {name: partial(_cells, path, name) for name in texts + integers}
    labels |= {name: partial(iter, span) for name, span in index.items() if span and len(span) == count}
    is_numbered = _UNNAMED_INDEX in labels and _UNNAMED_INDEX not in texts
    is_reordered = is_numbered and bool((np.diff(np.array(list(labels[_UNNAMED_INDEX]()), float)) < 0).any())
    named = [name for name in labels if name in (*reserved, *index) and name not in (ROW, _UNNAMED_INDEX, *texts)]
    return Vectors(str(path), _mapped(scratch), labels, (*texts, *named), is_reordered)


def _pandas_index(schema: pa.Schema) -> dict[str, range | None]:
    """Its levels. One that is a range is in no column, but only in the metadata."""
    levels: dict[str, range | None] = {}
    try:
        for level in json.loads(schema.metadata[b"pandas"])["index_columns"]:
            if isinstance(level, str):
                levels[level] = None
            else:
                levels[str(level["name"] or _UNNAMED_INDEX)] = range(level["start"], level["stop"], level["step"])
    except (TypeError, KeyError, ValueError):  # pandas did not write it
        return {}
    return levels


def _vector_columns(path: Path, types: dict[str, pa.DataType], asked: str | None, reserved: list[str]) -> list[str]:
    """One column of lists, or else a column for each dimension."""
    lists = [name for name, kind in types.items() if _is_list(kind) and _is_number(kind.value_type)]
    numbers = [name for name, kind in types.items() if _is_number(kind) and name not in reserved]
    if asked:
        lists, numbers = ([asked] if asked in names else fnmatch.filter(names, asked) for names in (lists, numbers))
    if len(lists) > 1:
        raise InputError(f"{path} has several columns of vectors: {_listed(lists)}. Choose one with --column.")
    if lists:
        return lists
    if not numbers:
        raise InputError(
            f"{path} has no column of numbers, or of lists of numbers{f', named {asked!r}' if asked else ''}. "
            f"It has {_listed([f'{name} ({kind})' for name, kind in types.items()])}."
        )
    series = _series(numbers)
    if len(series) == 1 and (len(series[0]) == len(numbers) if asked else 2 * len(series[0]) > len(numbers)):
        chosen = series[0]
        _refuse_text_among(path, chosen, [name for name, kind in types.items() if _is_text(kind)], asked)
    elif asked or (not series and len({pa.types.is_floating(types[name]) for name in numbers}) == 1):
        chosen = numbers
    else:
        raise InputError(
            f"{path} has columns of numbers that seem not to be one vector: {_listed(numbers)}. "
            "Choose them with a pattern, such as --column 'topic_*', or take them all with --column '*'."
        )
    others = [name for name in numbers if name not in chosen]
    logger.info(f"Vectors: the columns {_listed(chosen)}{f', and not {_listed(others)}' if others else ''}.")
    return chosen


def _refuse_text_among(path: Path, series: list[str], texts: list[str], asked: str | None) -> None:
    """One stray cell turns a column into text, and its dimension would go missing."""
    for name in fnmatch.filter(texts, asked or "*"):
        if any(name in names for names in _series([series[0], name])):
            raise InputError(f"{path}: the column {name!r} holds text, and those named like it hold numbers. Mend it.")


def _series(names: list[str]) -> list[list[str]]:
    """Names such as topic_0, topic_1, …, in the order of their numbers: sorted as text, 10 would come before 2."""
    by_stem = defaultdict(list)
    for found in filter(None, map(_NUMBERED.fullmatch, names)):
        by_stem[found[1]].append((int(found[2]), found[0]))
    return [[name for _, name in sorted(members)] for members in by_stem.values() if len(members) > 1]


def _unpacked(path: Path, columns: list[str]) -> Iterator[np.ndarray]:
    """A number that is null becomes NaN."""
    start, width = 0, None
    for batch in _batches(path, columns):
        if _is_list(_plain((cells := batch.column(0)).type)):
            cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            width = width or lengths[0]
            for place in np.flatnonzero((lengths != width) | (lengths == 0))[:1]:
                problem = f"has {lengths[place]:,} numbers, and row 0 has {width:,}" if lengths[place] else "is empty"
                raise InputError(
                    f"{path}: the {columns[0]} of row {start + place:,} {problem}. "
                    "Give vectors of one length, with zeros for an article to leave out."
                )
            yield _floats(cells.flatten()).reshape(len(cells), -1)
        else:
            yield np.stack([_floats(batch.column(name)) for name in columns], axis=1)
        start += len(batch)


def _floats(numbers: pa.Array) -> np.ndarray:
    return numbers.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)


def _cells(path: Path, column: str) -> Iterator[object]:
    return (cell for batch in _batches(path, [column]) for cell in batch.column(0).to_pylist())


def _batches(path: Path, columns: list[str]) -> Iterator[pa.RecordBatch]:
    with parquet.opened(path) as table:
        yield from filter(len, table.iter_batches(_ROWS_AT_ONCE, columns=columns))


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type of a categorical's values, or of what a tensor is stored as."""
    return kind.value_type if pa.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 8 else [*names[:6], "…", names[-1]])

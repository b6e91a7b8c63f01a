"""One reader per format, and recognising which one a SOURCE needs."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ttn_fast.corpus.sources import delimited, jsonl, pairs, parquet
from ttn_fast.corpus.sources.base import ReadOptions, Source
from ttn_fast.corpus.sources.grouping import grouped
from ttn_fast.errors import InputError
from ttn_fast.files import MARKER, walk

_TABLE_READERS = {"jsonl": jsonl.rows, "csv": delimited.rows, "tsv": delimited.rows, "parquet": parquet.rows}
FORMATS = [*_TABLE_READERS, "pairs"]


@contextmanager
def open_source(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Source]:
    format = (options.format or _recognise(path)).lower()
    if format not in FORMATS:
        raise InputError(f"--format {format} is unknown. Choose from {', '.join(FORMATS)}.")
    if not (path.is_dir() if format == "pairs" else path.is_file()):
        raise InputError(
            f"{path} is not a {'folder' if format == 'pairs' else 'file'}, which the {format} format needs."
        )
    if format == "pairs":
        yield partial(pairs.articles, path, options)
    else:
        with grouped(_TABLE_READERS[format](path, options), path, scratch) as source:
            yield source


def _recognise(path: Path) -> str:
    if (path / MARKER).exists() and not any(walk(path)):
        raise InputError(
            f"{path} is ttn-fast's own output, not a source. A corpus goes to `ttn topics` or `ttn embed`."
        )
    if not path.is_file():
        return "pairs"
    with path.open("rb") as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    suffix = path.suffix.lower()
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return "parquet"
    if start.startswith(b"{") or suffix in (".jsonl", ".ndjson", ".json"):
        return "jsonl"
    if suffix in (".csv", ".tsv", ".tab", ".txt", ""):
        return "csv"
    raise InputError(
        f"{path} is in no format that ingest reads: a JSONL, CSV, TSV or Parquet table, or a folder of pairs. "
        "Export or unpack it to one of those, or name its format with --format."
    )

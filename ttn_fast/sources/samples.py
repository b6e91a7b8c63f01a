"""Files that share a key, in a folder or a tar → an article: pictures with a `.txt`, or else a `.json`."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ttn_fast.sources.base import Article, Dropped, Item, Picture, ReadOptions, Stored
from ttn_fast.sources.columns import CREDITS, Columns, Row, malformed
from ttn_fast.sources.pictures import SUFFIXES

_TABLES = {".csv", ".tsv", ".jsonl", ".parquet"}


class File(NamedTuple):
    name: str
    content: Path | bytes | Stored
    span: tuple[int, int] = (0, 0)  # its offset and size in a tar


def sample(
    key: str, files: Iterable[File], source: str, text_of: Callable[[File], str], options: ReadOptions
) -> Iterator[Item]:
    texts, images, json_text, details = [], [], "", {}
    for file in files:
        suffix = Path(file.name).suffix.lower()
        if suffix in SUFFIXES:
            images.append(file)
        elif suffix == ".txt":
            texts.append(text_of(file).strip())
        elif suffix == ".json":
            if isinstance(row := _sidecar(text_of(file), Path(file.name), options), Row):
                json_text, details = row.text, row.details
            else:
                yield Dropped("file", file.name, source, "malformed_json", row.detail)
        else:
            detail = (
                "a table is read when its own path is the source" if suffix in _TABLES else "not an image or a text"
            )
            yield Dropped("file", file.name, source, "other_file", detail)

    credit = {role: details.get(role, "") for role in CREDITS}
    if images or texts or json_text:
        pictures = [Picture(name, content, credit) for name, content, _ in images]
        yield Article(
            details.get("title") or key, source, "\n".join(texts) or json_text, pictures, details.get("url", "")
        )


def _sidecar(text: str, path: Path, options: ReadOptions) -> Row | Dropped:
    try:
        record = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        return malformed(path, "", str(error))
    if not isinstance(record, dict):
        return malformed(path, "", "not a JSON object")
    columns = Columns(list(record), replace(options, image_column=None))
    columns.found.pop("image", None)  # the picture is the file beside it
    return columns.row(record, "its id", path)

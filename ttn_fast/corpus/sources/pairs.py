"""A folder of pairs, as img2dataset writes them: `<key>.jpg` beside `<key>.txt` or `<key>.json`, at any depth."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ttn_fast.corpus.pictures import SUFFIXES
from ttn_fast.corpus.sources.base import (
    MAX_RECORD,
    Article,
    Dropped,
    Item,
    Picture,
    ReadOptions,
    Source,
    fingerprint_files,
    in_pieces,
)
from ttn_fast.corpus.sources.columns import CREDITS, Columns, Row
from ttn_fast.files import walk

_TABLES = {".csv", ".tsv", ".jsonl", ".parquet"}


def recognises(path: Path, start: bytes) -> bool:
    return True


def source(path: Path, options: ReadOptions, scratch: Path) -> Source:
    fingerprint = fingerprint_files(path, (file for files in walk(path) for file in files))
    return Source(fingerprint, in_pieces(_groups(path)), partial(_read_piece, path, options))


def _groups(root: Path) -> Iterator[tuple[str, list[Path]]]:
    for files in walk(root):
        by_key = defaultdict(list)
        for file in files:
            stem = Path(file.stem)  # of `a.jpg`, `a.txt` and `a.jpg.txt` alike
            by_key[stem.stem if stem.suffix.lower() in SUFFIXES and not _is_image(file) else file.stem].append(file)
        yield from by_key.items()


def _read_piece(root: Path, options: ReadOptions, groups: list[tuple[str, list[Path]]]) -> Iterator[Item]:
    for key, files in groups:
        yield from _article(root, key, files, options)


def _article(root: Path, key: str, files: list[Path], options: ReadOptions) -> Iterator[Item]:
    def name(file: Path) -> str:
        return file.relative_to(root).as_posix()

    source = root.resolve().name
    texts, json_text, details = [], "", {}
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".txt":
            texts.append(_read(file, options).strip())
        elif suffix == ".json" and isinstance(row := _sidecar(file, options), Row):
            json_text, details = row.text, row.details
        elif suffix == ".json":
            yield Dropped("file", name(file), source, "malformed_json", "not a JSON object with a text")
        elif not _is_image(file):
            detail = (
                "a table is read when its own path is the source" if suffix in _TABLES else "not an image or a text"
            )
            yield Dropped("file", name(file), source, "other_file", detail)

    credit = {role: details.get(role, "") for role in CREDITS}
    pictures = [Picture(name(file), file.absolute(), credit) for file in files if _is_image(file)]
    if pictures or texts or json_text:
        title = details.get("title") or name(files[0].with_name(key))
        yield Article(title, source, "\n".join(texts) or json_text, pictures, details.get("url", ""))


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def _sidecar(file: Path, options: ReadOptions) -> Row | Dropped | None:
    text = _read(file, options)
    try:
        record = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    columns = Columns(list(record), replace(options, image_column=None))
    columns.found.pop("image", None)  # the picture is the file beside it
    return columns.row(record, file.name, file)


def _read(file: Path, options: ReadOptions) -> str:
    if not file.is_file():  # a dead link, or a pipe that would never end
        return ""
    with options.open_text(file) as text:
        return text.read(MAX_RECORD)

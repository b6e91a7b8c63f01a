"""A folder of pairs, as img2dataset writes them: `<key>.jpg` beside `<key>.txt` or `<key>.json`, at any depth."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ttn_fast.sources.base import MAX_RECORD, Article, Dropped, Item, Picture, ReadOptions, Source, Stored, in_pieces
from ttn_fast.sources.captions import joined, without_markup
from ttn_fast.sources.columns import CREDITS, Columns, Row, malformed
from ttn_fast.sources.pictures import SUFFIXES
from ttn_fast.utils.files import fingerprint_folder, walk

_TABLES = {".csv", ".tsv", ".jsonl", ".parquet"}


class File(NamedTuple):
    name: str
    content: Path | bytes | Stored
    span: tuple[int, int] = (0, 0)  # its offset and size in a tar

    def read(self) -> bytes:
        """The bytes of a tar's member."""
        assert not isinstance(self.content, Path)
        return self.content.fetch() if isinstance(self.content, Stored) else self.content


def recognises(path: Path, start: bytes) -> bool:
    return True


def source(path: Path, options: ReadOptions, scratch: Path) -> Source:
    return Source(
        fingerprint_folder(path),
        in_pieces(_groups(path)),
        partial(_read_piece, path, options),
        advice="Each picture needs a .txt or .json of its name. If the captions are in a table, name that file.",
    )


def _groups(root: Path) -> Iterator[tuple[str, list[Path]]]:
    for files in walk(root):
        by_key = defaultdict(list)
        for file in files:
            by_key[_key(file)].append(file)
        yield from by_key.items()


def _key(file: Path) -> str:
    """The same for `a.jpg`, `a.txt` and `a.jpg.txt`, whether or not their accents are composed."""
    stem = Path(file.stem)
    has_two_suffixes = stem.suffix.lower() in SUFFIXES and file.suffix.lower() not in SUFFIXES
    return unicodedata.normalize("NFC", stem.stem if has_two_suffixes else file.stem)


def _read_piece(root: Path, options: ReadOptions, groups: list[tuple[str, list[Path]]]) -> Iterator[Item]:
    def name(file: Path) -> str:
        return file.relative_to(root).as_posix()

    def text_of(file: File) -> str:
        if not (root / file.name).is_file():  # a dead link, or a pipe that would never end
            return ""
        with options.open_text(root / file.name) as text:
            return text.read(MAX_RECORD)

    for key, paths in groups:
        files = [File(name(path), path.absolute()) for path in paths]
        yield from sample(name(paths[0].with_name(key)), files, root.resolve().name, text_of, options)


def sample(
    key: str, files: Iterable[File], source: str, text_of: Callable[[File], str], options: ReadOptions
) -> Iterator[Item]:
    """The article of the files that share a key, in a folder or a tar. Its text is the `.txt`, or else the `.json`.

    That text is its pictures' caption too, unless the `.json` has both a text and a caption.
    """
    texts, images, json_text, json_captions, details = [], [], "", [], {}
    for file in files:
        suffix = Path(file.name).suffix.lower()
        if suffix in SUFFIXES:
            images.append(file)
        elif suffix == ".txt":
            texts.append(without_markup(text_of(file)).strip())
        elif suffix == ".json":
            if isinstance(row := _sidecar(text_of(file), Path(file.name), options), Row):
                json_text, details = without_markup(row.text), row.details
                json_captions = row.captions[0] if row.captions else json_text.split("\n")
                if row.caption_problem:
                    yield Dropped("caption", file.name, source, "unusable_captions", row.caption_problem)
            else:
                yield Dropped("file", file.name, source, "malformed_json", row.detail)
        else:
            why = "a table is read when its own path is the source" if suffix in _TABLES else "not an image or a text"
            yield Dropped("file", file.name, source, "other_file", why)

    credit = {role: details.get(role, "") for role in CREDITS}
    if images or texts or json_text:
        caption = joined([*json_captions, *(line for text in texts for line in text.split("\n"))])
        pictures = [Picture(name, content, credit, caption=caption) for name, content, _ in images]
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
    columns.found["image"] = ["image"]  # the picture is the file beside it, whatever the record says
    return columns.row(record | {"image": b""}, "its id", path)

"""A folder of pairs, as img2dataset writes them: `<key>.jpg` beside `<key>.txt` or `<key>.json`, at any depth."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ttn_fast.sources.base import MAX_RECORD, Item, ReadOptions, Source, fingerprint_folder, in_pieces
from ttn_fast.sources.pictures import SUFFIXES
from ttn_fast.sources.samples import File, sample
from ttn_fast.utils.files import walk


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

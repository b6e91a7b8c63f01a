"""The pictures in each kind of unit, as entries for the encoder."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.index import video
from ttn_fast.index.entries import Entry
from ttn_fast.index.inputs import Unit
from ttn_fast.sources import webdataset
from ttn_fast.sources.base import Article, Dropped, ReadOptions, Stored
from ttn_fast.sources.pictures import SUFFIXES, Unusable, pack_picture
from ttn_fast.sources.samples import File, sample


def entries(unit: Unit, corpora: Mapping[str, Corpus], fps: float, scratch: Path) -> Iterator[Entry]:
    """What cannot be read is an entry too, whose `jpeg` raises."""
    if unit.kind == "corpus":
        yield from _images(unit, corpora[unit.path])
        return
    row, path = {"name": unit.name, "path": unit.path, "stamp": unit.stamp}, Path(unit.path)
    try:
        if unit.kind == "picture":
            yield Entry(row, partial(pack_picture, path))
        elif not unit.stamp or not path.is_file():
            raise Unusable(f"missing_{unit.kind}", f"no readable file {path}")
        elif unit.kind == "video":
            for time, frame in video.frames(path, fps):
                yield Entry(row | {"time": time}, partial(pack_picture, frame))
        else:
            yield from _members(path, row, scratch)
    except Unusable as why:
        yield _unusable(unit.name, why.reason, why.detail)


def _images(unit: Unit, corpus: Corpus) -> Iterator[Entry]:
    numbers = range(unit.start, unit.start + unit.size)
    for number, row in zip(numbers, corpus.image_table.take(numbers), strict=True):
        yield Entry(row | {"place": number, "stamp": unit.stamp}, partial(corpus.jpeg, number))


def _members(tar: Path, row: dict[str, str], scratch: Path) -> Iterator[Entry]:
    for record in _samples(tar, scratch):
        if isinstance(record, Dropped):
            name = row["name"] if record.reason == "malformed_archive" else f"{row['name']}/{record.name}"
            yield _unusable(name, record.reason, record.detail)
            continue
        about = row | _credit(*record)
        for file in record[1]:
            name, suffix, (place, length) = f"{row['name']}/{file.name}", Path(file.name).suffix.lower(), file.span
            if suffix in SUFFIXES:
                yield Entry(about | {"name": name, "place": place, "length": length}, partial(_packed, file))
            elif video.is_video(Path(file.name), partial(_content, file)):
                yield _unusable(name, "unreadable_video", "it is inside a tar, so unpack it first")


def _samples(tar: Path, scratch: Path) -> Iterator[tuple[str, list[File]] | Dropped]:
    try:
        yield from webdataset.samples(tar, scratch)
    except InputError as error:  # one tar among thousands does not stop the rest
        raise Unusable("malformed_archive", str(error)) from None


def _credit(key: str, files: list[File]) -> dict[str, str]:
    """What the sample's JSON file says of its title, address and licence. A picture needs none to be embedded."""
    read = [file for file in files if Path(file.name).suffix.lower() in {".json", *SUFFIXES}]
    with suppress(InputError):
        for item in sample(key, read, "", lambda file: _content(file).decode("utf-8-sig", "replace"), ReadOptions()):
            if isinstance(item, Article) and item.pictures:
                return {"title": "" if item.name == key else item.name, "url": item.url} | item.pictures[0].credit
    return {}


def _content(file: File) -> bytes:
    assert not isinstance(file.content, Path)
    return file.content.fetch() if isinstance(file.content, Stored) else file.content


def _packed(file: File) -> bytes:
    return pack_picture(_content(file))


def _unusable(name: str, reason: str, detail: str) -> Entry:
    def fail() -> NoReturn:
        raise Unusable(reason, detail)

    return Entry({"name": name}, fail)

"""Reads each kind of input into entries: pictures on their way to the encoder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.index import video
from ttn_fast.index.inputs import Input
from ttn_fast.sources import webdataset
from ttn_fast.sources.base import Article, Dropped, ReadOptions
from ttn_fast.sources.pairs import File, sample
from ttn_fast.sources.pictures import SUFFIXES, Unusable, pack_picture


class Entry(NamedTuple):
    row: dict[str, Any]  # its name and other metadata
    jpeg: Callable[[], bytes]  # as a corpus stores it, so that a file and its ingested copy embed alike


def file_entry(path: Path) -> Entry:
    return Entry({"name": str(path)}, partial(pack_picture, path))


def corpus_entries(corpus: Corpus) -> Iterator[Entry]:
    return (Entry(row, partial(corpus.jpeg, image)) for image, row in enumerate(corpus.images()))


def input_entries(item: Input, corpora: Mapping[str, Corpus], fps: float, scratch: Path) -> Iterator[Entry]:
    """What cannot be read is an entry too, whose `jpeg` raises."""
    if item.kind == "corpus":
        yield from _images(item, corpora[item.path])
        return
    row, path = {"name": item.name, "path": item.path, "stamp": item.stamp}, Path(item.path)
    try:
        if item.kind == "picture":
            yield Entry(row, partial(pack_picture, path))
        elif not item.stamp or not path.is_file():
            raise Unusable(f"missing_{item.kind}", f"no readable file {path}")
        elif item.kind == "video":
            for time, frame in video.frames(path, fps):
                yield Entry(row | {"time": time}, partial(pack_picture, frame))
        else:
            yield from _members(path, row, scratch)
    except Unusable as why:
        yield _unusable(item.name, why.reason, why.detail)
    except InputError as error:
        if item.kind != "tar":
            raise
        yield _unusable(item.name, "malformed_archive", str(error))  # one tar among thousands does not stop the rest


def _images(item: Input, corpus: Corpus) -> Iterator[Entry]:
    numbers = range(item.start, item.start + item.size)
    for number, row in zip(numbers, corpus.image_table.take(numbers), strict=True):
        yield Entry(row | {"place": number, "stamp": item.stamp}, partial(corpus.jpeg, number))


def _members(tar: Path, row: dict[str, str], scratch: Path) -> Iterator[Entry]:
    for record in webdataset.samples(tar, scratch):
        if isinstance(record, Dropped):
            name = row["name"] if record.reason == "malformed_archive" else f"{row['name']}/{record.name}"
            yield _unusable(name, record.reason, record.detail)
            continue
        about = row | _credit(*record)
        for file in record[1]:
            name, suffix, (place, length) = f"{row['name']}/{file.name}", Path(file.name).suffix.lower(), file.span
            if suffix in SUFFIXES:
                yield Entry(about | {"name": name, "place": place, "length": length}, partial(_packed, file))
            elif video.is_video(Path(file.name), file.read):
                yield _unusable(name, "unreadable_video", "it is inside a tar, so unpack it first")


def _credit(key: str, files: list[File]) -> dict[str, str]:
    """The caption, title, address and licence in the sample's sidecars. A picture needs none to be embedded."""
    read = [file for file in files if Path(file.name).suffix.lower() in {".json", ".txt", *SUFFIXES}]
    with suppress(InputError):
        for item in sample(key, read, "", lambda file: file.read().decode("utf-8-sig", "replace"), ReadOptions()):
            if isinstance(item, Article) and item.pictures:
                title, picture = "" if item.name == key else item.name, item.pictures[0]
                return {"title": title, "url": item.url, "caption": picture.caption} | picture.credit
    return {}


def _packed(file: File) -> bytes:
    return pack_picture(file.read())


def _unusable(name: str, reason: str, detail: str) -> Entry:
    def fail() -> NoReturn:
        raise Unusable(reason, detail)

    return Entry({"name": name}, fail)

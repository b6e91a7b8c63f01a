"""COCO captions: `annotations/captions_<split>.json`. An image's captions are its article."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ttn_fast.errors import InputError
from ttn_fast.sources.base import Article, Dropped, Item, Picture, ReadOptions, Source, in_pieces
from ttn_fast.sources.captions import joined, without_markup
from ttn_fast.sources.columns import malformed
from ttn_fast.sources.file_names import inside
from ttn_fast.sources.groups import open_groups
from ttn_fast.sources.jsonl import elements
from ttn_fast.storage.artefact import digest
from ttn_fast.utils.files import fingerprint_files, fingerprint_folder, stamp

_Captioned = tuple[str, dict[str, str], list[str]]  # a file name, its credit and its captions
_FIELDS = {"images": ("id", "file_name"), "annotations": ("image_id", "caption")}  # which image, and what about it
_FIRST_RECORD = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{[^{}]*"(file_name|image_id)"')


def recognises(path: Path, start: bytes) -> bool:
    if path.is_dir():
        return bool(_caption_files(path))
    is_lines = re.search(rb"\}\s*\n\s*\{", start)
    return path.suffix.lower() == ".json" and bool(_FIRST_RECORD.search(start)) and not is_lines


def source(path: Path, options: ReadOptions, scratch: Path) -> Source:
    if path.is_dir():
        if len(files := _caption_files(path)) != 1:
            found = ", ".join(map(str, files)) or "it has no annotations/captions_*.json"
            raise InputError(f"Name the caption files of {path} that you want to read: {found}.")
        (path,) = files
    folder = path.parent if options.text_only else _image_folder(path, options)
    return Source(
        digest([fingerprint_files(path.parent, [path]), options.text_only or fingerprint_folder(folder)]),
        in_pieces(_records(path, options, scratch)),
        partial(_read_piece, path.name, folder),
    )


def _caption_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("annotations/captions_*.json"))


def _image_folder(path: Path, options: ReadOptions) -> Path:
    """The first of the usual places that holds one of the first images."""
    split, here = path.stem.rpartition("_")[2], path.absolute().parent
    usual = [root / name for root in (here.parent, here) for name in (split, f"images/{split}", "images")]
    folders = [options.images] if options.images else [*usual, here, here.parent]
    images = (record for key, record in elements(path, options) if key == "images" and isinstance(record, dict))
    names = [str(image.get("file_name")) for image in itertools.islice(images, 1000)]
    if not names:
        raise InputError(f"{path} has no list of `images`, so it is not a COCO caption file.")
    for folder in folders:
        if folder.is_dir() and any(isinstance(file := inside(folder, name), Path) and stamp(file) for name in names):
            return folder
    raise InputError(
        f"The images of {path}, such as {names[0]}, are not in {folders[0]}. Name their folder with --images, "
        "or use `ttn ingest --text-only`."
    )


def _records(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Dropped | _Captioned]:
    """Each image with its captions, in the order of `images`."""
    licences, counts = {}, Counter[str]()
    with open_groups(scratch) as images, open_groups(scratch) as captions:
        for key, record in elements(path, options):
            counts[key] += 1
            record = record if isinstance(record, dict) else {}
            if key == "licenses":
                licences[str(record.get("id"))] = str(record.get("name") or "").strip()
            elif key == "annotations" and "caption" not in record and "category_id" in record:
                raise InputError(f"{path} holds objects, not captions. Give captions_*.json from the same folder.")
            elif key in _FIELDS:
                image, text = _FIELDS[key]
                if image in record and isinstance(record.get(text), str):
                    (images if key == "images" else captions).add(str(record[image]), record)
                else:
                    yield malformed(path, f"{key}, number {counts[key]}", f"it needs {image} and {text}")
        for id, (first, *others) in images:
            yield from (malformed(path, other["file_name"], f"an earlier image has the id {id}") for other in others)
            credit = {
                "image_url": str(first.get("flickr_url") or ""),
                "license": licences.get(str(first.get("license")), ""),
            }
            yield first["file_name"], credit, [record["caption"].strip() for record in captions.pop(id)]
        for id, _ in captions:
            yield Dropped("article", f"image {id}", path.name, "no_image", "it has captions, but is not among `images`")


def _read_piece(source: str, folder: Path, records: list[Dropped | _Captioned]) -> Iterator[Item]:
    for record in records:
        if isinstance(record, Dropped):
            yield record
        else:
            name, credit, captions = record
            captions = list(map(without_markup, captions))
            picture = Picture(name, inside(folder, name), credit, caption=joined(captions))
            yield Article(name, source, "\n".join(captions), [picture])

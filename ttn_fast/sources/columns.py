"""Which column of a table means what, and a record as a `Row`."""

import ast
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.sources.base import MAX_DEPTH, Dropped, ReadOptions
from ttn_fast.sources.captions import MAX_CAPTION, without_markup
from ttn_fast.sources.pictures import SUFFIXES

HEADER_WITHIN = 100  # lines or rows
CREDITS = ("image_url", "license", "artist")

DOWNLOAD_FIRST = "Download the images first, for example with img2dataset, and ingest its folder."

_NAMES = {
    "text": ["text", "caption", "captions"],
    "caption": ["caption", "captions"],
    "image": ["image", "images"],
    "id": ["id"],
    "title": ["title"],
    "url": ["url"],
    "image_url": ["image_url"],
    "license": ["license", "licence"],
    "artist": ["artist"],
}
_BLANKS = {"", "-", "n/a", "#n/a", "#ref!", "#value!", "\\n"}  # how people and programs write an empty cell
_NO_NAME = {"id": {"na", "nan", "none", "null"}, "title": {"untitled"}}  # an article may be about NaN
_WRITTEN_LIST = re.compile(r"\s*+\[[\s\[]*+(?:(?:['\"\]]|(?:None|null|nan)\s*+[,\]'\"]).*)?(?<=\])\s*+", re.DOTALL)
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|None|null|nan|\])\s*+,?""")

_Image = tuple[str, bytes | None]  # a path, or a name with the bytes


@dataclass(frozen=True)
class Row:
    place: str  # "line 7"
    text: str
    written_text: str  # with the markup of a caption that stands in for it. This identifies the text
    images: list[_Image]
    details: dict[str, str]  # id, title, url and the credits
    captions: list[list[str]]  # for each of `images`; or empty
    caption_problem: str  # why its captions were left out


def _normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class Columns:
    """The meaning of a header. Letter case and spaces don't matter."""

    def __init__(self, header: Sequence[str], options: ReadOptions) -> None:
        self.header, self._options = header, options
        asked = {"text": options.text_column, "image": options.image_column}
        self.found: dict[str, list[str]] = {}  # each role's columns; the first with a value counts
        self.repeated: list[str] = []
        by_normal = defaultdict(list)
        for column in header:
            by_normal[_normal(column)].append(column)
        for role, usual in _NAMES.items():
            for wanted in [name] if (name := asked.get(role)) else usual:
                exact = [column for column in header if column == name]
                if matches := exact or by_normal[_normal(wanted)]:
                    self.found.setdefault(role, []).append(matches[0])
                    self.repeated += matches[1:]

    @property
    def missing(self) -> list[str]:
        return [role for role in (["text"] if self._options.text_only else ["text", "image"]) if role not in self.found]

    def require(self, path: Path) -> None:
        listed = ", ".join(repr(column[:40]) for column in self.header[:30]) or "none"
        if self.repeated:
            raise InputError(f"{path} has two columns named {self.repeated[0]!r}. Rename one of them.")
        if self.missing and any("\0" in column for column in self.header):
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or try --encoding utf-16-le.")
        if self.missing and (picture := next(filter(names_a_picture, self.header), None)):
            raise InputError(
                f"{path} names no columns: it starts with the picture {picture!r}. Add a header such as "
                "image,caption. In JSON, give each record those keys."
            )
        if "image" in self.missing and "image_url" in self.found and not self._options.image_column:
            raise InputError(f"{path} has its images' URLs, but no column of images. {DOWNLOAD_FIRST}")
        for role in self.missing:
            names = [asked] if (asked := getattr(self._options, f"{role}_column")) else _NAMES[role]
            raise InputError(
                f"{path} has no {role} column named {' or '.join(map(repr, names))}. Its columns: {listed}. "
                f"Name the right one{'s' * (len(self.missing) > 1)} with "
                + " and ".join(f"--{missing}-column" for missing in self.missing)
                + (", or use `ttn ingest --text-only` for a corpus without pictures." if role == "image" else ".")
                + (f" Are they URLs? {DOWNLOAD_FIRST}" if role == "image" and "url" in self.found else "")
            )

    def is_header(self, cells: Sequence[str]) -> bool:
        """Tables that were joined or pasted together repeat it."""
        pairs = zip_longest(cells, self.header, fillvalue="")
        return all(cell.strip().lower() == column.strip().lower() for cell, column in pairs)

    def row(self, record: Mapping[str, Any], place: str, path: Path) -> Row | Dropped:
        values = {
            role: next((value for value in map(record.get, columns) if not _empty(value)), None)
            for role, columns in self.found.items()
        }
        caption_cell = values.pop("caption", None)
        try:
            _check_depth(list(values.values()))
            text_cell, entries = values.pop("text", None), _entries(values.pop("image", None))
            written, images = _text(text_cell), [image for entry in entries for image in entry]
            text = _caption_as_text(text_cell) if text_cell == caption_cell else written
        except TypeError as error:
            return malformed(path, place, str(error))
        details = {role: str(value).strip() for role, value in values.items() if not _empty(value)}
        details = {role: value for role, value in details.items() if value.lower() not in _NO_NAME.get(role, ())}
        if re.fullmatch(r"\d[.,]\d{1,5}E\+\d\d", details.get("id", "")):
            raise InputError(
                f"{path}, {place}: a spreadsheet has rounded the id to {details['id']}, which would join different "
                "articles. Format that column as text, or remove it."
            )
        try:
            captions, problem = _captions(caption_cell, entries), ""
        except TypeError as error:  # the row is of use without them
            captions, problem = [], str(error)
        return Row(place, text, written, images, details, captions, problem)


def malformed(path: Path, place: str, detail: str) -> Dropped:
    return Dropped("row", place, path.name, "malformed_row", detail)


def names_a_picture(cell: str) -> bool:
    return cell[cell.rfind(".") :].strip().lower() in SUFFIXES


def _check_depth(values: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        nested = (each for each in values if isinstance(each, list | dict))
        values = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
        if not values:
            return
    raise TypeError(f"it is nested over {MAX_DEPTH} deep")


def _empty(value: Any) -> bool:
    if isinstance(value, str):
        return len(cell := value.strip()) < 9 and cell.lower() in _BLANKS  # an article is slow to lower
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    if isinstance(value, dict | bytes):
        raise TypeError(f"its text is {type(value).__name__}, not a string or a list of strings")
    return "" if _empty(value) else str(value).replace("\r\n", "\n").replace("\r", "\n").strip()


def _caption_as_text(cell: Any) -> str:
    with suppress(TypeError):
        _check_depth([listed := _as_list(cell, "captions")])
        return without_markup(_text(listed)).strip()
    return without_markup(_text(cell)).strip()


def _captions(cell: Any, entries: list[list[_Image]]) -> list[list[str]]:
    """Each image's captions. A list runs beside the list of images, and one string is about them all."""
    if cell is None or not any(entries):
        return []
    try:
        cell = _as_list(cell, "captions")
    except TypeError:
        if len(entries) > 1:  # for one image, it is a caption that happens to be in brackets
            raise
    _check_depth([cell])
    if len(entries) == 1 or not isinstance(cell, list):
        return [_strings(cell)] * sum(map(len, entries))
    if len(cell) != len(entries) and _strings(cell):
        raise TypeError(f"its list of captions has {len(cell)} entries, and its list of images {len(entries)}")
    return [_strings(own) for own, entry in zip_longest(cell, entries) for _ in entry or []]


def _strings(captions: Any) -> list[str]:
    if isinstance(captions, list):
        return [caption for item in captions for caption in _strings(item)]
    if isinstance(captions, dict | bytes):
        raise TypeError(f"its caption is {type(captions).__name__}, not a string or a list of strings")
    return [] if _empty(captions) else [without_markup(str(captions))[: 2 * MAX_CAPTION]]  # each image gets a copy


def _entries(cell: Any) -> list[list[_Image]]:
    """The images of each entry of a list. An empty entry keeps its place, as it has one among the captions."""
    cell = _as_list(cell, "images")
    return [_images(entry) for entry in (cell if isinstance(cell, list) else [cell])]


def _images(value: Any) -> list[_Image]:
    if isinstance(value := _as_list(value, "images"), list):
        return [image for item in value for image in _images(item)]
    if isinstance(value, dict) and {"bytes", "path"} & set(value):  # as Hugging Face datasets stores an image
        content = value.get("bytes")
        return [(str(value.get("path") or ""), content)] if isinstance(content, bytes) else _images(value.get("path"))
    if isinstance(value, bytes):
        return [("", value)]
    if isinstance(value, str) or _empty(value):
        name = value.strip() if isinstance(value, str) else ""
        return [(re.sub(r'^"(.+)"$', r"\1", name), None)] if name else []  # Windows copies a path in quotes
    raise TypeError(f"its image is {type(value).__name__}, not a path, bytes or a list of them")


def _as_list(cell: Any, of: str) -> Any:
    """The list that a CSV cell spells, as JSON, pandas or NumPy (without commas) writes it. Any other cell stays."""
    if not (isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell)):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        items = _LIST_ITEM.sub(_with_comma, cell.strip().replace("\\/", "/"))
        return ast.literal_eval(items.removesuffix(","))
    raise TypeError(f"its list of {of} cannot be read: {cell[:80]}")


def _with_comma(item: re.Match[str]) -> str:
    """Python would join two strings that have no comma between them."""
    return f"{'None' if item[1] in ('nan', 'null') else item[1]},"

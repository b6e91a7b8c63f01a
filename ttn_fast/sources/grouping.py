"""A table's rows → articles, in the order of their first rows.

An `id` identifies an article. Without one, rows of one `title` are an article as far as a shared `url`, text or image
connects them. Without either, the rows that name one image are its captions, and articles with the same whole text are
then one. An article's rows may lie anywhere, so they wait on disk, in SQLite.
"""

import hashlib
import json
import math
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.sources import base
from ttn_fast.sources.base import Article, Dropped, Item, Missing, Picture, ReadOptions, Source, content_key, in_pieces
from ttn_fast.sources.captions import joined
from ttn_fast.sources.columns import CREDITS, Row
from ttn_fast.sources.file_names import is_on_a_drive, listed
from ttn_fast.sources.groups import SCHEMA, Groups
from ttn_fast.utils.files import scratch_database, stamp, storable
from ttn_fast.utils.log import logger

Locate = Callable[[str], Path | Missing]

_SCHEMA = f"""{SCHEMA}
    CREATE TABLE dropped (record TEXT);
    CREATE TABLE contents (key TEXT PRIMARY KEY, content);  -- each text and embedded picture, once
    CREATE TABLE titles (title TEXT PRIMARY KEY) WITHOUT ROWID;
"""
_STORE = "INSERT OR IGNORE INTO contents VALUES (?, ?)"


def grouped(rows: Iterable[Row | Dropped], table: Path, options: ReadOptions, scratch: Path) -> Source:
    if options.images and not options.images.is_dir():
        raise InputError(f"--images {options.images} is not a folder. Name the one that holds the table's pictures.")
    digest, locate = hashlib.sha256(), partial(locate_image, table, options.images)
    captions = ""
    with scratch_database(scratch / "rows", _SCHEMA) as database:
        row_count = 0
        for row in rows:
            if isinstance(row, Dropped):
                _log(database, row)
                digest.update(row.reason.encode())
            else:
                row_count += 1
                digest.update(json.dumps([row.details, *_add(database, row, row_count, table, locate)]).encode())
                if any(row.captions):
                    captions = content_key(json.dumps([captions, row_count, row.captions]).encode())
                if row.caption_problem:
                    _log(database, Dropped("caption", row.place, table.name, "unusable_captions", row.caption_problem))
        _link_same_texts(Groups(database))
        articles, differs = _count_articles(database)
        database.commit()
    if row_count:
        logger.info(
            f"{table.name}: {row_count:,} row{'s' * (row_count > 1)} became {articles:,} article{'s' * (articles > 1)}."
        )
    return Source(
        digest.hexdigest(),
        in_pieces(_articles(scratch / "rows", table, locate), _size),
        piece_count=math.ceil(articles / base.PIECE_RECORDS),
        advice="Image paths are absolute, or relative to the table. --images names another folder to look in.",
        grouping="a title's rows may be apart, and a picture keeps its url" if differs else "",
        captions=captions,
    )


def _log(database: sqlite3.Connection, dropped: Dropped) -> None:
    database.execute("INSERT INTO dropped VALUES (?)", [json.dumps(vars(dropped))])


def _add(database: sqlite3.Connection, row: Row, number: int, table: Path, locate: Locate) -> list[Any]:
    """Add each of the row's images to the group of its id, its titled row, or else itself. Returns its fingerprint."""
    groups, text = Groups(database), storable(row.written_text)
    text_key = content_key(text.encode()) if text else ""
    database.execute(_STORE, [text_key, storable(row.text)])
    id, title, url = (storable(row.details.get(role, "")) for role in ("id", "title", "url"))
    identity = f"named {id}" if id else title and f"titled {number}"
    marks: list[Any] = [text_key]
    shared = [url and f"url {url}", text_key]
    for place, (name, content) in enumerate(row.images or [("", None)], 1):
        if content is not None:
            name, image_key = name or f"{table.name}, {row.place}, image {place}", f"bytes {content_key(content)}"
            database.execute(_STORE, [image_key, content])
            marks += [name, image_key]
        else:
            path = locate(name)
            image_key = name and storable(f"path {path if isinstance(path, Path) else name}")
            marks += [name, name and isinstance(path, Path) and stamp(path)]
        captions = row.captions[place - 1] if row.captions else []
        groups.add(identity or image_key or row.place, [text_key, image_key, name, captions, row.place, row.details])
        shared.append(image_key)
    if title and not id:
        groups.link(identity, *(f"{len(title)} {title} {value}" for value in shared if value))
    return marks


def _link_same_texts(groups: Groups) -> None:
    """Join the images that have neither an id nor a title, and whose captions are all the same."""
    for key, images in groups:
        if not key.startswith(("named ", "titled ")) and (texts := dict.fromkeys(text for text, *_ in images if text)):
            groups.link(key, content_key(" ".join(texts).encode()))


def _count_articles(database: sqlite3.Connection) -> tuple[int, bool]:
    """Also whether format 1 read the table differently: it made one article of a title, and gave it one url."""
    count, differs = 0, False
    for images in Groups(database).joined():
        count, urls = count + 1, set()
        for *_, details in images:
            urls.add(details.get("url"))
        differs |= len(urls - {None, ""}) > 1
        if (title := details.get("title")) and not details.get("id"):
            differs |= not database.execute("INSERT OR IGNORE INTO titles VALUES (?)", [storable(title)]).rowcount
    return count, differs


def _size(item: Item) -> int:
    if isinstance(item, Dropped):
        return 0
    return len(item.text) + sum(len(picture.content) for picture in item.pictures if isinstance(picture.content, bytes))


def _articles(rows: Path, table: Path, locate: Locate) -> Iterator[Item]:
    def stored(key: str) -> Any:
        return database.execute("SELECT content FROM contents WHERE key = ?", [key]).fetchone()[0]

    with scratch_database(rows, "") as database:
        for (record,) in database.execute("SELECT record FROM dropped"):
            yield Dropped(**json.loads(record))
        for images in Groups(database).joined():
            texts: dict[str, str] = {}
            pictures: dict[str, Picture] = {}
            captions: dict[str, list[str]] = defaultdict(list)
            about: dict[str, str] = {}
            for text_key, image_key, name, own_captions, place, details in images:
                captions[image_key] += own_captions
                about = {"place": place} | {role: value for role, value in details.items() if value} | about
                if text_key and text_key not in texts:
                    texts[text_key] = stored(text_key)
                if image_key and image_key not in pictures:
                    content = stored(image_key) if image_key.startswith("bytes ") else locate(name)
                    credit = {role: details.get(role, "") for role in CREDITS}
                    own_url = {"url": details["url"]} if details.get("url") else {}
                    pictures[image_key] = Picture(name, content, credit | own_url)
            name = about.get("title") or about.get("id") or next((p.name for p in pictures.values()), about["place"])
            captioned = [replace(picture, caption=joined(captions[key])) for key, picture in pictures.items()]
            yield Article(name, table.name, "\n".join(texts.values()), captioned, about.get("url", ""))


def locate_image(table: Path, images: Path | None, name: str) -> Path | Missing:
    """Where a cell's image is: in `images`, or else beside the table. If in neither, where it was looked for first."""
    if re.match(r"(?i)(https?|ftp|s3|gs)://", name):
        return Missing("image_is_a_url", "ingest downloads nothing from a table")
    path = listed(images or table.parent, name)
    if images and not stamp(path) and stamp(beside := listed(table.parent, name)):
        path = beside
    if is_on_a_drive(name) and not stamp(path):
        return Missing("missing_image", "it is on a Windows drive. Give --images a copy of a folder that it lies in")
    return path.absolute()

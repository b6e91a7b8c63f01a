"""A table's rows → articles, in the order of their first rows.

An `id` identifies an article. Without one, rows of one `title` are an article as far as a shared `url`, text or image
connects them. Without either, the rows that name one image are its captions, and articles with the same whole text are
then one. An article's rows may lie anywhere, so they wait on disk, in SQLite.
"""

import hashlib
import itertools
import json
import math
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.sources.base import (
    PIECE_RECORDS,
    Article,
    Dropped,
    Item,
    Missing,
    Picture,
    ReadOptions,
    Source,
    content_key,
    in_pieces,
)
from ttn_fast.sources.columns import CREDITS, Row
from ttn_fast.sources.file_names import is_on_a_drive, listed
from ttn_fast.utils.files import scratch_database, stamp, storable
from ttn_fast.utils.log import logger

Locate = Callable[[str], Path | Missing]

_SCHEMA = """
    CREATE TABLE dropped (record TEXT);
    CREATE TABLE blobs (key TEXT PRIMARY KEY, content BLOB);
    CREATE TABLE texts (key TEXT PRIMARY KEY, text TEXT);
    -- A part is one image of one row. Its owner is its id, its titled row, or else the image that it is a caption of.
    CREATE TABLE parts (number INTEGER PRIMARY KEY, owner TEXT, text_key TEXT, image_key TEXT, url TEXT, record TEXT);
    CREATE INDEX parts_of_owner ON parts (owner, number);
    -- An owner's article is itself, or an earlier owner that it has joined.
    CREATE TABLE owners (first INTEGER PRIMARY KEY, owner TEXT UNIQUE, article INTEGER);
    CREATE TABLE whole_texts (key TEXT PRIMARY KEY, article INTEGER);
    CREATE TABLE titles (title TEXT PRIMARY KEY) WITHOUT ROWID;
    -- The first owner to have a title together with a certain url, text or image.
    CREATE TABLE links (key TEXT PRIMARY KEY, first INTEGER) WITHOUT ROWID;
"""
_PARTS_BY_ARTICLE = """
    SELECT article, text_key, image_key, record
    FROM owners CROSS JOIN parts USING (owner) ORDER BY article, first, number
"""
_JOIN = "UPDATE owners SET article = ? WHERE first = ?"
_DETAILS_MATTER = """
    SELECT (SELECT count(*) FROM owners WHERE owner LIKE 'titled %' AND article = first) > (SELECT count(*) FROM titles)
    OR EXISTS (SELECT 1 FROM owners CROSS JOIN parts USING (owner) GROUP BY article HAVING count(DISTINCT url) > 1)
"""


def grouped(rows: Iterable[Row | Dropped], table: Path, options: ReadOptions, scratch: Path) -> Source:
    if options.images and not options.images.is_dir():
        raise InputError(f"--images {options.images} is not a folder. Name the one that holds the table's pictures.")
    digest, locate = hashlib.sha256(), partial(locate_image, table, options.images)
    with scratch_database(scratch / "rows", _SCHEMA) as database:
        row_count = 0
        for row in rows:
            if isinstance(row, Dropped):
                database.execute("INSERT INTO dropped VALUES (?)", [json.dumps(vars(row))])
                digest.update(row.reason.encode())
            else:
                row_count += 1
                digest.update(json.dumps([row.details, *_add(database, row, row_count, table, locate)]).encode())
        _number_articles(database)
        database.commit()
        (articles,) = database.execute("SELECT count(DISTINCT article) FROM owners").fetchone()
        (details_matter,) = database.execute(_DETAILS_MATTER).fetchone()
    if row_count:
        logger.info(
            f"{table.name}: {row_count:,} row{'s' * (row_count > 1)} became {articles:,} article{'s' * (articles > 1)}."
        )
    return Source(
        digest.hexdigest(),
        _pieces(scratch / "rows", table, locate),
        piece_count=math.ceil(articles / PIECE_RECORDS),
        advice="Image paths are absolute, or relative to the table. --images names another folder to look in.",
        grouping="a title's rows may be apart, and a picture keeps its url" if details_matter else "",
    )


def _add(database: sqlite3.Connection, row: Row, number: int, table: Path, locate: Locate) -> list[Any]:
    """Returns what tells this row's content from any other."""
    text = storable(row.text)
    text_key = content_key(text.encode()) if text else ""
    database.execute("INSERT OR IGNORE INTO texts VALUES (?, ?)", [text_key, text])
    id, title, url = (storable(row.details.get(role, "")) for role in ("id", "title", "url"))
    identity = f"named {id}" if id else title and f"titled {number}"
    marks: list[Any] = [text_key]
    parts, shared = [], [url and f"url {url}", text_key]
    for place, (name, content) in enumerate(row.images or [("", None)], 1):
        if content is not None:
            name, image_key = name or f"{table.name}, {row.place}, image {place}", f"bytes {content_key(content)}"
            database.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", [image_key, content])
            marks += [name, image_key]
        else:
            path = locate(name)
            image_key = name and storable(f"path {path if isinstance(path, Path) else name}")
            marks += [name, name and isinstance(path, Path) and stamp(path)]
        owner = storable(identity or image_key or row.place)
        record = [owner, text_key, image_key, url or None, json.dumps([name, row.place, row.details])]
        parts.append(part := database.execute("INSERT INTO parts VALUES (NULL, ?, ?, ?, ?, ?)", record).lastrowid or 0)
        database.execute("INSERT OR IGNORE INTO owners VALUES (?, ?, ?)", [part, owner, part])
        shared.append(image_key)
    if title and not id:
        _link(database, parts[0], title, filter(None, shared))
    return marks


def _link(database: sqlite3.Connection, owner: int, title: str, values: Iterable[str]) -> None:
    """Join a row with the earlier ones that have its title and one of its `values`: a union-find on disk."""
    database.execute("INSERT OR IGNORE INTO titles VALUES (?)", [title])
    for key in (f"{len(title)} {title} {value}" for value in values):
        if not database.execute("INSERT OR IGNORE INTO links VALUES (?, ?)", [key, owner]).rowcount:
            (other,) = database.execute("SELECT first FROM links WHERE key = ?", [key]).fetchone()
            database.execute(_JOIN, sorted([_root(database, owner), _root(database, other)]))


def _root(database: sqlite3.Connection, owner: int) -> int:
    """The first owner of its article. Each step halves the way for the next search."""
    above = "SELECT up.article FROM owners JOIN owners AS up ON up.first = owners.article WHERE owners.first = ?"
    while (grandparent := database.execute(above, [owner]).fetchone()[0]) != owner:
        database.execute(_JOIN, [grandparent, owner])
        owner = grandparent
    return owner


def _number_articles(database: sqlite3.Connection) -> None:
    """Point each owner at its article's first. Those with no name and the same whole text join the first of them."""
    for (first,) in database.execute("SELECT first FROM owners WHERE article != first"):
        database.execute(_JOIN, [_root(database, first), first])
    parts = database.execute(
        "SELECT first, text_key FROM owners CROSS JOIN parts USING (owner) "
        "WHERE owner NOT LIKE 'named %' AND owner NOT LIKE 'titled %' ORDER BY first, number"
    )
    for first, own_parts in itertools.groupby(parts, lambda part: part[0]):
        if whole_text := " ".join(dict.fromkeys(key for _, key in own_parts if key)):
            key = content_key(whole_text.encode())
            database.execute("INSERT OR IGNORE INTO whole_texts VALUES (?, ?)", [key, first])
            database.execute(
                "UPDATE owners SET article = (SELECT article FROM whole_texts WHERE key = ?) WHERE first = ?",
                [key, first],
            )
    database.execute("CREATE INDEX owners_of_article ON owners (article, first)")


def _pieces(rows: Path, table: Path, locate: Locate) -> Iterator[list[Item]]:
    with closing(sqlite3.connect(rows)) as database:
        yield from in_pieces(_articles(database, table, locate), _size)


def _size(item: Item) -> int:
    if isinstance(item, Dropped):
        return 0
    return len(item.text) + sum(len(picture.content) for picture in item.pictures if isinstance(picture.content, bytes))


def _articles(database: sqlite3.Connection, table: Path, locate: Locate) -> Iterator[Item]:
    def fetch(query: str, key: str) -> Any:
        return database.execute(query, [key]).fetchone()[0]

    for (record,) in database.execute("SELECT record FROM dropped"):
        yield Dropped(**json.loads(record))
    for _, parts in itertools.groupby(database.execute(_PARTS_BY_ARTICLE), lambda part: part[0]):
        texts: dict[str, str] = {}
        pictures: dict[str, Picture] = {}
        about: dict[str, str] = {}
        for _, text_key, image_key, record in parts:
            name, place, details = json.loads(record)
            about = {"place": place} | {role: value for role, value in details.items() if value} | about
            if text_key and text_key not in texts:
                texts[text_key] = fetch("SELECT text FROM texts WHERE key = ?", text_key)
            if image_key and image_key not in pictures:
                stored = image_key.startswith("bytes ")
                content = fetch("SELECT content FROM blobs WHERE key = ?", image_key) if stored else locate(name)
                own_url = {"url": details["url"]} if details.get("url") else {}
                pictures[image_key] = Picture(
                    name, content, {role: details.get(role, "") for role in CREDITS} | own_url
                )
        name = about.get("title") or about.get("id") or next((p.name for p in pictures.values()), about["place"])
        yield Article(name, table.name, "\n".join(texts.values()), list(pictures.values()), about.get("url", ""))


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

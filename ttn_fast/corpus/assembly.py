"""The second half of ingest, which one process does: the parts become the files of a CORPUS.

The result depends only on the parts' entries, in order, and not on which part holds a picture. So it is the same
however the work was shared or interrupted.
"""

import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ttn_fast.artefact import read_sealed, write_sealed
from ttn_fast.corpus.drops import Damage, DropLog
from ttn_fast.corpus.parts import Entry, Part
from ttn_fast.corpus.settings import IngestSettings
from ttn_fast.corpus.sources.base import Dropped, Source
from ttn_fast.corpus.store import DROP_LOG, CorpusWriter, Place, content_key, shard_name
from ttn_fast.files import atomic, has_size, scratch_database
from ttn_fast.progress import Progress

_SCHEMA = """
    CREATE TABLE outcomes (key TEXT PRIMARY KEY, content TEXT, why TEXT) WITHOUT ROWID;
    CREATE TABLE jpegs (content TEXT PRIMARY KEY, part, start, length, shard, shard_start) WITHOUT ROWID;
    CREATE TABLE uses (content TEXT, site INTEGER, articles INTEGER, PRIMARY KEY (content, site)) WITHOUT ROWID;
    CREATE TABLE pages (content TEXT PRIMARY KEY, first INTEGER) WITHOUT ROWID;
    CREATE TABLE sites (site INTEGER PRIMARY KEY, articles INTEGER);
    CREATE TABLE repeats (content TEXT PRIMARY KEY, articles INTEGER, is_logged DEFAULT FALSE) WITHOUT ROWID;
"""
_REPEATS = """
    INSERT INTO repeats (content, articles)
    SELECT content, sum(uses.articles) FROM uses JOIN sites USING (site) GROUP BY content
    HAVING sum(uses.articles) > ? OR max(uses.articles > max(sites.articles / 2, 2))
"""
_PICTURE = """
    SELECT content, why, length, shard, shard_start, articles, is_logged
    FROM outcomes LEFT JOIN jpegs USING (content) LEFT JOIN repeats USING (content) WHERE key = ?
"""


class NothingUsable(Exception):
    """With what was dropped, and why."""


def assemble(
    sources: Sequence[Source],
    parts: Sequence[Part],
    folder: Path,
    scratch: Path,
    settings: IngestSettings,
    text_only: bool,
) -> tuple[dict[str, Any], dict[str, int]]:
    """Write the corpus's files into `folder`, or go on doing so. Returns its summary and their sizes."""
    if not (note := folder / ".assembled").exists():
        folder.mkdir(exist_ok=True)
        with scratch_database(scratch / "pictures", _SCHEMA) as database:
            _index(database, parts)
            if any(source.is_site for source in sources) and settings.max_repeats:
                _find_repeats(database, parts, settings.max_repeats)
            summary = _write_tables(database, parts, folder, Damage(settings, sources), text_only)
            _write_shards(database, parts, folder)
        sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("[!.]*"))}
        write_sealed(note, {"summary": summary, "files": sizes})
    assembled = read_sealed(note, f"Delete {scratch.parent}, and ingest again.")
    return assembled["summary"], assembled["files"]


def _entries(database: sqlite3.Connection, parts: Sequence[Part], label: str) -> Iterator[tuple[int, Entry | Dropped]]:
    """Each with the number of its source."""
    numbers = itertools.count()
    with Progress(label, len(parts)) as progress:
        for part in parts:
            for entry in part.entries():
                if isinstance(entry, Entry) and entry.site is not None and _is_copy(database, entry, next(numbers)):
                    detail = "an earlier page has the same text and pictures"
                    entry = Dropped("article", entry.row["name"], entry.row["source"], "repeated_page", detail)
                yield part.source, entry
            progress.advance()


def _is_copy(database: sqlite3.Connection, page: Entry, number: int) -> bool:
    """A mirror holds a page once for each address that leads to it, which would make its pictures pass for logos."""
    if not (pictures := _contents(database, page)):
        return False
    content = content_key(json.dumps([page.row["text"], sorted(pictures)]).encode())
    database.execute("INSERT OR IGNORE INTO pages VALUES (?, ?)", [content, number])
    return database.execute("SELECT first FROM pages WHERE content = ?", [content]).fetchone() != (number,)


def _contents(database: sqlite3.Connection, entry: Entry) -> set[str]:
    return {database.execute(_PICTURE, [key]).fetchone()[0] for key, _ in entry.images} - {""}


def _index(database: sqlite3.Connection, parts: Sequence[Part]) -> None:
    for part in parts:
        for key, content, start, length, *why in part.outcomes():
            database.execute("INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?)", [key, content, json.dumps(why)])
            if content:
                place = [content, part.number, start, length]
                database.execute("INSERT OR IGNORE INTO jpegs VALUES (?, ?, ?, ?, NULL, NULL)", place)


def _find_repeats(database: sqlite3.Connection, parts: Sequence[Part], most: int) -> None:
    """By content, since a saved site has a copy of its logo beside every page."""
    one_more = "ON CONFLICT DO UPDATE SET articles = articles + 1"
    for _, entry in _entries(database, parts, "ingest, repeats"):
        if isinstance(entry, Entry) and entry.site is not None:
            database.execute(f"INSERT INTO sites VALUES (?, 1) {one_more}", [entry.site])
            for content in _contents(database, entry):
                database.execute(f"INSERT INTO uses VALUES (?, ?, 1) {one_more}", [content, entry.site])
    database.execute(_REPEATS, [most])


def _write_tables(
    database: sqlite3.Connection, parts: Sequence[Part], folder: Path, damage: Damage, text_only: bool
) -> dict[str, Any]:
    with CorpusWriter(folder) as writer, (folder / DROP_LOG).open("w", encoding="utf-8") as log:
        drops = DropLog(log)
        for source, entry in _entries(database, parts, "ingest, tables"):
            if isinstance(entry, Dropped):
                damage.count(source, entry.kind == "image", entry)
                drops.add(entry)
                continue
            damage.count(source, False)
            if (images := list(_kept_images(database, source, entry, writer, drops, damage))) or text_only:
                writer.add(entry.row, images)
            else:
                name, source = entry.row["name"], entry.row["source"]
                drops.add(Dropped("article", name, source, "no_usable_image", "all its images were dropped"))
    if not writer.article_count:
        raise NothingUsable(drops.explain())
    damage.check()
    return {"articles": writer.article_count, "images": writer.image_count, "dropped": dict(drops.counts)}


def _kept_images(
    database: sqlite3.Connection, source: int, entry: Entry, writer: CorpusWriter, drops: DropLog, damage: Damage
) -> Iterator[tuple[dict[str, str], Place]]:
    for key, row in entry.images:
        content, why, length, shard, start, repeats, is_logged = database.execute(_PICTURE, [key]).fetchone()
        dropped = None if content else Dropped("image", row["name"], entry.row["source"], *json.loads(why))
        damage.count(source, True, dropped)
        if dropped:
            drops.add(dropped)
        elif repeats and entry.site is not None:
            if not is_logged:  # once, since an icon may have a million uses
                detail = f"it is in {repeats:,} articles, like an icon or a logo"
                drops.add(Dropped("image", row["name"], entry.row["source"], "repeated_image", detail))
                database.execute("UPDATE repeats SET is_logged = TRUE WHERE content = ?", [content])
        else:
            if shard is None:
                shard, start, _ = writer.reserve(length)
                database.execute(
                    "UPDATE jpegs SET shard = ?, shard_start = ? WHERE content = ?", [shard, start, content]
                )
            yield row, Place(shard, start, length)


def _write_shards(database: sqlite3.Connection, parts: Sequence[Part], folder: Path) -> None:
    """A part's JPEGs go as soon as they are in whole shards, so the disk holds only about one shard twice."""
    database.execute("CREATE INDEX in_order ON jpegs (shard, shard_start)")
    last_shard = dict(database.execute("SELECT part, max(shard) FROM jpegs WHERE shard NOTNULL GROUP BY part"))
    count = max(last_shard.values(), default=-1) + 1
    contents = "SELECT part, start, length, content FROM jpegs WHERE shard = ? ORDER BY shard_start"
    with Progress("ingest, shards", count) as progress:
        for shard in range(count):
            (size,) = database.execute("SELECT sum(length) FROM jpegs WHERE shard = ?", [shard]).fetchone()
            if not has_size(path := folder / shard_name(shard), size):
                with atomic(path) as temporary, temporary.open("wb") as file:
                    file.writelines(parts[part].jpeg(*place) for part, *place in database.execute(contents, [shard]))
            for part in parts:
                if last_shard.get(part.number, 0) == shard:
                    part.jpegs.unlink(missing_ok=True)
            progress.advance()

"""The second half of ingest, which one process does: the parts become the files of a CORPUS.

The result depends only on the parts' entries, in order, and not on which part holds a picture. So it is the same
however the work was shared or interrupted.
"""

import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ttn_fast.config.settings import IngestSettings
from ttn_fast.corpus.chunks import DamagedParts, Entry, Part
from ttn_fast.corpus.drops import Damage, DropLog
from ttn_fast.corpus.store import DROP_LOG, TABLES, CorpusWriter, Place, jpeg_key, shard_name
from ttn_fast.sources.base import Dropped, Source, content_key
from ttn_fast.utils.files import atomic, has_size, scratch_database
from ttn_fast.utils.log import Progress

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
_JPEGS_OF_SHARD = "SELECT part, start, length, content FROM jpegs WHERE shard = ? ORDER BY shard_start"
_PICTURE = """
    SELECT content, why, length, shard, shard_start, articles, is_logged
    FROM outcomes LEFT JOIN jpegs USING (content) LEFT JOIN repeats USING (content) WHERE key = ?
"""


class _Jpeg(NamedTuple):
    """Where it lies in its part, and its `jpeg_key`."""

    part: int
    start: int
    length: int
    content: str


class NothingUsable(Exception):
    """With what was dropped, and why."""


def assemble(
    sources: Sequence[Source],
    parts: Sequence[Part],
    folders: Sequence[Path],
    scratch: Path,
    settings: IngestSettings,
    text_only: bool,
) -> tuple[dict[str, Any], list[Path]]:
    """Write the corpus's files into the first of `folders`. Returns its summary and its files.

    Of a run that was stopped, only the shards are used again: those in any of `folders` that hold the right JPEGs.
    """
    if damaged := {part for part in parts if not part.is_readable()}:
        raise DamagedParts(damaged)
    folders[0].mkdir(exist_ok=True)
    with scratch_database(scratch / "pictures", _SCHEMA) as database:
        _index(database, parts)
        if any(source.is_site for source in sources) and settings.max_repeats:
            _find_repeats(database, parts, settings.max_repeats)
        summary = _write_tables(database, parts, folders[0], Damage(settings, sources), text_only)
        files = [*(folders[0] / name for name in TABLES), *_write_shards(database, parts, folders)]
    return summary, sorted(files, key=lambda file: file.name)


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
                row = entry.row
                drops.add(
                    Dropped("article", row["name"], row["source"], "no_usable_image", "all its images were dropped")
                )
    if not writer.article_count:
        raise NothingUsable(drops.explain())
    damage.check()
    return {"articles": writer.article_count, "images": writer.image_count, "dropped": dict(drops.counts)}


def _kept_images(
    database: sqlite3.Connection, source: int, entry: Entry, writer: CorpusWriter, drops: DropLog, damage: Damage
) -> Iterator[tuple[dict[str, str], Place, str]]:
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
            yield row, Place(shard, start, length), content


def _write_shards(database: sqlite3.Connection, parts: Sequence[Part], folders: Sequence[Path]) -> list[Path]:
    """A part's JPEGs go as soon as they are in whole shards, so the disk holds only about one shard twice."""
    database.execute("CREATE INDEX in_order ON jpegs (shard, shard_start)")
    last_shard = dict(database.execute("SELECT part, max(shard) FROM jpegs WHERE shard NOTNULL GROUP BY part"))
    count = max(last_shard.values(), default=-1) + 1
    shards, damaged, still_needed = [], set[Part](), set[int]()
    with Progress("ingest, shards", count) as progress:
        for shard in range(count):
            jpegs = [_Jpeg(*row) for row in database.execute(_JPEGS_OF_SHARD, [shard])]
            paths = [folder / shard_name(shard) for folder in folders]
            try:
                shards.append(
                    next((path for path in paths if _holds(path, jpegs)), None) or _write(paths[0], parts, jpegs)
                )
            except DamagedParts as found:  # go on, so that one more pass over the sources mends them all
                damaged |= found.parts
                still_needed |= {jpeg.part for jpeg in jpegs}
            for part in parts:
                if last_shard.get(part.number, 0) == shard and part.number not in still_needed:
                    part.jpegs.unlink(missing_ok=True)
            progress.advance()
    if damaged:
        raise DamagedParts(damaged)
    return shards


def _holds(shard: Path, jpegs: Sequence[_Jpeg]) -> bool:
    if not has_size(shard, sum(jpeg.length for jpeg in jpegs)):
        return False
    with shard.open("rb") as file:
        return all(jpeg_key(file.read(jpeg.length)) == jpeg.content for jpeg in jpegs)


def _write(shard: Path, parts: Sequence[Part], jpegs: Sequence[_Jpeg]) -> Path:
    damaged = set[Part]()
    with atomic(shard) as temporary, temporary.open("wb") as file:
        for part, start, length, content in jpegs:
            try:
                file.write(parts[part].jpeg(start, length, content))
            except DamagedParts:
                damaged.add(parts[part])
        if damaged:
            raise DamagedParts(damaged)
    return shard

"""The last step of ingest, which one rank does: the chunks become the files of a CORPUS.

The result depends only on the chunks' entries, in order, and not on which chunk holds a picture. So it is the same
however the work was sharded or interrupted.
"""

import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from ttn_fast.config.settings import IngestSettings
from ttn_fast.corpus.chunks import Chunk, Entry
from ttn_fast.corpus.drops import Damage, DropLog
from ttn_fast.corpus.store import DROP_LOG, TABLES, CorpusWriter, Place, jpeg_key, shard_name
from ttn_fast.sources.base import Dropped, Source, content_key
from ttn_fast.storage.checksums import is_whole
from ttn_fast.storage.job import DamagedChunks, NothingUsable
from ttn_fast.utils.files import atomic, scratch_database
from ttn_fast.utils.log import Progress

_SCHEMA = """
    CREATE TABLE outcomes (key TEXT PRIMARY KEY, content TEXT, why TEXT) WITHOUT ROWID;
    CREATE TABLE jpegs (content TEXT PRIMARY KEY, chunk, start, length, shard, shard_start) WITHOUT ROWID;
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
_JPEGS_OF_SHARD = "SELECT chunk, start, length, content FROM jpegs WHERE shard = ? ORDER BY shard_start"
_PICTURE = """
    SELECT content, why, length, shard, shard_start, articles, is_logged
    FROM outcomes LEFT JOIN jpegs USING (content) LEFT JOIN repeats USING (content) WHERE key = ?
"""

_Jpeg = tuple[int, int, int, str]  # its chunk's number, its start and length there, and its `jpeg_key`


def merge_chunks(
    sources: Sequence[Source],
    chunks: Sequence[Chunk],
    folders: Sequence[Path],
    scratch: Path,
    settings: IngestSettings,
    text_only: bool,
) -> tuple[dict[str, Any], list[Path]]:
    """Write the corpus's files into the first of `folders`. Returns its summary and its files.

    A shard that a stopped run left in any of `folders` is reused if it holds the right JPEGs.
    """
    if damaged := {chunk for chunk in chunks if not is_whole(chunk.listing)}:
        raise DamagedChunks(damaged)
    folders[0].mkdir(exist_ok=True)
    with scratch_database(Path(mkdtemp(dir=scratch), "pictures"), _SCHEMA) as database:
        _list_pictures(database, chunks)
        if any(source.is_site for source in sources) and settings.max_repeats:
            _find_repeats(database, chunks, settings.max_repeats)
        summary = _write_tables(database, chunks, folders[0], Damage(settings, sources), text_only)
        files = [*(folders[0] / name for name in TABLES), *_write_shards(database, chunks, folders)]
    return summary, sorted(files, key=lambda file: file.name)


def _entries(
    database: sqlite3.Connection, chunks: Sequence[Chunk], label: str
) -> Iterator[tuple[int, Entry | Dropped]]:
    """Every article and drop, after the number of its source."""
    numbers = itertools.count()
    with Progress(label, len(chunks)) as progress:
        for chunk in chunks:
            for entry in chunk.entries():
                if isinstance(entry, Entry) and entry.site is not None and _is_copy(database, entry, next(numbers)):
                    entry = entry.dropped("repeated_page", "an earlier page has the same text and pictures")
                yield chunk.source, entry
            progress.advance()


def _is_copy(database: sqlite3.Connection, page: Entry, number: int) -> bool:
    """A mirror repeats a page under each of its addresses. The copies would make its pictures look like logos."""
    if not (pictures := _jpeg_keys(database, page)):
        return False
    content = content_key(json.dumps([page.row["text"], sorted(pictures)]).encode())
    database.execute("INSERT OR IGNORE INTO pages VALUES (?, ?)", [content, number])
    return database.execute("SELECT first FROM pages WHERE content = ?", [content]).fetchone() != (number,)


def _jpeg_keys(database: sqlite3.Connection, entry: Entry) -> set[str]:
    return {database.execute(_PICTURE, [key]).fetchone()[0] for key, _ in entry.images} - {""}


def _list_pictures(database: sqlite3.Connection, chunks: Sequence[Chunk]) -> None:
    for chunk in chunks:
        for key, content, start, length, *why in chunk.outcomes():
            database.execute("INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?)", [key, content, json.dumps(why)])
            if content:
                place = [content, chunk.number, start, length]
                database.execute("INSERT OR IGNORE INTO jpegs VALUES (?, ?, ?, ?, NULL, NULL)", place)


def _find_repeats(database: sqlite3.Connection, chunks: Sequence[Chunk], most: int) -> None:
    """Find logos and icons, by content, since a saved site has a copy of its logo beside every page."""
    one_more = "ON CONFLICT DO UPDATE SET articles = articles + 1"
    for _, entry in _entries(database, chunks, "ingest, repeats"):
        if isinstance(entry, Entry) and entry.site is not None:
            database.execute(f"INSERT INTO sites VALUES (?, 1) {one_more}", [entry.site])
            for content in _jpeg_keys(database, entry):
                database.execute(f"INSERT INTO uses VALUES (?, ?, 1) {one_more}", [content, entry.site])
    database.execute(_REPEATS, [most])


def _write_tables(
    database: sqlite3.Connection, chunks: Sequence[Chunk], folder: Path, damage: Damage, text_only: bool
) -> dict[str, Any]:
    with CorpusWriter(folder) as writer, (folder / DROP_LOG).open("w", encoding="utf-8") as log:
        drops = DropLog(log)
        for source, entry in _entries(database, chunks, "ingest, tables"):
            if isinstance(entry, Dropped):
                damage.count(source, "images" if entry.kind == "image" else "records", entry)
                drops.add(entry)
                continue
            damage.count(source, "records", entry)
            if (images := list(_kept_images(database, source, entry, writer, drops, damage))) or text_only:
                writer.add(entry.row, images)
            else:
                drops.add(entry.dropped("no_usable_image", "all its images were dropped"))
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
        damage.count(source, "images", dropped)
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


def _write_shards(database: sqlite3.Connection, chunks: Sequence[Chunk], folders: Sequence[Path]) -> list[Path]:
    """A chunk's JPEGs are deleted once they are all in shards, so the disk holds only about one shard twice."""
    database.execute("CREATE INDEX in_order ON jpegs (shard, shard_start)")
    last_shard = dict(database.execute("SELECT chunk, max(shard) FROM jpegs WHERE shard NOTNULL GROUP BY chunk"))
    count = max(last_shard.values(), default=-1) + 1
    shards, damaged, still_needed = [], set[Chunk](), set[int]()
    with Progress("ingest, shards", count) as progress:
        for shard in range(count):
            jpegs = database.execute(_JPEGS_OF_SHARD, [shard]).fetchall()
            paths = [folder / shard_name(shard) for folder in folders]
            try:
                written = next((path for path in paths if _holds(path, jpegs)), None)
                shards.append(written or _write(paths[0], chunks, jpegs))
            except DamagedChunks as found:  # go on, so that one more pass over the sources repairs them all
                damaged.update(found.chunks)
                still_needed.update(number for number, *_ in jpegs)
            for chunk in chunks:
                if last_shard.get(chunk.number, 0) == shard and chunk.number not in still_needed:
                    chunk.jpegs.unlink(missing_ok=True)
            progress.advance()
    if damaged:
        raise DamagedChunks(damaged)
    return shards


def _holds(shard: Path, jpegs: Sequence[_Jpeg]) -> bool:
    if not shard.is_file() or shard.stat().st_size != sum(length for _, _, length, _ in jpegs):
        return False
    with shard.open("rb") as file:
        return all(jpeg_key(file.read(length)) == key for _, _, length, key in jpegs)


def _write(shard: Path, chunks: Sequence[Chunk], jpegs: Sequence[_Jpeg]) -> Path:
    damaged = set()
    with atomic(shard) as temporary, temporary.open("wb") as file:
        for number, start, length, key in jpegs:
            if jpeg := chunks[number].jpeg(start, length, key):
                file.write(jpeg)
            else:
                damaged.add(chunks[number])
        if damaged:
            raise DamagedChunks(damaged)
    return shard

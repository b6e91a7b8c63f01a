"""Which inputs are wanted, and where the rows of those already embedded lie. In SQLite, so memory stays flat."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from ttn_fast.index import inputs
from ttn_fast.index.format import INPUT_COLUMNS, INPUTS
from ttn_fast.index.inputs import Input
from ttn_fast.storage.job import Shard
from ttn_fast.storage.tables import read_rows
from ttn_fast.utils.files import storable

SCHEMA = """
    PRAGMA cache_size = -4000;
    CREATE TABLE wanted (key TEXT UNIQUE, origin TEXT, item TEXT, is_there);
    CREATE TABLE done (key TEXT PRIMARY KEY, folder, start, rows, name, skipped, path, origin) WITHOUT ROWID;
"""


class Done(NamedTuple):
    folder: int  # its place in `Catalogue.folders`
    start: int
    rows: int
    name: str  # the input's, when it was embedded
    skipped: str


class Catalogue:
    def __init__(self, database: Connection) -> None:
        self._database = database
        self.folders: list[Path] = []
        self.repeats = 0

    def want(self, listed: Iterable[Input]) -> str:
        """Record the inputs, and return a fingerprint of them all. One that is listed twice counts once."""
        digest = hashlib.sha256()
        for item in listed:
            values = item.key, storable(item.origin), json.dumps(item), bool(item.stamp)
            if self._database.execute("INSERT OR IGNORE INTO wanted VALUES (?, ?, ?, ?)", values).rowcount:
                digest.update(values[2].encode())
            else:
                self.repeats += item.size
        return digest.hexdigest()[:32]

    def add(self, folders: Iterable[Path]) -> None:
        """Record which inputs these folders hold: the previous index, or chunks."""
        for folder in sorted(set(folders) - set(self.folders)):
            start = 0
            for row in read_rows(folder / INPUTS, INPUT_COLUMNS):
                done = Done(len(self.folders), start, int(row["rows"]), row["name"], row["skipped"])
                values = row["key"], *done, row["path"], row["origin"]
                self._database.execute("INSERT OR IGNORE INTO done VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
                start += done.rows
            self.folders.append(folder)

    def forget(self, folders: Iterable[Path]) -> None:
        gone = set(folders)
        numbers = ([number] for number, folder in enumerate(self.folders) if folder in gone)
        self._database.executemany("DELETE FROM done WHERE folder = ?", numbers)

    def retry_skipped(self) -> None:
        """Embed the skipped files again: one can become readable with no change of its size or time."""
        self._database.execute("DELETE FROM done WHERE skipped != ''")

    def __iter__(self) -> Iterator[tuple[Input, Done | None]]:
        """The wanted inputs in order, each with where its rows lie if it is embedded."""
        query = f"SELECT item, {', '.join(Done._fields)} FROM wanted LEFT JOIN done USING (key) ORDER BY wanted.rowid"
        for item, *done in self._database.execute(query):
            yield Input(*json.loads(item)), None if done[0] is None else Done(*done)

    def to_do(self, shard: Shard, first_chunk: int) -> Iterator[Input]:
        """The inputs of `shard` that are not embedded yet. In `folders`, the previous index precedes `first_chunk`.

        Inputs are dealt out as if there were no chunks, so that ranks agree whenever they start.
        """
        dealt = dict.fromkeys(["picture", "video", "tar", "corpus"], 0)
        for item, done in self:
            if done is None or done.folder >= first_chunk:
                piece = dealt[item.kind] // (inputs.RUN if item.kind == "picture" else 1)
                dealt[item.kind] += 1
                if done is None and shard.owns(piece):
                    yield item

    def unwanted(self) -> Iterator[tuple[str, str, int, bool]]:
        """Each embedded input that is no longer wanted: its path, origin, rows, and whether the origin has others."""
        return self._database.execute(
            "SELECT path, origin, rows, origin IN (SELECT DISTINCT origin FROM wanted WHERE is_there) FROM done "
            "WHERE key NOT IN (SELECT key FROM wanted)"
        )

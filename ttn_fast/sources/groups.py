"""Values gathered by key, on disk, for sources in which an article's records may lie anywhere."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ttn_fast.utils.files import scratch_database

_SCHEMA = (
    "CREATE TABLE keys (key TEXT UNIQUE); CREATE TABLE items (key TEXT, value); CREATE INDEX by_key ON items (key)"
)


class Groups:
    """Like a `defaultdict(list)` of JSON values."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, key: str, value: Any) -> None:
        self._database.execute("INSERT OR IGNORE INTO keys VALUES (?)", [json.dumps(key)])
        self._database.execute("INSERT INTO items VALUES (?, ?)", [json.dumps(key), json.dumps(value)])

    def pop(self, key: str) -> list[Any]:
        was_there = self._database.execute("DELETE FROM keys WHERE key = ?", [json.dumps(key)]).rowcount
        return self._values(json.dumps(key)) if was_there else []

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        for (key,) in self._database.execute("SELECT key FROM keys ORDER BY rowid"):
            yield json.loads(key), self._values(key)

    def _values(self, key: str) -> list[Any]:
        found = self._database.execute("SELECT value FROM items WHERE key = ? ORDER BY rowid", [key])
        return [json.loads(value) for (value,) in found]


@contextmanager
def open_groups(scratch: Path) -> Iterator[Groups]:
    with TemporaryDirectory(dir=scratch) as folder, scratch_database(Path(folder, "groups"), _SCHEMA) as database:
        yield Groups(database)

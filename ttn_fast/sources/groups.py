"""A group-by in SQLite, for sources in which an article's records may lie anywhere and need not fit in memory."""

import itertools
import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ttn_fast.utils.files import scratch_database

# A key is numbered by its first item. Its parent is itself, or an earlier key that it was linked to: a union-find.
SCHEMA = """
    CREATE TABLE keys (first INTEGER PRIMARY KEY, key TEXT UNIQUE, parent INTEGER);
    CREATE TABLE items (key TEXT, value TEXT);
    CREATE INDEX by_key ON items (key);
    CREATE TABLE links (link TEXT PRIMARY KEY, first INTEGER) WITHOUT ROWID;
"""
_VALUES = "SELECT {}, value FROM keys CROSS JOIN items USING (key) ORDER BY {}, items.rowid"
_GRANDPARENT = "SELECT up.parent FROM keys JOIN keys AS up ON up.first = keys.parent WHERE keys.first = ?"
_SET_PARENT = "UPDATE keys SET parent = ? WHERE first = ?"
_FLATTEN = "UPDATE keys SET parent = up.parent FROM keys AS up WHERE up.first = keys.parent AND up.parent != up.first"


class Groups:
    """Like a `defaultdict(list)` of JSON values, in a database that has `SCHEMA`. Keys can also be linked together."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def add(self, key: str, value: Any) -> None:
        item = self._execute("INSERT INTO items VALUES (?, ?)", [key := json.dumps(key), json.dumps(value)]).lastrowid
        self._execute("INSERT OR IGNORE INTO keys VALUES (?, ?, ?)", [item, key, item])

    def pop(self, key: str) -> list[Any]:
        if not self._execute("DELETE FROM keys WHERE key = ?", [key := json.dumps(key)]).rowcount:
            return []
        found = self._execute("SELECT value FROM items WHERE key = ? ORDER BY rowid", [key])
        return [json.loads(value) for (value,) in found]

    def __iter__(self) -> Iterator[tuple[str, Iterator[Any]]]:
        """Each key with its values, in the order of adding. As with `groupby`, read them before the next key."""
        for key, rows in itertools.groupby(self._execute(_VALUES.format("key", "first")), lambda row: row[0]):
            yield json.loads(key), (json.loads(value) for _, value in rows)

    def link(self, key: str, *links: str) -> None:
        """Join `key` with every key that was given one of these `links`."""
        (own,) = self._execute("SELECT first FROM keys WHERE key = ?", [json.dumps(key)]).fetchone()
        for link in links:
            if not self._execute("INSERT OR IGNORE INTO links VALUES (?, ?)", [link, own]).rowcount:
                (other,) = self._execute("SELECT first FROM links WHERE link = ?", [link]).fetchone()
                self._execute(_SET_PARENT, sorted([self._root(own), self._root(other)]))

    def joined(self) -> Iterator[Iterator[Any]]:
        """The values of each set of linked keys, in the order of their first keys."""
        while self._execute(_FLATTEN).rowcount:
            pass
        self._execute("CREATE INDEX IF NOT EXISTS by_parent ON keys (parent, first)")
        for _, rows in itertools.groupby(self._execute(_VALUES.format("parent", "parent, first")), lambda row: row[0]):
            yield (json.loads(value) for _, value in rows)

    def _root(self, key: int) -> int:
        """Each step halves the path for the next search."""
        while (grandparent := self._execute(_GRANDPARENT, [key]).fetchone()[0]) != key:
            self._execute(_SET_PARENT, [grandparent, key])
            key = grandparent
        return key


@contextmanager
def open_groups(scratch: Path) -> Iterator[Groups]:
    with TemporaryDirectory(dir=scratch) as folder, scratch_database(Path(folder, "groups"), SCHEMA) as database:
        yield Groups(database)

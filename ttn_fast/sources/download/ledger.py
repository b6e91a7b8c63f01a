"""What each dump wants downloaded, and what came of it: `ledger.sqlite` in the folder of images."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ttn_fast.errors import InputError

LEDGER = "ledger.sqlite"

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS listings (listing TEXT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS files (
        listing TEXT, name TEXT, outcome TEXT DEFAULT 'pending', detail TEXT DEFAULT '', UNIQUE (name, listing)
    );
"""
_ROWS_AT_ONCE = 1000


class Ledger:
    """The files of one `listing`, which names a dump and the filters that it was read with."""

    def __init__(self, folder: Path, listing: str) -> None:
        self._database, self._listing = sqlite3.connect(folder / LEDGER), listing
        try:
            self._database.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot use {folder / LEDGER}: {error}. Delete it; the images are kept.") from None

    def close(self) -> None:
        self._database.commit()
        self._database.close()

    def list_once(self, names: Iterable[str]) -> None:
        """`names` is read only the first time: going through a whole dump takes long."""
        with self._database as database:
            if database.execute("INSERT OR IGNORE INTO listings VALUES (?)", [self._listing]).rowcount:
                rows = ((self._listing, name) for name in names)
                database.executemany("INSERT OR IGNORE INTO files (listing, name) VALUES (?, ?)", rows)

    def names(self, outcome: str) -> Iterator[str]:
        """In the dump's order. Outcomes may be recorded meanwhile."""
        last = 0
        query = "SELECT rowid, name FROM files WHERE rowid > ? AND listing = ? AND outcome = ? ORDER BY rowid LIMIT ?"
        while rows := self._database.execute(query, [last, self._listing, outcome, _ROWS_AT_ONCE]).fetchall():
            yield from (name for _, name in rows)
            last = rows[-1][0]
            self._database.commit()

    def record(self, name: str, outcome: str, detail: str = "") -> None:
        self._database.execute(
            "UPDATE files SET outcome = ?, detail = ? WHERE name = ? AND listing = ?",
            [outcome, detail, name, self._listing],
        )

    def counts(self) -> Counter[str]:
        query = "SELECT outcome, count(*) FROM files WHERE listing = ? GROUP BY outcome"
        return Counter(dict(self._database.execute(query, [self._listing])))

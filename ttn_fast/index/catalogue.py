"""Which units are wanted, and where those that are embedded already have their rows. On disk, so memory stays flat."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from ttn_fast.index import inputs
from ttn_fast.index.format import INPUT_COLUMNS, INPUTS
from ttn_fast.index.inputs import Unit
from ttn_fast.storage.job import Share
from ttn_fast.storage.tables import read_rows
from ttn_fast.utils.files import scratch_database, storable

_SCHEMA = """
    PRAGMA cache_size = -4000;
    CREATE TABLE wanted (key TEXT UNIQUE, origin TEXT, unit TEXT, is_there);
    CREATE TABLE done (key TEXT PRIMARY KEY, folder, start, rows, name, skipped, path, origin) WITHOUT ROWID;
"""


class Done(NamedTuple):
    folder: int  # its place in `Catalogue.folders`
    start: int
    rows: int
    name: str  # the unit's, when it was embedded
    skipped: str


class Catalogue:
    def __init__(self, database: Connection) -> None:
        self._database = database
        self.folders: list[Path] = []
        self.repeats = 0

    def want(self, listed: Iterable[Unit]) -> str:
        """Returns a fingerprint of them all. A unit that comes twice counts once."""
        digest = hashlib.sha256()
        for unit in listed:
            values = unit.key, storable(unit.origin), json.dumps(unit), bool(unit.stamp)
            if self._database.execute("INSERT OR IGNORE INTO wanted VALUES (?, ?, ?, ?)", values).rowcount:
                digest.update(values[2].encode())
            else:
                self.repeats += unit.size
        return digest.hexdigest()[:32]

    def add(self, folders: Iterable[Path]) -> None:
        """Take note of what these hold: an earlier index, or parts."""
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
        """A file can become readable with no change of size or time, as by its permissions."""
        self._database.execute("DELETE FROM done WHERE skipped != ''")

    def __iter__(self) -> Iterator[tuple[Unit, Done | None]]:
        """The wanted units, in order."""
        query = f"SELECT unit, {', '.join(Done._fields)} FROM wanted LEFT JOIN done USING (key) ORDER BY wanted.rowid"
        for unit, *done in self._database.execute(query):
            yield Unit(*json.loads(unit)), None if done[0] is None else Done(*done)

    def to_do(self, share: Share, in_index: int) -> Iterator[Unit]:
        """This share's units that are not done. The first `in_index` folders are the index, and the rest are parts.

        Units are dealt out as if no part were done, so that processes agree whenever they start.
        """
        dealt = dict.fromkeys(["picture", "video", "tar", "corpus"], 0)
        for unit, done in self:
            if done is None or done.folder >= in_index:
                piece = dealt[unit.kind] // (inputs.RUN if unit.kind == "picture" else 1)
                dealt[unit.kind] += 1
                if done is None and share.has(piece):
                    yield unit

    def unwanted(self) -> Iterator[tuple[str, str, int, bool]]:
        """Each done unit that is not wanted: its path, origin and rows, and whether that origin still gives others."""
        return self._database.execute(
            "SELECT path, origin, rows, origin IN (SELECT DISTINCT origin FROM wanted WHERE is_there) FROM done "
            "WHERE key NOT IN (SELECT key FROM wanted)"
        )


@contextmanager
def open_catalogue(scratch: Path) -> Iterator[Catalogue]:
    with scratch_database(scratch / "catalogue", _SCHEMA) as database:
        yield Catalogue(database)

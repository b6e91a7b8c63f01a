"""Fill a folder of images, one process at a time. Its ledger records what each dump needs, and what came of it."""

import hashlib
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ttn_fast.config.settings import DownloadSettings
from ttn_fast.errors import InputError
from ttn_fast.sources.download.host import CONNECTIONS, Host, NotFetched
from ttn_fast.sources.mediawiki import addresses, hashed
from ttn_fast.utils.files import atomic
from ttn_fast.utils.log import Progress, logger
from ttn_fast.utils.parallel import batched

FAILURES_IN_A_ROW = 10  # then it is the host that fails, not the files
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


def download(
    names: Iterable[str], listing: str, wiki: str, folder: Path, contact: str, settings: DownloadSettings
) -> None:
    """Get `names`, which pass `is_file_name`, from Commons or else from `wiki`. See `Ledger` for `listing`."""

    def fetch(name: str) -> tuple[str, str]:
        path = folder / hashed(name)
        try:
            if not path.is_file():
                content = host.fetch(addresses(name, wiki, settings.width))
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic(path) as temporary:
                    temporary.write_bytes(content)
        except NotFetched as why:
            return why.outcome, why.detail
        return "done", ""

    host = Host(settings.host, contact)
    if folder.is_file():
        raise InputError(f"--images {folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with (
        _alone(folder, settings.host) as had_to_wait,
        closing(Ledger(folder, listing)) as ledger,
        ThreadPoolExecutor(CONNECTIONS) as pool,
        closing(host),
    ):
        ledger.list_once(names)
        for name in ledger.names("done"):
            if not (folder / hashed(name)).is_file():
                ledger.record(name, "pending")
        counts = ledger.counts()
        with Progress("download", counts.total(), counts.total() - counts["pending"] - counts["failed"]) as progress:
            if not had_to_wait:  # processes that share an ingest must see the same folder
                _work_through("failed", ledger, pool, fetch, progress)
            if failure := _work_through("pending", ledger, pool, fetch, progress):
                raise ConnectionError(
                    f"{settings.host} failed for {FAILURES_IN_A_ROW} images in a row ({failure}). "
                    "What was downloaded is kept, and the same command goes on from there."
                )
        counts = ledger.counts()
    logger.info(
        f"Download: {', '.join(f'{n:,} {outcome}' for outcome, n in counts.items()) or 'none'}; see {folder / LEDGER}."
    )
    if counts["failed"]:
        logger.warning("Going on without those that failed. The next run with --download tries them again.")


def _work_through(
    outcome: str, ledger: Ledger, pool: ThreadPoolExecutor, fetch: Callable[[str], tuple[str, str]], progress: Progress
) -> str | None:
    """Fetch the files with this outcome so far. Returns why it gave up, if it did."""
    failures = 0
    for batch in batched(ledger.names(outcome), 250):
        for name, (result, detail) in zip(batch, pool.map(fetch, batch), strict=True):
            ledger.record(name, result, detail)
            progress.advance()
            failures = failures + 1 if result == "failed" else 0
            if failures == FAILURES_IN_A_ROW:
                return detail
    return None


@contextmanager
def _alone(folder: Path, host: str) -> Iterator[bool]:
    """Let one process download at a time, for each folder and each user, as Wikimedia's limits are per client."""
    key = hashlib.sha256(f"{Path.home()} {host.rstrip('/')}".encode()).hexdigest()[:16]
    had_to_wait = False
    with ExitStack() as held:
        for lock in FileLock(folder / ".ttn-lock"), FileLock(Path(tempfile.gettempdir(), f"ttn-download-{key}.lock")):
            try:
                held.enter_context(lock.acquire(timeout=0))
            except Timeout:
                logger.info("Another process is downloading. Waiting for it to finish.")
                held.enter_context(lock.acquire(poll_interval=0.5))
                had_to_wait = True
        yield had_to_wait

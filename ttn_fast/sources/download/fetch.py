"""Fill a folder with the files that its ledger wants, one process at a time."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ttn_fast.config.settings import DownloadSettings
from ttn_fast.errors import InputError
from ttn_fast.sources.download.host import CONNECTIONS, Host, NotFetched
from ttn_fast.sources.download.ledger import LEDGER, Ledger
from ttn_fast.sources.mediawiki import addresses, hashed
from ttn_fast.utils.files import atomic
from ttn_fast.utils.log import Progress, logger
from ttn_fast.utils.parallel import batched

FAILURES_IN_A_ROW = 10  # then it is the host that fails, not the files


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

"""Requests to the image host, within Wikimedia's robot policy."""

import re
import threading
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError
from email.utils import mktime_tz, parsedate_tz
from importlib import metadata

import httpx

from ttn_fast.errors import InputError
from ttn_fast.utils.log import logger

CONNECTIONS = 2
BYTES_PER_SECOND = 25_000_000 // 8
MAX_BYTES = 20_000_000
ATTEMPTS = 5
FIRST_WAIT, LONGEST_WAIT = 1.0, 3600.0  # seconds
STALL, DEADLINE = 30.0, 300.0  # seconds without a byte, and for a whole file

_ABSENT = {400, 404, 410}  # 400 is for a thumbnail wider than its original


class NotFetched(Exception):
    """`outcome` is `missing` or `too_large`, which are final, or `failed`."""

    def __init__(self, outcome: str, detail: str) -> None:
        self.outcome, self.detail = outcome, detail


class _TryAgain(Exception):
    pass


class Host:
    """Its threads share one pace: the bandwidth, and any pause that the host asks for."""

    def __init__(self, url: str, contact: str) -> None:
        if not re.fullmatch(r"https?://[\w.-]+(:\d{1,5})?(/[\w./~-]*)?", url, re.ASCII):
            raise InputError(f"download.host must be a URL such as https://upload.wikimedia.org, not {url!r}.")
        if not (re.fullmatch(r"[ -~]+", contact) and re.search(r"\w@\w|https?://\w", contact)):
            raise InputError(
                f"--download takes your e-mail address or web page, in ASCII, not {contact!r}. "
                "Wikimedia's robot policy asks for a contact."
            )
        self._client = httpx.Client(
            base_url=url,
            headers={
                "User-Agent": f"ttn-fast-bot/{metadata.version('ttn-fast')} ({contact}) httpx/{httpx.__version__}",
                "Accept-Encoding": "identity",
            },
            limits=httpx.Limits(max_connections=CONNECTIONS),
            timeout=STALL,
        )
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._resume_at = 0.0

    def close(self) -> None:
        """Also ends the other threads' waiting."""
        self._closed.set()
        self._client.close()

    def fetch(self, paths: Iterable[str]) -> bytes:
        """The first of `paths` that the host has."""
        for path in paths:
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    content = self._get(path)
                    break
                except (httpx.TransportError, _TryAgain) as error:
                    if attempt == ATTEMPTS:
                        raise NotFetched("failed", f"{error or type(error).__name__}, {ATTEMPTS} times") from None
                    self._pause(FIRST_WAIT * 2 ** (attempt - 1))
            if content is not None:
                return content
        raise NotFetched("missing", "the host has no such file")

    def _get(self, path: str) -> bytes | None:
        self._wait()
        with self._client.stream("GET", path) as response:
            status = response.status_code
            if status == 429 or status >= 500:
                self._obey(response.headers.get("Retry-After", ""))
                raise _TryAgain(f"HTTP {status}")
            content = self._read(response)  # an error page too, or the connection could not be used again
        if status in _ABSENT:
            return None
        if status != 200:  # a redirect is not followed: requests go to the host that the user chose
            raise NotFetched("failed", f"HTTP {status} {response.headers.get('Location', '')}".strip())
        if not content or response.headers.get("Content-Type", "").startswith("text/"):
            raise _TryAgain("the answer is no picture")
        return content

    def _read(self, response: httpx.Response) -> bytes:
        content, deadline = bytearray(), time.monotonic() + DEADLINE
        for chunk in response.iter_raw():
            content += chunk
            with self._lock:
                self._resume_at = max(self._resume_at, time.monotonic()) + len(chunk) / BYTES_PER_SECOND
            deadline += self._wait()
            if len(content) > MAX_BYTES:
                raise NotFetched("too_large", f"over {MAX_BYTES:,} bytes")
            if time.monotonic() > deadline:
                raise _TryAgain("too slow")
        return bytes(content)

    def _obey(self, retry_after: str) -> None:
        date = parsedate_tz(retry_after)
        seconds = float(retry_after) if retry_after.isdecimal() else mktime_tz(date) - time.time() if date else 0
        if seconds >= 60:
            logger.info(f"The image host asks for a pause: Retry-After is {retry_after}.")
        self._pause(seconds)

    def _pause(self, seconds: float) -> None:
        with self._lock:
            self._resume_at = max(self._resume_at, time.monotonic() + seconds)

    def _wait(self) -> float:
        """Until it is time to go on. Returns the seconds that it took."""
        started = time.monotonic()
        while (seconds := self._resume_at - time.monotonic()) > 0:
            if seconds > LONGEST_WAIT:
                raise ConnectionError("The pause is too long to wait for. After it, the same command goes on.")
            if self._closed.wait(seconds):
                raise CancelledError
        return time.monotonic() - started

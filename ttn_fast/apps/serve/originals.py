"""What the rows of an index stand for: pictures, videos and articles' texts, each only while it is what was embedded.

Whoever can write to a folder of pictures must not get other files served by putting them, or links to them, in a
picture's place. So a file is opened first, and then the open file is checked and read.
"""

import functools
import io
import os
import stat
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from ttn_fast.corpus.store import ARTICLES, Corpus
from ttn_fast.errors import InputError
from ttn_fast.index.contents import file_content
from ttn_fast.index.format import INPUTS, OpenIndex
from ttn_fast.index.originals import open_corpus, read_member, row_path, row_picture
from ttn_fast.sources.pictures import Unusable, open_picture
from ttn_fast.storage.artefact import MANIFEST, locate
from ttn_fast.storage.tables import TableReader, read_groups

Row = Mapping[str, Any]

_LARGEST_ORIGINAL = 2**30  # bytes. It is read into memory
_CELL, _TOLERANCE = 8, 10  # JPEG keeps the mean brightness of each 8 × 8 pixels to within a few levels
_REMEMBERED_FILES = 4096


class _OpenCorpus(NamedTuple):
    images: Corpus
    articles: TableReader


class Originals:
    """Threads may share it. Its messages name rows, and never paths."""

    def __init__(self, index: OpenIndex) -> None:
        self._index, self._lock = index, threading.Lock()
        self._corpus = functools.cache(self._open_corpus)
        self._inputs = TableReader(inputs := index.artefact.file(INPUTS))
        self._input_ends = np.concatenate([group["rows"] for group in read_groups(inputs, ["rows"])]).cumsum()
        self._embedded_at = locate(index.path, MANIFEST).stat().st_mtime_ns
        self._contents: dict[tuple[int, ...], str] = {}  # a long video is hashed only once

    def picture(self, row: Row, longest: int) -> Image.Image:
        """As `row_picture`. A corpus's image is the stored square, if its original is gone or shows something else."""
        try:
            if "corpus" in row:
                return self._from_corpus(row, longest)
            with self.open(row) as file:
                if "time" in row:
                    return row_picture(self._index.path, row, longest)
                return open_picture(read_member(file, row) if "place" in row else file.read(), longest=longest)
        except (InputError, Unusable, OSError):
            raise _gone(row) from None

    def open(self, row: Row) -> BinaryIO:
        """A picture's own file, a tar or a video."""
        with suppress(OSError), ExitStack() as closing:
            file = closing.enter_context(_open_regular(row_path(row)))
            if self._is_as_embedded(file, row):
                closing.pop_all()
                return file
        raise _gone(row)

    def texts(self, articles: Sequence[int]) -> dict[int, str]:
        """By row, for those whose corpus is still there. The index itself holds only their openings."""
        if not (keywords := self._index.keywords):
            return {}
        firsts = {article: images.item(0) for article in articles if len(images := keywords.images_of(article))}
        places: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
        for article, image in zip(firsts, self._index.rows(list(firsts.values())), strict=True):
            places[image["corpus"], image["stamp"]][article] = image["place"]
        texts: dict[int, str] = {}
        for key, own in places.items():
            with suppress(InputError, Unusable, OSError), self._lock:
                corpus = self._corpus(*key)
                rows = corpus.articles.take(corpus.images.article_of_image[list(own.values())].tolist())
                texts |= zip(own, (row["text"] for row in rows), strict=True)
        return texts

    def _open_corpus(self, link: str, fingerprint: str) -> _OpenCorpus:
        corpus = open_corpus(self._index.path, link, fingerprint)
        return _OpenCorpus(corpus, TableReader(corpus.artefact.file(ARTICLES)))

    def _from_corpus(self, row: Row, longest: int) -> Image.Image:
        """The index has no stamp of a corpus's originals, so the stored square vouches for one."""
        stored, path = None, row_path(row)
        with suppress(InputError, Unusable, OSError):
            stored = self._corpus(row["corpus"], row["stamp"]).images.peek(row["place"])
        if path.is_absolute():
            with suppress(Unusable, OSError), _open_regular(path) as file:
                status = os.fstat(file.fileno())
                content = file.read() if status.st_size <= _LARGEST_ORIGINAL else b""
                is_untouched = status.st_ctime_ns <= self._embedded_at and _has_no_link(path, status)
                if _looks_like(content, stored) if stored else is_untouched:
                    return open_picture(content, longest=longest)
        if not stored:
            raise _gone(row)
        return open_picture(stored, longest=longest)

    def _is_as_embedded(self, file: BinaryIO, row: Row) -> bool:
        """Its size and time suffice. After a copy that changed the time, or behind a link, its bytes decide."""
        status, (size, _, time) = os.fstat(file.fileno()), row.get("stamp", "").partition(" ")
        if str(status.st_size) != size:
            return False
        has_its_time = str(status.st_mtime_ns) == time
        if has_its_time and _has_no_link(row_path(row), status):
            return True
        with self._lock:
            (embedded,) = self._inputs.take([int(np.searchsorted(self._input_ends, row["row"], "right"))])
        if not embedded.get("content"):  # format 1 has none
            return has_its_time and row_path(row).lstat().st_ctime_ns <= self._embedded_at
        return self._content(file, status, row) == embedded["content"]

    def _content(self, file: BinaryIO, status: os.stat_result, row: Row) -> str:
        if not (content := self._contents.get(key := (status.st_dev, status.st_ino, status.st_ctime_ns))):
            kind = "video" if "time" in row else "tar" if "place" in row else "picture"
            content = file_content(Path(f"/dev/fd/{file.fileno()}"), kind, self._index.artefact.settings["fps"])
            file.seek(0)
            if len(self._contents) >= _REMEMBERED_FILES:
                self._contents.clear()
            self._contents[key] = content
        return content


def _open_regular(path: Path) -> BinaryIO:
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115  (or a pipe would block)
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise FileNotFoundError(path)
    return file


def _has_no_link(path: Path, opened: os.stat_result) -> bool:
    return Path(os.path.realpath(path)) == path and os.path.samestat(path.lstat(), opened)


def _looks_like(original: bytes, stored: bytes) -> bool:
    squares = open_picture(original), Image.open(io.BytesIO(stored), formats=["JPEG"])
    one, other = (np.asarray(square.convert("L").reduce(_CELL), np.int16) for square in squares)
    return bool(abs(one - other).max() <= _TOLERANCE)


def _gone(row: Row) -> InputError:
    return InputError(
        f"{row['name']}: missing image. Its file is gone, cannot be read, or has changed since it was embedded. "
        "Run `ttn embed` again to bring the index up to date."
    )

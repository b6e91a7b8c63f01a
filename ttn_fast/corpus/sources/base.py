"""What every reader yields, and what it is told."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TextIO

from ttn_fast.errors import InputError

MAX_TEXT = 10_000_000  # characters in an article; Wikipedia's own limit is 2 MB
MAX_RECORD = 2**27  # characters in one line or cell of a table


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    text_column: str | None = None
    image_column: str | None = None
    encoding: str | None = None
    text_only: bool = False

    @contextmanager
    def open_text(self, path: Path) -> Iterator[TextIO]:
        try:
            with path.open(encoding=self.encoding or "utf-8-sig") as file:
                yield file
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown. Examples: utf-8, utf-16, cp1252.") from None
        except UnicodeError:
            raise InputError(
                f"{path} is not {self.encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, "
                "such as --encoding cp1252 or --encoding utf-16."
            ) from None


@dataclass(frozen=True)
class Dropped:
    """A line of the drop log."""

    kind: Literal["article", "image", "row", "file"]
    name: str
    source: str
    reason: str
    detail: str


@dataclass(frozen=True)
class Picture:
    name: str
    content: Path | bytes | None  # None for a URL
    credit: dict[str, str] = field(default_factory=dict)  # image_url, license, artist


@dataclass(frozen=True)
class Article:
    name: str
    source: str
    text: str
    pictures: Sequence[Picture]
    url: str = ""

    def dropped(self, reason: str, detail: str) -> Dropped:
        images = "".join(f"; with it goes {picture.name}" for picture in self.pictures if reason != "no_usable_image")
        return Dropped("article", self.name, self.source, reason, detail + images)


# Each call streams the source from its start.
Source = Callable[[], Iterator[Article | Dropped]]


def lines(path: Path, options: ReadOptions) -> Iterator[str]:
    with options.open_text(path) as file:
        while line := file.readline(MAX_RECORD):
            if len(line) == MAX_RECORD:
                raise InputError(f"{path} has a line of over {MAX_RECORD:,} characters. Write one record a line.")
            yield line.removeprefix("\ufeff")  # files joined with `cat` keep each one's BOM

"""Finding a data set in the folder that a user names, and saying what is wrong with it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ttn_fast.errors import InputError
from ttn_fast.sources.base import MAX_TEXT
from ttn_fast.utils.files import PathLike, existing

_NAMES_SHOWN = 6


def find_root(data: PathLike, name: str, expected: Sequence[str], below: Sequence[str] = ()) -> Path:
    """`data`, or the one of the folders `below` it that its archive unpacks to, if all of `expected` is there."""
    folder = existing(data)
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give the unpacked folder of {name}, with {', '.join(expected)}.")
    places = [folder, *(folder / each for each in below)]
    nearest = max(places, key=lambda place: sum((place / each).exists() for each in expected))
    if missing := [each for each in expected if not (nearest / each).exists()]:
        raise InputError(
            f"{nearest} is not laid out as {name}: it lacks {', '.join(missing)}. Expected {', '.join(expected)}. "
            f"Found {contents(nearest)}. See docs/evaluation.md."
        )
    return nearest


def contents(folder: Path) -> str:
    shown = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return some(path.name + "/" * path.is_dir() for path in shown) or "nothing"


def some(names: Iterable[object]) -> str:
    listed = list(map(str, names))
    more = f" and {len(listed) - _NAMES_SHOWN:,} more" if len(listed) > _NAMES_SHOWN else ""
    return ", ".join(listed[:_NAMES_SHOWN]) + more


def read_rows(listing: Path, way_out: str = "Unpack the set again.") -> list[tuple[int, list[str]]]:
    """The number and the words of each line that has any."""
    if not listing.is_file():
        raise InputError(f"Expected {listing}. Found {contents(listing.parent)}. {way_out}")
    if listing.stat().st_size > MAX_TEXT:
        raise InputError(f"{listing} has over {MAX_TEXT:,} bytes, so it is not the set's list. {way_out}")
    try:
        text = listing.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{listing} is not UTF-8 text. Save it as UTF-8.") from None
    if rows := [(number, words) for number, line in enumerate(text.splitlines(), 1) if (words := line.split())]:
        return rows
    raise InputError(f"{listing} is empty. {way_out}")


def wrong_line(listing: Path, number: int, words: Sequence[str], expected: str) -> InputError:
    found = " ".join(words)[:80]
    return InputError(f"{listing}, line {number}: expected {expected}, found {found!r}. Unpack the set again.")


def require_files(files: Sequence[Path], listed_in: Path | str) -> None:
    if missing := [file for file in files if not os.path.isfile(file)]:  # noqa: PTH113  (this one never raises)
        raise InputError(
            f"Missing: {len(missing):,} of the {len(files):,} files of {listed_in}: {some(missing)}. "
            "A score without them would be wrong. Unpack the whole set."
        )


def refuse_unreadable(problems: Sequence[str], pictures: int) -> None:
    if problems:
        raise InputError(
            f"Cannot read {len(problems):,} of the {pictures:,} pictures: {some(problems)}. "
            "A score without them would be wrong. Replace them with whole picture files."
        )

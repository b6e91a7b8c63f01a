"""Single files: the paths that users give, atomic writes, and stamps."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError

PathLike = str | os.PathLike[str]


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """So that a power cut does not undo a rename in it and keep a later one."""
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def atomic(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """A path to write to, in `scratch` or beside `path`, which replaces `path` once it is whole and on disk."""
    temporary = (scratch or path.parent) / f".{path.name}.partial"
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def scratch_database(path: Path, schema: str) -> closing[sqlite3.Connection]:
    """For what would otherwise grow in memory with the corpus. It is made anew by each run, so it needs no journal."""
    database = sqlite3.connect(path)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32000; {schema}")
    return closing(database)


def existing(path: PathLike) -> Path:
    if not Path(path).exists():
        if str(path).startswith(("http:", "https:")):
            raise InputError(f"{path} is a web address. Save it first: a whole site with `wget -r -p -k -E`.")
        raise InputError(f"{path} does not exist. Check the path.")
    return Path(path)


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """One path or several, as a list."""
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"Expected a path or a list of paths, not {type(path).__name__}. Save it to a file first.")
    return [Path(path) for path in listed]


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def stamp(path: Path) -> tuple[int, int] | None:
    """What tells cheaply that a file has changed."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def storable(text: str) -> str:
    """`text` with any lone surrogate (a file name in another encoding, half an emoji in JSON) spelled out."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")

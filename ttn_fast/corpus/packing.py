"""The first half of ingest, which processes share: each piece is read, filtered, packed and saved as a part."""

import itertools
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.config.settings import IngestSettings
from ttn_fast.corpus.chunks import Entry, Part
from ttn_fast.corpus.drops import Damage
from ttn_fast.corpus.store import ARTICLE_COLUMNS
from ttn_fast.corpus.workers import Workers
from ttn_fast.sources.base import MAX_TEXT, Article, Dropped, Item, Missing, Picture, Source, Stored, content_key
from ttn_fast.sources.pictures import Unusable, pack_picture
from ttn_fast.storage.artefact import digest
from ttn_fast.storage.job import Share
from ttn_fast.utils.files import scratch_database
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import thread_count

_PICTURES_A_JOB = 16
_FAIR_SAMPLE = 2000  # records or images, before damage may stop a run early

_Label = tuple[Part, list[Entry | Dropped]]
_Packed = tuple[str, bytes | Dropped]  # a picture's key, and what became of it


def pack_share(
    sources: Sequence[Source],
    share: Share,
    folder: Path,
    held: Iterable[Part],
    scratch: Path,
    settings: IngestSettings,
    text_only: bool,
) -> list[Part]:
    """Write those parts of this share that `folder` lacks, without the pictures that are `held` already.

    Returns every part of every share.
    """
    counts = [source.piece_count or 0 for source in sources]
    with (
        scratch_database(scratch / "keys", "CREATE TABLE keys (key TEXT PRIMARY KEY) WITHOUT ROWID") as keys,
        Workers(thread_count()) as workers,
        Progress("ingest, pieces", sum(counts) if all(counts) else None) as progress,
    ):
        for part in filter(Part.is_readable, held):  # the process that assembles mends the others
            keys.executemany("INSERT OR IGNORE INTO keys VALUES (?)", ([outcome.key] for outcome in part.outcomes()))
        packer = _Packer(share, folder, settings, text_only, keys, workers, progress, Damage(settings, sources))
        packer.pack(sources)
    return packer.parts


class _Packer:
    def __init__(
        self,
        share: Share,
        folder: Path,
        settings: IngestSettings,
        text_only: bool,
        keys: sqlite3.Connection,
        workers: Workers,
        progress: Progress,
        damage: Damage,
    ) -> None:
        self._share, self._folder, self._settings, self._text_only = share, folder, settings, text_only
        self._keys, self._workers, self._progress, self._damage = keys, workers, progress, damage
        self.parts: list[Part] = []

    def pack(self, sources: Sequence[Source]) -> None:
        jobs = (job for number, source in enumerate(sources) for job in self._picture_jobs(number, source))
        for (part, entries), results in itertools.groupby(self._workers.run(jobs), lambda result: result[0]):
            part.write(entries, self._counted(part, (picture for _, packed in results for picture in packed)))
            for entry in entries:
                self._damage.count(part.source, False, entry if isinstance(entry, Dropped) else None)
            self._damage.check(_FAIR_SAMPLE)
            self._progress.advance()

    def _pieces_to_do(self, number: int, source: Source) -> Iterator[tuple[Part, Any]]:
        for piece in source.pieces:
            self.parts.append(part := Part(self._folder, len(self.parts), number))
            if self._share.has(part.number) and not part.is_done():
                yield part, piece
            else:
                self._progress.advance()

    def _picture_jobs(self, number: int, source: Source) -> Iterator[tuple[_Label, Callable[[], list[_Packed]]]]:
        """At least one for each piece. A piece with thousands of pictures is neither serial nor held in memory."""
        pieces = self._pieces_to_do(number, source)
        if source.read:
            pieces = self._workers.run((part, partial(_read, source.read, piece)) for part, piece in pieces)
        for part, items in pieces:
            entries: list[Entry | Dropped] = []
            fresh = []
            for item in items:
                if isinstance(item, Article):
                    item = _filtered(item, self._settings, self._text_only)
                if isinstance(item, Dropped):
                    entries.append(item)
                    continue
                pictures = {} if self._text_only else _by_key(item.pictures, number)
                fresh += [(key, picture, item.source) for key, picture in pictures.items() if self._is_new(key)]
                row = {column: getattr(item, column) for column in ARTICLE_COLUMNS}
                images = [(key, _image_row(picture)) for key, picture in pictures.items()]
                entries.append(Entry(row, images, number if source.is_site else None))
            for start in range(0, len(fresh) or 1, _PICTURES_A_JOB):
                yield (part, entries), partial(_pack, self._settings, fresh[start : start + _PICTURES_A_JOB])

    def _is_new(self, key: str) -> bool:
        return self._keys.execute("INSERT OR IGNORE INTO keys VALUES (?)", [key]).rowcount == 1

    def _counted(self, part: Part, pictures: Iterable[_Packed]) -> Iterator[_Packed]:
        for key, jpeg in pictures:
            self._damage.count(part.source, True, jpeg if isinstance(jpeg, Dropped) else None)
            yield key, jpeg


def _read(read: Callable[[Any], Iterable[Item]], piece: Any) -> list[Item]:
    return list(read(piece))


def _filtered(article: Article, settings: IngestSettings, text_only: bool) -> Item:
    words = len(article.text.split(maxsplit=settings.min_words))
    if words == 0:
        return article.dropped("no_text", "its text is empty")
    if words < settings.min_words:
        return article.dropped("too_few_words", f"{words} is under ingest.min_words, {settings.min_words}")
    if len(article.text) > MAX_TEXT:
        return article.dropped("text_too_long", f"over {MAX_TEXT:,} characters")
    return article if article.pictures or text_only else article.dropped("no_image", "it names no image")


def _by_key(pictures: Iterable[Picture], source: int) -> dict[str, Picture]:
    """A key covers all that decides a picture's outcome, so it doesn't matter which process meets it first."""
    by_key: dict[str, Picture] = {}
    for picture in pictures:
        identity: object
        match picture.content:
            case Stored(key, _):
                identity = [source, key]
            case Missing() as missing:
                identity = [picture.name, *missing]
            case bytes() as content:
                identity = [content_key(content)]
            case path:
                identity = str(path)
        by_key.setdefault(digest([identity, picture.original]), picture)
    return by_key


def _image_row(picture: Picture) -> dict[str, str]:
    return {
        "name": picture.name,
        "path": str(picture.content) if isinstance(picture.content, Path) else "",
    } | picture.credit


def _pack(settings: IngestSettings, pictures: list[tuple[str, Picture, str]]) -> list[_Packed]:
    def pack(picture: Picture, source: str) -> bytes | Dropped:
        try:
            if isinstance(content := picture.content, Missing):
                raise Unusable(*content)
            return pack_picture(content.fetch() if isinstance(content, Stored) else content, settings, picture.original)
        except Unusable as why:
            return Dropped("image", picture.name, source, why.reason, why.detail)

    return [(key, pack(picture, source)) for key, picture, source in pictures]

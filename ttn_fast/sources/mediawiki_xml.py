"""A MediaWiki export, plain or compressed → its articles' wikitext, streamed in flat memory."""

import bz2
import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from xml.parsers import expat

from ttn_fast.errors import InputError
from ttn_fast.sources.base import MAX_DEPTH, MAX_TEXT, expands_too_far

_CHUNK = 2**18
MAX_EXPANSION = 1000  # a page's revisions differ little
_KEPT = {"siteinfo/base", "siteinfo/namespaces/namespace", "page/title", "page/ns", "page/id", "page/revision/text"}
_REDIRECT = re.compile(r"\s*#\w++\s*+:?\s*+\[\[")


@dataclass
class Site:
    base: str = ""  # the main page's URL
    language: str = ""
    namespaces: dict[int, str] = field(default_factory=dict)


def is_dump(path: Path) -> bool:
    try:
        with _open(path) as file:
            start = file.read(1024).replace(b"\0", b"")  # UTF-16 too
    except (OSError, EOFError, zlib.error):
        return ".xml" in path.name.lower()  # reading it will say what is wrong
    return bool(re.match(rb"[^<]{0,16}(<[?!][^<]*)*<mediawiki\b", start))


def read_site(path: Path) -> Site:
    parser = _Parser(path)
    next(parser.articles(), None)
    return parser.site


def read_articles(path: Path) -> Iterator[tuple[str, str]]:
    """The title and last revision of each page of the main namespace that is no redirect."""
    return ((title, wikitext) for _, title, wikitext in read_pages(path))


def read_pages(path: Path) -> Iterator[tuple[str, str, str]]:
    """The id, title and last revision of the same pages."""
    return _Parser(path).articles()


def _open(path: Path) -> BufferedIOBase:
    with path.open("rb") as file:
        magic = file.read(3)
    return bz2.open(path) if magic == b"BZh" else gzip.open(path) if magic[:2] == b"\x1f\x8b" else path.open("rb")


class _Parser:
    def __init__(self, path: Path) -> None:
        self.site, self._path = Site(), path
        self._open_tags: list[str] = []
        self._page: dict[str, str] = {}
        self._pieces: list[str] | None = None  # of the open element, if it is kept
        self._length, self._namespace, self._last_title = 0, 0, ""
        self._finished: list[tuple[str, str, str]] = []

    def articles(self) -> Iterator[tuple[str, str, str]]:
        xml = expat.ParserCreate()
        xml.buffer_text, xml.buffer_size = True, _CHUNK
        xml.StartElementHandler, xml.EndElementHandler = self._start, self._end
        xml.CharacterDataHandler, xml.StartDoctypeDeclHandler = self._text, self._refuse_entities
        fed, size = 0, self._path.stat().st_size
        try:
            with _open(self._path) as file:
                while chunk := file.read(_CHUNK):
                    xml.Parse(chunk)
                    if (fed := fed + len(chunk)) - xml.CurrentByteIndex > MAX_TEXT:
                        raise ValueError(f"a tag or comment is over {MAX_TEXT:,} bytes long")
                    if expands_too_far(size, fed, MAX_EXPANSION):
                        raise ValueError(f"it expands over {MAX_EXPANSION:,} times (if that is right, unpack it first)")
                    yield from self._finished
                    self._finished.clear()
            xml.Parse(b"", True)
            yield from self._finished
        except (expat.ExpatError, EOFError, OSError, zlib.error, ValueError, LookupError) as error:
            place = f"after the page {self._last_title!r}" if self._last_title else "before its first page"
            raise InputError(
                f"{self._path} is cut off or damaged {place}: {error}. Download or export it again."
            ) from None

    def _refuse_entities(self, *_: object) -> None:
        raise ValueError("it has a DOCTYPE, which no MediaWiki export has")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._open_tags.append(tag)
        if len(self._open_tags) == 1:
            if tag != "mediawiki":
                raise ValueError(f"it starts with <{tag}>, not <mediawiki>")
            self.site.language = attributes.get("xml:lang", "")
        elif len(self._open_tags) > MAX_DEPTH:
            raise ValueError(f"its elements are nested over {MAX_DEPTH} deep")
        elif tag == "namespace":
            if "key" not in attributes:
                raise ValueError("a namespace has no key")
            self._namespace = int(attributes["key"])
        elif tag == "redirect":
            self._page[tag] = ""
        self._pieces, self._length = [] if "/".join(self._open_tags[1:]) in _KEPT else None, 0

    def _text(self, text: str) -> None:
        if self._pieces is not None and self._length <= MAX_TEXT:  # enough to see that it is too long
            self._pieces.append(text)
            self._length += len(text)

    def _end(self, tag: str) -> None:
        self._open_tags.pop()
        if self._pieces is not None:
            text, self._pieces = "".join(self._pieces), None
            if tag == "base":
                self.site.base = text.strip()
            elif tag == "namespace":
                self.site.namespaces[self._namespace] = text.strip()
            else:
                self._page[tag] = text
        elif tag == "page":
            page, self._page = self._page, {}
            self._last_title = page.get("title", "").strip()
            if self._is_article(page):
                self._finished.append((page.get("id", "").strip(), self._last_title, page.get("text", "")))

    def _is_article(self, page: dict[str, str]) -> bool:
        if "redirect" in page:
            return False
        if "ns" in page:
            return page["ns"].strip() == "0"
        prefix, colon, _ = self._last_title.partition(":")  # old schemas say neither
        return not ((colon and prefix in self.site.namespaces.values()) or _REDIRECT.match(page.get("text", "")))

"""A folder of HTML or Markdown pages: a saved site, an exported wiki, documentation."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ttn_fast.sources.base import MAX_RECORD, Dropped, Item, Missing, Picture, ReadOptions, Source, in_pieces
from ttn_fast.sources.file_names import inside
from ttn_fast.sources.markup import PastLimit
from ttn_fast.sources.markup.html import as_article, read_html
from ttn_fast.sources.markup.markdown import markdown_to_html
from ttn_fast.sources.pictures import SUFFIXES
from ttn_fast.utils.files import fingerprint_files, walk

_HTML, _MARKDOWN = {".html", ".htm", ".xhtml", ".shtml"}, {".md", ".markdown"}
_BROWSER_FOLDER = re.compile(r"(.+)[_.-](files|Dateien|fichiers|archivos|arquivos|bestanden|pliki|file|filer)")
_ENOUGH_TO_TELL = 100


def recognises(path: Path, start: bytes) -> bool:
    """True if pages outnumber the pairs of an image and its text. A README does not count as a page."""
    pages = pairs = 0
    for files in walk(path, follow_links=False):
        images = {name for file in files if file.suffix.lower() in SUFFIXES for name in (file.stem, file.name)}
        pairs += sum(file.suffix.lower() in (".txt", ".json") and file.stem in images for file in files)
        pages += sum(_is_page(file) and file.stem.lower() != "readme" for file in files)
        if max(pages, pairs) >= _ENOUGH_TO_TELL:
            break
    return pages > pairs


def source(path: Path, options: ReadOptions, scratch: Path) -> Source:
    pages = (file for file in _files(path) if (_is_page(file) and not _is_frame(file)) or file.is_dir())
    return Source(
        fingerprint_files(path, itertools.chain(_files(path), _hidden_pictures(path))),
        in_pieces(page.relative_to(path).as_posix() for page in pages),
        partial(_read_piece, path, options),
        is_site=True,
        advice="A page's pictures must lie in the folder: save it as a complete page, or with `wget -p -k`.",
    )


def _files(root: Path) -> Iterator[Path]:
    return (file for files in walk(root, follow_links=False) for file in files)


def _hidden_pictures(root: Path) -> list[Path]:
    """GitBook and some wikis keep their pictures in a folder such as `.gitbook`."""
    return sorted(file for file in root.glob("**/.*/**/[!.]*") if file.suffix.lower() in SUFFIXES)


def _is_page(file: Path) -> bool:
    return file.suffix.lower() in _HTML or file.suffix.lower() in _MARKDOWN


def _is_frame(page: Path) -> bool:
    """A browser saves the frames of `Page.html`, mostly advertisements, in `Page_files`."""
    owner = _BROWSER_FOLDER.fullmatch(page.parent.name)
    return owner is not None and any(map(_is_page, page.parent.parent.glob(f"{glob.escape(owner[1])}.*")))


def _read_piece(root: Path, options: ReadOptions, names: list[str]) -> Iterator[Item]:
    source, find = root.resolve().name, partial(_find, root)
    for name in names:
        file = inside(root, name)
        if isinstance(file, Missing):
            yield Dropped("file", name, source, *file)
        elif not file.is_dir():  # a link to a folder that is read under its own name
            try:
                text = _decoded(file, options)
                if page := read_html(markdown_to_html(text) if Path(name).suffix.lower() in _MARKDOWN else text):
                    yield as_article(page, name, source, find)
            except (OSError, UnicodeError, PastLimit) as error:
                yield Dropped("file", name, source, "malformed_page", str(error))


def _decoded(file: Path, options: ReadOptions) -> str:
    """The file's text: by its BOM, or else the charset that it declares, or else `--encoding`."""
    from w3lib.encoding import html_body_declared_encoding, read_bom

    if not file.is_file() or file.stat().st_size > MAX_RECORD:
        raise OSError(f"not a file of at most {MAX_RECORD:,} bytes")
    content = file.read_bytes()
    declared = None if file.suffix.lower() in _MARKDOWN else html_body_declared_encoding(content)
    by_bom, bom = read_bom(content)
    encoding = by_bom or declared or options.encoding or "utf-8"
    try:
        return content.removeprefix(bom or b"").decode(encoding)
    except UnicodeError:
        way_out = "which it declares" if declared else "and declares no charset. Name it, such as --encoding cp1252"
        raise UnicodeError(f"it is not {encoding} text, {way_out}") from None


def _find(root: Path, name: str) -> Picture:
    path = inside(root, name)
    is_missing = isinstance(path, Path) and not os.path.isfile(path)  # noqa: PTH113  (this one never raises)
    return Picture(name, Missing("missing_image", f"no file {name}") if is_missing else path)

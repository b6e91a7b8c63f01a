"""A page among its files → an article. Shared by the readers of ZIM archives and of folders."""

import base64
import hashlib
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from urllib.parse import unquote

from ttn_fast.sources.base import Article, Missing, Picture, Stored
from ttn_fast.sources.markup.html import Figure, Page
from ttn_fast.sources.pictures import SUFFIXES, Original, is_icon, original_format

Find = Callable[[str], Picture]  # from a path within the site, which may start with `..`


def as_article(page: Page, path: str, source: str, find: Find) -> Article:
    """`path` is the page's own, within the site."""
    is_local_base = page.base and not _is_url(page.base)
    base = posixpath.join(posixpath.dirname(path), unquote(page.base)) if is_local_base else path
    pictures: dict[str, Picture] = {}
    for figure in page.figures:
        picture = _best_copy(figure, posixpath.dirname(base), path, find)
        if isinstance(picture.content, Missing | Stored) or not is_icon(picture.content):
            pictures.setdefault(picture.name, picture)
    return Article(page.title or path, source, page.text, list(pictures.values()), page.url)


def _best_copy(figure: Figure, folder: str, page_path: str, find: Find) -> Picture:
    linked = PurePosixPath(unquote(figure.link.partition("?")[0]))
    links_to_a_copy = linked.suffix.lower() in SUFFIXES and ":" not in linked.name  # `File:A.jpg` is a page
    for address in [figure.link] * links_to_a_copy + figure.addresses:
        picture = _locate(address, folder, page_path, find)
        if not isinstance(picture.content, Missing):
            break
    if figure.original_size:
        return replace(picture, original=Original(original_format(picture.name), figure.original_size))
    return picture


def _locate(address: str, folder: str, page_path: str, find: Find) -> Picture:
    if address[:5].lower() == "data:":
        with suppress(ValueError):
            content = base64.b64decode(unquote(address.partition(";base64,")[2]) + "==")
            return Picture(f"{page_path}#{hashlib.sha256(content).hexdigest()[:8]}", content)
        return Picture(page_path, Missing("unreadable_image", "a data: address that is not base64"))
    if re.match(r"(?i)file:|[a-z]:[/\\]", address):
        return Picture(address, Missing("outside_source", "a page's pictures must lie in the source"))
    if _is_url(address):
        return Picture(address, Missing("image_is_a_url", "the page was saved without it"))
    tried = []
    for path in dict.fromkeys(_paths(address.replace("\\", "/"), folder)):
        tried.append(picture := find(path))
        if not isinstance(picture.content, Missing):
            return picture
    return tried[0]


def _paths(address: str, folder: str) -> Iterator[str]:
    """What a server would send for `address`, and then where the tools that save a site put it."""
    for name in unquote(re.split("[?#]", address)[0]), unquote(address), address:
        path = posixpath.join(folder, name)
        if not path.startswith("/"):
            yield posixpath.normpath(path)
            continue
        # The site's root may be any folder above the page. Site generators serve `static` there.
        for root in reversed(PurePosixPath(folder.lstrip("/"), "page").parents):
            yield from (posixpath.normpath(root / served / path.lstrip("/")) for served in ("", "static"))


def _is_url(address: str) -> bool:
    return bool(re.match(r"(?i)([a-z][a-z0-9+.-]*:)?//", address))

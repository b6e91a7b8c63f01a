"""Where MediaWiki keeps a file: in a folder, and on Wikimedia's image host."""

import hashlib
from urllib.parse import quote

_LONGEST_THUMBNAIL_NAME = 160  # bytes
_RENDERED = {
    "svg": ("", ".png"),
    "webp": ("", ".png"),
    "tif": ("lossy-page1-", ".jpg"),
    "tiff": ("lossy-page1-", ".jpg"),
}


def hashed(name: str) -> str:
    digest = hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()
    return f"{digest[0]}/{digest[:2]}/{name}"


def addresses(name: str, wiki: str, width: int) -> list[str]:
    """The paths to try in turn. A thumbnail that is wider than its original is refused, so the original follows."""
    extension = name.rpartition(".")[2].lower()
    prefix, suffix = _RENDERED.get(extension, ("", ""))
    short_name = name if len(name.encode()) <= _LONGEST_THUMBNAIL_NAME else f"thumbnail.{extension}"
    paths = []
    for project in dict.fromkeys(["wikipedia/commons", wiki]):
        paths.append(f"/{project}/thumb/{hashed(name)}/{prefix}{width}px-{short_name}{suffix}")
        if extension != "svg":  # a drawing has every width
            paths.append(f"/{project}/{hashed(name)}")
    return [quote(path) for path in paths]

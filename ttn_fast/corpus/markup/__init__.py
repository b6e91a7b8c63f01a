"""Markup → an article's text and pictures. What HTML and wikitext have in common is here."""

from collections.abc import Iterable, Iterator

ICON_SIDE = 50  # a picture shown no larger than this is an icon
_BACK_MATTER = {"references", "footnotes", "see also", "external links", "further reading"}


class TooDeep(ValueError):
    """Markup nested past the limit, beyond which parsing would take quadratic time."""


def tidy(lines: Iterable[str]) -> str:
    """The lines that hold something, with single spaces."""
    return "\n".join(" ".join(words) for line in lines if (words := line.split()))


def without_back_matter(lines: Iterable[str], mark: str) -> Iterator[str]:
    """Leave out the sections that only point elsewhere. A heading starts with one `mark` for each level."""
    skipped_level = 0
    for line in lines:
        text = line.lstrip(mark)
        level = len(line) - len(text)
        if level and (not skipped_level or level <= skipped_level):
            skipped_level = level if text.strip().lower() in _BACK_MATTER else 0
        if not skipped_level:
            yield text

"""What the paper's own sets have in common: an article is a file of wikitext, and its pictures are listed elsewhere."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ttn_fast.errors import InputError
from ttn_fast.sources.base import MAX_TEXT, Article, Item, Missing, Picture, ReadOptions
from ttn_fast.sources.markup import PastLimit
from ttn_fast.sources.markup.wikitext import read_wikitext


def read_text(file: Path | Missing, options: ReadOptions) -> str:
    """Raises `OSError`, since one bad file among a set's thousands is no reason to stop."""
    if isinstance(file, Missing):
        raise FileNotFoundError(file.detail)
    if not file.is_file():  # or a pipe, which would never end
        raise FileNotFoundError(f"no file {file.name}")
    try:
        with options.open_text(file) as opened:
            text = opened.read(MAX_TEXT + 1)
    except InputError as error:
        raise OSError(str(error).rstrip(".")) from None
    if len(text) > MAX_TEXT:
        raise OSError(f"over {MAX_TEXT:,} characters")
    return text


def wiki_article(name: str, source: str, wikitext: Callable[[], str], pictures: list[Picture]) -> Item:
    article = Article(name, source, "", pictures)
    try:
        return replace(article, text=read_wikitext(wikitext(), {})[0])
    except FileNotFoundError as error:
        return article.dropped("missing_text", str(error))
    except (OSError, PastLimit) as error:
        return article.dropped("malformed_text", str(error))
